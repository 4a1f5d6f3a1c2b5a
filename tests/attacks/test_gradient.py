import pytest
import torch
from torch import nn

import athena
from athena import AthenaError, Ensemble, Member, Threat, attacks
from athena.ensemble.detectors import TrainedDetector
from athena.strategies import STRATEGIES
from tests.support import (
    DEVICES,
    FunctionModule,
    build_constant_model,
    build_linear_classifier,
    build_linear_problem,
    compute_boundary_distance,
    generate_images,
)

GRADIENT_ATTACKS = [attacks.fgsm, attacks.bim, attacks.mim, attacks.pgd, attacks.eot]


def compute_binary_margin(model, images, labels):
    logits = model(images).detach()
    return (logits.gather(1, labels[:, None]) - logits.gather(1, 1 - labels[:, None]))[:, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_targeted", [False, True])
@pytest.mark.parametrize(("norm", "eps", "dual_order"), [("linf", 0.02, 1), ("l2", 0.1, 2), ("l1", 0.2, torch.inf)])
@pytest.mark.parametrize("attack", GRADIENT_ATTACKS)
def test_attack_reaches_the_optimum_of_a_linear_model(attack, norm, eps, dual_order, is_targeted, device):
    model, images, labels = build_linear_problem()
    optimum = compute_binary_margin(model, images, labels) - eps * model[1].weight.detach().diff(dim=0).norm(
        p=dual_order
    )
    result = attack(model.to(device), images, labels, Threat(norm, eps), target=1 - labels if is_targeted else None)
    assert (result.distance <= eps + 1e-6).all()
    if norm != "l1" or attack is attacks.pgd:  # the sparse vertex takes more than a few short steps
        assert result.success.equal(optimum < 0) and 0 < result.success.sum() < len(images)
        is_converged = ~result.success if attack is attacks.eot else slice(None)
        margins = compute_binary_margin(model.cpu(), result.adversarial, labels)
        assert torch.allclose(margins[is_converged], optimum[is_converged], atol=0.02 if norm == "l1" else 2e-3)


@pytest.mark.parametrize("name", ["rotate90", "flip_horizontal", "distort_y", "compress_png_compression_1"])
def test_gradients_pass_through_the_member_transformation(name):
    model, images, _ = build_linear_problem()
    transformed = athena.transforms.get(name)(images)
    labels = model(transformed).argmax(1)
    result = attacks.eot(Ensemble([Member(name, model)]), images, labels, Threat("linf", 5 / 255))
    assert result.success.equal(compute_boundary_distance(model, transformed, labels, "linf") < 5 / 255)


@pytest.mark.parametrize("class_count", [2, 3, 5, 1000])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_unlimited_budget_gives_zero_accuracy_and_reaches_targets(strategy, class_count):
    shape = (2, 9, 7)
    members = [
        Member(name, build_linear_classifier(class_count, shape)) for name in ("clean", "filter_gaussian", "bit_depth")
    ]
    defense = Ensemble(members, strategy)
    images = generate_images(5, *shape)
    labels = defense.variant(strategy="majority").predict(images)
    assert attacks.eot(defense, images, labels, Threat("linf", 1)).accuracy == 0
    assert attacks.eot(defense, images, labels, Threat("linf", 1), target=(labels + 1) % class_count).success.all()


def test_eot_is_stronger_than_the_zero_knowledge_attack(zoo, digits):
    data = digits[:100]
    threat = Threat("linf", 0.15)
    defense = zoo.ensemble()
    undefended_result = attacks.pgd(zoo.undefended, data.images, data.labels, threat)
    transferred = attacks.judge(defense, data.images, data.labels, undefended_result.adversarial, threat)
    assert undefended_result.accuracy < transferred.accuracy
    assert attacks.eot(defense, data.images, data.labels, threat).accuracy < transferred.accuracy - 0.1


def test_eot_over_member_noise_reaches_the_analytic_expectation():
    model, images, labels = build_linear_problem(image_count=200)
    defense = Ensemble([Member({"name": "noise_gaussian", "variance": 0.005}, model)])
    weight = model[1].weight.detach().diff(dim=0)
    z_scores = (compute_binary_margin(model, images, labels) - 0.02 * weight.abs().sum()) / (0.005**0.5 * weight.norm())
    result = attacks.eot(defense, images, labels, Threat("linf", 0.02), steps=10)
    assert result.accuracy == pytest.approx(float(torch.special.ndtr(z_scores).mean()), abs=0.02)


def test_eot_over_jitter_survives_jitter(zoo, digits):
    data = digits[:60]
    jitter = attacks.Jitter(rotation=12, translation=0.06, noise=0.02)

    def measure_jittered_accuracy(over):
        result = attacks.eot(zoo.undefended, data.images, data.labels, Threat("linf", 0.18), steps=20, over=over)
        with athena.seeded(5):
            predictions = zoo.undefended(jitter(result.adversarial.repeat(10, 1, 1, 1))).argmax(1)
        return (predictions == data.labels.repeat(10)).float().mean()

    assert measure_jittered_accuracy(jitter) < measure_jittered_accuracy(None) - 0.1


def test_transformed_distance_bounds_the_mean_distance_after_jitter():
    model, images, labels = build_linear_problem()
    jitter = attacks.Jitter(rotation=20, translation=0.1)
    result = attacks.eot(model, images, labels, Threat("l2", 0.2), steps=5, over=jitter, transformed_distance=True)
    with athena.seeded(3):
        samples = torch.rand(50, 1, 4).expand(-1, len(images), -1) * 2 - 1
    differences = torch.stack(
        [jitter.warp(result.adversarial, sample) - jitter.warp(images, sample) for sample in samples]
    )
    assert float(differences.flatten(2).norm(dim=2).mean()) == pytest.approx(0.2, rel=0.1)
    assert ((result.adversarial - images).flatten(1).norm(dim=1) > 0.2).all()


@pytest.mark.parametrize("attack", [attacks.bim, attacks.mim])
def test_explicit_step_size_is_used_as_given_against_a_trained_detector(attack):
    model, images, labels = build_linear_problem()
    defense = Ensemble([Member("clean", model)], detectors=[TrainedDetector(build_constant_model(9, 0), 0.0)])
    result = attack(defense, images, labels, Threat("linf", 0.2), steps=3, step_size=0.01)
    assert result.distance.tolist() == pytest.approx([0.03] * len(images), abs=1e-6)


@pytest.mark.parametrize("disable_gradients", [torch.no_grad, torch.inference_mode])
def test_attack_changes_neither_the_model_nor_the_global_generator(disable_gradients):
    network, images, labels = build_linear_problem()
    model = nn.Sequential(network, nn.BatchNorm1d(2), nn.Dropout())
    network[1].bias.requires_grad_(False)
    generator_state = torch.get_rng_state()
    with disable_gradients():
        first, second = (attacks.pgd(model, images * 1, labels * 1, Threat("linf", 0.3), steps=3) for _ in range(2))
    assert first.success.all() and first.adversarial.equal(second.adversarial)
    assert model.training and model[1].num_batches_tracked == 0 and torch.get_rng_state().equal(generator_state)
    assert [parameter.requires_grad for parameter in network.parameters()] == [True, False]
    assert network[1].weight.grad is None


def test_bfloat16_is_not_used_where_it_changes_the_gradient(monkeypatch):
    for module in ("attacks.surrogates", "core.hardware"):
        monkeypatch.setattr(f"athena.{module}.has_bfloat16", lambda device: True)
    model, images, labels = build_linear_problem()
    offset = nn.Linear(2, 2)
    offset.load_state_dict({"weight": torch.eye(2), "bias": torch.full((2,), 3000.0)})
    shifted = FunctionModule(lambda first, second, batch: (second(first(batch)).float() - 3000).tanh(), model, offset)
    result = attacks.pgd(shifted, images, labels, Threat("linf", 0.02))
    assert result.success.equal(compute_boundary_distance(model, images, labels, "linf") < 0.02)


@pytest.mark.parametrize("attack", [*GRADIENT_ATTACKS, attacks.square, attacks.deepfool, attacks.fmn])
def test_attack_takes_one_image_no_images_and_misclassified_images(attack):
    model, images, labels = build_linear_problem()
    threat = Threat("linf", 0.3)
    assert attack(model, images[0], labels[0], threat).success.tolist() == [True]
    assert attack(model, images[:0], labels[:0], threat).adversarial.shape == (0, 1, 6, 6)
    assert attack(model, images, 1 - labels, threat).success.all()


def test_gradient_attack_raises_when_the_model_has_no_gradient():
    model, images, labels = build_linear_problem()
    weight = model[1].weight.detach().numpy()
    opaque = FunctionModule(
        lambda batch: torch.from_numpy((batch.detach().numpy().reshape(len(batch), -1) - 0.5) @ weight.T)
    )
    with pytest.raises(AthenaError, match="no gradient"):
        attacks.pgd(opaque, images, labels, Threat("linf", 0.1))


def fail_in_backward(network, should_fail, error):
    class FailingBackward(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.clone()

        @staticmethod
        def backward(context, gradient):
            if should_fail(len(gradient)):
                raise error
            return gradient

    return FunctionModule(lambda layers, batch: layers(FailingBackward.apply(batch)), network)


def test_out_of_memory_in_the_backward_pass_reduces_the_batch():
    model, images, labels = build_linear_problem()
    limited = fail_in_backward(model, lambda batch_size: batch_size > 3, torch.OutOfMemoryError("out of memory"))
    result = attacks.pgd(limited, images, labels, Threat("linf", 0.02), steps=8)
    assert result.success.equal(compute_boundary_distance(model, images, labels, "linf") < 0.02) and not result.notes


def test_missing_kernel_in_the_backward_pass_is_raised():
    model, images, labels = build_linear_problem()
    unsupported = fail_in_backward(model, bool, NotImplementedError("Could not run 'aten::foo' on this backend"))
    with pytest.raises(NotImplementedError, match="aten::foo"):
        attacks.pgd(unsupported, images, labels, Threat("linf", 0.02))


def test_judge_projects_infeasible_images_and_validates_labels():
    model, images, labels = build_linear_problem()
    candidates = attacks.fgsm(model, images, labels, Threat("linf", 0.3)).adversarial
    candidates[0] = torch.nan
    threat = Threat("linf", 0.01)
    result = attacks.judge(model, images, labels, candidates, threat)
    assert (result.adversarial - images).abs().max() <= 0.01 + 1e-6
    assert result.success.equal(model(result.adversarial).argmax(1) != labels) and not result.success.all()
    with pytest.raises(AthenaError, match="range"):
        attacks.judge(model, images, labels + 1, images, threat)


def test_judge_keeps_feasible_images_unchanged():
    model, images, labels = build_linear_problem(image_count=2)
    candidates = images + torch.tensor([0.01, 0.2]).view(2, 1, 1, 1)
    result = attacks.judge(model, images, labels, candidates, Threat("linf", 0.05))
    assert result.adversarial[0].equal(candidates[0])
    assert result.distance.tolist() == pytest.approx([0.01, 0.05], abs=1e-6)
