"""The method's greedy white-box attack, which makes one member after another misclassify."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.budgets import DissimilarityLimit
from athena.attacks.criterion import Criterion
from athena.attacks.eot_loss import EOTLoss
from athena.attacks.scorer import AttackResult, run_attack
from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error, require_counts
from athena.core.geometry import GEOMETRIES, compute_dissimilarity, expand_per_image
from athena.core.threat import FeasibleSet
from athena.ensemble.detectors import TrainedDetector

MemberOrder = Literal["random", "most_effective", "least_effective"]

_STEPS_PER_ROUND = 3


def greedy(
    model: nn.Module,
    images: object,
    labels: object,
    *,
    max_dissimilarity: float = 0.3,
    order: MemberOrder = "random",
    members: int | None = None,
    rounds: int = 200,
    seed: int = 0,
) -> AttackResult:
    """Step against one member that is still correct, check all members again, and repeat until the ensemble is wrong.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        max_dissimilarity: The limit on ||x' - x|| / ||x|| in L2, which is also the result's `distance`.
        order: Which correct member is attacked next. The most effective one has the largest margin for the label.
        members: The number of misclassifying members at which to stop, or None to go on until the ensemble is wrong.
        rounds: The maximum number of rounds.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    require_counts(rounds=rounds, members=1 if members is None else members)
    if order not in get_args(MemberOrder):
        raise build_unknown_name_error("order", order, get_args(MemberOrder))

    def attack(attacked_model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        return run_greedy_attack(
            attacked_model, feasible_set.clean, criterion, [max_dissimilarity], order, members, rounds
        )[0]

    return run_attack(model, images, labels, DissimilarityLimit(max_dissimilarity), attack, seed=seed)


def run_greedy_attack(
    model: AttackedModel,
    clean: Tensor,
    criterion: Criterion,
    dissimilarity_limits: Sequence[float],
    order: MemberOrder = "random",
    max_wrong_members: int | None = None,
    round_count: int = 200,
) -> Tensor:
    """Return the attack's images [L,N,C,H,W] under each limit. The path does not depend on it, so one run gives all."""
    member_models = _build_member_models(model)
    is_attackable = torch.tensor([index in member_models for index in range(len(model.weights))], device=clean.device)
    limits = clean.new_tensor(dissimilarity_limits)[:, None]
    results = clean.repeat(len(limits), 1, 1, 1, 1)
    images = clean.clone()
    is_within_limit = torch.ones(len(limits), len(clean), dtype=torch.bool, device=clean.device)
    indices = torch.arange(len(clean), device=clean.device)
    for _ in range(round_count):
        logits = model.query_logits(images[indices])
        margins = criterion[indices].compute_margin(logits)
        is_active = is_within_limit.any(0)[indices] & ((margins > 0).sum(0) < (max_wrong_members or torch.inf))
        is_active &= model.estimate_success_probability(images[indices], criterion[indices], 4) < 1
        indices = indices[is_active]
        if not len(indices):
            break
        # All members are moved towards the ensemble's second class, so that the wrong ones vote together.
        loss_targets = criterion[indices].mask_excluded_classes(logits[:, is_active].softmax(2).mean(0)).argmax(1)
        round_criterion = replace(criterion, loss_targets=criterion.labels.index_copy(0, indices, loss_targets))
        member_indices = _choose_members(margins[:, is_active], is_attackable, order)
        for member_index in member_indices.unique().tolist():
            member_model = member_models[member_index]
            loss = EOTLoss(member_model, member_model.surrogate, round_criterion)
            moved_indices = indices[member_indices == member_index]
            for step in range(_STEPS_PER_ROUND):
                moved_indices = _take_step(loss, images, clean, moved_indices, is_first=step == 0)
                if not len(moved_indices):
                    break
                is_within_limit &= compute_dissimilarity(images, clean) <= limits
                is_updated = is_within_limit[:, moved_indices, None, None, None]
                results[:, moved_indices] = torch.where(is_updated, images[moved_indices], results[:, moved_indices])
    member_gradient_count = sum(member.gradient_count for member in member_models.values() if member is not model)
    model.gradient_count += member_gradient_count // len(model.weights)
    return results


def _build_member_models(model: AttackedModel) -> dict[int, AttackedModel]:
    """Return each member that has a weight and a gradient as a model of its own, behind the trained detectors."""
    member_models = {0: model}
    if model.ensemble:
        detectors = [detector for detector in model.detectors if isinstance(detector, TrainedDetector)]
        member_models = {
            index: AttackedModel(model.ensemble.variant(members=[index], detectors=detectors), model.sample)
            for index in model.weights.nonzero().flatten().tolist()
        }
    member_models = {index: member for index, member in member_models.items() if member.surrogates}
    if not member_models:
        raise AthenaError("No member gives a gradient, which the greedy attack needs. Use athena.evaluate.")
    return member_models


def _choose_members(margins: Tensor, is_attackable: Tensor, order: MemberOrder) -> Tensor:
    """Return a correct member [N] for each image. A mean or a top-2 vote can outlast them all, and then any will do."""
    is_correct = (margins <= 0) & is_attackable[:, None]
    has_no_correct_member = ~is_correct.any(0)
    priorities = seeds.draw_uniform(margins)
    if order != "random":
        priorities = torch.where(has_no_correct_member, priorities, margins if order == "least_effective" else -margins)
    is_eligible = is_correct | (has_no_correct_member & is_attackable[:, None])
    return priorities.masked_fill(~is_eligible, -torch.inf).argmax(0)


def _take_step(loss: EOTLoss, images: Tensor, clean: Tensor, indices: Tensor, *, is_first: bool) -> Tensor:
    """Take one L2 step in place, which grows with the distance so far. Return the indices of the images that moved."""
    _, is_adversarial, gradient = loss[indices](images[indices], 1.0, True)
    if not is_first:
        indices = indices[~is_adversarial]
        gradient = gradient[~is_adversarial]
    relative_size = 0.005 + 0.05 * compute_dissimilarity(images[indices], clean[indices])
    step_size = expand_per_image(relative_size * clean[indices].flatten(1).norm(dim=1))
    step = GEOMETRIES["l2"].compute_step(gradient, images[indices], step_size)
    images[indices] = (images[indices] + step).clamp(0, 1)
    return indices
