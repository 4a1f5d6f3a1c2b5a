"""Finding out how a user's function behaves, by calling it on synthetic images."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from athena.core import seeds
from athena.core.errors import AthenaError
from athena.transforms.gradient_repair import call_with_gradient_repair, move_pixels

_REPEAT_COUNT = 8
_PERTURBATION_SIZE = 0.05


@dataclass(frozen=True)
class TransformProperties:
    """The behavior of a function on images of one shape.

    Attributes:
        device: The device on which the function is called.
        is_randomized: Whether it draws random numbers.
        needs_single_images: Whether an image's output depends on its batch, or a batch would share one random draw.
        is_differentiable: Whether its gradient predicts the effect of a small perturbation.
        has_nonfinite_gradient: Whether its gradient is NaN or infinite on a part of some images.
        source_indices: The flat index [H*W] of the input pixel for each output pixel, or None if pixels don't move.
        signature: Projections of its output that tell it from other functions. Empty if it is randomized.
    """

    device: torch.device
    is_randomized: bool
    needs_single_images: bool
    is_differentiable: bool
    has_nonfinite_gradient: bool
    source_indices: Tensor | None
    signature: list[float]


def build_probe_images(image_shape: torch.Size) -> Tensor:
    """Return three smooth noisy CPU images of `image_shape` (C,H,W). Saved signatures depend on their values."""
    with seeds.seeded(0, "probe"):
        smooth = interpolate(torch.rand(3, image_shape[0], 5, 5, dtype=torch.float32), image_shape[1:], mode="bilinear")
        return (0.8 * smooth + 0.2 * torch.rand_like(smooth)) * smooth.new_tensor([1.0, 0.8, 0.6]).view(3, 1, 1, 1)


def probe_function(function: Callable[[Tensor], Tensor], images: Tensor, name: str) -> TransformProperties:
    """Determine the properties of a function. Gradients must be enabled.

    Args:
        function: Maps [N,C,H,W] images to the same shape and device.
        images: The result of `build_probe_images`, on the device to use.
        name: Identifies `function` in error messages.

    Returns:
        Its properties.

    Raises:
        AthenaError: If its output is far outside [0,1].
    """
    with seeds.detect_random_draws() as draws:
        output = function(images).detach()
    if not (output.min() >= -1 and output.max() <= 2):  # a smaller overshoot is clipped
        raise AthenaError(
            f"The transformation {name} must return values in [0,1], got {output.min():.3g} to {output.max():.3g}. "
            "Normalization belongs inside the network."
        )
    # Only repetition detects a generator object that the function owns.
    is_randomized = draws.has_drawn or not all(function(images).equal(output) for _ in range(_REPEAT_COUNT))
    needs_single_images = is_randomized or not torch.allclose(function(images[-1:]), output[-1:], atol=1e-5)
    is_differentiable = _has_predictive_gradient(function, images)
    has_nonfinite_gradient = is_differentiable and _has_nonfinite_gradient(function, images)
    needs_sources = not is_randomized and (has_nonfinite_gradient or not is_differentiable)
    with seeds.seeded(0, "signature"):
        projections = torch.randn(4, output.numel(), dtype=torch.float32) @ output.cpu().flatten()
    return TransformProperties(
        device=images.device,
        is_randomized=is_randomized,
        needs_single_images=needs_single_images,
        is_differentiable=is_differentiable,
        has_nonfinite_gradient=has_nonfinite_gradient,
        source_indices=_trace_source_pixels(function, images, output) if needs_sources else None,
        signature=[] if is_randomized else (projections / output.numel() ** 0.5).tolist(),
    )


def _has_predictive_gradient(function: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    """Return whether the gradient of `function` predicts the effect of perturbing `images` within a factor of 10."""
    perturbed = (images + _PERTURBATION_SIZE * seeds.draw_normal(images)).clamp(0, 1)
    inputs = images.clone().requires_grad_()
    try:
        output = call_with_gradient_repair(function, inputs, seed=0, fallback=torch.zeros_like)
        with seeds.seeded(0):
            output_change = (function(perturbed) - output).detach()
        (gradient,) = torch.autograd.grad(output, inputs, output_change)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return bool(0.1 < (gradient * (perturbed - images)).sum() / output_change.square().sum() < 10)


def _has_nonfinite_gradient(function: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    """Return whether the gradient of `function` is NaN or infinite on `images`, or on a black or a white image."""
    inputs = torch.cat([images, torch.zeros_like(images[:1]), torch.ones_like(images[:1])]).requires_grad_()
    return not torch.autograd.grad(function(inputs).sum(), inputs)[0].isfinite().all()


def _trace_source_pixels(function: Callable[[Tensor], Tensor], images: Tensor, output: Tensor) -> Tensor | None:
    """Return the input pixel of each output pixel, or None unless moving them explains `output` better than not.

    Stripe patterns encode each coordinate in Gray code, which can be decoded even after a blur.
    """
    coordinates = []
    for axis, side in enumerate(images.shape[2:]):
        positions = torch.arange(side, device=images.device).unsqueeze(1 - axis).expand(images.shape[1:])[None]
        decoded = torch.zeros_like(positions[0, 0])
        for bit in reversed(range((side - 1).bit_length())):
            stripes = ((positions ^ positions >> 1) >> bit & 1).float()
            is_bit_set = (function(stripes) - function(1 - stripes)).mean((0, 1)) > 0
            decoded = decoded << 1 | (decoded & 1) ^ is_bit_set
        coordinates.append(decoded.clamp_max(side - 1))
    source_indices = (coordinates[0] * images.shape[3] + coordinates[1]).flatten()
    moved_error = (move_pixels(images, source_indices) - output).square().mean()
    return source_indices if moved_error < 0.7 * (images - output).square().mean() else None
