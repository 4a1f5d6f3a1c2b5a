"""Equation-solving attacks: recovering a model's parameters from its probabilities (Tramer et al. 2016)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from athena.audits.model_extraction.oracle import ExtractedModel, Feature, Oracle, as_features, sample_uniform_rows
from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error, require_counts
from athena.core.optimization import minimize_lbfgs

_MAX_STEP_REDUCTIONS = 8
_MAX_KERNEL_RESTARTS = 8
_EXACT_FIT_LOSS = 1e-10
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "logistic": torch.sigmoid,
}


@dataclass(frozen=True)
class _QuerySample:
    """Uniform query `rows` [N,d], the victim's `probabilities` [N,K], and each feature's `mean` and `std` [d]."""

    rows: Tensor
    probabilities: Tensor
    mean: Tensor
    std: Tensor

    def standardize(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.std


def extract_linear(
    predict_proba: Any,
    n_features: int | Sequence[Feature],
    *,
    kind: Literal["softmax", "one-vs-rest"] = "softmax",
    queries: int | None = None,
    seed: int = 0,
) -> ExtractedModel:
    """Extract a logistic regression.

    Args:
        predict_proba: A fitted classifier, or a function from rows [N,d] to probabilities.
        n_features: The number of features, or the domain of each.
        kind: "softmax" for a binary or multinomial model, or "one-vs-rest".
        queries: If given, or for "one-vs-rest", the model is fitted to random queries, which tolerates rounded
            responses. Otherwise it is solved from d+1 queries, and one more for each saturated response.
        seed: The seed of the random queries.

    Returns:
        A model with the parameters "weights" [K,d] and "bias" [K], up to a shift that changes no probability.

    Raises:
        AthenaError: If an argument is invalid, or a probability is exactly 0 and `queries` is not given.
    """
    if kind not in ("softmax", "one-vs-rest"):
        raise build_unknown_name_error("kind", kind, ("softmax", "one-vs-rest"))
    oracle = Oracle(predict_proba)
    features = as_features(n_features)
    if kind == "softmax" and queries is None:
        return _solve_softmax_regression(oracle, features)
    with seeds.seeded(seed, "extraction"):
        sample = _query_uniformly(oracle, features, 4 * (len(features) + 1) if queries is None else queries)
    weights = sample.rows.new_zeros(len(features), sample.probabilities.shape[1])
    bias = torch.zeros_like(weights[0])

    def compute_logits(rows: Tensor) -> Tensor:
        logits = sample.standardize(rows) @ weights + bias
        return logits if kind == "softmax" else functional.logsigmoid(logits)

    _fit_parameters(compute_logits, [weights, bias], sample, 2000)
    unscaled_weights = weights.T / sample.std
    unscaled_bias = bias - unscaled_weights @ sample.mean
    return oracle.build_extracted_model(compute_logits, weights=unscaled_weights, bias=unscaled_bias)


def _solve_softmax_regression(oracle: Oracle, features: list[Feature]) -> ExtractedModel:
    """Solve for the log-odds, which are linear, from the center of the domain and one step along each axis."""
    low, high = torch.tensor([[min(feature), max(feature)] for feature in features], dtype=torch.float64).T
    center = (low + high) / 2
    step_sizes = torch.where(high > low, (high - low) / 2, 1)
    center_probabilities = oracle(center[None])[0]
    step_probabilities = oracle(center + step_sizes.diag())
    # A binary model may compute one probability as 1 minus the other, which loses precision near 0.
    min_probability = min(1e-9 if len(center_probabilities) == 2 else 1e-30, float(center_probabilities.min()) / 100)
    for _ in range(_MAX_STEP_REDUCTIONS):
        is_saturated = (step_probabilities <= min_probability).any(1)
        if center_probabilities.min() <= 0 or not is_saturated.any():
            break
        step_sizes[is_saturated] /= 8
        step_probabilities[is_saturated] = oracle(center + step_sizes.diag()[is_saturated])
    if center_probabilities.min() <= 0 or step_probabilities.min() <= 0:
        raise AthenaError(
            "The model returns probabilities of exactly 0. Pass the features' ranges, or queries= to fit it."
        )
    center_logits = center_probabilities.log()
    differences = step_probabilities.log() - center_logits
    weights = ((differences - differences.mean(1, keepdim=True)) / step_sizes[:, None]).T
    bias = center_logits - center_logits.mean() - weights @ center
    return oracle.build_extracted_model(lambda rows: rows @ weights.T + bias, weights=weights, bias=bias)


def extract_mlp(
    predict_proba: Any,
    n_features: int | Sequence[Feature],
    *,
    hidden: int,
    activation: str = "tanh",
    queries: int | None = None,
    seed: int = 0,
) -> ExtractedModel:
    """Extract a multilayer perceptron with one hidden layer.

    Args:
        predict_proba: A fitted classifier, or a function from rows [N,d] to probabilities.
        n_features: The number of features, or the domain of each.
        hidden: The victim's number of hidden units. The extracted model has twice as many, since a fit with the exact
            number usually ends in a local minimum.
        activation: "tanh", "relu" or "logistic".
        queries: The number of random queries. The default is five for each parameter of a ten-class model.
        seed: The seed of the queries and the initialization.

    Returns:
        The extracted model.

    Raises:
        AthenaError: If an argument is invalid.
    """
    require_counts(hidden=hidden)
    if activation not in _ACTIVATIONS:
        raise build_unknown_name_error("activation", activation, _ACTIVATIONS)
    oracle = Oracle(predict_proba)
    features = as_features(n_features)
    with seeds.seeded(seed, "extraction"):
        sample = _query_uniformly(oracle, features, queries or 5 * (len(features) + 11) * hidden)
        class_count = sample.probabilities.shape[1]
        shapes = (len(features), 2 * hidden), (1, 2 * hidden), (2 * hidden, class_count), (1, class_count)
        parameters = [seeds.draw_normal(sample.rows, *shape).double() * 0.3 / max(shape) ** 0.5 for shape in shapes]
    hidden_weights, hidden_bias, output_weights, output_bias = parameters

    def compute_logits(rows: Tensor) -> Tensor:
        activations = _ACTIVATIONS[activation](sample.standardize(rows) @ hidden_weights + hidden_bias)
        return activations @ output_weights + output_bias

    _fit_parameters(compute_logits, parameters, sample, 4000)
    return oracle.build_extracted_model(compute_logits)


def extract_kernel(
    predict_proba: Any,
    n_features: int | Sequence[Feature],
    *,
    representers: int,
    gamma: float,
    queries: int | None = None,
    seed: int = 0,
) -> ExtractedModel:
    """Extract a kernel logistic regression with the RBF kernel.

    Args:
        predict_proba: A fitted classifier, or a function from rows [N,d] to probabilities.
        n_features: The number of features, or the domain of each.
        representers: The victim's number of representers.
        gamma: The kernel is exp(-gamma * squared distance).
        queries: The number of random queries. The default is five for each parameter of a ten-class model.
        seed: The seed of the queries and the initialization.

    Returns:
        A model whose parameter "representers" [representers, d] holds the victim's training points.

    Raises:
        AthenaError: If an argument is invalid.
    """
    require_counts(representers=representers)
    oracle = Oracle(predict_proba)
    features = as_features(n_features)
    with seeds.seeded(seed, "extraction"):
        sample = _query_uniformly(oracle, features, queries or 5 * (len(features) + 11) * representers)
        fits = []
        for _ in range(_MAX_KERNEL_RESTARTS):  # a single fit often ends in a local minimum
            points = sample.mean.lerp(sample_uniform_rows(features, representers), 0.5)
            weights = 0.1 * seeds.draw_normal(points, representers, sample.probabilities.shape[1]).double()
            parameters = [points, weights, torch.zeros_like(weights[0])]
            compute_logits = partial(_compute_kernel_logits, gamma, *parameters)
            loss = _fit_parameters(compute_logits, parameters, sample, 4000)
            fits.append((loss, oracle.build_extracted_model(compute_logits, representers=points)))
            if loss < _EXACT_FIT_LOSS:
                break
    return min(fits, key=itemgetter(0))[1]


def _compute_kernel_logits(gamma: float, points: Tensor, weights: Tensor, bias: Tensor, rows: Tensor) -> Tensor:
    squared_distances = rows.square().sum(1, keepdim=True) - 2 * rows @ points.T + points.square().sum(1)
    return (-gamma * squared_distances).exp() @ weights + bias


def _query_uniformly(oracle: Oracle, features: list[Feature], query_count: int) -> _QuerySample:
    require_counts(minimum=2, queries=query_count)
    rows = sample_uniform_rows(features, query_count)
    return _QuerySample(rows, oracle(rows), rows.mean(0), rows.std(0).clamp_min(1e-12))


def _fit_parameters(
    compute_logits: Callable[[Tensor], Tensor], parameters: list[Tensor], sample: _QuerySample, max_steps: int
) -> float:
    """Fit `parameters` in place, and return the loss: on the log-odds if none is infinite, or else cross-entropy."""
    has_log_odds = bool((sample.probabilities > 0).all())

    def compute_loss() -> Tensor:
        logits = compute_logits(sample.rows)
        if has_log_odds:
            return (logits - sample.probabilities.log()).var(1).mean()
        penalty = 1e-6 * sum(parameter.square().sum() for parameter in parameters)
        return functional.cross_entropy(logits, sample.probabilities) + penalty

    minimize_lbfgs(compute_loss, parameters, max_steps, tolerance=1e-12)
    return float(compute_loss())
