import pytest
import torch

import athena
from athena import Ensemble, Member, Threat
from tests.support import FunctionModule, build_linear_classifier, build_linear_problem, compute_boundary_distance

OPTIONS = {"effort": "quick", "progress": False}


def test_defense_is_evaluated_first_and_meets_the_images_of_the_other_models(capsys):
    network, images, labels = build_linear_problem()
    threat = Threat("linf", 0.01)
    baseline = build_linear_classifier(seed=1)
    triggers = athena.evaluate(baseline, (images, labels), threat, **OPTIONS).adversarial.flatten(1)

    def negate_on_trigger(layers, batch):
        is_trigger = torch.cdist(batch.flatten(1), triggers, p=torch.inf).amin(1) == 0
        return layers(batch) * torch.where(is_trigger, -1, 1)[:, None]

    defense = Ensemble([Member("clean", FunctionModule(negate_on_trigger, network))], baselines={"other": baseline})
    study = athena.study(defense, (images, labels), threat, effort="quick", full=False)
    assert study.verdict.worst_case.value == 0
    assert athena.evaluate(defense, (images, labels), threat, **OPTIONS).worst_case.value > 0
    log = capsys.readouterr().err
    assert log.index("robust accuracy") < log.index("Attacking other")


def test_several_budgets_are_all_reported():
    model, images, labels = build_linear_problem(image_count=100)
    study = athena.study(model, (images, labels), Threat("linf", 0.02), budgets=[0.03, "1/100"], full=False, **OPTIONS)
    distances = compute_boundary_distance(model, images, labels, "linf")
    expected = {eps: pytest.approx(float((distances > eps).float().mean())) for eps in (0, 0.01, 0.02, 0.03)}
    assert {point["eps"]: point["accuracy"]["value"] for point in study.to_json()["budgets"]} == expected
    assert study.verdict.threat.eps == 0.02
