"""Attacks that search for the nearest adversarial image. The scorer projects one beyond the budget back into it."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.eot_loss import EOTLoss
from athena.attacks.losses import Aggregation, LossTerms
from athena.attacks.projected_gradient import LossOutput, PGDResult, take_step
from athena.attacks.scorer import Attack, AttackResult, run_attack
from athena.core import seeds
from athena.core.errors import require_counts
from athena.core.geometry import GEOMETRIES, L0Geometry, expand_per_image
from athena.core.threat import FeasibleSet, Threat

# The round-off of another batch can move an image that lies exactly on the decision boundary back across it.
_MIN_MARGIN = 1e-4


class NearestImages(NamedTuple):
    """Adversarial `images` [N,C,H,W] and their `distances` [N]. A distance is infinite where none was found."""

    images: Tensor
    distances: Tensor

    def merge(self, other: "NearestImages") -> "NearestImages":
        """Return the nearer result for each image."""
        is_nearer = other.distances < self.distances
        images = torch.where(expand_per_image(is_nearer), other.images, self.images)
        return NearestImages(images, self.distances.minimum(other.distances))


def fmn(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 100,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Find the nearest adversarial image in any norm, by adapting each image's radius (after Pintor et al. 2021).

    With a generous `threat`, the result's `distance` is the smallest perturbation that was found.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        steps: The number of steps of each of two runs: one from the clean image, and one from a random image.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    return run_attack(model, images, labels, threat, build_fmn_attack(steps), target=target, seed=seed)


def deepfool(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 30,
    target_class_count: int = 9,
    seed: int = 0,
) -> AttackResult:
    """Step just past the nearest boundary of the linearized model, and repeat (Moosavi-Dezfooli et al. 2016).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget. Steps minimize L-inf for an L-inf threat, and otherwise L2.
        steps: The maximum number of steps.
        target_class_count: The number of closest classes whose boundaries are compared.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    return run_attack(
        model, images, labels, threat, build_deepfool_attack(threat, steps, target_class_count), seed=seed
    )


