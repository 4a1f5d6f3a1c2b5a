import json
import random

import dp_accounting
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn
from torch.nn import functional

import athena
from athena import AthenaError
from athena.zoo import private, secure_noise
from athena.zoo.private import compute_noise_multiplier, require_private_network, use_private_gradients
from athena.zoo.recipe import PrivacySettings, TrainingSettings
from tests.support import FunctionModule, generate_images
from tests.zoo.support import (
    SMALL_DIGITS,
    flatten_weights,
    kill_after_writes,
    run_train_command,
    train_tiny_zoo,
    write_class_directories,
)


@pytest.fixture
def fixed_noise_multiplier(monkeypatch):
    """Skips the accountant's search, which takes seconds."""
    monkeypatch.setattr("athena.zoo.planning.compute_noise_multiplier", lambda *arguments: 1.0)


def train_private_zoo(*arguments, **options):
    return train_tiny_zoo(*arguments, **{"privacy": 3, "network": "mlp"} | options)


def build_mlp(*hidden_layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), *hidden_layers, nn.Linear(8, 10))


@pytest.mark.parametrize("member_count", [1, 4])
def test_noise_covers_all_members_according_to_an_independent_accountant(member_count):
    training = TrainingSettings(epochs=5, batch_size=100)
    noise_multiplier = compute_noise_multiplier(PrivacySettings(epsilon=3), training, 5000, member_count)
    step = dp_accounting.PoissonSampledDpEvent(0.02, dp_accounting.GaussianDpEvent(noise_multiplier))
    assert 2.9 < dp_accounting.pld.PLDAccountant().compose(step, 250 * member_count).get_epsilon(1e-5) <= 3


def test_training_takes_exactly_the_steps_that_were_accounted(monkeypatch):
    accounted = {}
    sample_rates = []

    def draw_poisson_sample(population_size, expected_size):
        sample_rates.append(expected_size / population_size)
        return secure_noise.draw_poisson_sample(population_size, expected_size)

    monkeypatch.setattr("opacus.accountants.utils.get_noise_multiplier", lambda **values: accounted.update(values) or 1)
    monkeypatch.setattr(private, "draw_poisson_sample", draw_poisson_sample)
    train_private_zoo(data=SMALL_DIGITS[:190], epochs=2)
    assert sample_rates == [accounted["sample_rate"]] * accounted["steps"]


def test_private_gradient_is_clipped_poisson_sampled_and_noisy():
    layer = nn.Linear(400, 1, bias=False)
    inputs = torch.zeros(1000, 400)
    inputs[:, 0] = 1e6
    with use_private_gradients(layer, lambda indices: layer(inputs[indices]).mean(), 1000, 100, 2.0) as backward:
        sums = torch.stack([backward() or 100 * layer.weight.grad[0] for _ in range(200)])
    assert sums[:, 1:].std() == pytest.approx(2, rel=0.03)
    assert sums[:, 0].mean() == pytest.approx(100, abs=4)
    assert sums[:, 0].std() == pytest.approx(94**0.5, rel=0.3)


@pytest.mark.parametrize("inserted_value", [1.0, -1e4, 1e30, torch.nan])
def test_one_inserted_sample_changes_the_gradient_sum_by_at_most_one(monkeypatch, inserted_value):
    monkeypatch.setattr(private, "add_gaussian_noise", lambda values, sigma: values)
    monkeypatch.setattr(private, "draw_poisson_sample", lambda population_size, _: np.arange(population_size))
    with athena.seeded(0):
        network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    images = torch.cat([SMALL_DIGITS.images[:50], torch.full((1, 1, 8, 8), inserted_value)])

    def compute_loss(indices):
        return functional.cross_entropy(network(images[indices]), SMALL_DIGITS.labels[indices])

    def compute_gradient_sum(sample_count):
        with use_private_gradients(network, compute_loss, sample_count, 1, 1.0) as backward:
            backward()
            return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])

    sensitivity = (compute_gradient_sum(51) - compute_gradient_sum(50)).norm()
    assert sensitivity <= 1
    assert sensitivity > 0.99 or not inserted_value < 1e30


def subtract_detached_mean(features):
    return features - features.mean(0).detach()


