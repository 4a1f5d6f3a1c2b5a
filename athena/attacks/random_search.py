"""Random search from scores alone: Square (Andriushchenko et al. 2020) and Sparse-RS (Croce et al. 2022)."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.scorer import Attack, AttackResult, run_attack
from athena.core import seeds
from athena.core.errors import require_counts
from athena.core.geometry import (
    Geometry,
    L0Geometry,
    L1Geometry,
    L2Geometry,
    LinfGeometry,
    PatchGeometry,
    expand_per_image,
)
from athena.core.threat import FeasibleSet, Threat

PROBE_QUERY_COUNT = 2
"""The queries with which a black-box attack probes the model. They count against its budget."""

_AREA_HALVING_POINTS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)

ScoreFunction = Callable[[Tensor, Criterion], tuple[Tensor, Tensor]]
"""Maps images [N,C,H,W] to values [N] to maximize, and to whether each is a confirmed success [N]."""


class SearchResult(NamedTuple):
    """The best `images` [N,C,H,W] of a search, and their `value` [N]."""

    images: Tensor
    value: Tensor


def square(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    queries: int = 1000,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Redraw a shrinking random part of the perturbation, and keep each change that raises the margin.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        queries: The maximum number of queries for each image, probes included.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid.
    """
    require_counts(minimum=PROBE_QUERY_COUNT + 1, queries=queries)
    attack = build_square_attack(queries - PROBE_QUERY_COUNT)
    return run_attack(model, images, labels, threat, attack, target=target, seed=seed, is_black_box=True)


def build_square_attack(query_count: int) -> Attack:
    """Return `square` as an `Attack` with `query_count` queries for each image."""
    return lambda model, feasible_set, criterion: (
        run_random_search(build_score_function(model), feasible_set, criterion, query_count).images
    )


