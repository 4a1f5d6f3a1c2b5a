"""The result type of every certificate, and the arguments that several certificates share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from athena.core import seeds
from athena.core.errors import AthenaError, format_list
from athena.core.inputs import as_labels
from athena.ensemble.member import Member
from athena.strategies import PARTITION_VOTE


@dataclass(frozen=True)
class Certificate:
    """Predictions, each with an amount of change that provably cannot alter it.

    A certificate says that a prediction is stable, not that it is correct: `accuracy` compares it with the labels.

    Attributes:
        labels: The predictions [N], with -1 for an abstention.
        radius: The certified amount [N]: an L2 distance for smoothing, a pixel count for "l0", a side in pixels for
            "patch", or a number of training samples for poisoning.
        required_radius: The radius that contains the threat, or None if the certificate was issued without a threat.
        error_probability: An upper bound on the probability that one image's certificate is wrong.
    """

    labels: Tensor
    radius: Tensor
    required_radius: float | None = None
    error_probability: float = 0.0

    @property
    def certified(self) -> Tensor:
        """Whether no perturbation within the threat changes each label [N]; without a threat, whether `radius` > 0."""
        is_covered = self.radius > 0 if self.required_radius is None else self.radius >= self.required_radius
        return is_covered & (self.labels >= 0)

    @property
    def is_deterministic(self) -> bool:
        """Whether the certificate always holds, so that one adversarial example on a certified image refutes it."""
        return self.error_probability == 0

    def accuracy(self, truth: object, radius: float | None = None) -> float:
        """Return the fraction of images that are classified correctly and certified up to `radius`.

        Args:
            truth: The true labels [N].
            radius: The radius to require. By default it is the threat's, or 0 without a threat.

        Raises:
            AthenaError: If `truth` does not have one label for each image.
        """
        true_labels = as_labels(truth).to(self.labels.device)
        if len(true_labels) != len(self.labels):
            raise AthenaError(f"truth has {len(true_labels)} labels, but the certificate has {len(self.labels)}.")
        min_radius = (self.required_radius or 0) if radius is None else radius
        return float(((self.labels == true_labels) & (self.radius >= min_radius)).double().mean())

    @staticmethod
    def concatenate(certificates: Sequence["Certificate"]) -> "Certificate":
        """Return one certificate for the images of `certificates`, which were issued for the same threat."""
        return replace(
            certificates[0],
            labels=torch.cat([certificate.labels for certificate in certificates]),
            radius=torch.cat([certificate.radius for certificate in certificates]),
        )


@contextmanager
def forbid_random_draws() -> Iterator[None]:
    """Raise `AthenaError` if the block draws random numbers, on any device."""
    with seeds.detect_random_draws() as draws:
        yield
    if draws.has_drawn:
        raise AthenaError("A random decision can't be certified, and a member's network draws random numbers.")


def require_disjoint_partitions(members: Sequence[Member], strategy: str, weights: Tensor, detector_count: int) -> None:
    """Check the assumptions of the certificate against poisoning.

    Args:
        members: The members, each of which must depend on its own partition of the training data alone.
        strategy: The name of the ensemble's strategy.
        weights: The member weights [M].
        detector_count: The number of the ensemble's detectors.

    Raises:
        AthenaError: If one training sample could change more than one vote, or the decision is not the plain vote.
    """
    if randomized_names := [member.name for member in members if member.transform.is_randomized]:
        raise AthenaError(f"A random decision can't be certified, and {format_list(randomized_names)} is randomized.")
    partitions = [member.part for member in members]
    if unpartitioned_names := [member.name for member in members if member.part is None]:
        raise AthenaError(
            f"{format_list(unpartitioned_names)} may have shared data, a trained base or fitted statistics with other "
            "members. Train with partitions=, and with transformations that fit no statistics."
        )
    if len(set(partitions)) < len(partitions) or len({partition and partition[0] for partition in partitions}) > 1:
        raise AthenaError("These members shared data: each must have its own partition of one partitioning.")
    if strategy != PARTITION_VOTE or (weights != weights[0]).any() or detector_count:
        raise AthenaError(
            f"The certificate holds for the strategy {PARTITION_VOTE}, with equal weights and no detector."
        )


def certify_votes(member_labels: Tensor, class_count: int) -> Certificate:
    """Certify a plurality vote whose ties go to the lower class index.

    Args:
        member_labels: The members' predictions [M,N].
        class_count: The number of classes K.

    Returns:
        The winners, and as `radius` how many members can change their vote without changing each winner.
    """
    counts = count_votes(member_labels, class_count)
    winners = counts.argmax(1)
    return Certificate(winners, compute_tolerated_changes(counts, winners, ties_by_index=True))


def count_votes(member_labels: Tensor, class_count: int) -> Tensor:
    """Return the number of votes [N,K] for each class, given `member_labels` [M,N]."""
    counts = member_labels.new_zeros(member_labels.shape[1], class_count)
    return counts.scatter_add_(1, member_labels.T, torch.ones_like(member_labels.T))


def compute_tolerated_changes(counts: Tensor, winners: Tensor, *, ties_by_index: bool) -> Tensor:
    """Return how many members [N] can change arbitrarily without changing the class with the highest count.

    Args:
        counts: Integer class scores [N,K], each of which one member can change by at most 1.
        winners: The predicted classes [N].
        ties_by_index: Whether a tie goes to the lower class index. Otherwise the attacker is assumed to win it.
    """
    class_indices = torch.arange(counts.shape[1], device=counts.device)
    wins_tie = class_indices < winners[:, None] if ties_by_index else 1
    runner_up_counts = (counts + wins_tie).scatter(1, winners[:, None], -1).amax(1)
    return ((counts.amax(1) - runner_up_counts) // 2).clamp_min(0)


def stack_dependency_masks(members: Sequence[Member], shape: Sequence[int]) -> Tensor:
    """Return whether each member's output may depend on each pixel [M,H,W] of an image of `shape` (C, H, W)."""
    return torch.stack([member.transform.compute_dependency_mask(shape[1], shape[2]) for member in members])


def compute_patch_overlaps(dependency_masks: Tensor, side: int) -> Tensor:
    """Return whether a patch of `side` pixels overlaps each of `dependency_masks` [M,H,W], as [M,top,left] booleans."""
    sums = functional.pad(dependency_masks.cumsum(1).cumsum(2), (1, 0, 1, 0))
    for dimension in (1, 2):
        patch_length = min(side, dependency_masks.shape[dimension])
        position_count = sums.shape[dimension] - patch_length
        sums = sums.narrow(dimension, patch_length, position_count) - sums.narrow(dimension, 0, position_count)
    return sums > 0
