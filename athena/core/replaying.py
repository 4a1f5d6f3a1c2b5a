"""Gradients by recomputation, which trades time for the memory of the autograd graph.

`torch.utils.checkpoint` restores only torch's global generators, so a randomized transformation, which draws from
`athena.core.seeds`, would get the gradient of another noise sample.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.models import enable_gradients


def run_with_replay(function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Return `function()` without holding its activations. The backward pass calls it again with the same seed.

    Args:
        function: The computation, which reads `inputs` through its closure.
        inputs: The tensors that receive gradients.
    """
    seed = seeds.draw_seed()

    def run_seeded() -> Tensor:
        with seeds.seeded(seed):
            return function()

    return _Replay.apply(run_seeded, *inputs)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        with enable_gradients():
            return None, *torch.autograd.grad(ctx.function(), ctx.saved_tensors, output_gradient, allow_unused=True)
