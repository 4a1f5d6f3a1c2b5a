"""Pointwise maps of pixel values: standardization, bit-depth reduction and a tone curve."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from athena.core.errors import AthenaError
from athena.transforms.base import BatchSource
from athena.transforms.ops.bounds import Fraction, PositiveFloat
from athena.transforms.ops.execution import get_constant
from athena.transforms.ops.gradients import attach_custom_gradient, attach_identity_gradient

_MIN_DEVIATION = 1e-3
_MAX_BITS_WITH_SURROGATE = 5
_MIN_SURROGATE_SLOPE = 0.5


def standardize_per_image(images: Tensor, *, centre: Fraction = 0.0, spread: PositiveFloat = 1.0) -> Tensor:
    """Give each of `images` [N,C,H,W] the mean `centre` and the standard deviation `spread`, then clip to [0,1]."""
    centered = images - images.mean((1, 2, 3), keepdim=True)
    variance = (centered * centered).mean((1, 2, 3), keepdim=True).clamp_min(_MIN_DEVIATION**2)
    scaled = centered * (spread / variance.sqrt())
    return _clip_with_surrogate_gradient(scaled.add_(centre) if centre else scaled)


def standardize_per_channel(
    images: Tensor,
    *,
    mean: list[Fraction] | None = None,
    deviation: list[PositiveFloat] | None = None,
    centre: Fraction = 0.0,
    spread: PositiveFloat = 1.0,
) -> Tensor:
    """Standardize each channel with the statistics of the training set, then clip to [0,1].

    Args:
        images: [N,C,H,W].
        mean: The mean of each channel in the training set.
        deviation: The standard deviation of each channel in the training set.
        centre: The value to which `mean` maps.
        spread: The standard deviation after scaling.

    Returns:
        [N,C,H,W].

    Raises:
        AthenaError: If `mean` or `deviation` is None or does not have C values.
    """
    if mean is None or deviation is None:
        raise AthenaError("augment_feature_std_norm needs training-set statistics. Call .fit(images) first.")
    channel_count = images.shape[1]
    if not len(mean) == len(deviation) == channel_count:
        raise AthenaError(
            f"augment_feature_std_norm needs statistics for {channel_count} channels, "
            f"got mean={mean} and deviation={deviation}."
        )
    # Batch normalization in inference mode is the one operator that scales and shifts channels in a single pass.
    means = get_constant(images.device, tuple(mean))
    variances = get_constant(images.device, tuple((value / spread) ** 2 for value in deviation))
    biases = get_constant(images.device, (centre,) * channel_count)
    weights = get_constant(images.device, (1.0,) * channel_count)
    return _clip_with_surrogate_gradient(functional.batch_norm(images, means, variances, weights, biases, eps=1e-30))


def compute_channel_statistics(batches: BatchSource) -> dict[str, list[float]]:
    """Compute the parameters `mean` and `deviation` of `standardize_per_channel`.

    Args:
        batches: Returns the training images in [N,C,H,W] batches.

    Returns:
        The two parameters by name, each with C values.

    Raises:
        AthenaError: If there are no images.
    """
    pixel_count = 0
    value_sums = torch.zeros(())
    square_sums = torch.zeros(())
    for batch in batches():
        values = batch.detach().cpu().double()
        pixel_count += values[:, 0].numel()
        value_sums = value_sums + values.sum((0, 2, 3))
        square_sums = square_sums + values.square().sum((0, 2, 3))
    if not pixel_count:
        raise AthenaError("Fitting needs at least one image, got none.")
    mean = value_sums / pixel_count
    deviation = (square_sums / pixel_count - mean.square()).clamp_min(_MIN_DEVIATION**2).sqrt()
    return {"mean": mean.round(decimals=6).tolist(), "deviation": deviation.round(decimals=6).tolist()}


def reduce_bit_depth(images: Tensor, *, bits: Annotated[int, Field(ge=1, le=8)] = 3) -> Tensor:
    """Round `images` [N,C,H,W] to 2**`bits` levels (Xu et al. 2018). 8 bits equal a round trip through PNG."""
    max_level = 2**bits - 1
    values = images.detach()
    exact = (values * max_level).round_().div_(max_level)
    if bits > _MAX_BITS_WITH_SURROGATE:
        return attach_identity_gradient(images, exact=exact)

    def compute_surrogate_gradient(gradient: Tensor) -> Tensor:
        # The slope is largest at the rounding thresholds, where a small change reaches the next level.
        return gradient.addcmul(gradient, (values * (2 * math.pi * max_level)).cos_(), value=-0.5)

    return attach_custom_gradient(compute_surrogate_gradient, images, exact=exact)


def apply_tone_curve(images: Tensor, *, black: Fraction = 0.1, knee: Fraction = 0.2, lift: Fraction = 0.4) -> Tensor:
    """Apply a piecewise linear curve, so that a perturbation of up to `black` has no effect on a black background.

    Args:
        images: [N,C,H,W].
        black: The largest value that maps to 0.
        knee: The value that maps to `lift`. 1 maps to 1.
        lift: The output at `knee`.

    Returns:
        [N,C,H,W].

    Raises:
        AthenaError: Unless `black` < `knee` < 1.
    """
    if not black < knee < 1:
        raise AthenaError(f"tone_curve needs black < knee < 1, got black={black} and knee={knee}.")
    values = images.detach()
    lower_slope = lift / (knee - black)
    upper_slope = (1 - lift) / (1 - knee)
    exact = ((values.clamp(black, knee) - black) * lower_slope + (values - knee).relu_() * upper_slope).clamp_(0, 1)

    def compute_surrogate_gradient(gradient: Tensor) -> Tensor:
        # A minimum slope lets an attack leave the constant segment, where the true gradient is zero.
        slopes = torch.full_like(values, _MIN_SURROGATE_SLOPE)
        slopes.masked_fill_(values > black, max(lower_slope, _MIN_SURROGATE_SLOPE))
        return gradient * slopes.masked_fill_(values > knee, max(upper_slope, _MIN_SURROGATE_SLOPE))

    return attach_custom_gradient(compute_surrogate_gradient, images, exact=exact)


def _clip_with_surrogate_gradient(values: Tensor) -> Tensor:
    """Clip the temporary tensor `values` to [0,1]. The gradient decays with the distance from that range."""
    if not values.requires_grad:
        return values.clamp_(0, 1)
    exact = values.detach().clamp(0, 1)
    return attach_custom_gradient(
        lambda gradient: gradient / (1 + ((values.detach() - exact) * 5).square()), values, exact=exact
    )
