import pytest
import torch
from torch import nn

import athena
from athena import AthenaError, Threat
from athena.report import render
from athena.zoo import hardening
from athena.zoo.hardening import AdversarialTrainingLoss
from athena.zoo.recipe import HardeningSettings
from tests.support import DEVICES, FunctionModule, build_linear_problem
from tests.zoo.support import snapshot_weight_files, train_tiny_zoo

DIGITS = athena.load_data("digits")


def compute_robust_accuracy(model, data):
    return athena.attacks.eot(model, data.images, data.labels, Threat("linf", 0.15), steps=15).accuracy


def record_training_inputs(network, images, labels, call_count=1, **settings):
    """Return the batch that `network` sees in training mode, for each call of the loss."""
    inputs = []
    network.register_forward_pre_hook(
        lambda module, arguments: inputs.append(arguments[0]) if module.training else None
    )
    member = athena.Member("clean", network.eval())
    loss = AdversarialTrainingLoss(HardeningSettings(**settings), member, images, len(images), is_augmented=False)
    with athena.seeded(0):
        for _ in range(call_count):
            loss(images, labels, torch.arange(len(images)))
    return [batch.detach() for batch in inputs]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings", [{"method": "pgd", "steps": 2}, {"method": "fast"}, {"method": "trades", "steps": 2}]
)
def test_each_method_makes_members_more_robust_than_the_undefended_model(settings, device, digits):
    settings = {"threats": "linf 0.15", **settings}
    test = digits[:120]
    zoo = train_tiny_zoo(data=DIGITS[:700], transforms=["rotate90"], epochs=4, hardening=settings, device=device)
    assert compute_robust_accuracy(zoo.ensemble(), test) > compute_robust_accuracy(zoo.undefended, test) + 0.15


def test_pgd_reaches_the_optimal_perturbation_of_a_linear_model():
    network, images, labels = build_linear_problem()
    (adversarial,) = record_training_inputs(network, images, labels, threats="linf 0.05")
    weight = network[1].weight.detach()
    expected = images + 0.05 * (weight[1 - labels] - weight[labels]).sign().view_as(images)
    assert torch.allclose(adversarial, expected, atol=1e-6)


def test_trades_attack_maximizes_the_kl_divergence_and_ignores_the_labels():
    network, images, labels = build_linear_problem(class_count=3)
    batches = [
        record_training_inputs(network, images, attack_labels, threats="linf 0.05", method="trades")[0]
        for attack_labels in (labels, (labels + 1) % 3)
    ]
    assert batches[0].equal(batches[1])
    clean, adversarial = batches[0].chunk(2)
    noisy = Threat("linf", 0.05).get_random_start(clean)
    divergences = [hardening.compute_kl_divergence(network(clean), network(x)).mean() for x in (adversarial, noisy)]
    assert divergences[0] > 10 * divergences[1]


def test_kl_divergence_matches_torch_distributions():
    first, second = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    distributions = [torch.distributions.Categorical(logits=logits) for logits in (first, second)]
    expected = torch.distributions.kl_divergence(*distributions)
    assert torch.allclose(hardening.compute_kl_divergence(first, second), expected, atol=1e-6)


def test_fast_method_accumulates_its_perturbation_over_epochs():
    network, images, labels = build_linear_problem()
    batches = record_training_inputs(network, images, labels, call_count=3, threats="linf 0.05", method="fast")
    smallest_changes = [float((batch - images).abs().min()) for batch in batches]
    assert smallest_changes[0] < 0.01 and smallest_changes[2] == pytest.approx(0.05, abs=1e-3)


def test_each_threat_attacks_its_own_part_of_the_batch():
    network, images, labels = build_linear_problem(image_count=6)
    (batch,) = record_training_inputs(network, images, labels, threats=["linf 0.05", "l2 0.1", "spatial 30 1"])
    linf_part, l2_part, spatial_part = (batch - images).flatten(1).chunk(3)
    assert torch.allclose(linf_part.abs().amax(1), torch.tensor(0.05))
    assert torch.allclose(l2_part.norm(dim=1), torch.tensor(0.1), atol=1e-4)
    assert (spatial_part.abs().amax(1) > 0.1).all()


def test_a_network_that_rounds_its_input_is_attacked_through_a_surrogate():
    inner_network, images, labels = build_linear_problem()
    network = FunctionModule(lambda inner, batch: inner((batch * 255).round() / 255), inner_network)
    (adversarial,) = record_training_inputs(network, images, labels, threats="linf 0.05")
    assert torch.allclose((adversarial - images).abs(), torch.tensor(0.05), atol=1e-6)


def test_a_network_without_any_input_gradient_is_an_error():
    _, images, labels = build_linear_problem()
    network = FunctionModule(lambda table, batch: table((batch.sum((1, 2, 3)) * 100).long() % 50), nn.Embedding(50, 2))
    with pytest.raises(AthenaError, match="nonzero gradient"):
        record_training_inputs(network, images, labels, threats="linf 0.05")


def test_a_network_whose_output_layer_starts_at_zero_is_adversarially_trained():
    zoo = train_tiny_zoo(transforms=["clean"], network="scatter-linear", hardening="linf 0.02", epochs=2)
    assert zoo.validation_accuracy["clean"] > 0.5


def test_baselines_join_a_saved_zoo_and_its_report(tmp_path, digits):
    options = {"data": DIGITS[:600], "transforms": ["rotate90"], "epochs": 3, "network": "mlp"}
    defense = train_tiny_zoo(tmp_path, **options).ensemble()
    study = athena.study(defense, digits[:4], Threat("l2", 0.4), strategies=(), full=False, effort="quick")
    assert "--baselines &#34;l2 0.4" in render(study.to_json()).replace('"', "&#34;")
    original_files = snapshot_weight_files(tmp_path)
    train_tiny_zoo(tmp_path, baselines="l2 0.4", **options)
    assert original_files.items() < snapshot_weight_files(tmp_path).items()
    defense = athena.load_zoo(tmp_path).ensemble()
    study = athena.study(defense, digits[:20], Threat("l2", 0.2), strategies=(), full=False, effort="quick")
    assert list(study.verdicts) == ["undefended", "majority", "adversarially trained", "smoothed"]
    assert 0.3 < study.details["certified"]["accuracy"]["value"] <= study.verdicts["smoothed"].clean_accuracy + 0.1
    page = render(study.to_json())
    assert "adversarially trained" in page and "certified accuracy is" in page
    with pytest.raises(AthenaError, match="baselines"):
        train_tiny_zoo(tmp_path, baselines="l2 0.5", **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hardening": "linf 8"}, "8/255"),
        ({"hardening": "0.1"}, "write a threat like"),
        ({"hardening": {"threats": []}}, "threats"),
        ({"hardening": "l2 1", "network": "svm"}, "scikit-learn"),
        ({"detector": {"false_alarms": 0.001}}, "4,?000"),
        ({"workers": 0}, "workers"),
    ],
)
def test_invalid_settings_are_named(settings, message):
    with pytest.raises(AthenaError, match=message):
        train_tiny_zoo(**settings)


def test_equivalent_threat_spellings_resume_the_same_zoo(tmp_path):
    train_tiny_zoo(tmp_path, transforms=["rotate90"], hardening="L-inf 1/10")
    original_files = snapshot_weight_files(tmp_path)
    train_tiny_zoo(tmp_path, transforms=["rotate90"], hardening=Threat("linf", 0.1))
    assert snapshot_weight_files(tmp_path) == original_files
