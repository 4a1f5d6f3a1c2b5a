"""Full-batch minimization of small smooth problems."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from athena.core.models import enable_gradients


def minimize_lbfgs(
    compute_loss: Callable[[], Tensor], parameters: Sequence[Tensor], max_steps: int, *, tolerance: float
) -> None:
    """Minimize a loss by L-BFGS, updating `parameters` in place.

    Args:
        compute_loss: Returns the scalar loss at the current `parameters`.
        parameters: Leaf tensors. Their `requires_grad` is False afterwards.
        max_steps: The maximum number of iterations.
        tolerance: The run ends when no component of the gradient is larger.
    """
    optimizer = torch.optim.LBFGS(
        parameters,
        max_iter=max_steps,
        history_size=30,
        tolerance_grad=tolerance,
        tolerance_change=tolerance / 1e4,
        line_search_fn="strong_wolfe",
    )

    def compute_loss_and_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    with enable_gradients():
        for parameter in parameters:
            parameter.requires_grad_()
        optimizer.step(compute_loss_and_gradients)
    for parameter in parameters:
        parameter.requires_grad_(False)
