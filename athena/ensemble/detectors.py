"""Detectors, with which an ensemble rejects images."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from athena.core.hardware import split_batch
from athena.strategies import compute_vote_fractions

TIE_BREAK = 1e-3
"""The weight of the mean probability in a disagreement score."""


class Detector(nn.Module, ABC):
    """Rejects the images whose score exceeds a threshold.

    Args:
        threshold: The highest score that is accepted.

    Attributes:
        depends_on_members: Whether `threshold` is calibrated for one set of members and weights.
    """

    depends_on_members = True

    def __init__(self, threshold: float = torch.inf) -> None:
        super().__init__()
        self.threshold = threshold

    @abstractmethod
    def compute_scores(self, images: Tensor, logits: Tensor, weights: Tensor) -> Tensor:
        """Return scores [N] for `images` [N,C,H,W], given member `logits` [M,N,K] and member `weights` [M]."""


class DisagreementDetector(Detector):
    """Scores an image by the fraction of the vote that its leading class lacks.

    Few members give few distinct fractions, so the leading class's mean probability breaks ties between images.
    """

    def compute_scores(self, images: Tensor, logits: Tensor, weights: Tensor) -> Tensor:
        vote_fractions = compute_vote_fractions(logits.argmax(2), weights, logits.shape[2])
        probabilities = (logits.softmax(2) * weights[:, None, None]).sum(0)
        return ((1 - vote_fractions) + TIE_BREAK * (1 - probabilities)).amin(1)

    @property
    def min_vote_fraction(self) -> float:
        """The smallest fraction of the vote with which an image can be accepted."""
        return 1 - self.threshold


class TrainedDetector(Detector):
    """Scores an image by the log-odds that it is adversarial.

    Args:
        network: A module from images to logits [N,2], for clean (class 0) and adversarial (class 1).
        threshold: The highest log-odds that is accepted.
    """

    depends_on_members = False

    def __init__(self, network: nn.Module, threshold: float = torch.inf) -> None:
        super().__init__(threshold)
        self.network = network

    def compute_scores(self, images: Tensor, logits: Tensor, weights: Tensor) -> Tensor:
        detector_logits = torch.cat([self.network(batch) for batch in split_batch("network", images)]).float()
        return detector_logits[:, 1] - detector_logits[:, 0]
