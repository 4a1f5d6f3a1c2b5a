import json

import pytest
import torch

import athena
from athena import AthenaError, Threat
from tests.support import DEVICES, FunctionModule, build_linear_problem, compute_boundary_distance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_distances_match_those_of_a_linear_model(norm, device):
    model, images, labels = build_linear_problem(class_count=4, image_count=50)
    expected = compute_boundary_distance(model, images, labels, norm)
    labels[0] = (labels[0] + 1) % 4
    expected[0] = 0
    curve = athena.compute_robustness_curve(model.to(device), (images, labels), norm, progress=False)
    assert (curve.distances >= expected - 1e-6).all() and torch.allclose(
        curve.distances, expected, rtol=0.025, atol=1e-4
    )
    assert (model.cpu()(curve.adversarial).argmax(1) != labels).all()
    assert torch.allclose(Threat(norm, 0).compute_distance(curve.adversarial, images), curve.distances)
    assert json.loads(json.dumps(curve.to_json()))["budgets"][0]["accuracy"]["value"] == 0.98


@pytest.mark.parametrize(("norm", "budgets"), [("l1", (1, 2)), ("l0", (1,))])
def test_curve_agrees_with_separate_evaluations(mlp, digits, norm, budgets):
    curve = athena.compute_robustness_curve(mlp, digits[:20], norm, progress=False)
    for eps in budgets:
        expected = athena.evaluate(mlp, digits[:20], Threat(norm, eps), progress=False).robust_accuracy
        assert curve.compute_accuracy(eps) == pytest.approx(expected, abs=0.001)


def test_randomized_model_raises():
    model, images, labels = build_linear_problem()
    noisy = FunctionModule(lambda network, batch: network(batch + 0.05 * torch.randn_like(batch)), model)
    with pytest.raises(AthenaError, match="randomized"):
        athena.compute_robustness_curve(noisy, (images, labels), "l2", progress=False)
