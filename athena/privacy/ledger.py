"""Noisy aggregation of votes, charged to a privacy budget that is fixed in advance.

The budget is kept in zero-concentrated differential privacy (Bun and Steinke 2016), and each query is charged its
worst-case cost. So the budget may be spent adaptively, and its epsilon is safe to publish. The smaller data-dependent
cost (Papernot et al. 2017, 2018) is tracked separately, and is not safe to publish.
"""

import math

import numpy as np
from scipy import special

from athena.core.errors import AthenaError
from athena.zoo.secure_noise import Float64Array, add_gaussian_noise, add_laplace_noise

RENYI_ORDERS = 1 + np.logspace(-1.5, 3, 400)


class BudgetSpent(AthenaError):
    """The query would exceed the ledger's budget. No noise was drawn, and nothing was revealed."""


class Ledger:
    """A privacy budget, with the aggregators that spend it.

    Each aggregator takes the vote counts [K] for one image. One private sample may move one vote to another class.

    Args:
        epsilon: The total epsilon, positive.
        delta: The total delta, in (0, 1).

    Attributes:
        budget: The total rho of zero-concentrated differential privacy that (`epsilon`, `delta`) allows.
        spent: The rho that the queries so far have cost.

    Raises:
        AthenaError: If `epsilon` or `delta` is out of range.
    """

    def __init__(self, epsilon: float, delta: float) -> None:
        _require_positive("epsilon", epsilon)
        if not 0 < delta < 1:
            raise AthenaError(f"delta must be in (0, 1), got {delta}.")
        self.epsilon = epsilon
        self.delta = delta
        self.budget = float(((epsilon - _compute_conversion_terms(delta)) / RENYI_ORDERS).max())
        self.spent = 0.0
        self._data_dependent_divergences = np.zeros_like(RENYI_ORDERS)

    @property
    def data_dependent_epsilon(self) -> float:
        """The epsilon of the actual votes. It is not safe to publish, as it reveals how much the teachers agreed."""
        return convert_to_epsilon(self._data_dependent_divergences, self.delta)

    def lnmax(self, votes: Float64Array, scale: float) -> int:
        """Return the class with the most `votes` [K] after Laplace noise of the given `scale`, in votes.

        Raises:
            BudgetSpent: If the query would exceed the budget.
        """
        _require_positive("scale", scale)
        pure_epsilon = 2 / scale
        self._charge(pure_epsilon**2 / 2)
        gaps = _compute_vote_gaps(votes) / scale
        log_error_probability = float(special.logsumexp(np.log(2 + gaps) - gaps)) - math.log(4)
        self._data_dependent_divergences += _compute_laplace_divergences(log_error_probability, pure_epsilon)
        return int(add_laplace_noise(votes, scale).argmax())

    def gnmax(self, votes: Float64Array, sigma: float) -> int:
        """Return the class with the most `votes` [K] after Gaussian noise of standard deviation `sigma`, in votes.

        Raises:
            BudgetSpent: If the query would exceed the budget.
        """
        _require_positive("sigma", sigma)
        self._charge(sigma**-2)
        log_error_probability = float(special.logsumexp(special.log_ndtr(-_compute_vote_gaps(votes) / sigma / 2**0.5)))
        self._data_dependent_divergences += compute_gaussian_divergences(log_error_probability, sigma)
        return int(add_gaussian_noise(votes, sigma).argmax())

    def confident_gnmax(self, votes: Float64Array, threshold: float, check_sigma: float, sigma: float) -> int:
        """Answer by `gnmax` only if the teachers agree, since an abstention costs far less.

        Args:
            votes: The vote counts [K].
            threshold: The count that the top class must reach, after noise.
            check_sigma: The standard deviation of that noise, in votes.
            sigma: As for `gnmax`.

        Returns:
            The noisy label, or -1 for an abstention.

        Raises:
            BudgetSpent: If the check and an answer together would exceed the budget.
        """
        _require_positive("check_sigma", check_sigma)
        _require_positive("sigma", sigma)
        self._charge(check_sigma**-2 / 2, reserved_cost=sigma**-2)
        log_error_probability = float(special.log_ndtr(-abs(votes.max() - threshold) / check_sigma))
        self._data_dependent_divergences += compute_gaussian_divergences(log_error_probability, check_sigma * 2**0.5)
        is_confident = add_gaussian_noise(votes.max(keepdims=True), check_sigma)[0] >= threshold
        return self.gnmax(votes, sigma) if is_confident else -1

    def _charge(self, cost: float, reserved_cost: float = 0) -> None:
        if self.spent + cost + reserved_cost > self.budget:
            raise BudgetSpent(f"This query would raise the privacy cost above epsilon {self.epsilon:g}.")
        self.spent += cost


