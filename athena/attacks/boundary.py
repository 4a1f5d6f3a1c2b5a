"""HopSkipJump: a walk along the decision boundary, from labels alone (Chen et al. 2020)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.minimum_norm import NearestImages
from athena.attacks.random_search import PROBE_QUERY_COUNT
from athena.attacks.scorer import Attack, AttackResult, count_copies_per_call, run_attack
from athena.core import seeds
from athena.core.errors import require_counts
from athena.core.geometry import GEOMETRIES, expand_per_image, normalize_l2
from athena.core.threat import FeasibleSet, Threat

Oracle = Callable[[Tensor, Tensor], Tensor]
"""Takes images [n,C,H,W] and their indices [n] in the batch, and returns whether each is adversarial [n]."""

_START_ATTEMPTS = 20
_BISECTION_STEPS = 12
_STEP_HALVINGS = 6
_MIN_QUERY_COUNT = 1 + _START_ATTEMPTS + _BISECTION_STEPS
# The round-off of another batch can move an image that lies exactly on the decision boundary back across it.
_OVERSHOOT = 1.001


def hopskipjump(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    queries: int = 2000,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Start from a misclassified image and approach the clean one along the decision boundary.

    The walk continues inside the budget, so with a generous threat `distance` tells how far an attacker has to go. It
    starts from another image of the batch or from noise, so a targeted run needs an image of the target class there.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget. The walk minimizes L-inf for an L-inf threat, and otherwise L2.
        queries: The maximum number of queries for each image, probes included.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid.
    """
    require_counts(minimum=_MIN_QUERY_COUNT + PROBE_QUERY_COUNT, queries=queries)
    attack = build_hopskipjump_attack(threat, queries - PROBE_QUERY_COUNT)
    return run_attack(model, images, labels, threat, attack, target=target, seed=seed, is_black_box=True)


