"""Gradient attacks within a fixed budget, each a schedule for the one PGD loop.

FGSM, BIM, MIM and PGD use their whole budget and don't stop at a success, so their images also transfer.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.budgets import Budget
from athena.attacks.criterion import Criterion
from athena.attacks.eot_loss import EOTLoss, adapt_to_model, draw_start, run_until_adversarial
from athena.attacks.jitter import Jitter, JitteredThreat
from athena.attacks.losses import compute_cross_entropy_loss
from athena.attacks.projected_gradient import StepSchedule, run_pgd
from athena.attacks.scorer import Attack, AttackResult, run_attack
from athena.core.errors import AthenaError, require_counts
from athena.core.threat import FeasibleSet, Threat


def fgsm(
    model: nn.Module, images: object, labels: object, threat: Threat, *, target: object = None, seed: int = 0
) -> AttackResult:
    """Take one gradient step of the whole budget (Goodfellow et al. 2015).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    return run_attack(model, images, labels, threat, build_gradient_attack("fgsm", threat), target=target, seed=seed)


def bim(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 20,
    step_size: float | None = None,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Take equal gradient steps from the clean image (Kurakin et al. 2017).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        steps: The number of steps.
        step_size: The length of a step, in the unit of `threat.eps`. The default is 2.5 * eps / steps.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    attack = build_gradient_attack("bim", threat, steps, step_size)
    return run_attack(model, images, labels, threat, attack, target=target, seed=seed)


def mim(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 20,
    step_size: float | None = None,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Run BIM along the sum of the normalized gradients so far (Dong et al. 2018).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        steps: The number of steps.
        step_size: The length of a step, in the unit of `threat.eps`. The default is 2.5 * eps / steps.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    attack = build_gradient_attack("mim", threat, steps, step_size)
    return run_attack(model, images, labels, threat, attack, target=target, seed=seed)


def pgd(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 40,
    step_size: float | None = None,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Take projected gradient steps from a random start (Madry et al. 2018).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        steps: The number of steps.
        step_size: The length of every step, in the unit of `threat.eps`. By default it decays from eps to eps / 20.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    attack = build_gradient_attack("pgd", threat, steps, step_size)
    return run_attack(model, images, labels, threat, attack, target=target, seed=seed)


def eot(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 50,
    draws: int = 4,
    over: Callable[[Tensor], Tensor] | None = None,
    transformed_distance: bool = False,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Attack all members at once, through their transformations, with the loss that fits the strategy.

    Success is always scored on the image as it is, without `over`.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        steps: The number of steps.
        draws: The number of noise samples that each gradient averages, over the model's randomness and `over`.
        over: A `Jitter`, or any random differentiable function of a batch, that the images must survive.
        transformed_distance: Whether the budget bounds the mean distance after the `Jitter`, not the perturbation.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    require_counts(steps=steps, draws=draws)
    budget: Budget = threat
    if transformed_distance:
        if not isinstance(over, Jitter):
            raise AthenaError(f"transformed_distance needs over=attacks.Jitter(...), got over={over!r}.")
        budget = JitteredThreat(threat, over)

    def attack(attacked_model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        loss = EOTLoss(attacked_model, attacked_model.surrogate, criterion, sample_count=draws, augment=over)
        schedule = StepSchedule(
            steps, momentum=0.8 if loss.is_stochastic else 0.5, blurred_fraction=0.2 * (threat.norm == "linf")
        )
        start = draw_start(attacked_model, feasible_set)
        return run_until_adversarial(loss, start, feasible_set, adapt_to_model(attacked_model, schedule)).images

    return run_attack(model, images, labels, budget, attack, target=target, seed=seed)


def build_gradient_attack(
    name: Literal["fgsm", "bim", "mim", "pgd"], threat: Threat, steps: int = 20, step_size: float | None = None
) -> Attack:
    """Return FGSM, BIM, MIM or PGD on the cross-entropy. An explicit `step_size` is used as given, on any model."""
    require_counts(steps=steps)
    if step_size is not None and not 0 < step_size < math.inf:
        raise AthenaError(f"step_size must be a positive length in the threat's norm, got {step_size}.")

    def attack(model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        step_fraction = min(1, 2.5 / steps) if step_size is None else step_size / max(threat.eps, 1e-12)
        schedule = StepSchedule(steps, step_fraction, step_fraction, momentum=float(name == "mim"))
        if name == "fgsm":
            schedule = StepSchedule(1, momentum=0)
        elif step_size is None:
            schedule = replace(schedule, first_step=1, last_step=0.05) if name == "pgd" else schedule
            schedule = adapt_to_model(model, schedule) if model.has_trained_detector else schedule
        loss = EOTLoss(model, model.surrogate, criterion, compute_cross_entropy_loss)
        start = feasible_set.get_random_start() if name == "pgd" else feasible_set.clean
        keep_best = schedule.step_count > 1 and not loss.is_stochastic
        return run_pgd(loss, start, feasible_set, schedule, keep_best=keep_best).images

    return attack
