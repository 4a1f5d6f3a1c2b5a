import pytest
import safetensors.torch
import torch
from torch import nn

from athena import AthenaError
from athena.core.checkpoints import load_checkpoint


def build_network(class_count=2, width=3):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, class_count)).eval()


def add_prefix(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


TRAINED = build_network()
INPUTS = torch.arange(8.0).view(2, 4)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_module.", "model.backbone."])
def test_keys_with_wrapper_prefix_load(tmp_path, prefix):
    torch.save({"epoch": 3, "state_dict": add_prefix(prefix, TRAINED)}, tmp_path / "model.pt")
    safetensors.torch.save_file(add_prefix(prefix, TRAINED), tmp_path / "model.safetensors")
    for path in tmp_path.iterdir():
        for network in (build_network(), nn.Sequential(nn.Identity(), build_network())):
            assert not load_checkpoint(network, path)
            assert network(INPUTS).equal(TRAINED(INPUTS))


@pytest.mark.parametrize(
    "other_state",
    [add_prefix("ema.", build_network()), add_prefix("attacker.model.", TRAINED), {"criterion.weight": torch.ones(2)}],
)
def test_training_state_beside_weights_is_ignored(tmp_path, other_state):
    torch.save({"weights": other_state | add_prefix("model.", TRAINED), "args": {"lr": 0.1}}, tmp_path / "model.ckpt")
    network = build_network()
    load_checkpoint(network, tmp_path / "model.ckpt")
    assert network(INPUTS).equal(TRAINED(INPUTS))


def test_stored_normalization_is_dropped_only_on_request(tmp_path):
    torch.save(add_prefix("model.", TRAINED) | {"normalizer.mean": torch.ones(3)}, tmp_path / "model.pt")
    network = build_network()
    with pytest.raises(AthenaError, match=r"lacks normalizer\.mean.*mean and std"):
        load_checkpoint(network, tmp_path / "model.pt")
    load_checkpoint(network, tmp_path / "model.pt", ignore_normalization=True)
    assert network(INPUTS).equal(TRAINED(INPUTS))


def test_output_layer_is_resized_to_class_count_of_checkpoint(tmp_path):
    torch.save(TRAINED.state_dict(), tmp_path / "model.pt")
    network = build_network(class_count=7)
    assert load_checkpoint(network, tmp_path / "model.pt") and network(INPUTS).equal(TRAINED(INPUTS))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TRAINED, "more than weights"),
        (build_network(width=5).state_dict(), "does not fit"),
        (TRAINED[:2].state_dict(), r"does not fit.*2\.weight"),
        (add_prefix("student.", TRAINED) | add_prefix("teacher.", build_network()), "several models"),
        (None, "Can't read"),
    ],
)
def test_unusable_file_raises_error(tmp_path, content, cause):
    if content is not None:
        torch.save(content, tmp_path / "model.pt")
    with pytest.raises(AthenaError, match=cause):
        load_checkpoint(build_network(), tmp_path / "model.pt")