def build_hopskipjump_attack(threat: Threat, query_count: int, *, stop_early: bool = False) -> Attack:
    """Return `hopskipjump` as an `Attack`. With `stop_early`, an image is finished once it is within the budget."""
    norm = "linf" if threat.norm == "linf" else "l2"

    def attack(model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        def is_adversarial(images: Tensor, indices: Tensor) -> Tensor:
            return criterion[indices].is_adversarial(model.predict(images))

        clean = feasible_set.clean
        best_images, indices = _find_starts(model, is_adversarial, clean, criterion)
        remaining_queries = query_count - _MIN_QUERY_COUNT
        iteration = 1
        if len(indices):
            best_images[indices] = _bisect(is_adversarial, best_images[indices], clean[indices], indices, norm)
        current = best_images[indices]
        while len(indices):
            probe_count = min(int(30 * math.sqrt(iteration)), remaining_queries - _STEP_HALVINGS - _BISECTION_STEPS)
            if probe_count < 4:
                break
            origins = clean[indices]
            direction = _estimate_boundary_normal(is_adversarial, current, origins, indices, probe_count)
            direction = direction.sign() if norm == "linf" else normalize_l2(direction)
            step = direction * expand_per_image(GEOMETRIES[norm].compute_norm(current - origins)) / math.sqrt(iteration)
            current = _bisect(
                is_adversarial, _take_step(is_adversarial, current, step, indices), origins, indices, norm
            )
            previous, candidate = (
                NearestImages(images, GEOMETRIES[norm].compute_norm(images - origins))
                for images in (best_images[indices], current)
            )
            best_images[indices] = previous.merge(candidate).images
            remaining_queries -= probe_count + _STEP_HALVINGS + _BISECTION_STEPS
            iteration += 1
            if stop_early:
                is_outside = ~feasible_set[indices].scale(1 / _OVERSHOOT).is_feasible(best_images[indices])
                indices = indices[is_outside]
                current = current[is_outside]
        return clean.lerp(best_images, _OVERSHOOT).clamp(0, 1)

    return attack


def _find_starts(
    model: AttackedModel, is_adversarial: Oracle, clean: Tensor, criterion: Criterion
) -> tuple[Tensor, Tensor]:
    """Return an adversarial start for each image, and the indices of the images that needed and got one."""
    predictions = model.predict(clean)
    starts = clean.clone()
    is_suitable = criterion.is_adversarial(predictions[:, None].expand(-1, len(clean)))  # [candidate, image]
    needs_start = ~criterion.is_adversarial(predictions)
    has_start = needs_start & is_suitable.any(0)
    distances = torch.cdist(clean.flatten(1), clean.flatten(1)).masked_fill(~is_suitable, torch.inf)
    starts[has_start] = clean[distances.argmin(0)[has_start]]
    for attempt in range(_START_ATTEMPTS):
        indices = (needs_start & ~has_start).nonzero().flatten()
        if not len(indices):
            break
        noise = seeds.draw_uniform(clean[indices]) ** (1 + attempt % 4)
        is_success = is_adversarial(noise, indices)
        starts[indices[is_success]] = noise[is_success]
        has_start[indices[is_success]] = True
    return starts, has_start.nonzero().flatten()


def _bisect(is_adversarial: Oracle, adversarial: Tensor, clean: Tensor, indices: Tensor, norm: str) -> Tensor:
    """Return the adversarial point nearest to `clean` on the path from `adversarial` to it."""
    radius = expand_per_image(GEOMETRIES[norm].compute_norm(adversarial - clean))

    def interpolate(fraction: Tensor) -> Tensor:
        if norm == "linf":
            return adversarial.clamp(clean - fraction * radius, clean + fraction * radius)
        return clean.lerp(adversarial, fraction)

    lower = torch.zeros_like(radius)
    upper = torch.ones_like(radius)
    for _ in range(_BISECTION_STEPS):
        middle = (lower + upper) / 2
        is_success = expand_per_image(is_adversarial(interpolate(middle), indices))
        lower = torch.where(is_success, lower, middle)
        upper = torch.where(is_success, middle, upper)
    return interpolate(upper)


def _estimate_boundary_normal(
    is_adversarial: Oracle, images: Tensor, clean: Tensor, indices: Tensor, probe_count: int
) -> Tensor:
    """Return the covariance between random offsets and whether they are adversarial."""
    radius = 0.1 * expand_per_image(GEOMETRIES["l2"].compute_norm(images - clean))
    offset_sum = torch.zeros_like(images)
    signed_offset_sum = torch.zeros_like(images)
    sign_sum = torch.zeros_like(radius)
    for copy_count in map(len, torch.arange(probe_count).split(count_copies_per_call(images))):
        noise = seeds.draw_normal(images, copy_count * len(images), *images.shape[1:])
        queries = (images + radius * normalize_l2(noise).view(copy_count, *images.shape)).clamp(0, 1)
        signs = (
            is_adversarial(queries.flatten(0, 1), indices.repeat(copy_count)).view(copy_count, -1, 1, 1, 1) * 2.0 - 1
        )
        offset_sum += (queries - images).sum(0)
        signed_offset_sum += (signs * (queries - images)).sum(0)
        sign_sum += signs.sum(0)
    return signed_offset_sum - offset_sum * torch.where(sign_sum.abs() == probe_count, 0, sign_sum / probe_count)


def _take_step(is_adversarial: Oracle, images: Tensor, step: Tensor, indices: Tensor) -> Tensor:
    """Halve `step` until its result is adversarial. An image for which none is stays where it is."""
    result = images.clone()
    pending = torch.arange(len(images), device=images.device)
    for halving_count in range(_STEP_HALVINGS):
        candidates = (images[pending] + step[pending] / 2**halving_count).clamp(0, 1)
        is_success = is_adversarial(candidates, indices[pending])
        result[pending[is_success]] = candidates[is_success]
        pending = pending[~is_success]
        if not len(pending):
            break
    return result
