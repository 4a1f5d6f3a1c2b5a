"""What counts as a successful attack, and how far scores are from it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Criterion:
    """The goal of an attack on N images.

    Attributes:
        labels: The true labels [N].
        targets: The predictions [N] that a targeted attack must reach, or None if any wrong prediction is a success.
        loss_targets: Classes [N] that the margin of an untargeted attack aims at. They don't change what is a success.
        reject_class: The column of the scores that means "rejected", which an attack must also stay above.
        can_abstain: Whether the prediction -1 is an abstention, which is an error, and not a detector's rejection.
    """

    labels: Tensor
    targets: Tensor | None = None
    loss_targets: Tensor | None = None
    reject_class: int | None = None
    can_abstain: bool = False

    def __getitem__(self, indices: Tensor | slice) -> Self:
        return replace(
            self,
            labels=self.labels[indices],
            targets=None if self.targets is None else self.targets[indices],
            loss_targets=None if self.loss_targets is None else self.loss_targets[indices],
        )

    def is_adversarial(self, predictions: Tensor) -> Tensor:
        """Return whether each of `predictions` [...,N] is a success."""
        if self.targets is not None:
            return predictions == self.targets
        is_wrong = predictions != self.labels
        if self.reject_class is not None:
            is_wrong &= predictions != self.reject_class
        return is_wrong if self.can_abstain else is_wrong & (predictions >= 0)

    def compute_margin(self, scores: Tensor, *, soft: bool = False) -> Tensor:
        """Return how far `scores` [...,N,K] are past the goal, as [...,N]. The margin is negative until it is met.

        With `soft`, the maximum over classes is a log-sum-exp. The gradient then has the direction of the
        cross-entropy's, but does not vanish when the model is confident.
        """
        reduce_classes = torch.logsumexp if soft else torch.amax
        if self.targets is not None:
            other_scores = mask_class_scores(scores, self.targets)
            return gather_class_scores(scores, self.targets) - reduce_classes(other_scores, -1)
        label_scores = gather_class_scores(scores, self.labels)
        if self.reject_class is not None:
            label_scores = label_scores.maximum(scores[..., self.reject_class])
        if self.loss_targets is not None:
            return gather_class_scores(scores, self.loss_targets) - label_scores
        return reduce_classes(self.mask_excluded_classes(scores), -1) - label_scores

    def mask_excluded_classes(self, scores: Tensor) -> Tensor:
        """Return `scores` [...,N,K] with -inf for each label and for the reject class, which are never a success."""
        scores = mask_class_scores(scores, self.labels)
        if self.reject_class is not None:
            scores = mask_class_scores(scores, torch.full_like(self.labels, self.reject_class))
        return scores


def gather_class_scores(scores: Tensor, class_indices: Tensor) -> Tensor:
    """Return `scores[..., i, class_indices[i]]` for every sample i of `scores` [...,N,K]."""
    return scores.gather(-1, class_indices.expand(scores.shape[:-1])[..., None])[..., 0]


def mask_class_scores(scores: Tensor, class_indices: Tensor) -> Tensor:
    """Return a copy of `scores` [...,N,K] with `scores[..., i, class_indices[i]]` set to -inf for every sample i."""
    return scores.scatter(-1, class_indices.expand(scores.shape[:-1])[..., None], -torch.inf)
