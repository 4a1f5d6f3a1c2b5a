"""The path-finding attack on decision trees (Tramer et al. 2016)."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from athena.audits.model_extraction.feature_grid import Box, FeatureGrid, Moves, Point, Response
from athena.audits.model_extraction.oracle import ExtractedModel, Feature, Oracle, as_features
from athena.core.errors import require_counts

_PROBE_COUNT = 10


def extract_tree(
    predict_proba: Any, features: Sequence[Feature], *, precision: float = 1e-3, leaves: int = 2000, seed: int = 0
) -> ExtractedModel:
    """Extract a decision tree, identifying each leaf by its probabilities.

    From a point in no known leaf, the attack finds how far each feature can move without changing the response. The
    result is exact to within `precision` if no two leaves have equal probabilities. Probes separate most others.

    Args:
        predict_proba: A fitted classifier, or a function from rows [N,d] to probabilities.
        features: The domain of each feature.
        precision: The tolerance to which bisection locates the thresholds.
        leaves: The maximum number of leaves to search for.
        seed: The seed of the probes.

    Returns:
        A model whose parameter "leaves" is the number of leaves found.

    Raises:
        AthenaError: If an argument is invalid.
    """
    require_counts(leaves=leaves)
    grid = FeatureGrid(Oracle(predict_proba), as_features(features), precision)
    unexplored_boxes = [grid.domain]
    known_leaves: list[tuple[Box, Response]] = []
    thresholds: list[set[int]] = [set() for _ in grid.domain]
    generator = random.Random(seed)
    while unexplored_boxes and len(known_leaves) < leaves:
        point = tuple(span[len(span) // 2] if isinstance(span, range) else min(span) for span in unexplored_boxes[-1])
        leaf = _shrink_leaf(grid, point, _find_leaf(grid, point, thresholds), thresholds, generator)
        known_leaves.append((leaf, grid.query_point(point)))
        unexplored_boxes = [remainder for box in unexplored_boxes for remainder in _subtract_box(box, leaf)]

    def compute_logits(rows: Tensor) -> Tensor:
        columns = grid.find_nearest_points(rows).T
        logits = rows.new_zeros(len(rows), len(known_leaves[0][1]))
        for box, response in reversed(known_leaves):
            is_in_span = [
                (column >= span.start) & (column < span.stop)
                if isinstance(span, range)
                else torch.isin(column, torch.tensor(list(span)))
                for column, span in zip(columns, box, strict=True)
            ]
            logits[torch.stack(is_in_span).all(0)] = rows.new_tensor(response).log()
        return logits

    return grid.oracle.build_extracted_model(compute_logits, leaves=len(known_leaves))


def _get_extreme_coordinates(span: range | frozenset[int]) -> Sequence[int]:
    """Return both ends of a numeric `span`, or all categories of a categorical one."""
    return (span[0], span[-1]) if isinstance(span, range) else sorted(span)


def _find_leaf(grid: FeatureGrid, point: Point, thresholds: list[set[int]]) -> Box:
    """Return the box around `point` with its response, and add the box's edges to `thresholds`."""

    def find_exiting_moves(moves: Moves) -> set[tuple[int, int]]:
        # A leaf is a box, so one query tests many moves: if the response is unchanged, each stays in the leaf.
        if grid.is_response_unchanged(point, moves):
            return set()
        middle = len(moves) // 2
        return find_exiting_moves(moves[:middle]) | find_exiting_moves(moves[middle:]) if middle else set(moves)

    moves_by_axis = [
        [(axis, coordinate) for coordinate in _get_extreme_coordinates(span) if coordinate != point[axis]]
        for axis, span in enumerate(grid.domain)
    ]
    exiting_moves: set[tuple[int, int]] = set()
    for joint_moves in zip_longest(*moves_by_axis):
        exiting_moves |= find_exiting_moves(list(filter(None, joint_moves)))
    box: list[range | frozenset[int]] = []
    for axis, span in enumerate(grid.domain):
        if isinstance(span, frozenset):
            box.append(frozenset(coordinate for coordinate in span if (axis, coordinate) not in exiting_moves))
            continue
        low, high = (
            _find_edge(grid, point, axis, end, thresholds[axis]) if (axis, end) in exiting_moves else end
            for end in (span[0], span[-1])
        )
        thresholds[axis] |= {low - 1, low, high, high + 1}
        box.append(range(low, high + 1))
    return tuple(box)


def _shrink_leaf(
    grid: FeatureGrid, point: Point, box: Box, thresholds: list[set[int]], generator: random.Random
) -> Box:
    """Shrink `box` until random corners have the response of `point`.

    A box is too large if a move ended in another leaf with the same probabilities.
    """
    response = grid.query_point(point)
    remaining_probes = _PROBE_COUNT
    while remaining_probes:
        probe = tuple(generator.choice(_get_extreme_coordinates(span)) for span in box)
        if grid.query_point(probe) == response:
            remaining_probes -= 1
            continue
        # The path changes one feature at a time from the point to the probe, so some step changes the response.
        path = [(*probe[:axis], *point[axis:]) for axis in range(len(point) + 1)]
        axis = bisect_left(path, True, key=lambda waypoint: grid.query_point(waypoint) != response) - 1
        span = box[axis]
        if isinstance(span, frozenset):
            span -= {probe[axis]}
        else:
            edge = _find_edge(grid, path[axis], axis, probe[axis], thresholds[axis])
            span = range(span.start, edge + 1) if probe[axis] > edge else range(edge, span.stop)
        box = (*box[:axis], span, *box[axis + 1 :])
        remaining_probes = 2 * _PROBE_COUNT
    return box


def _find_edge(grid: FeatureGrid, point: Point, axis: int, outside: int, known_thresholds: set[int]) -> int:
    """Return the last coordinate on `axis`, from `point` toward `outside`, that has the response of `point`.

    The bisection tries `known_thresholds` first, since leaves share most of them.
    """
    inside = point[axis]
    while abs(outside - inside) > 1:
        candidates = sorted(value for value in known_thresholds if min(inside, outside) < value < max(inside, outside))
        middle = candidates[len(candidates) // 2] if candidates else (inside + outside) // 2
        if grid.is_response_unchanged(point, [(axis, middle)]):
            inside = middle
        else:
            outside = middle
    return inside


def _subtract_box(box: Box, removed_box: Box) -> list[Box]:
    """Return disjoint boxes that cover the points of `box` outside `removed_box`."""
    splits = [_split_span(span, removed_span) for span, removed_span in zip(box, removed_box, strict=True)]
    intersection = tuple(overlap for overlap, _ in splits)
    if not all(intersection):
        return [box]
    return [
        (*intersection[:axis], remainder, *box[axis + 1 :])
        for axis, (_, remainders) in enumerate(splits)
        for remainder in remainders
        if remainder
    ]


def _split_span(span: Any, other_span: Any) -> tuple[Any, list[Any]]:
    """Return the overlap of `span` with `other_span`, and the remaining parts of `span`."""
    if isinstance(span, frozenset):
        return span & other_span, [span - other_span]
    overlap = range(max(span.start, other_span.start), min(span.stop, other_span.stop))
    return overlap, [range(span.start, overlap.start), range(overlap.stop, span.stop)]
