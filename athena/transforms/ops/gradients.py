"""BPDA (Athalye et al. 2018): an exact forward value with a surrogate gradient, computed only in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from athena.core.models import enable_gradients

_MAX_ROUND_OFF = 1e-6

BackwardFunction = Callable[[Tensor], Tensor]
"""A vector-Jacobian product: maps the gradient of the output to the gradient of the input."""


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, exact: Tensor, pullback: BackwardFunction) -> Tensor:
        ctx.pullback = pullback
        return exact.clone()  # `pullback` may read `exact` after a network has modified its input in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not torch.is_autocast_enabled(gradient.device.type):
            return ctx.pullback(gradient.contiguous()), None, None
        with torch.autocast(gradient.device.type, enabled=False):
            return ctx.pullback(gradient.contiguous()), None, None


def attach_custom_gradient(pullback: BackwardFunction, images: Tensor, *, exact: Tensor) -> Tensor:
    """Return the value `exact` with a custom backward pass.

    Args:
        pullback: Maps a gradient of the shape of `exact` to one of the shape of `images`.
        images: The input that receives the gradient.
        exact: The forward value.

    Returns:
        A tensor equal to `exact`.
    """
    if images.requires_grad and torch.is_grad_enabled():
        return _CustomGradient.apply(images, exact.detach(), pullback)
    return exact


def attach_surrogate_gradient(surrogate: Callable[[Tensor], Tensor], images: Tensor, *, exact: Tensor) -> Tensor:
    """Return the value `exact` with the gradient of a differentiable approximation.

    Args:
        surrogate: The approximation. It runs only in the backward pass.
        images: The input of `surrogate`, which receives the gradient.
        exact: The forward value, of the shape of `surrogate(images)`.

    Returns:
        A tensor equal to `exact`.
    """

    def compute_input_gradient(output_gradient: Tensor) -> Tensor:
        with enable_gradients():
            inputs = images.detach().clone().requires_grad_()
            return torch.autograd.grad(surrogate(inputs), inputs, output_gradient.clone())[0]

    return attach_custom_gradient(compute_input_gradient, images, exact=exact)


def attach_identity_gradient(images: Tensor, *, exact: Tensor) -> Tensor:
    """Return the value `exact`, whose gradient passes unchanged to `images` (the straight-through estimator)."""
    return attach_custom_gradient(lambda gradient: gradient, images, exact=exact)


def clip_to_unit_range(values: Tensor) -> Tensor:
    """Clip `values` to [0,1], and pass the gradient wherever they are in that range, bounds and round-off included.

    The gradient of `torch.clamp` is zero at the bounds, which would hide every black or white pixel from an attack.
    """
    unclipped = values.detach()
    exact = unclipped.clamp(0, 1)
    return attach_custom_gradient(
        lambda gradient: gradient * (unclipped - exact).abs_().le_(_MAX_ROUND_OFF), values, exact=exact
    )
