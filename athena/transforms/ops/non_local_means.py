"""Non-local means denoising (Buades et al. 2005), as scikit-image computes it.

Padded planes are flattened, so that an offset between two pixels is one integer and a row of offsets is one view.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.bounds import OddWindowSize, PositiveFloat, WindowSize
from athena.transforms.ops.execution import map_chunks
from athena.transforms.ops.gradients import attach_custom_gradient
from athena.transforms.ops.grids import build_gaussian_kernel, pad_images
from athena.transforms.ops.wavelets import estimate_noise_sigma

_LOG2_E = math.log2(math.e)  # exponents are in base 2, which is faster
_DISTANCE_CUTOFF = 5.0 * _LOG2_E
_MIN_EXPONENT = -58.0  # a negligible weight that is not a slow denormal number


def denoise_non_local_means(
    images: Tensor,
    *,
    patch: OddWindowSize = 5,
    distance: WindowSize = 6,
    strength: PositiveFloat = 0.8,
    fast: bool = False,
) -> Tensor:
    """Average each pixel with the nearby pixels whose surrounding patches are similar.

    Args:
        images: [N,C,H,W].
        patch: The side of a patch, in pixels.
        distance: The largest offset to a neighbor along each axis, in pixels.
        strength: The filter parameter h, as a multiple of the image's estimated noise level.
        fast: Compare patches with a box window and include the reflected border, instead of a Gaussian window.

    Returns:
        [N,C,H,W]. The surrogate gradient treats the weights as constants.
    """
    values = images.detach()
    guide = values * (1 / (strength * estimate_noise_sigma(values).clamp_min(1e-4) * math.sqrt(values.shape[1])))
    sum_neighbors = partial(_sum_neighbors, patch_size=patch, distance=distance, is_fast=fast)
    # An extra channel of ones gives the sum of the weights.
    signal = torch.cat([values, torch.ones_like(values[:, :1])], 1)
    sums = map_chunks(sum_neighbors, signal, guide, copy_count=distance)
    weight_sums = sums[:, -1:]

    def compute_surrogate_gradient(gradient: Tensor) -> Tensor:
        # With constant weights, the filter is symmetric except for its normalization.
        return map_chunks(sum_neighbors, gradient / weight_sums, guide, copy_count=distance)

    return attach_custom_gradient(compute_surrogate_gradient, images, exact=(sums[:, :-1] / weight_sums).clamp_(0, 1))


def _sum_neighbors(signal: Tensor, guide: Tensor, *, patch_size: int, distance: int, is_fast: bool) -> Tensor:
    """Sum `signal` [N,S,H,W] over each pixel's neighbors, weighted by the patch similarity in `guide` [N,C,H,W]."""
    height, width = guide.shape[2:]
    margin = distance + patch_size // 2
    # Where the padding of `signal` is zero, consecutive rows can share it.
    shared_columns = 0 if is_fast else margin - max(patch_size // 2, (distance + 1) // 2)
    row_stride = width + 2 * (margin - shared_columns)

    def flatten_rows(padded: Tensor) -> Tensor:
        return functional.pad(padded.narrow(3, shared_columns, row_stride).flatten(2), (shared_columns,) * 2)

    guide = flatten_rows(pad_images(guide, margin, margin, "reflect"))
    signal = pad_images(signal, margin, margin, "reflect") if is_fast else functional.pad(signal, (margin,) * 4)
    signal = flatten_rows(signal)
    start = margin * (row_stride + 1)
    length = (height - 1) * row_stride + width
    end = start + length
    patch_reach = patch_size // 2 * (row_stride + 1)
    compute_weights = _compute_box_weights if is_fast else _compute_gaussian_weights
    partial_sums = signal.new_zeros(*signal.shape[:2], 2 * distance + 1, length)
    for row_offset in range(distance + 1):
        # Only positive offsets are visited: the weight of the pair (p, p + offset) serves both of its pixels.
        min_offset = row_offset * row_stride - distance if row_offset else 1
        max_offset = row_offset * row_stride + distance
        offset_count = max_offset - min_offset + 1
        first = start - max_offset
        patches = guide[:, :, None, first - patch_reach : end + patch_reach]
        neighbor_patches = guide[..., first - patch_reach + min_offset : end + patch_reach + max_offset]
        neighbor_patches = neighbor_patches.unfold(2, patches.shape[3], 1)
        # Without `out`, the result would have the offsets as its innermost axis, which is not vectorized.
        differences = torch.sub(neighbor_patches, patches, out=guide.new_empty(neighbor_patches.shape))
        first_channel, *other_channels = differences.split(1, dim=1)
        squares = first_channel * first_channel
        for channel in other_channels:
            squares.addcmul_(channel, channel)
        weights = compute_weights(squares, patch_size, row_stride)
        # Reading the weights with a row length that is one shorter shifts each row by its own offset.
        skewed_weights = weights.flatten(2)[..., offset_count - 1 :].unfold(2, length, end - first - 1)
        earlier_weights = skewed_weights[:, :, :offset_count].flip(2)
        row_sums = partial_sums[:, :, :offset_count]
        row_sums.addcmul_(earlier_weights, signal[..., first : end - min_offset].unfold(2, length, 1))
        row_sums.addcmul_(
            weights[..., max_offset:], signal[..., start + min_offset : end + max_offset].unfold(2, length, 1)
        )
    return partial_sums.sum(2).add_(signal[..., start:end]).unfold(2, width, row_stride)


def _compute_gaussian_weights(squares: Tensor, patch_size: int, row_stride: int) -> Tensor:
    """Return exp(-d), where d sums the flattened squared differences `squares` under a Gaussian window."""
    kernel = build_gaussian_kernel((patch_size - 1) / 4, patch_size // 2)
    row_sums = _correlate_flat(squares, [-_LOG2_E * weight for weight in kernel], 1)
    # scikit-image discards a patch whose distance exceeds the cutoff before its last row is added.
    exponents = _correlate_flat(row_sums[..., :-row_stride], list(kernel[:-1]), row_stride)
    exponents = torch.threshold_(exponents, -_DISTANCE_CUTOFF, _MIN_EXPONENT)
    return (
        exponents.add_(row_sums[..., (patch_size - 1) * row_stride :], alpha=kernel[-1])
        .clamp_min_(_MIN_EXPONENT)
        .exp2_()
    )


def _compute_box_weights(squares: Tensor, patch_size: int, row_stride: int) -> Tensor:
    """Like `_compute_gaussian_weights`, with scikit-image's box window, which omits the first row and column."""
    row_sums = _correlate_flat(squares[..., row_stride + 1 :], [1.0] * (patch_size - 1), 1)
    exponents = _correlate_flat(row_sums, [-_LOG2_E / patch_size**2] * (patch_size - 1), row_stride)
    return torch.threshold_(exponents, -_DISTANCE_CUTOFF, _MIN_EXPONENT).exp2_()


def _correlate_flat(values: Tensor, kernel: list[float], dilation: int) -> Tensor:
    """Correlate the last axis of `values` with `kernel`, whose taps are `dilation` apart, without padding."""
    length = values.shape[-1] - (len(kernel) - 1) * dilation
    total = values[..., :length] * kernel[0]
    for index, weight in enumerate(kernel[1:], 1):
        total.add_(values.narrow(-1, index * dilation, length), alpha=weight)
    return total
