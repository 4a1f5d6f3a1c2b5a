"""Extraction attacks that use only the predicted labels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from sklearn.base import clone
from torch import Tensor

from athena.audits.model_extraction.oracle import ExtractedModel, Feature, Oracle, as_features, sample_uniform_rows
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts

_MAX_EXTRA_QUERIES = 2000
_ENDPOINT_CANDIDATE_COUNT = 20


class _LabeledRows(NamedTuple):
    rows: Tensor
    labels: Tensor
    class_count: int


def extract_boundary(
    model: Any, n_features: int | Sequence[Feature], *, bisection_steps: int = 24, seed: int = 0
) -> ExtractedModel:
    """Extract a binary linear classifier as the hyperplane through d+2 boundary points (after Lowd and Meek 2005).

    Args:
        model: A fitted classifier, or a function from rows [N,d] to probabilities, which may be 0 or 1.
        n_features: The number of features, or the domain of each.
        bisection_steps: The number of queries that locate each boundary point.
        seed: The seed of the initial queries.

    Returns:
        A model with the parameters "weights" [2,d] and "bias" [2], up to scale.

    Raises:
        AthenaError: If the model is not binary, or predicts one class throughout the domain.
    """
    require_counts(bisection_steps=bisection_steps)
    oracle = Oracle(model)
    features = as_features(n_features)
    with seeds.seeded(seed, "extraction"):
        rows, labels, class_count = _query_until_labels_differ(oracle, features, 2 * len(features) + 4)
    if class_count != 2:
        raise AthenaError(f"extract_boundary needs two classes, got {class_count}. Use extract_by_retraining.")
    negatives, positives = (
        class_rows[torch.arange(len(features) + 2) % len(class_rows)]
        for class_rows in (rows[labels == 0], rows[labels == 1])
    )
    boundary_points = _bisect_segments(
        lambda points: oracle(points).argmax(1), 0, negatives, positives, bisection_steps
    )
    mean = boundary_points.mean(0)
    std = rows.std(0).clamp_min(1e-12)
    normal = torch.linalg.svd((boundary_points - mean) / std).Vh[-1] / std
    normal = normal * ((positives - negatives) @ normal).mean().sign()
    weights = torch.stack([-normal, normal])
    return oracle.build_extracted_model(
        lambda points: (points - mean) @ weights.T, weights=weights, bias=-weights @ mean
    )


def extract_by_retraining(
    model: Any, n_features: int | Sequence[Feature], estimator: Any, *, queries: int, rounds: int = 10, seed: int = 0
) -> ExtractedModel:
    """Extract any classifier by adaptive retraining (Tramer et al. 2016).

    Each round queries points on the decision boundary of the current substitute.

    Args:
        model: A fitted classifier, or a function from rows [N,d] to probabilities, which may be 0 or 1.
        n_features: The number of features, or the domain of each.
        estimator: The scikit-learn estimator, such as an SVM, of which a clone is fitted.
        queries: The query budget.
        rounds: The number of rounds among which the budget is divided.
        seed: The seed of the queries.

    Returns:
        A model whose parameter "estimator" is the fitted clone.

    Raises:
        AthenaError: If `queries` is less than twice `rounds`, or the model predicts one class throughout the domain.
    """
    require_counts(rounds=rounds)
    require_counts(minimum=2 * rounds, queries=queries)
    oracle = Oracle(model)
    features = as_features(n_features)
    substitute = clone(estimator)
    predict = partial(_predict_with_estimator, substitute)
    with seeds.seeded(seed, "extraction"):
        rows, labels, class_count = _query_until_labels_differ(oracle, features, queries // rounds)
        for remaining_rounds in range(rounds - 1, 0, -1):
            query_count = (queries - oracle.counter.spent) // remaining_rounds
            if query_count < 1:
                continue
            substitute.fit(rows.numpy(), labels.numpy())
            new_rows = _sample_boundary_points(predict, features, rows, query_count)
            rows = torch.cat([rows, new_rows])
            labels = torch.cat([labels, oracle(new_rows).argmax(1)])
        substitute.fit(rows.numpy(), labels.numpy())
    return oracle.build_extracted_model(
        lambda points: torch.nn.functional.one_hot(predict(points), class_count).double().log(), estimator=substitute
    )


def _predict_with_estimator(estimator: Any, rows: Tensor) -> Tensor:
    return torch.from_numpy(estimator.predict(rows.numpy()))


def _sample_boundary_points(
    predict: Callable[[Tensor], Tensor], features: list[Feature], known_rows: Tensor, point_count: int
) -> Tensor:
    """Return points near the boundary of `predict`, between uniform points and `known_rows` of another class."""
    starts = sample_uniform_rows(features, point_count)
    candidates = known_rows[seeds.draw_integers(known_rows, len(known_rows), _ENDPOINT_CANDIDATE_COUNT, point_count)]
    start_labels = predict(starts)
    end_indices = (predict(candidates.flatten(0, 1)).view(-1, point_count) != start_labels).byte().argmax(0)
    points = _bisect_segments(predict, start_labels, starts, candidates[end_indices, range(point_count)], 5)
    points[::3] = starts[::3]  # uniform points discover regions that the substitute lacks
    return points


def _query_until_labels_differ(oracle: Oracle, features: list[Feature], min_row_count: int) -> _LabeledRows:
    """Query at least `min_row_count` uniform rows, and more until two of them have different labels."""
    rows = sample_uniform_rows(features, min_row_count)
    probabilities = oracle(rows)
    while len(probabilities.argmax(1).unique()) < 2:
        if len(rows) > min_row_count + _MAX_EXTRA_QUERIES:
            raise AthenaError(f"The model gave one label to {len(rows)} uniform inputs. Check the features' ranges.")
        extra_rows = sample_uniform_rows(features, 10)
        rows = torch.cat([rows, extra_rows])
        probabilities = torch.cat([probabilities, oracle(extra_rows)])
    return _LabeledRows(rows, probabilities.argmax(1), probabilities.shape[1])


def _bisect_segments(
    predict: Callable[[Tensor], Tensor], start_labels: Tensor | int, starts: Tensor, ends: Tensor, step_count: int
) -> Tensor:
    """Return a point between each of `starts` and `ends` [N,d] at which `predict` stops returning `start_labels`."""
    for _ in range(step_count):
        midpoints = (starts + ends) / 2
        has_start_label = (predict(midpoints) == start_labels)[:, None]
        starts = torch.where(has_start_label, midpoints, starts)
        ends = torch.where(has_start_label, ends, midpoints)
    return (starts + ends) / 2
