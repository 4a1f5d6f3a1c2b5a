"""Proportions, such as accuracies, with confidence intervals."""

from dataclasses import dataclass
from typing import Self

from scipy.special import betaincinv
from torch import Tensor


@dataclass(frozen=True)
class ProportionEstimate:
    """An estimated proportion with its confidence interval, which is a 95% interval unless stated otherwise.

    Attributes:
        value: The estimate, in [0,1].
        low: The lower confidence bound.
        high: The upper confidence bound.
    """

    value: float
    low: float
    high: float

    @classmethod
    def from_outcomes(cls, outcomes: Tensor) -> Self:
        """Return the mean of `outcomes` with its Clopper-Pearson interval.

        Args:
            outcomes: [N] values in [0,1]. One that is itself a mean over samples has a lower variance than a Bernoulli
                variable, so the interval is then conservative.
        """
        return cls.from_mean(float(outcomes.cpu().double().sum()) / len(outcomes), len(outcomes))

    @classmethod
    def from_mean(cls, mean: float, sample_count: int, *, alpha: float = 0.05) -> Self:
        """Return `mean` with its Clopper-Pearson interval.

        Args:
            mean: The observed proportion.
            sample_count: The number of independent outcomes.
            alpha: The probability that the interval excludes the true value, half on each side.
        """
        success_count = round(mean * sample_count, 6)
        failure_count = sample_count - success_count
        low = float(betaincinv(success_count, failure_count + 1, alpha / 2)) if success_count > 0 else 0.0
        high = float(betaincinv(success_count + 1, failure_count, 1 - alpha / 2)) if failure_count > 0 else 1.0
        return cls(success_count / sample_count, low, high)

    def __str__(self) -> str:
        return f"{self.value:.1%} ({100 * self.low:.1f}-{100 * self.high:.1f})"
