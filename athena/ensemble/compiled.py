"""The ensemble that `compile_model` returns."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from athena.core.models import ensure_finite_logits
from athena.ensemble.early_stopping import Approximation, VotePlan
from athena.ensemble.ensemble import Ensemble
from athena.ensemble.member import Member
from athena.ensemble.runner import MemberRunner

# On a GPU, a batch with fewer pixels takes less time than the synchronization of a second round.
_MIN_PIXELS_FOR_ROUNDS = 2**16
_FIRST_ROUND_FRACTION = 0.6


class CompiledEnsemble(Ensemble):
    """A snapshot of an ensemble, which gives its labels faster. It has no gradient with respect to its weights.

    Args:
        ensemble: The original, whose strategy, weights, detectors and metadata are taken.
        members: The frozen counterpart of each of its members.

    Attributes:
        member_order: The member indices, in the order in which `predict` runs them.
        low_precision_error: The `Approximation.relative_error` of a low-precision first pass, or None without one.
    """

    def __init__(self, ensemble: Ensemble, members: Sequence[Member]) -> None:
        super().__init__(
            members,
            ensemble.get_strategy(),
            shape=ensemble.shape,
            classes=ensemble.classes,
            undefended=ensemble.undefended,
            baselines=ensemble.baselines,
            detectors=copy.deepcopy(ensemble.detectors),
            provenance=ensemble.provenance,
            is_private=ensemble.is_private,
        )
        self.weights = ensemble.weights.clone()
        self.member_order = list(range(len(members)))
        self.low_precision_error: float | None = None
        self._runner = MemberRunner(members)

    def compute_low_precision_logits(self, indices: Sequence[int], images: Tensor) -> Tensor:
        """Return the logits of the members at `indices` for validated `images`, in `use_low_precision`."""
        with use_low_precision(images.device):
            return self._runner(images, indices)

    def _run_members(self, indices: Sequence[int], images: Tensor) -> Tensor:
        return self._runner(images, indices)

    def _decide_with_early_stopping(self, images: Tensor) -> Tensor:
        strategy = self.get_strategy()
        round_ends = None
        if self._runner.uses_graphs(images) and strategy.select_members is None:  # each round needs its own graphs
            if images[:, 0].numel() < _MIN_PIXELS_FOR_ROUNDS:
                return strategy.decide(self._run_checked_members(range(len(self.members)), images), self.weights)
            round_ends = [math.ceil(_FIRST_ROUND_FRACTION * len(self.members))]
        if self.low_precision_error is None or not has_binary_votes(self):
            plan = VotePlan(strategy, self.weights, self.member_order, round_ends)
            return plan.decide(self._run_checked_members, images)
        approximation = Approximation(self.low_precision_error, self._refine_logits)
        plan = VotePlan(strategy, self.weights, self.member_order, round_ends, approximation)
        return plan.decide(self.compute_low_precision_logits, images)

    def _run_checked_members(self, indices: Sequence[int], images: Tensor) -> Tensor:
        return ensure_finite_logits(self._runner(images, indices))

    def _refine_logits(self, logits: Tensor, images: Tensor) -> Tensor:
        """Recompute `logits` [M,N,K] in float32. Randomized members keep theirs, as resampling would bias the vote."""
        indices = [index for index, member in enumerate(self.members) if not member.transform.is_randomized]
        if indices:
            logits[indices] = self._runner(images, indices)
        return ensure_finite_logits(logits)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._runner = MemberRunner(self.members)  # moving the weights invalidates the graphs that point to them
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def has_binary_votes(ensemble: Ensemble) -> bool:
    """Return whether the labels of `ensemble` depend only on each member's top classes, except in ties."""
    strategy = ensemble.get_strategy()
    return strategy.is_vote and strategy.compute_votes is not None and strategy.attack_loss in ("vote", "top2")


def use_low_precision(device: torch.device) -> AbstractContextManager[object]:
    """Return autocast to bfloat16 on a CPU, and on a GPU to float16, whose smaller error leaves fewer close votes."""
    return torch.autocast(device.type, torch.float16 if device.type == "cuda" else torch.bfloat16, cache_enabled=False)
