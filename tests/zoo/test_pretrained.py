import pytest
import torch

import athena
from athena import AthenaError
from athena.zoo import pretrained
from athena.zoo.pretrained import create_member_network
from tests.support import generate_images
from tests.zoo.support import SMALL_DIGITS, train_tiny_zoo


@pytest.mark.parametrize("name", ["timm/test_vit", "torchvision/shufflenet_v2_x0_5", "torchvision/squeezenet1_1"])
def test_a_hub_network_takes_grayscale_images_of_any_size_and_has_a_trainable_new_head(name):
    network = create_member_network(name, (1, 20, 30), 3).train()
    logits = network(generate_images(2, 1, 20, 30))
    torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
    assert logits.shape == (2, 3)
    assert all(parameter.grad.any() for parameter in network.parameters() if len(parameter) == 3)


@pytest.mark.parametrize("name", ["timm/test_resnet", "timm/test_efficientnet", "torchvision/shufflenet_v2_x0_5"])
def test_training_keeps_the_batch_normalization_statistics(name):
    network = create_member_network(name, (3, 8, 8), 3).train()
    statistics = [buffer.clone() for buffer in network.buffers()]
    network(generate_images(2, 3, 8, 8))
    assert network.backbone.training
    assert all(map(torch.equal, statistics, network.buffers()))


def test_images_with_other_channel_counts_are_an_error():
    with pytest.raises(AthenaError, match="1 or 3 channels, got 2"):
        create_member_network("timm/test_vit", (2, 8, 8), 3)


def test_a_zoo_starts_from_published_weights_and_loads_without_them(tmp_path, monkeypatch):
    load_hub_model = pretrained.load_hub_model
    requests = []

    def load_without_download(name, *, pretrained, **options):
        requests.append(pretrained)
        return load_hub_model(name, pretrained=False, **options)

    monkeypatch.setattr(pretrained, "load_hub_model", load_without_download)
    zoo = train_tiny_zoo(tmp_path, SMALL_DIGITS[:16], transforms=["flip_horizontal"], network="timm/test_resnet")
    assert requests.count(True) == 2 and zoo.manifest.training.optimizer == "adamw"
    loaded = athena.load_zoo(tmp_path, device="cpu")
    assert requests.count(True) == 2
    assert (
        loaded.ensemble()
        .member_logits(SMALL_DIGITS.images[:2])
        .equal(zoo.ensemble().member_logits(SMALL_DIGITS.images[:2]))
    )
