"""Wavelet denoising, and the wavelet estimate of an image's noise level, as scikit-image computes them."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.bounds import PositiveFloat
from athena.transforms.ops.execution import get_constant
from athena.transforms.ops.gradients import attach_custom_gradient, clip_to_unit_range
from athena.transforms.ops.grids import pad_images, sort_rows

# The orthonormal and symmetric Haar transform of a row-major 2x2 block: the approximation, then the three details.
_HAAR_MATRIX = ((0.5, 0.5, 0.5, 0.5), (0.5, -0.5, 0.5, -0.5), (0.5, 0.5, -0.5, -0.5), (0.5, -0.5, -0.5, 0.5))
_DB2_HIGH_PASS = (-0.12940952255126037, -0.2241438680420134, 0.8365163037378079, -0.48296291314453416)
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6744897501960817


def denoise_wavelet(
    images: Tensor,
    *,
    method: Literal["VisuShrink", "BayesShrink"] = "VisuShrink",
    levels: Annotated[int, Field(ge=1, le=12)] | None = None,
    sigma: PositiveFloat | None = None,
) -> Tensor:
    """Soft-threshold the Haar detail coefficients of each channel.

    Args:
        images: [N,C,H,W].
        method: "VisuShrink" uses one threshold for each channel, and "BayesShrink" one for each subband.
        levels: The depth of the decomposition. The default is three less than the maximum, and at least 1.
        sigma: The standard deviation of the noise. By default it is estimated for each channel.

    Returns:
        [N,C,H,W]. The surrogate gradient treats the thresholds as constants.
    """
    haar_matrix = get_constant(images.device, _HAAR_MATRIX)
    universal_factor = math.sqrt(2 * math.log(images.shape[2] * images.shape[3]))

    def denoise_level(planes: Tensor, depth: int, noise_sigma: Tensor | None) -> Tensor:
        blocks = _split_blocks(planes)
        if noise_sigma is None:
            noise_sigma = _estimate_sigma(_compute_diagonal_details(blocks.detach()))
        approximation, details = (haar_matrix @ blocks.flatten(1)).view_as(blocks).split_with_sizes([1, 3])
        if depth > 1:
            approximation = denoise_level(approximation[0], depth - 1, noise_sigma)[None]
        if method == "VisuShrink":
            threshold = noise_sigma * universal_factor
        else:
            signal_variance = details.detach().square().mean((3, 4), keepdim=True) - noise_sigma.square()
            threshold = noise_sigma.square() / signal_variance.clamp_min(torch.finfo(torch.float32).eps).sqrt()
        subbands = torch.cat([approximation, _soft_threshold(details, threshold)])
        return _merge_blocks((haar_matrix @ subbands.flatten(1)).view_as(blocks), planes.shape)

    level_count = levels or max(1, min(images.shape[2:]).bit_length() - 4)
    noise_sigma = None if sigma is None else get_constant(images.device, sigma)
    return clip_to_unit_range(denoise_level(images, level_count, noise_sigma))


def estimate_noise_sigma(images: Tensor) -> Tensor:
    """Return scikit-image's `estimate_sigma` of `images` [N,C,H,W], averaged over the channels, as [N,1,1,1]."""
    details = pad_images(images, 2, 3, "symmetric")
    for dim in (2, 3):
        taps = details.unfold(dim, len(_DB2_HIGH_PASS), 2).unbind(-1)
        details = taps[-1] * _DB2_HIGH_PASS[-1]
        for tap, weight in zip(taps[-2::-1], _DB2_HIGH_PASS[-2::-1], strict=True):
            details += tap * weight
    return _estimate_sigma(details).mean(1, keepdim=True)


def _split_blocks(planes: Tensor) -> Tensor:
    """Return the 2x2 blocks of `planes` [N,C,H,W] as [4,N,C,h,w]. An odd side repeats its last value."""
    _, channel_count, height, width = planes.shape
    if height % 2 or width % 2:
        planes = functional.pad(planes, (0, width % 2, 0, height % 2), mode="replicate")
    block_shape = channel_count, (height + 1) // 2, (width + 1) // 2
    return planes.reshape(-1, 2, block_shape[2], 2).permute(1, 3, 0, 2).reshape(4, -1, *block_shape)


def _merge_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    """Invert `_split_blocks`, and crop the planes to `shape`."""
    _, _, channel_count, row_count, column_count = blocks.shape
    rows = blocks.view(2, 2, -1, column_count)
    planes = torch.stack(rows.unbind(1), -1).transpose(0, 1).reshape(-1, channel_count, 2 * row_count, 2 * column_count)
    return planes[..., : shape[2], : shape[3]] if shape[2] % 2 or shape[3] % 2 else planes


def _compute_diagonal_details(blocks: Tensor) -> Tensor:
    """Return the diagonal Haar details of `blocks`, in PyWavelets' order of operations, which decides what is zero."""
    top, bottom = (blocks * math.sqrt(0.5)).chunk(2)
    left, right = (top - bottom).mul_(math.sqrt(0.5)).unbind()
    return left - right


def _estimate_sigma(details: Tensor) -> Tensor:
    """Return noise levels [N,C,1,1] from the median of the nonzero `details` [N,C,h,w] (Donoho and Johnstone 1994)."""
    magnitudes = sort_rows(details.abs().flatten(2))
    last_index = magnitudes.shape[2] - 1
    zero_counts = (magnitudes == 0).sum(2, keepdim=True)
    doubled_indices = zero_counts + get_constant(details.device, (last_index, last_index + 1))
    median_indices = doubled_indices.mul_(0.5).clamp_max_(last_index).long()
    return magnitudes.gather(2, median_indices).sum(2)[..., None, None] / (2 * _NORMAL_MEDIAN_ABSOLUTE_DEVIATION)


def _soft_threshold(details: Tensor, threshold: Tensor) -> Tensor:
    """Shrink `details` toward zero by `threshold`. The surrogate slope rises linearly from 0 to 1 below `threshold`."""
    values = details.detach()
    exact = values - values.maximum(-threshold).minimum(threshold)
    return attach_custom_gradient(
        lambda gradient: values.abs().div_(threshold + 1e-6).clamp_max_(1).mul_(gradient), details, exact=exact
    )