def carlini_wagner(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 100,
    searches: int = 5,
    confidence: float = 0.0,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Minimize the distance in the threat's norm, subject to a logit margin (Carlini and Wagner 2017).

    In L2 the constraint is a penalty whose weight is searched for, as in the paper. In the other norms it is met by
    adapting each image's radius, as `fmn` does.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        steps: The number of steps of each search.
        searches: The number of searches.
        confidence: The margin that an adversarial image must reach, in the unit of the model's scores.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    attack = build_carlini_wagner_attack(threat, steps, searches, confidence)
    return run_attack(model, images, labels, threat, attack, target=target, seed=seed)


def search_minimum_norm(
    loss: EOTLoss, feasible_set: FeasibleSet, step_count: int, start: Tensor, *, max_radius_change: float = 0.3
) -> NearestImages:
    """Run PGD with a radius for each image that shrinks while it is adversarial, and grows while it is not.

    Args:
        loss: The loss.
        feasible_set: The geometry, the clean images, the mask and the initial radii.
        step_count: The number of steps.
        start: The images [N,C,H,W] to start from.
        max_radius_change: The relative change of a radius in the first step. It decays along a cosine.

    Returns:
        The nearest images that the real model misclassifies.
    """
    state = PGDResult.from_start(start)
    radius = feasible_set.radius
    nearest = NearestImages(feasible_set.clean, start.new_full((len(start),), torch.inf))
    min_radius = float(feasible_set.geometry.is_discrete)
    for step in range(step_count + 1):
        output = loss(state.iterate, step / step_count, step < step_count)
        is_adversarial = output.is_adversarial & (output.value.abs() > _MIN_MARGIN)
        distances = feasible_set.compute_distance(state.iterate).masked_fill(~is_adversarial, torch.inf)
        nearest = nearest.merge(NearestImages(state.iterate, distances))
        decay = (1 + math.cos(math.pi * step / step_count)) / 2
        change = 1 + 0.002 + max_radius_change * decay**2
        best_radius = expand_per_image(nearest.distances)
        grown_radius = radius * torch.where(best_radius.isinf(), 1.5, change)
        radius = torch.where(expand_per_image(is_adversarial), radius.minimum(best_radius) / change, grown_radius)
        radius = radius.minimum(best_radius).clamp(min_radius, feasible_set.diameter)
        step_size = 0.01 + 2 * max_radius_change * decay
        state = take_step(state, output.gradient, replace(feasible_set, radius=radius), step_size, momentum=0.8)
    is_confirmed = loss.model.estimate_success_probability(nearest.images, loss.criterion) >= 0.5
    return NearestImages(nearest.images, nearest.distances.masked_fill(~is_confirmed, torch.inf))


def search_from_both_sides(loss: EOTLoss, feasible_set: FeasibleSet, step_count: int) -> NearestImages:
    """Return the better of two minimum-norm searches: from the clean images outwards, and from noise inwards."""
    clean = feasible_set.clean
    geometry = feasible_set.geometry
    min_radius = max(float(geometry.is_discrete), 0.002 * feasible_set.diameter)
    inner_set = replace(feasible_set, radius=torch.full_like(feasible_set.radius, min_radius))
    outer_set = inner_set.scale(torch.inf)
    from_inside = search_minimum_norm(loss, inner_set, step_count, clean)
    from_outside = search_minimum_norm(
        loss, outer_set, step_count, outer_set.project(seeds.draw_uniform(clean)), max_radius_change=0.6
    )
    nearest = from_inside.merge(from_outside)
    if isinstance(geometry, L0Geometry):  # the nearest image in L1 is sparse too, and far easier to find
        relaxed = search_from_both_sides(loss, replace(feasible_set, geometry=GEOMETRIES["l1"]), step_count)
        pixel_counts = feasible_set.compute_distance(relaxed.images).masked_fill(relaxed.distances.isinf(), torch.inf)
        nearest = nearest.merge(NearestImages(relaxed.images, pixel_counts))
    return nearest


def build_fmn_attack(steps: int = 100) -> Attack:
    """Return `fmn` as an `Attack`."""
    require_counts(steps=steps)
    return lambda model, feasible_set, criterion: (
        search_from_both_sides(EOTLoss(model, model.surrogate, criterion), feasible_set, steps).images
    )


def build_deepfool_attack(threat: Threat, steps: int = 30, target_class_count: int = 9) -> Attack:
    """Return `deepfool` as an `Attack`."""
    require_counts(steps=steps, target_class_count=target_class_count)
    unit_threat = Threat("linf" if threat.norm == "linf" else "l2", 1)

    def attack(model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        images = feasible_set.clean.clone()
        indices = torch.arange(len(images), device=images.device)
        for _ in range(steps):
            indices = indices[model.estimate_success_probability(images[indices], criterion[indices], 2) < 1]
            if not len(indices):
                break
            active_images = images[indices]
            scores = criterion[indices].mask_excluded_classes(model.query_scores(active_images)[1])
            min_length = images.new_full((len(indices),), torch.inf)
            best_step = torch.zeros_like(active_images)
            for target_classes in scores.topk(min(target_class_count, model.class_count - 1)).indices.T:
                target_criterion = replace(criterion[indices], loss_targets=target_classes)
                margin, _, gradient = _build_margin_loss(model, target_criterion)(active_images, 1, True)
                direction = unit_threat.build_feasible_set(active_images).compute_step(gradient, active_images)
                length = margin.abs() / (direction * gradient).flatten(1).sum(1)
                step = expand_per_image(1.02 * length + 1e-4) * direction
                best_step = torch.where(expand_per_image(length < min_length), step, best_step)
                min_length = min_length.fmin(length)
            images[indices] = (active_images + best_step).clamp(0, 1)
        return images

    return attack


def build_carlini_wagner_attack(threat: Threat, steps: int = 100, searches: int = 5, confidence: float = 0.0) -> Attack:
    """Return `carlini_wagner` as an `Attack`."""
    require_counts(steps=steps, searches=searches)

    def attack(model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        loss = _build_margin_loss(model, criterion, confidence)
        if threat.norm == "l2":
            return _search_penalty_weight(loss, feasible_set, steps, searches)
        return search_from_both_sides(
            _MarginConstraint(**vars(loss)), feasible_set, max(1, steps * searches // 2)
        ).images

    return attack


class _MarginConstraint(EOTLoss):
    """A loss whose iterates are adversarial only once its value is positive."""

    def __call__(self, images: Tensor, progress: float, needs_gradient: bool) -> LossOutput:
        output = super().__call__(images, progress, needs_gradient)
        return output._replace(is_adversarial=output.is_adversarial & (output.value > 0))


def _build_margin_loss(model: AttackedModel, criterion: Criterion, confidence: float = 0.0) -> EOTLoss:
    """Return the margin of the strategy's scores beyond `confidence`, in units of the typical logit spread."""

    def compute_margin(logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float) -> LossTerms:
        scale = aggregation.weights @ aggregation.scales.flatten()
        if aggregation.strategy.is_vote or aggregation.strategy.attack_loss == "mean_logit":
            scores = aggregation.strategy.soften(4 * logits / scale, aggregation.weights) / 4
        else:
            scores = aggregation.strategy.soften(logits, aggregation.weights) / scale
        margin = criterion.compute_margin(scores) - confidence / scale
        return LossTerms(margin, margin)

    return EOTLoss(model, model.surrogate, criterion, compute_margin)


def _search_penalty_weight(loss: EOTLoss, feasible_set: FeasibleSet, step_count: int, search_count: int) -> Tensor:
    """Minimize the squared L2 distance plus a weight times the missing margin, and bisect each image's weight."""
    clean = feasible_set.clean
    nearest = NearestImages(clean, clean.new_full((len(clean),), torch.inf))
    weight = clean.new_full((len(clean),), 4.0)
    lower_weight = torch.zeros_like(weight)
    upper_weight = torch.full_like(weight, torch.inf)
    for _ in range(search_count):
        # Adam with clipping replaces the paper's tanh, under which black and white pixels hardly move.
        images = clean.clone()
        optimizer = torch.optim.Adam([images])
        has_succeeded = torch.zeros_like(weight, dtype=torch.bool)
        for step in range(step_count):
            output = loss(images, 1, True)
            is_adversarial = output.is_adversarial & (output.value > _MIN_MARGIN)
            has_succeeded |= is_adversarial
            distances = feasible_set.compute_distance(images).masked_fill(~is_adversarial, torch.inf)
            nearest = nearest.merge(NearestImages(images, distances))
            is_penalized = ~is_adversarial | (output.value < 0.01)
            images.grad = 2 * (images - clean) - expand_per_image(weight * is_penalized) * output.gradient
            optimizer.param_groups[0]["lr"] = 0.03 * 0.02 ** (step / step_count)
            optimizer.step()
            images.clamp_(0, 1)
        lower_weight = torch.where(has_succeeded, lower_weight, weight)
        upper_weight = torch.where(has_succeeded, weight, upper_weight)
        bisected_weight = torch.where(lower_weight == 0, weight / 4, (lower_weight * upper_weight).sqrt())
        weight = torch.where(upper_weight.isinf(), weight * 10, bisected_weight)
    return nearest.images
