from copy import deepcopy

import pytest
import torch

from athena import Ensemble, Member, Threat
from athena.attacks.attacked_model import AttackedModel
from athena.attacks.eot_loss import EOTLoss
from athena.attacks.projected_gradient import StepSchedule, build_loss, run_pgd
from tests.simulated_device import DEVICE, simulate_device
from tests.support import build_linear_problem

THREATS = [Threat("linf", 0.1), Threat("l2", 0.5), Threat("l1", 1), Threat("l0", 3), Threat("patch", 2)]


@pytest.mark.parametrize(
    ("threat", "strategy"),
    list(zip(THREATS, ["majority", "top2", "random", "mean_logit", "majority"], strict=True)),
    ids=str,
)
def test_steps_never_synchronize_with_the_host(threat, strategy):
    network, images, labels = build_linear_problem(class_count=3, image_count=4)
    ensemble = Ensemble([Member(name, network) for name in ("clean", "flip_horizontal", "rotate180")], strategy)
    with simulate_device() as device:
        model = AttackedModel(deepcopy(ensemble).to(DEVICE), images)
        loss = EOTLoss(model, model.surrogate, model.build_criterion(labels))
        feasible_set = threat.build_feasible_set(images.to(DEVICE))
        schedule = StepSchedule(3, initial_radius_scale=2)
        with device.count_synchronizations() as synchronizations:
            result = run_pgd(loss, feasible_set.clean, feasible_set, schedule)
        assert not synchronizations
        assert threat.is_feasible(result.images.cpu(), images).all()


def test_best_iterate_is_returned_when_the_last_step_overshoots():
    clean = torch.full((1, 1, 1, 1), 0.5)
    loss = build_loss(lambda images: -(images.flatten() - 0.61).abs())
    feasible_set = Threat("linf", 0.2).build_feasible_set(clean)
    schedule = StepSchedule(2, first_step=0.5, last_step=0.5, momentum=0)
    assert float(run_pgd(loss, clean, feasible_set, schedule).images) == pytest.approx(0.6)
    assert float(run_pgd(loss, clean, feasible_set, schedule, keep_best=False).images) == pytest.approx(0.7)


def test_clamp_inside_the_loss_does_not_freeze_black_pixels():
    clean = torch.zeros(1, 1, 2, 2)
    loss = build_loss(lambda images: images.clamp(0, 1).sum((1, 2, 3)))
    result = run_pgd(loss, clean, Threat("linf", 0.1).build_feasible_set(clean), StepSchedule(2))
    assert torch.allclose(result.images, clean + 0.1)
