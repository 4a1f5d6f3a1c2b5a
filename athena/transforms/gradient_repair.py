"""BPDA approximations for a user's function whose gradient is missing, NaN or infinite."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.models import enable_gradients
from athena.transforms.ops.gradients import BackwardFunction

_SINGULARITY_OFFSET = 2 / 255


def move_pixels(images: Tensor, source_indices: Tensor) -> Tensor:
    """Return `images` [N,C,H,W] with each pixel taken from the flat index in `source_indices` [H*W]."""
    return images.flatten(2).index_select(2, source_indices).view_as(images)


def compute_movement_gradient(gradient: Tensor, source_indices: Tensor | None) -> Tensor:
    """Apply the transpose of `move_pixels` to `gradient` [N,C,H,W], or the identity if `source_indices` is None."""
    if source_indices is None:
        return gradient
    flat = gradient.flatten(2)
    return torch.zeros_like(flat).index_add_(2, source_indices, flat).view_as(gradient)


def call_with_gradient_repair(
    function: Callable[[Tensor], Tensor], images: Tensor, *, seed: int, fallback: BackwardFunction
) -> Tensor:
    """Call a differentiable function, and replace the NaN and infinite entries of its input gradient.

    Finite entries stay as they are. The others come from a nearby input, which avoids singular points such as sqrt(0),
    with every intermediate NaN set to zero, which removes those from the unused branch of a `torch.where`.

    Args:
        function: Maps [N,C,H,W] images to the same shape.
        images: The input.
        seed: Seeds the random generators in each call of `function`.
        fallback: Computes the entries that are zero after that repair from the gradient of the output.

    Returns:
        `function(images)`.
    """
    inputs = images.view_as(images)  # the hook must see only the gradient that passes through `function`
    with seeds.seeded(seed):
        output = function(inputs)
    if not (inputs.requires_grad and output.requires_grad):
        return output
    values = images.detach()
    output_gradients: list[Tensor] = []

    def repair_gradient(gradient: Tensor) -> Tensor:
        output_gradient = output_gradients.pop()
        is_finite = gradient.isfinite()
        if is_finite.all():
            return gradient
        nearby_gradient = _compute_nearby_gradient(function, values, output_gradient, seed)
        return gradient.where(is_finite, nearby_gradient.where(nearby_gradient != 0, fallback(output_gradient)))

    output = output.view_as(output)
    output.register_hook(output_gradients.append)
    inputs.register_hook(repair_gradient)
    return output


def _compute_nearby_gradient(
    function: Callable[[Tensor], Tensor], images: Tensor, output_gradient: Tensor, seed: int
) -> Tensor:
    """Return the finite input gradient of `function` at a random point near `images` and strictly inside (0,1)."""
    with seeds.seeded(seed, "gradient repair"):
        offsets = _SINGULARITY_OFFSET * seeds.draw_uniform(images, *images.shape[1:], low=0.5, high=1.5)
    with enable_gradients(), seeds.seeded(seed):
        inputs = (images * (1 - 2 * _SINGULARITY_OFFSET) + offsets).requires_grad_()
        output = function(inputs)
        pending_nodes = [output.grad_fn]
        visited_nodes = set()
        while pending_nodes:
            node = pending_nodes.pop()
            if node is not None and node not in visited_nodes and node.next_functions:
                visited_nodes.add(node)
                node.register_hook(_zero_nonfinite_gradients)
                pending_nodes.extend(next_node for next_node, _ in node.next_functions)
        return torch.autograd.grad(output, inputs, output_gradient)[0]


def _zero_nonfinite_gradients(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    """Return the `gradients` that one autograd node has computed, with zero for NaN and infinity."""
    return tuple(None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients)
