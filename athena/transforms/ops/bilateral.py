"""OpenCV's 8-bit bilateral filter, iterated. Levels are integers from 0 to 255, stored as float32."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.execution import cache_constant, is_eager_cpu, map_chunks
from athena.transforms.ops.grids import build_padding_indices, list_disk_offsets, transpose_planes
from athena.transforms.ops.iteration import iterate_until_converged

_MAX_DIRECT_RADIUS = 16
_DOWNSAMPLED_SIDE = 20
_MIN_SIGMA_FOR_SERIES = 128
_MAX_PAIRS_PER_CHUNK = 2**19


def apply_bilateral_filter(
    levels: Tensor, *, pass_count: int, diameter: int, sigma_color: float, sigma_space: float
) -> Tensor:
    """Apply the bilateral filter repeatedly, rounding after each pass.

    Args:
        levels: [N,C,H,W].
        pass_count: The number of passes. Those after a pass that changes nothing are skipped.
        diameter: The diameter of the window, in pixels.
        sigma_color: The standard deviation of the range kernel, in levels.
        sigma_space: The standard deviation of the spatial kernel, in pixels.

    Returns:
        Levels [N,C,H,W].
    """
    radius = max(1, diameter // 2)
    height, width = levels.shape[2:]
    if radius > _MAX_DIRECT_RADIUS and max(height, width) > 2 * _DOWNSAMPLED_SIDE:
        # A window this wide removes all detail, so it is applied to a downsampled copy, which keeps the cost linear.
        factor = min(max(height, width) / _DOWNSAMPLED_SIDE, radius / 4, max(2, sigma_space / 2))
        filtered = apply_bilateral_filter(
            functional.adaptive_avg_pool2d(levels, (math.ceil(height / factor), math.ceil(width / factor))),
            pass_count=pass_count,
            diameter=round(diameter / factor),
            sigma_color=sigma_color,
            sigma_space=sigma_space / factor,
        )
        return functional.interpolate(filtered, (height, width), mode="bilinear").round()
    filter_once = _select_algorithm(levels, radius, sigma_color, sigma_space)

    def run_pass(current: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        filtered = filter_once(current).round().contiguous()
        return (current - filtered).abs_().flatten(1).amax(1) == 0, (filtered,)

    return map_chunks(lambda chunk: iterate_until_converged(run_pass, (chunk,), pass_count), levels.contiguous())


def _select_algorithm(
    levels: Tensor, radius: int, sigma_color: float, sigma_space: float
) -> Callable[[Tensor], Tensor]:
    """Return the fastest function that computes one unrounded pass over images of the shape of `levels`."""
    _, channel_count, height, width = levels.shape
    device = levels.device
    if radius > _MAX_DIRECT_RADIUS or (channel_count > 1 and height * width <= 3 * radius**2):
        log_weights = _build_pairwise_log_weights(device, height, width, radius, sigma_space)
        return partial(_filter_by_pairs, log_weights=log_weights, sigma_color=sigma_color)
    rows, columns = (build_padding_indices(device, side, radius, radius, "reflect") for side in (height, width))
    if channel_count == 1 and sigma_color >= _MIN_SIGMA_FOR_SERIES:
        filter_batch_last = partial(_filter_by_series, kernel=_build_spatial_kernel(device, radius, sigma_space))
    else:
        filter_batch_last = partial(_filter_by_offsets, radius=radius, sigma_space=sigma_space)

    def filter_once(images: Tensor) -> Tensor:
        # In the layout [C,H,W,N], a shifted window of small images still has long contiguous rows.
        batch_last = transpose_planes(images.flatten(1)).contiguous().view(channel_count, height, width, -1)
        padded = batch_last.index_select(2, columns).index_select(1, rows)
        filtered = filter_batch_last(batch_last, padded, sigma_color)
        return transpose_planes(filtered.flatten(0, 2)).reshape(images.shape)

    return filter_once


def _filter_by_offsets(
    levels: Tensor, padded: Tensor, sigma_color: float, *, radius: int, sigma_space: float
) -> Tensor:
    """Filter `levels` [C,H,W,N] one window offset at a time. An offset and its negative have the same weights."""
    _, height, width, _ = levels.shape
    scale = sigma_color * math.sqrt(2)
    padded = padded / scale
    weighted_differences = torch.zeros_like(levels)
    weight_sums = torch.ones_like(levels[0])
    offsets = list_disk_offsets(radius)
    for row_offset, column_offset in offsets[len(offsets) // 2 + 1 :]:
        left_margin = column_offset if column_offset > 0 else 0  # torch.while_loop can't trace the built-in max
        right_margin = left_margin - column_offset
        left = radius - left_margin
        right = radius + width + right_margin
        neighbors = padded[:, radius : radius + height + row_offset, left + column_offset : right + column_offset]
        differences = neighbors - padded[:, radius - row_offset : radius + height, left:right]
        distances = differences.abs().sum(0)
        log_weights = torch.full_like(distances, -(row_offset**2 + column_offset**2) / (2 * sigma_space**2))
        weights = log_weights.addcmul_(distances, distances, value=-1).exp_()
        for row, column, sign in ((row_offset, left_margin, 1), (0, right_margin, -1)):
            pixel_weights = weights[row : row + height, column : column + width]
            pixel_differences = differences[:, row : row + height, column : column + width]
            weighted_differences.addcmul_(pixel_differences, pixel_weights, value=sign)
            weight_sums.add_(pixel_weights)
    return levels.addcdiv(weighted_differences, weight_sums, value=scale)


def _filter_by_series(levels: Tensor, padded: Tensor, sigma_color: float, *, kernel: Tensor) -> Tensor:
    """Filter `levels` [1,H,W,N] by expanding exp(-(a-b)**2 / 2) as a series in a*b: each term is a convolution."""
    _, height, width, _ = levels.shape
    max_product = (127.5 / sigma_color) ** 2
    term_count = 2
    while max_product**term_count / math.factorial(term_count) >= 1e-4:
        term_count += 1
    values = (levels[0] - 127.5) / sigma_color
    padded_values = (padded[0] - 127.5) / sigma_color
    powers = [padded_values.square().mul_(-0.5).exp_()]
    for _ in range(term_count):
        powers.append(powers[-1] * padded_values)
    planes = torch.cat(powers, 2)[None].permute(0, 3, 1, 2)
    if is_eager_cpu(planes):  # a depthwise convolution is faster, but its number of groups can't be a free dimension
        moments = functional.conv2d(planes, kernel.expand(planes.shape[1], 1, -1, -1), groups=planes.shape[1])
    else:
        moments = functional.conv2d(planes.transpose(0, 1).contiguous(), kernel[None, None]).transpose(0, 1)
    moments = moments.permute(0, 2, 3, 1).reshape(height, width, term_count + 1, -1)
    sums = moments[:, :, -2:]
    for order in range(term_count - 1, 0, -1):
        sums = moments[:, :, order - 1 : order + 1].addcmul(sums, values[:, :, None], value=1 / order)
    return (sums[:, :, 1] / sums[:, :, 0]).mul_(sigma_color).add_(127.5)[None]


def _filter_by_pairs(levels: Tensor, *, log_weights: Tensor, sigma_color: float) -> Tensor:
    """Filter `levels` [N,C,H,W] over all pairs of pixels, which is faster when the window exceeds the image."""

    def filter_chunk(pixels: Tensor) -> Tensor:
        first_channel, *other_channels = (pixels / (sigma_color * math.sqrt(2))).unbind(1)
        distances = (first_channel[:, :, None] - first_channel[:, None]).abs_()
        for channel in other_channels:
            distances += (channel[:, :, None] - channel[:, None]).abs_()
        weights = torch.addcmul(log_weights, distances, distances, value=-1).exp_()
        return pixels @ weights / weights.sum(1, keepdim=True)

    pixels = levels.flatten(2)
    if torch.compiler.is_compiling():
        return filter_chunk(pixels).view_as(levels)
    chunk_size = max(1, _MAX_PAIRS_PER_CHUNK * (1 if pixels.is_cpu else 64) // log_weights.numel())
    return torch.cat([filter_chunk(chunk) for chunk in pixels.split(chunk_size)]).view_as(levels)


@cache_constant
def _build_spatial_kernel(device: torch.device, radius: int, sigma: float) -> Tensor:
    """Return the unnormalized Gaussian weights [2r+1,2r+1] of the disk of `radius`."""
    squared_offsets = torch.arange(-radius, radius + 1, dtype=torch.float32, device=device).square()
    squared_distances = squared_offsets + squared_offsets[:, None]
    return torch.exp(squared_distances / (-2 * sigma**2)) * (squared_distances <= radius**2)


@cache_constant
def _build_pairwise_log_weights(device: torch.device, height: int, width: int, radius: int, sigma: float) -> Tensor:
    """Return the log [P,P] of the spatial weight of each source pixel (row), reflections included, in each output."""
    rows, columns = (
        functional.one_hot(
            build_padding_indices(device, side, radius, radius, "reflect").unfold(0, 2 * radius + 1, 1), side
        ).float()
        for side in (height, width)
    )
    weights = torch.einsum("iak,ab,jbl->klij", rows, _build_spatial_kernel(device, radius, sigma), columns)
    return weights.reshape(height * width, -1).clamp_min(1e-20).log()
