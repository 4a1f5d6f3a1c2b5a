"""Postprocessing that limits the probabilities in a response."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError, require_counts


@dataclass(frozen=True, kw_only=True)
class OutputPostprocessor:
    """Limits on a model's probabilities, applied in the order noise, `top_k`, rounding.

    The predicted class never changes: no returned probability is higher than its own.

    Attributes:
        labels_only: Whether to return a one-hot vector in place of the probabilities.
        top_k: The number of highest probabilities to keep, or None for all.
        decimals: The number of decimal places to round to, or None for no rounding.
        noise: The standard deviation of Gaussian noise on the log-probabilities.

    Raises:
        AthenaError: If a value is out of range.
    """

    labels_only: bool = False
    top_k: int | None = None
    decimals: int | None = None
    noise: float = 0.0

    def __post_init__(self) -> None:
        require_counts(top_k=1 if self.top_k is None else self.top_k)
        require_counts(minimum=0, decimals=self.decimals or 0)
        if not 0 <= self.noise < math.inf:
            raise AthenaError(f"noise must be a finite standard deviation of at least 0, got {self.noise}.")

    def __str__(self) -> str:
        if self.labels_only:
            return "labels only"
        descriptions = []
        if self.noise:
            descriptions.append(f"noise {self.noise:g}")
        if self.top_k:
            descriptions.append(f"top {self.top_k}")
        if self.decimals is not None:
            descriptions.append(f"{self.decimals} decimals")
        return ", ".join(descriptions) or "full scores"

    def apply(self, probabilities: Tensor) -> Tensor:
        """Return the postprocessed `probabilities` [N,K], with zero for withheld values.

        A row of zeros, which denotes a rejected input, stays zero.
        """
        labels = probabilities.argmax(1, keepdim=True)
        is_accepted = probabilities.any(1, keepdim=True)
        if self.labels_only:
            return torch.zeros_like(probabilities).scatter_(1, labels, 1) * is_accepted
        if self.noise:
            noisy = (probabilities.clamp_min(1e-30).log() + self.noise * seeds.draw_normal(probabilities)).softmax(1)
            highest = noisy.max(1, keepdim=True)
            swapped = noisy.scatter(1, highest.indices, noisy.gather(1, labels)).scatter(1, labels, highest.values)
            probabilities = swapped * is_accepted
        if self.top_k:
            top = probabilities.topk(min(self.top_k, probabilities.shape[1]))
            probabilities = torch.zeros_like(probabilities).scatter_(1, top.indices, top.values)
        return probabilities if self.decimals is None else probabilities.round(decimals=self.decimals)