def convert_to_epsilon(divergences: Float64Array, delta: float) -> float:
    """Return the epsilon at `delta` for Renyi `divergences` at `RENYI_ORDERS` (Canonne, Kamath and Steinke 2020)."""
    return max(0.0, float((divergences + _compute_conversion_terms(delta)).min()))


def compute_gaussian_divergences(log_error_probability: float, sigma: float) -> Float64Array:
    """Bound the data-dependent cost of one `gnmax` query (Papernot et al. 2018, Theorem 6).

    Args:
        log_error_probability: An upper bound on the log-probability that the noisy label is not the plurality.
        sigma: The standard deviation of the noise, in votes.

    Returns:
        The Renyi divergences at `RENYI_ORDERS`.
    """
    worst_case = RENYI_ORDERS / sigma**2
    mu2 = sigma * math.sqrt(max(0.0, -log_error_probability))
    mu1 = mu2 + 1
    epsilon2 = mu2 / sigma**2
    if mu2 <= 1 or -log_error_probability <= epsilon2:
        return worst_case
    if log_error_probability > (mu2 - 1) * epsilon2 - mu2 * (math.log1p(1 / (mu1 - 1)) + math.log1p(1 / (mu2 - 1))):
        return worst_case
    neighbor_error_probability = math.exp((log_error_probability + epsilon2) * (1 - 1 / mu2))
    loss_if_correct = math.log1p(-math.exp(log_error_probability)) - math.log1p(-neighbor_error_probability)
    loss_if_wrong = mu1 / sigma**2 - log_error_probability / (mu1 - 1)
    bound = _compute_mixture_divergences(log_error_probability, loss_if_correct, loss_if_wrong)
    return np.where(mu1 > RENYI_ORDERS, np.minimum(worst_case, bound), worst_case)


def _compute_laplace_divergences(log_error_probability: float, pure_epsilon: float) -> Float64Array:
    """As `compute_gaussian_divergences`, for one `lnmax` query that is `pure_epsilon`-differentially private."""
    worst_case = np.minimum(pure_epsilon, pure_epsilon**2 * RENYI_ORDERS / 2)
    if log_error_probability > -np.logaddexp(0, pure_epsilon):
        return worst_case
    neighbor_error_probability = math.exp(log_error_probability + pure_epsilon)
    loss_if_correct = math.log1p(-math.exp(log_error_probability)) - math.log1p(-neighbor_error_probability)
    return np.minimum(worst_case, _compute_mixture_divergences(log_error_probability, loss_if_correct, pure_epsilon))


def _compute_mixture_divergences(
    log_error_probability: float, loss_if_correct: float, loss_if_wrong: float
) -> Float64Array:
    """Return the Renyi divergences of a privacy loss that is either `loss_if_correct` or `loss_if_wrong`."""
    exponents = RENYI_ORDERS - 1
    correct_term = math.log1p(-math.exp(log_error_probability)) + exponents * loss_if_correct
    return np.logaddexp(correct_term, log_error_probability + exponents * loss_if_wrong) / exponents


def _compute_conversion_terms(delta: float) -> Float64Array:
    return np.log1p(-1 / RENYI_ORDERS) - np.log(delta * RENYI_ORDERS) / (RENYI_ORDERS - 1)


def _compute_vote_gaps(votes: Float64Array) -> Float64Array:
    """Return the margins [K-1] of the top class in `votes` [K] over each other class."""
    return np.delete(votes.max() - votes, votes.argmax())


def _require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise AthenaError(f"{name} must be a positive number, got {value}.")