def build_score_function(model: AttackedModel) -> ScoreFunction:
    """Return the margin of the real output. Against a randomized model, one wrong prediction confirms nothing."""

    def compute_scores(images: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
        predictions, scores = model.query_scores(images)
        is_adversarial = criterion.is_adversarial(predictions)
        is_rejected = (predictions < 0) & ~is_adversarial
        return criterion.compute_margin(scores) - is_rejected.float(), is_adversarial & (not model.is_randomized)

    return compute_scores


def run_random_search(
    compute_scores: ScoreFunction,
    feasible_set: FeasibleSet,
    criterion: Criterion,
    query_count: int,
    start: Tensor | None = None,
) -> SearchResult:
    """Maximize `compute_scores` with `query_count` queries an image. From a `start`, changes are small at once."""
    draw_candidates = _CANDIDATE_FUNCTIONS[type(feasible_set.geometry)]
    images = _draw_start(feasible_set) if start is None else start.clone()
    indices = torch.arange(len(images), device=images.device)
    values, is_finished = compute_scores(images, criterion)
    for query_index in range(1, query_count):
        if is_finished.any():
            indices = indices[~is_finished]
            feasible_set = feasible_set[~is_finished]
            criterion = criterion[~is_finished]
            if not len(indices):
                break
        halving_count = sum(query_index / query_count > point for point in _AREA_HALVING_POINTS)
        area_fraction = 0.8 / 2**halving_count if start is None else 0.02
        current = images[indices]
        candidates = feasible_set.project(draw_candidates(current, feasible_set, area_fraction))
        candidate_values, is_finished = compute_scores(candidates, criterion)
        # Equal values are accepted too, so that the search crosses the plateaus of a vote.
        is_better = is_finished | (candidate_values >= values[indices])
        images[indices] = torch.where(expand_per_image(is_better), candidates, current)
        values[indices] = torch.where(is_better, candidate_values, values[indices])
    return SearchResult(images, values)


def _draw_start(feasible_set: FeasibleSet) -> Tensor:
    clean = feasible_set.clean
    if feasible_set.geometry.is_discrete:
        return feasible_set.get_random_start()
    stripes = _draw_signs(clean, clean.shape[3]).expand_as(clean)
    return feasible_set.project(clean + _rescale(stripes, feasible_set.geometry, feasible_set.radius))


def _draw_signs(images: Tensor, width: int = 1) -> Tensor:
    return seeds.draw_integers(images, 2, *images.shape[:2], 1, width) * 2.0 - 1


def _rescale(perturbation: Tensor, geometry: Geometry, norm: Tensor | float) -> Tensor:
    return perturbation * (norm / expand_per_image(geometry.compute_norm(perturbation)).clamp_min(1e-12))


def _draw_window(images: Tensor, area_fraction: float) -> Tensor:
    """Return [N,1,H,W] weights of one random square for each image, rising towards its center and zero outside."""
    side = max(1, min(round((area_fraction * images.shape[2:].numel()) ** 0.5), *images.shape[2:]))
    ramps = []
    for length in images.shape[2:]:
        first_index = seeds.draw_integers(images, length - side + 1, len(images), 1)
        offsets = torch.arange(length, device=images.device) - first_index
        ramps.append(torch.minimum(offsets + 1, side - offsets).clamp_min(0))
    return torch.minimum(ramps[0][:, None, :, None], ramps[1][:, None, None, :]).float()


def _redraw_signs(images: Tensor, feasible_set: FeasibleSet, area_fraction: float) -> Tensor:
    clean = feasible_set.clean
    is_inside = _draw_window(clean, area_fraction) > 0
    offsets = _draw_signs(clean) * feasible_set.radius
    is_unchanged = (((clean + offsets).clamp(0, 1) - images).abs() * is_inside).flatten(1).amax(1) < 1e-6
    return torch.where(is_inside, clean + torch.where(expand_per_image(is_unchanged), -offsets, offsets), images)


def _move_l2_mass(images: Tensor, feasible_set: FeasibleSet, area_fraction: float) -> Tensor:
    """Clear one window, and spend the freed budget on a bump in another."""
    clean = feasible_set.clean
    geometry = feasible_set.geometry
    perturbation = images - clean
    bump = _draw_window(clean, area_fraction)
    kept = perturbation * ((bump == 0) & (_draw_window(clean, area_fraction) == 0))
    free_norm = (feasible_set.radius.square() - expand_per_image(geometry.compute_norm(kept)).square()).relu().sqrt()
    pattern = _rescale(bump.square() * _draw_signs(clean), geometry, 1)
    pattern = pattern + _rescale(perturbation * (bump > 0), geometry, 0.7)
    return clean + kept + _rescale(pattern, geometry, free_norm)


def _move_l1_mass(images: Tensor, feasible_set: FeasibleSet, area_fraction: float) -> Tensor:
    """Add a bump and scale everything up. The projection then keeps the largest values, as a sparse optimum needs."""
    clean = feasible_set.clean
    bump = _draw_window(clean, area_fraction).square()
    height = 2 * seeds.draw_uniform(feasible_set.radius).square() * feasible_set.radius.clamp_max(1)
    pattern = bump / bump.amax((2, 3), keepdim=True) * _draw_signs(clean) * height
    kept = (images - clean) * (_draw_window(clean, area_fraction) == 0)
    return clean + kept * (1 + seeds.draw_uniform(feasible_set.radius).square()) + 2 * pattern


def _swap_pixels(images: Tensor, feasible_set: FeasibleSet, area_fraction: float) -> Tensor:
    """Restore some perturbed pixels, and set as many others to a random corner of the color cube."""
    clean = feasible_set.clean
    swap_count = (area_fraction * feasible_set.radius).ceil()
    is_perturbed = (images != clean).any(1, keepdim=True)
    priorities = seeds.draw_uniform(clean[:, :1])
    selector = replace(feasible_set, clean=torch.zeros_like(priorities), mask=None)
    is_kept = replace(selector, radius=feasible_set.radius - swap_count).project(priorities * is_perturbed) > 0
    free_count = feasible_set.radius - is_kept.sum((2, 3), keepdim=True)
    is_allowed = ~is_kept if feasible_set.mask is None else ~is_kept & feasible_set.mask.any(1, keepdim=True)
    is_added = replace(selector, radius=free_count).project(seeds.draw_uniform(priorities) * is_allowed) > 0
    corners = (seeds.draw_uniform(clean) > 0.5).float()
    corners = torch.where((corners == clean).all(1, keepdim=True), 1 - corners, corners)
    return torch.where(is_added, corners, torch.where(is_kept, images, clean))


def _redraw_patch(images: Tensor, feasible_set: FeasibleSet, area_fraction: float) -> Tensor:
    """Fill a square inside the patch with a corner color or, in a fifth of the draws, start a new patch elsewhere."""
    clean = feasible_set.clean
    color = (_draw_signs(clean) + 1) / 2
    is_patch = (images != clean).any(1, keepdim=True)
    center = (seeds.draw_uniform(clean[:, :1]) * is_patch).flatten(1).argmax(1).view(-1, 1, 1, 1)
    half_side = (area_fraction**0.5 * feasible_set.radius / 2).floor()
    row_distances = (torch.arange(clean.shape[2], device=clean.device)[:, None] - center // clean.shape[3]).abs()
    column_distances = (torch.arange(clean.shape[3], device=clean.device) - center % clean.shape[3]).abs()
    recolored = torch.where(row_distances.maximum(column_distances) <= half_side, color, images)
    relocated = torch.where(PatchGeometry().draw_mask(clean, feasible_set.radius), color, clean)
    return torch.where(seeds.draw_uniform(feasible_set.radius) < 0.2, relocated, recolored)


_CANDIDATE_FUNCTIONS: dict[type, Callable[[Tensor, FeasibleSet, float], Tensor]] = {
    LinfGeometry: _redraw_signs,
    L2Geometry: _move_l2_mass,
    L1Geometry: _move_l1_mass,
    L0Geometry: _swap_pixels,
    PatchGeometry: _redraw_patch,
}
