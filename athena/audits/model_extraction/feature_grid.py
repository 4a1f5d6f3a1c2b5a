"""A discretized feature space, and the extraction of linear models behind bin and one-hot encoders."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from athena.audits.model_extraction.oracle import ExtractedModel, Feature, Oracle, as_features
from athena.core.errors import AthenaError

Point = tuple[int, ...]
"""Grid coordinates: for each feature, the index of its step or category."""
Box = tuple[range | frozenset[int], ...]
"""A set of points: for each feature, a range of steps or a set of categories."""
Moves = Sequence[tuple[int, int]]
"""Changes to a point, as pairs of an axis and its new coordinate."""
Response = tuple[float, ...]
"""The probabilities at a point."""


class FeatureGrid:
    """A feature space as a grid, with a cache of the victim's responses.

    Args:
        oracle: The victim.
        features: The domain of each feature.
        precision: The step size of numeric features.

    Raises:
        AthenaError: If `precision` is not positive.
    """

    def __init__(self, oracle: Oracle, features: list[Feature], precision: float) -> None:
        if not precision > 0:
            raise AthenaError(f"precision must be a positive step size, got {precision}.")
        self.oracle = oracle
        self.features = features
        self.precision = precision
        self.domain: Box = tuple(
            range(round((feature[1] - feature[0]) / precision) + 1)
            if isinstance(feature, tuple)
            else frozenset(range(len(feature)))
            for feature in features
        )
        self._responses: dict[Point, Response] = {}

    def get_feature_value(self, axis: int, coordinate: int) -> float:
        """Return the value of feature number `axis` at `coordinate`."""
        feature = self.features[axis]
        return feature[0] + coordinate * self.precision if isinstance(feature, tuple) else feature[coordinate]

    def query_point(self, point: Point, moves: Moves = ()) -> Response:
        """Return the response at `point` after `moves`. The victim is queried once for each point."""
        new_coordinates = dict(moves)
        point = tuple(new_coordinates.get(axis, coordinate) for axis, coordinate in enumerate(point))
        if point not in self._responses:
            row = [self.get_feature_value(axis, coordinate) for axis, coordinate in enumerate(point)]
            probabilities = self.oracle(torch.tensor([row], dtype=torch.float64))[0]
            self._responses[point] = tuple(probabilities.round(decimals=12).tolist())
        return self._responses[point]

    def is_response_unchanged(self, point: Point, moves: Moves) -> bool:
        """Return whether the response at `point` is the same after `moves`."""
        return self.query_point(point, moves) == self.query_point(point)

    def find_nearest_points(self, rows: Tensor) -> Tensor:
        """Return the grid coordinates [N,d] nearest to `rows` [N,d]."""
        columns = [
            ((column - feature[0]) / self.precision).round().clamp(0, len(span) - 1).long()
            if isinstance(feature, tuple)
            else (column[:, None] - column.new_tensor(feature)).abs().argmin(1)
            for column, feature, span in zip(rows.T, self.features, self.domain, strict=True)
        ]
        return torch.stack(columns, 1)


def extract_encoded(predict_proba: Any, features: Sequence[Feature], *, precision: float = 1e-3) -> ExtractedModel:
    """Extract a logistic regression on one-hot categories and binned numbers (Tramer et al. 2016).

    Args:
        predict_proba: A fitted classifier, or a function from rows [N,d] to probabilities.
        features: The domain of each feature.
        precision: The tolerance to which bisection locates the bin edges.

    Returns:
        A model whose parameter "edges" maps the index of each numeric feature to its inner bin edges.

    Raises:
        AthenaError: If an argument is invalid.
    """
    grid = FeatureGrid(Oracle(predict_proba), as_features(features), precision)
    origin: Point = (0,) * len(grid.domain)

    def query_logits(axis: int, coordinate: int) -> Tensor:
        probabilities = torch.tensor(grid.query_point(origin, [(axis, coordinate)]), dtype=torch.float64)
        return probabilities.clamp_min(1e-15).log()

    def find_edges(axis: int, low: int, high: int) -> list[int]:
        if grid.query_point(origin, [(axis, low)]) == grid.query_point(origin, [(axis, high)]):
            return []
        if high == low + 1:
            return [high]
        middle = (low + high) // 2
        return find_edges(axis, low, middle) + find_edges(axis, middle, high)

    bin_starts = [
        [0, *find_edges(axis, 0, len(span) - 1)] if isinstance(span, range) else sorted(span)
        for axis, span in enumerate(grid.domain)
    ]
    origin_logits = query_logits(0, 0)
    # Each feature adds its own term to the logits.
    bin_terms = [
        torch.stack([query_logits(axis, start) for start in starts]) - origin_logits
        for axis, starts in enumerate(bin_starts)
    ]

    def compute_logits(rows: Tensor) -> Tensor:
        columns = grid.find_nearest_points(rows).T.contiguous()
        return origin_logits + sum(
            terms[torch.bucketize(column, torch.tensor(starts), right=True) - 1]
            for column, starts, terms in zip(columns, bin_starts, bin_terms, strict=True)
        )

    edges = {
        axis: [grid.get_feature_value(axis, start) for start in bin_starts[axis][1:]]
        for axis, span in enumerate(grid.domain)
        if isinstance(span, range)
    }
    return grid.oracle.build_extracted_model(compute_logits, edges=edges)
