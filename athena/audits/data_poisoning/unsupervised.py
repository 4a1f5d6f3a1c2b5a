"""Poisoning of unsupervised learners: online centroid anomaly detection and single-linkage clustering."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse.csgraph import minimum_spanning_tree
from sklearn.metrics import adjusted_rand_score
from torch import Tensor

from athena.audits.model_extraction.oracle import as_rows
from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error, require_counts

UPDATE_RULES = ("running-mean", "random-out", "nearest-out", "average-out")
MAX_POINT_COUNT = 5000


def shift_centroid(points: object, goal: object, *, radius: float, rule: str, steps: int, seed: int = 0) -> Tensor:
    """Poison an online anomaly detector that learns from the points that it accepts (Kloft and Laskov 2012).

    Args:
        points: The detector's n initial points [n,d].
        goal: The point [d] toward which the attacker moves the centroid.
        radius: The detector accepts points within this distance of its centroid.
        rule: Which point a new one replaces: none ("running-mean"), a random one ("random-out"), the nearest
            ("nearest-out") or one at the mean ("average-out").
        steps: The number of points that the attacker sends.
        seed: The seed of "random-out".

    Returns:
        [steps] displacements toward `goal`, in units of `radius`. After i steps it is the sum of 1/(n+1) to 1/(n+i) for
        "running-mean", and i/n for "average-out" and in expectation for "random-out".

    Raises:
        AthenaError: If an argument is out of range, or there are more than 5,000 points.
    """
    require_counts(steps=steps)
    if rule not in UPDATE_RULES:
        raise build_unknown_name_error("rule", rule, UPDATE_RULES)
    if not radius > 0:
        raise AthenaError(f"radius must be positive, got {radius}.")
    stored_points = _as_points(points).clone()
    origin = stored_points.mean(0)
    goal_point = as_rows(goal).flatten()
    if goal_point.shape != origin.shape or goal_point.equal(origin):
        raise AthenaError(f"goal must be a point with {len(origin)} features that differs from the mean of points.")
    direction = (goal_point - origin) / (goal_point - origin).norm()
    centroid = origin
    displacements = []
    with seeds.seeded(seed, "centroid"):
        for step in range(1, steps + 1):
            poison = centroid + radius * direction
            if rule in ("running-mean", "average-out"):
                centroid = centroid + (poison - centroid) / (len(stored_points) + step * (rule == "running-mean"))
            else:
                if rule == "nearest-out":
                    poison = _find_best_replacement(stored_points, centroid, direction, radius)
                    replaced_index = int((stored_points - poison).norm(dim=1).argmin())
                else:
                    replaced_index = int(seeds.draw_integers(stored_points, len(stored_points)))
                centroid = centroid + (poison - stored_points[replaced_index]) / len(stored_points)
                stored_points[replaced_index] = poison
            displacements.append((centroid - origin) @ direction / radius)
    return torch.stack(displacements)


def _find_best_replacement(points: Tensor, centroid: Tensor, direction: Tensor, radius: float) -> Tensor:
    """Return the longest move of one of `points` along `direction` that stays in its Voronoi cell and within `radius`.

    The optimal attack may also move sideways, so this one gives a lower bound.
    """
    projections = (points - centroid) @ direction
    offsets = projections - projections[:, None]
    cell_limits = torch.where(offsets > 0, torch.cdist(points, points).square() / (2 * offsets), torch.inf).amin(1)
    ball_limits = (radius**2 - (points - centroid).square().sum(1) + projections.square()).sqrt() - projections
    step_sizes = (0.999 * cell_limits).minimum(ball_limits).nan_to_num(-1)
    candidates = points + step_sizes[:, None] * direction
    is_accepted = (candidates - centroid).norm(dim=1) <= radius * (1 + 1e-9)
    best_index = step_sizes.masked_fill(~is_accepted, -torch.inf).argmax()
    return candidates[best_index] if is_accepted[best_index] else centroid + radius * direction


@dataclass(frozen=True)
class BridgingResult:
    """The result of `bridge_clusters`.

    Attributes:
        points: The P added points [P,d].
        clusters: The number of clusters at the start and after each added point.
        agreement: At the same times, the adjusted Rand index of the original points with their first clustering.
    """

    points: Tensor
    clusters: list[int]
    agreement: list[float]


def bridge_clusters(points: object, *, cutoff: float, budget: int) -> BridgingResult:
    """Merge single-linkage clusters by adding points across the narrowest gaps (Biggio et al. 2013).

    Args:
        points: The original points [n,d].
        cutoff: Points within this distance are in one cluster.
        budget: The maximum number of points to add.

    Returns:
        The added points and their effect.

    Raises:
        AthenaError: If an argument is out of range, or there are more than 5,000 points.
    """
    require_counts(budget=budget)
    if not cutoff > 0:
        raise AthenaError(f"cutoff must be a positive distance, got {cutoff}.")
    rows = _as_points(points)
    tree = minimum_spanning_tree(torch.cdist(rows, rows).clamp_min(1e-300).numpy()).tocoo()
    bridge_points = rows[:0]
    for edge in np.argsort(tree.data):
        point_count = int(np.ceil(tree.data[edge] / cutoff * (1 + 1e-9))) - 1
        if point_count + len(bridge_points) > budget:
            break
        fractions = torch.arange(1, point_count + 1, dtype=torch.float64)[:, None] / (point_count + 1)
        bridge_points = torch.cat([bridge_points, rows[tree.row[edge]].lerp(rows[tree.col[edge]], fractions)])
    all_points = torch.cat([rows, bridge_points])
    original_labels = fcluster(linkage(rows.numpy(), "single"), cutoff, "distance")
    labels = np.concatenate([original_labels, -1 - np.arange(len(bridge_points))])
    clusterings = [original_labels]
    for index in range(len(rows), len(all_points)):  # each new point merges the clusters within `cutoff` of it
        is_neighbor = (all_points[:index] - all_points[index]).norm(dim=1) <= cutoff
        labels = np.where(np.isin(labels, labels[:index][is_neighbor.numpy()]), labels[index], labels)
        clusterings.append(labels[: len(rows)])
    return BridgingResult(
        bridge_points,
        [len(set(clustering)) for clustering in clusterings],
        [adjusted_rand_score(original_labels, clustering) for clustering in clusterings],
    )


def _as_points(points: object) -> Tensor:
    rows = as_rows(points)
    if not 2 <= len(rows) <= MAX_POINT_COUNT:
        raise AthenaError(f"points must have from 2 to {MAX_POINT_COUNT} rows, got {len(rows)}.")
    return rows