def subtract_running_mean(network, images):
    network.running_mean = 0.999 * getattr(network, "running_mean", 0) + 0.001 * images.mean()
    return network(images - network.running_mean)


MIXING_FORWARDS = {
    "repeated views": lambda network, x: network(torch.cat([x, x.flip(3)])).view(2, len(x), -1).mean(0),
    "batch mean": lambda network, x: network(x - x.mean(0)),
    "batch maximum": lambda network, x: network(x / x.max()),
    "detached feature mean": lambda network, x: network[3](subtract_detached_mean(network[:3](x))),
    "mixup": lambda network, x: network(0.9 * x + 0.1 * x.roll(1, 0)),
    "occasional mixup": lambda network, x: network(x + x.roll(1, 0) * (torch.rand(()) < 0.3)),
    "large batches only": lambda network, x: network(x - x.mean(0) if len(x) > 16 else x),
    "mixed logits": lambda network, x: network(x).softmax(0),
    "permuted rows": lambda network, x: network[3](network[:3](x).flip(0)).flip(0),
    "batch size": lambda network, x: network(x * len(x)),
    "functional batch norm": lambda network, x: network(functional.batch_norm(x, None, None, training=True)),
    "running mean": subtract_running_mean,
}


@pytest.mark.parametrize("forward", MIXING_FORWARDS.values(), ids=MIXING_FORWARDS)
def test_network_that_mixes_images_is_rejected(forward):
    with pytest.raises(AthenaError, match="batch axis"):
        require_private_network(FunctionModule(forward, build_mlp()), (1, 8, 8))


def test_mixing_is_found_behind_dropout_and_a_zero_initialized_layer():
    def build_network():
        network = build_mlp(nn.Dropout(0.3), FunctionModule(lambda features: features - features.mean(0)))
        nn.init.zeros_(network[1].weight)
        return network

    with pytest.raises(AthenaError, match="batch axis"):
        train_private_zoo(network=build_network)


def test_network_that_writes_image_statistics_to_a_parameter_is_rejected():
    def record_mean(network, images):
        network.mean.data.copy_(images.mean())
        return network(images)

    network = build_mlp()
    network.mean = nn.Parameter(torch.zeros(()), requires_grad=False)
    with pytest.raises(AthenaError, match="writes to its parameters"):
        require_private_network(FunctionModule(record_mean, network), (1, 8, 8))


@pytest.mark.parametrize(
    "network",
    [
        build_mlp(nn.Dropout(0.5), nn.LayerNorm(8)),
        nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)),
        FunctionModule(lambda network, x: network(x) + network(x.flip(3)), build_mlp()),
    ],
    ids=["dropout", "group norm", "two calls"],
)
def test_network_that_treats_images_independently_trains_privately(network, fixed_noise_multiplier):
    zoo = train_private_zoo(network=lambda: network, transforms=["clean"])
    assert not flatten_weights(zoo.members[0]).equal(flatten_weights(network))


def test_private_zoo_learns_and_stores_nothing_else_about_the_data(tmp_path, digits):
    arguments = "digits", "--epsilon", 8, "--epochs", 8, "--out", tmp_path
    assert run_train_command(*arguments)["privacy"] == {"method": "dp-sgd", "epsilon": 8, "delta": 1e-5}
    zoo = athena.load_zoo(tmp_path)
    assert (zoo.ensemble().predict(digits.images) == digits.labels).float().mean() > 0.8
    assert zoo.ensemble().is_private
    assert zoo.ensemble(members=["clean"]).is_private
    assert zoo.undefended is None
    assert zoo.validation_accuracy == {"clean": None}
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["clean.safetensors", "manifest.json"]
    assert "finished private zoo" in run_train_command(*arguments, exit_code=1)


def test_manifests_of_neighboring_datasets_differ_only_in_the_hash_of_the_weights(tmp_path, fixed_noise_multiplier):
    manifests = []
    for sample_count in (199, 200):
        train_private_zoo(tmp_path / str(sample_count), SMALL_DIGITS[:sample_count], transforms=["clean"])
        manifests.append(json.loads((tmp_path / str(sample_count) / "manifest.json").read_text()))
        del manifests[-1]["members"][0]["sha256"]
    assert manifests[0] == manifests[1]


