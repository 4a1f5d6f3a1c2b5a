import json
from copy import deepcopy

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import athena
from athena import AthenaError, Threat
from athena.cli import main
from athena.hardening import fine_tuning, pipeline
from athena.hardening.splitting import split_hardening_data
from tests.zoo.support import Killed, flatten_weights, write_class_directories

DIGITS = athena.load_data("digits")
THREAT = Threat("linf", 0.12)
NORMALIZATION = {"mean": 0.3, "std": 0.4}


class DigitNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1))
        self.output = nn.Linear(64, 10)

    def forward(self, images):
        return {"logits": self.output(self.hidden(images))}


@pytest.fixture(scope="module")
def original():
    """A frozen model that expects normalized images."""
    with athena.seeded(0):
        model = DigitNetwork()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model((DIGITS.images[:700] - 0.3) / 0.4)["logits"], DIGITS.labels[:700]
            ).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("hardened")


@pytest.fixture(scope="module")
def hardened(original, directory, digits):
    state = deepcopy(original.state_dict())
    model = harden(original, DIGITS.images[700:], test=digits[:120], out=directory, epochs=12)
    torch.testing.assert_close(original.state_dict(), state, atol=0, rtol=0)
    return model


def harden(model, data=DIGITS[700:760], **options):
    defaults = {"epochs": 2, "effort": "quick", "max_accuracy_loss": 0.1, "device": "cpu", "progress": False}
    return athena.harden_model(model, data, THREAT, **NORMALIZATION | defaults | options)


def test_unlabeled_images_make_the_copy_more_robust_and_leave_the_original_unchanged(hardened, original):
    before, after = hardened.summary.before, hardened.summary.after
    assert after.robust_accuracy > before.robust_accuracy + 0.15
    assert after.clean_accuracy > before.clean_accuracy - 0.05
    assert type(hardened.network) is DigitNetwork and hardened.shape == (1, 8, 8) and hardened.summary.has_labels
    for model in (original, hardened.network):
        assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())


def test_the_saved_state_dict_loads_into_the_models_own_class(hardened, directory, digits):
    model = DigitNetwork().eval()
    model.load_state_dict(safetensors.torch.load_file(directory / "hardened.safetensors"))
    assert torch.allclose(model((digits.images - 0.3) / 0.4)["logits"], hardened(digits.images), atol=1e-4)


def test_the_directory_opens_as_a_zoo_with_the_original_as_its_undefended_model(hardened, original, directory, digits):
    zoo = athena.load_zoo(directory, network=DigitNetwork, device="cpu")
    assert zoo.ensemble().predict(digits.images).equal(hardened.predict(digits.images))
    assert torch.allclose(zoo.undefended(digits.images), original((digits.images - 0.3) / 0.4)["logits"], atol=1e-4)
    assert zoo.manifest.measurements["hardening"]["after"]["robust_accuracy"] == hardened.summary.after.robust_accuracy
    assert zoo.manifest.data.find_fitted_images(DIGITS[700:]).all()


def test_a_finished_directory_is_never_overwritten(hardened, original, directory):
    with pytest.raises(AthenaError, match="already holds"):
        harden(original, out=directory)


def test_training_validation_and_test_images_are_disjoint_even_with_duplicates(original):
    data = DIGITS[:100].concatenate(DIGITS[:100])
    for test in (None, DIGITS[50:200]):
        split = split_hardening_data(athena.load_model(original), data, test, 0)
        hashes = [set(part.compute_image_hashes()) for part in (split.training, split.validation, split.test)]
        assert all(hashes) and sum(map(len, hashes)) == len(set.union(*hashes))
        assert split.provenance.find_fitted_images(split.validation).all()


def test_a_run_over_the_accuracy_limit_is_repeated_with_weaker_training(original, digits):
    summary = harden(original, test=digits[:80], learning_rate=2, max_accuracy_loss=0.05).summary
    assert summary.trade_off != fine_tuning.TRADE_OFFS[0] and summary.validation_accuracy_loss <= 0.05 + 1e-6
    assert "weakened" in str(summary)


def test_no_model_is_saved_if_every_run_exceeds_the_limit(original, digits, tmp_path):
    with pytest.raises(AthenaError, match="No run stayed within max_accuracy_loss"):
        harden(original, test=digits[:80], learning_rate=300, epochs=1, max_accuracy_loss=0.01, out=tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_the_accuracy_loss_without_labels_is_its_expectation_under_the_original():
    probabilities = torch.tensor([[0.9, 0.1], [0.6, 0.4]])
    data = athena.Data(torch.zeros(2, 1, 2, 2), [0, 0]).replace(labels_are_predictions=True)
    accuracy_loss = pipeline._compute_accuracy_loss(lambda _: probabilities.log(), lambda _: torch.eye(2), data)
    assert accuracy_loss == pytest.approx(0.1)


def test_a_killed_run_resumes_from_its_checkpoint_and_gives_the_same_weights(original, tmp_path, monkeypatch):
    write_atomically = fine_tuning.write_atomically
    written_paths = []

    def write_and_kill_once(path, content):
        write_atomically(path, content)
        written_paths.append(path)
        if len(written_paths) == 1:
            raise Killed

    monkeypatch.setattr(fine_tuning, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(fine_tuning, "write_atomically", write_and_kill_once)
    options = {"epochs": 3, "max_accuracy_loss": 1}
    with pytest.raises(Killed):
        harden(original, out=tmp_path, **options)
    resumed = harden(original, out=tmp_path, **options)
    assert len(written_paths) == 3 and not written_paths[0].exists()
    assert flatten_weights(resumed).equal(flatten_weights(harden(original, **options)))


def test_a_half_precision_model_keeps_its_dtype(original):
    hardened = harden(deepcopy(original).half(), epochs=1, max_accuracy_loss=1)
    assert {parameter.dtype for parameter in hardened.network.parameters()} == {torch.float16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_accuracy_loss": 3}, r"max_accuracy_loss must be in \[0, 1\], got 3"),
        ({"epochs": 0}, "epochs"),
        ({"effort": "fast"}, "Unknown effort"),
        ({"data": DIGITS[:10]}, "at least 4 distinct held-out images"),
        ({"test": DIGITS[700:760]}, "at least 4 distinct held-out images"),
        ({"model": lambda images: images.flatten(1)[:, :10]}, "no trainable PyTorch weights"),
    ],
)
def test_invalid_arguments_are_named(original, options, message):
    with pytest.raises(AthenaError, match=message):
        harden(**{"model": original} | options)


def test_the_command_hardens_with_a_flat_directory_and_evaluate_opens_the_result(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "images", DIGITS[700:760].replace(labels=torch.zeros(60, dtype=torch.long)))
    write_class_directories(tmp_path / "test", DIGITS[800:820])
    torch.save(original.state_dict(), "weights.pt")
    factory = "tests.hardening.test_harden_model:DigitNetwork"
    common = ["--eps", "0.1", "--effort", "quick", "--json"]
    command = f"harden {factory} --checkpoint weights.pt --mean 0.3 --std 0.4 --data images/0 --out hardened --epochs 1"
    result = CliRunner().invoke(main, [*command.split(), "--max-accuracy-loss", "1", *common], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    summary = json.loads(result.stdout)
    assert not summary["has_labels"] and summary["before"]["clean_accuracy"] == 1
    result = CliRunner().invoke(main, ["evaluate", "hardened", "--network", factory, "--data", "test", *common])
    assert result.exit_code == 0, result.output
