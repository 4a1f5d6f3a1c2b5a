"""Validation of member weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.inputs import as_tensor


def require_same_vote(weights: Tensor, indices: list[int], new_weights: Tensor) -> None:
    """Raise `AthenaError` unless the members at `indices`, with `new_weights`, vote as all did with `weights`."""
    total_weights = torch.zeros(len(weights)).index_put_((torch.tensor(indices),), new_weights.cpu(), accumulate=True)
    if not torch.allclose(total_weights, weights.cpu()):
        raise AthenaError(
            "The detector's threshold is calibrated for the current members and weights. Pass detectors=() to remove "
            "it, and call athena.add_detector on the result to calibrate a new one."
        )


def normalize_weights(weights: Sequence[float] | Tensor | None, member_count: int) -> Tensor:
    """Return `weights` as float32 [member_count] that sum to one, on the CPU."""
    values = (torch.ones(member_count) if weights is None else as_tensor(weights, "weights")).detach().cpu().double()
    if values.shape != (member_count,):
        raise AthenaError(f"There are {member_count} members, but weights has shape {tuple(values.shape)}.")
    if not (values.isfinite().all() and (values >= 0).all() and values.any()):
        raise AthenaError(f"weights must be finite, non-negative and not all zero, got {values.tolist()}.")
    return (values / values.sum()).float()
