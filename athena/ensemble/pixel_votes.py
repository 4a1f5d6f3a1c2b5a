"""The certificate of a vote whose members each see a subset of the pixels (Hammoudeh and Lowd 2023)."""

import torch
from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.image_io import Shape
from athena.core.threat import Threat
from athena.ensemble.ensemble import Ensemble
from athena.ensemble.guarantees import (
    Certificate,
    compute_patch_overlaps,
    compute_tolerated_changes,
    count_votes,
    stack_dependency_masks,
)
from athena.ensemble.member import Member
from athena.strategies import PARTITION_VOTE, compute_minimax_scores, get_strategy

_CERTIFIED_STRATEGIES = ("minimax", "majority", PARTITION_VOTE)


class PixelVoteCertifier:
    """Certifies the vote of `ensemble` against an "l0" or "patch" `threat`, for images of `shape`.

    A perturbation changes only the members that depend on one of its pixels. The vote is certified if it survives
    arbitrary outputs from the largest number of members that any perturbation can reach.

    Raises:
        AthenaError: If the ensemble's decision is not an equally weighted vote, or the threat can reach half of the
            members.
    """

    def __init__(self, ensemble: Ensemble, threat: Threat, shape: Shape) -> None:
        member_count = len(ensemble.members)
        if any(type(member) is not Member for member in ensemble.members):
            raise AthenaError("A subclass of Member may bypass its transformation, so its vote can't be certified.")
        self._reached_counts = _count_reached_members(stack_dependency_masks(ensemble.members, shape), threat.norm)
        self._side_or_pixel_count = min(int(threat.eps), len(self._reached_counts) - 1)
        reached_count = int(self._reached_counts[self._side_or_pixel_count])
        if 2 * reached_count > member_count:
            raise AthenaError(
                f"A perturbation at {threat} can reach more than half of the {member_count} members, so no vote can be "
                'certified. Train members on "pixel_partition" transformations, or wrap the model for a patch threat.'
            )
        has_equal_weights = bool((ensemble.weights == ensemble.weights[0]).all())
        if ensemble.get_strategy() not in map(get_strategy, _CERTIFIED_STRATEGIES) or not has_equal_weights:
            raise AthenaError(
                f"The certificate holds for the strategies {', '.join(_CERTIFIED_STRATEGIES)}, with equal weights. "
                f"This ensemble uses {ensemble.strategy}."
            )
        self._ensemble = ensemble

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Certificate:
        """Return the certificate for validated `images` [N,C,H,W], with radii in the unit of the threat."""
        logits = self._ensemble.member_logits(images)
        strategy = self._ensemble.get_strategy()
        weights = self._ensemble.weights.to(logits.device)
        labels = strategy.decide(logits, weights)
        if strategy.name == "minimax":
            counts = (compute_minimax_scores(logits, weights) * len(weights)).round().long()
        else:
            counts = count_votes(logits.argmax(2), logits.shape[2])
        tolerated_counts = compute_tolerated_changes(counts, labels, ties_by_index=strategy.name != "majority")
        radii = torch.searchsorted(self._reached_counts.to(labels.device), tolerated_counts, right=True) - 1
        return Certificate(labels, radii, required_radius=self._side_or_pixel_count)


def _count_reached_members(dependency_masks: Tensor, norm: str) -> Tensor:
    """Return an upper bound on the members that one perturbation reaches, for each budget from 0 upwards.

    The table ends at the budget that covers the image, or once more than half of the members are reached.
    """
    if norm == "l0":
        member_counts = dependency_masks.sum(0).flatten().sort(descending=True).values
        return torch.cat([member_counts.new_zeros(1), member_counts.cumsum(0)])
    reached_counts = [0]
    while len(reached_counts) <= max(dependency_masks.shape[1:]) and 2 * reached_counts[-1] <= len(dependency_masks):
        reached_counts.append(int(compute_patch_overlaps(dependency_masks, len(reached_counts)).sum(0).max()))
    return torch.tensor(reached_counts)
