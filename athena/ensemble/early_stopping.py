"""Prediction that runs a member only on the images whose label it can still change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from athena.strategies import Strategy

MemberFunction = Callable[[Sequence[int], Tensor], Tensor]
"""Maps (member indices, validated images) to finite logits [len(indices),N,K]."""

_ROUND_OFF = 1e-5


@dataclass(frozen=True)
class Approximation:
    """The error of low-precision logits, and the way to correct them.

    Attributes:
        relative_error: A bound on the error of a difference of two logits, relative to the largest absolute logit.
        refine_logits: Maps (low-precision logits [M,N,K], images) to float32 logits.
    """

    relative_error: float
    refine_logits: Callable[[Tensor, Tensor], Tensor]

    def find_uncertain_votes(self, logits: Tensor, votes: Tensor) -> Tensor:
        """Return whether the error of `logits` [M,N,K] could change the binary `votes`, as bool [M,N]."""
        gaps = logits.where(votes > 0, torch.inf).amin(2) - logits.where(votes == 0, -torch.inf).amax(2)
        return ~(gaps > self.relative_error * logits.abs().amax(2))  # also true for NaN


@dataclass(frozen=True)
class VotePlan:
    """How to compute the labels of a strategy with the least work.

    Attributes:
        strategy: The rule. One with neither `compute_votes` nor `select_members` runs every member.
        weights: Member weights [M].
        order: Every member index, in the order in which to run them.
        round_ends: The numbers of members after which to count the votes. By default they are counted as soon as an
            image could be decided.
        approximation: Set if the members run in low precision, which requires binary votes.
    """

    strategy: Strategy
    weights: Tensor
    order: Sequence[int]
    round_ends: Sequence[int] | None = None
    approximation: Approximation | None = None

    def decide(self, run_members: MemberFunction, images: Tensor) -> Tensor:
        """Return the labels [N] that the strategy gives on the logits of all members, for validated `images`."""
        if self.strategy.select_members is not None:
            member_indices = self.strategy.select_members(self.weights, len(images))
            return _decide_by_selected_member(run_members, member_indices, images)
        if self.strategy.compute_votes is None:
            return self.strategy.decide(run_members(range(len(self.order)), images), self.weights)
        return self._decide_in_rounds(run_members, images)

    def _decide_in_rounds(self, run_members: MemberFunction, images: Tensor) -> Tensor:
        member_count = len(self.order)
        weights = self.weights[list(self.order)]
        # remaining_weights[i] is the total weight of the members after the first i.
        remaining_weights = [1.0 - total for total in accumulate(weights.tolist(), initial=0)]
        labels = images.new_empty(len(images), dtype=torch.long)
        image_indices = torch.arange(len(images), device=images.device)
        logits = images.new_empty(0)
        max_margin = 0.0
        end = 0
        while True:
            start = end
            end = self._find_round_end(start, remaining_weights, max_margin)
            new_logits = run_members(self.order[start:end], images)
            logits = torch.cat([logits, new_logits]) if start else new_logits
            if end == member_count and self.approximation is None:
                break
            leaders, margins = self._count_votes(logits, weights[:end])
            labels[image_indices] = leaders
            undecided_indices = (margins <= remaining_weights[end] + _ROUND_OFF).nonzero()[:, 0]
            if not len(undecided_indices):
                return labels
            max_margin = float(margins[undecided_indices].max())
            image_indices = image_indices[undecided_indices]
            images = images[undecided_indices]
            logits = logits[:, undecided_indices]
            if end == member_count:
                break
        logits = logits[sorted(range(member_count), key=self.order.__getitem__)]
        if self.approximation is not None:
            logits = self.approximation.refine_logits(logits, images)
        labels[image_indices] = self.strategy.decide(logits, self.weights)
        return labels

    def _find_round_end(self, start: int, remaining_weights: list[float], max_margin: float) -> int:
        """Return the member count after the next round, given the `max_margin` of the first `start` members' vote."""
        member_count = len(self.order)
        if self.round_ends is not None:
            return next((end for end in self.round_ends if start < end < member_count), member_count)
        max_remaining_weight = (remaining_weights[start] + max_margin) / 2 - _ROUND_OFF
        ends = range(start + 1, member_count)
        return next((end for end in ends if remaining_weights[end] < max_remaining_weight), member_count)

    def _count_votes(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the leading class [N] of some members, and a lower bound [N] on its margin over any other."""
        assert self.strategy.compute_votes is not None
        votes = self.strategy.compute_votes(logits)
        uncertain_weights: Tensor | int = 0
        if self.approximation is not None:
            is_uncertain = self.approximation.find_uncertain_votes(logits, votes)
            votes = votes * ~is_uncertain[..., None]
            uncertain_weights = (is_uncertain * weights[:, None]).sum(0)
        top2 = (votes * weights[:, None, None]).sum(0).topk(2)
        return top2.indices[:, 0], top2.values[:, 0] - top2.values[:, 1] - uncertain_weights


def _decide_by_selected_member(run_members: MemberFunction, member_indices: Tensor, images: Tensor) -> Tensor:
    """Return for each of `images` the label of the member at `member_indices` [N]."""
    labels = torch.empty_like(member_indices)
    for member_index in member_indices.unique().tolist():
        is_selected = member_indices == member_index
        labels[is_selected] = run_members([member_index], images[is_selected])[0].argmax(1)
    return labels