def test_no_seed_determines_the_private_weights(fixed_noise_multiplier):
    def train_weights():
        random.seed(0)
        with athena.seeded(0):
            return flatten_weights(train_private_zoo(transforms=["clean"]).members[0])

    assert not train_weights().equal(train_weights())


def test_killed_private_run_is_finished_only_on_the_same_data(tmp_path, fixed_noise_multiplier):
    with kill_after_writes(3):
        train_private_zoo(tmp_path)
    saved_member = (tmp_path / "rotate90.safetensors").read_bytes()
    relabeled = athena.Data(SMALL_DIGITS.pixels, SMALL_DIGITS.labels.roll(1), SMALL_DIGITS.classes)
    for other_data in (SMALL_DIGITS[1:], relabeled):
        with pytest.raises(AthenaError, match="data was different"):
            train_private_zoo(tmp_path, other_data)
    assert len(train_private_zoo(tmp_path).members) == 2
    assert (tmp_path / "rotate90.safetensors").read_bytes() == saved_member
    assert SMALL_DIGITS.compute_fingerprint() not in (tmp_path / "manifest.json").read_text()


def test_damaged_private_member_is_not_trained_again(tmp_path, fixed_noise_multiplier):
    with kill_after_writes(3):
        train_private_zoo(tmp_path)
    (tmp_path / "rotate90.safetensors").write_bytes(b"")
    with pytest.raises(AthenaError, match="damaged"):
        train_private_zoo(tmp_path)


@pytest.mark.parametrize(("class_name", "mode", "message"), [("0", "RGB", "the shape"), ("rare", "L", "the classes")])
def test_one_private_image_cannot_decide_the_shape_or_the_classes(tmp_path, class_name, mode, message):
    (write_class_directories(tmp_path, SMALL_DIGITS[:40]) / class_name).mkdir(exist_ok=True)
    Image.new(mode, (8, 8), "red").save(tmp_path / class_name / "inserted.png")
    with pytest.raises(AthenaError, match=f"Declare {message}"):
        train_private_zoo(data=tmp_path)
    with pytest.raises(AthenaError, match=f"Declare {message}"):
        athena.train_pate(tmp_path, generate_images(40, 1, 8, 8), epsilon=30, teachers=20)


class RunningMeanTransform(nn.Module):
    mean = 0.0

    def forward(self, images):
        self.mean = 0.9 * self.mean + 0.1 * float(images.detach().mean())
        return images * (1 - self.mean)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "small-cnn"}, "BatchNorm"),
        ({"transforms": ["augment_feature_std_norm"]}, "leak statistics"),
        ({"transforms": [RunningMeanTransform()]}, "depends on other images"),
        ({"validation": 0.1}, "validation"),
        ({"network": "svm"}, "scikit-learn"),
        ({"privacy": {"epsilon": 1, "delta": 0.01}}, "delta must be below"),
    ],
)
def test_settings_that_would_leak_are_rejected(settings, message):
    with pytest.raises(AthenaError, match=message):
        train_private_zoo(**settings)


@pytest.mark.parametrize(
    ("add_noise", "distribution"),
    [(secure_noise.add_gaussian_noise, stats.norm), (secure_noise.add_laplace_noise, stats.laplace)],
)
def test_secure_noise_has_its_distribution_and_lies_on_a_grid_that_ignores_the_input(add_noise, distribution):
    noisy_values = add_noise(np.full(100_000, 0.1234567), 3.0)
    assert stats.kstest(noisy_values, distribution(0.1234567, 3).cdf).pvalue > 1e-6
    assert (noisy_values * 512 % 1 == 0).all()
    assert not np.signbit(noisy_values[noisy_values == 0]).any()


def test_all_privacy_randomness_comes_from_the_secrets_module(monkeypatch):
    def draw_all():
        monkeypatch.setattr("secrets.token_bytes", random.Random(0).randbytes)
        noise = [secure_noise.add_gaussian_noise(np.zeros(9), 1), secure_noise.add_laplace_noise(np.zeros(9), 1)]
        return np.concatenate([*noise, secure_noise.draw_poisson_sample(100, 50)]).tolist()

    assert draw_all() == draw_all()
    assert len(secure_noise.draw_poisson_sample(7, 7)) == 7
