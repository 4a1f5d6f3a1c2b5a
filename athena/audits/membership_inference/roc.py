"""The ROC curve of a membership inference attack, with confidence intervals at low false positive rates."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom
from sklearn.metrics import auc, roc_curve

from athena.core.intervals import ProportionEstimate

FALSE_POSITIVE_RATES = (0.001, 0.01)
_CURVE_POINT_COUNT = 60
# Each end of a 95% interval can fail in two ways: through the threshold, or through the members' sampling error.
_BOUND_ERROR_PROBABILITY = 0.05 / 4


@dataclass(frozen=True)
class RocSummary:
    """The performance of an attack.

    Attributes:
        auc: The area under the ROC curve.
        tpr: The true positive rate with its 95% interval, for each of `FALSE_POSITIVE_RATES`.
        curve: Points (false positive rate, true positive rate), spaced logarithmically.
    """

    auc: float
    tpr: dict[float, ProportionEstimate]
    curve: list[tuple[float, float]]


def compute_roc_summary(is_member: NDArray[np.bool_], scores: NDArray[Any]) -> RocSummary:
    """Summarize the attack that predicts "member" for scores above a threshold, breaking ties at random.

    Args:
        is_member: [N] ground truth, with both values present.
        scores: [N] attack scores.
    """
    false_positive_rates, true_positive_rates, _ = roc_curve(is_member, scores, drop_intermediate=False)
    grid = np.unique([*np.geomspace(1 / (~is_member).sum(), 1, _CURVE_POINT_COUNT), *FALSE_POSITIVE_RATES])
    curve = dict(zip(grid.tolist(), np.interp(grid, false_positive_rates, true_positive_rates).tolist(), strict=True))
    tie_breakers = np.random.default_rng(0).random(len(scores))
    is_member_by_rank = is_member[np.lexsort((tie_breakers, -scores))]
    tpr = {rate: _estimate_true_positive_rate(is_member_by_rank, rate, curve[rate]) for rate in FALSE_POSITIVE_RATES}
    return RocSummary(float(auc(false_positive_rates, true_positive_rates)), tpr, list(curve.items()))


def _estimate_true_positive_rate(
    is_member_by_rank: NDArray[np.bool_], false_positive_rate: float, estimate: float
) -> ProportionEstimate:
    """Return `estimate` with a distribution-free 95% interval that includes the uncertainty of the threshold.

    The number of non-members above the true threshold is binomial, so two of their order statistics bracket that
    threshold. The interval runs from the lower Clopper-Pearson bound at the stricter one to the upper bound at the
    other, and its level follows from the union bound.
    """
    member_count = int(is_member_by_rank.sum())
    # Entry k is the number of members above the k-th highest non-member, with thresholds of +inf and -inf at the ends.
    true_positive_counts = np.r_[0, is_member_by_rank.cumsum()[~is_member_by_rank], member_count]
    false_positive_count = binom(len(is_member_by_rank) - member_count, false_positive_rate)
    strict_rank = int(false_positive_count.ppf(_BOUND_ERROR_PROBABILITY))
    lenient_rank = int(false_positive_count.isf(_BOUND_ERROR_PROBABILITY)) + 1
    strict_rate, lenient_rate = (
        ProportionEstimate.from_mean(count / member_count, member_count, alpha=2 * _BOUND_ERROR_PROBABILITY)
        for count in true_positive_counts[[strict_rank, lenient_rank]].tolist()
    )
    return ProportionEstimate(estimate, min(strict_rate.low, estimate), max(lenient_rate.high, estimate))
