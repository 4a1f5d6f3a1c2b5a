"""Filters that select a value from each window by its rank: morphology and medians.

The true gradient of a rank filter reaches one pixel of the window, although the pixels with nearly the same value must
change too. The surrogate gradient is distributed over the window by each pixel's distance from the selected value.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from athena.core.errors import AthenaError
from athena.transforms.ops.bounds import Radius, WindowSize
from athena.transforms.ops.execution import cache_constant, is_eager_cpu, map_chunks
from athena.transforms.ops.gradients import attach_custom_gradient, attach_identity_gradient
from athena.transforms.ops.grids import pad_images
from athena.transforms.ops.windows import WindowLayout

_TIE_TEMPERATURE = 1 / 255
_MAX_TIE_EXPONENT = 43  # larger exponents would give denormal weights, which are slow
_OUTSIDE_VALUE = 9.0
_MAX_VALUES_FOR_POOLING = 2**11


class _Comparator(NamedTuple):
    """One exchange of a sorting network, and which of its two outputs are used later."""

    low_index: int
    high_index: int
    is_low_used: bool
    is_high_used: bool


def apply_morphology(
    images: Tensor, *, kind: Literal["erosion", "dilation", "opening", "closing", "gradient"], size: WindowSize = 2
) -> Tensor:
    """Apply the grayscale morphology `kind` to `images` [N,C,H,W], with a square of `size` anchored as in OpenCV."""
    erode = partial(apply_minimum_filter, size=size)
    dilate = partial(apply_maximum_filter, size=size)
    match kind:
        case "erosion":
            return erode(images)
        case "dilation":
            return dilate(images)
        case "opening":
            return dilate(erode(images))
        case "closing":
            return erode(dilate(images))
        case "gradient":
            return dilate(images).sub_(erode(images))


def apply_minimum_filter(images: Tensor, *, size: WindowSize = 3) -> Tensor:
    """Select the smallest value in each square window of side `size` of `images` [N,C,H,W]."""
    return _apply_extremum_filter(images, size, is_maximum=False)


def apply_maximum_filter(images: Tensor, *, size: WindowSize = 3) -> Tensor:
    """Select the largest value in each square window of side `size` of `images` [N,C,H,W]."""
    return _apply_extremum_filter(images, size, is_maximum=True)


def apply_median_filter(images: Tensor, *, size: WindowSize = 3) -> Tensor:
    """Select the median of each square window of side `size` of `images` [N,C,H,W], with SciPy's default padding."""
    return apply_rank_filter(images, size=size, rank=size**2 // 2)


def apply_rank_filter(images: Tensor, *, size: WindowSize = 3, rank: Annotated[int, Field(ge=0)] = 5) -> Tensor:
    """Select the value of a given rank in each square window, with SciPy's default padding.

    Args:
        images: [N,C,H,W].
        size: The side of the window, in pixels.
        rank: The index in the window's sorted values; 0 is the minimum.

    Returns:
        [N,C,H,W].

    Raises:
        AthenaError: If `rank` is not less than `size` squared.
    """
    if rank >= size**2:
        raise AthenaError(f"rank must be from 0 to {size**2 - 1} for size={size}, got {rank}.")
    padded = pad_images(images, size // 2, (size - 1) // 2, "symmetric")
    layout = WindowLayout.for_square(images, size)

    def select_rank(chunk: Tensor) -> Tensor:
        if (size, rank) == (3, 4):
            return layout.unflatten(_select_median_3x3(chunk.flatten(2), layout.row_stride))
        return layout.unflatten(_select_ranks(layout.get_views(chunk), (rank,))[0])

    return _attach_tie_gradient(padded, layout, map_chunks(select_rank, padded.detach()))


def compute_segmentation_gradient(images: Tensor, *, median_radius: Radius = 2, radius: Radius = 1) -> Tensor:
    """Compute scikit-image's rank gradient of the median-filtered 8-bit image.

    Args:
        images: [N,C,H,W].
        median_radius: The radius of the median's disk, in pixels.
        radius: The radius of the disk over which the minimum is subtracted from the maximum.

    Returns:
        [N,C,H,W].
    """
    quantized = attach_identity_gradient(images, exact=(images.detach() * 255).round_().div_(255))
    # Positions outside the image sort last, and the rank of the median decreases to match.
    padded = functional.pad(quantized, (median_radius,) * 4, value=_OUTSIDE_VALUE)
    median_layout = WindowLayout.for_disk(images, median_radius)
    rank_masks = _build_median_rank_masks(images.device, images.shape[2], images.shape[3], median_radius)

    def select_median(chunk: Tensor) -> Tensor:
        candidates = _select_ranks(median_layout.get_views(chunk), tuple(rank_masks))
        return median_layout.unflatten(reduce(torch.add, map(torch.mul, candidates, rank_masks.values())))

    medians = _attach_tie_gradient(padded, median_layout, map_chunks(select_median, padded.detach()))
    padded = pad_images(medians, radius, radius, "edge")
    layout = WindowLayout.for_disk(images, radius)
    views = layout.get_views(padded.detach())
    maxima = _attach_tie_gradient(padded, layout, layout.unflatten(reduce(torch.maximum, views)))
    return maxima - _attach_tie_gradient(padded, layout, layout.unflatten(reduce(torch.minimum, views)))


@cache_constant
def count_disk_pixels(device: torch.device, height: int, width: int, radius: int) -> Tensor:
    """Return how many pixels of the disk of `radius` around each pixel are inside the image, as a flat [1,1,L]."""
    ones = torch.ones(1, 1, height, width, dtype=torch.float32, device=device)
    layout = WindowLayout.for_disk(ones, radius)
    counts = reduce(torch.add, layout.get_views(functional.pad(ones, (radius,) * 4)))
    return layout.flatten(layout.unflatten(counts) - counts.amax()) + counts.amax()


@cache_constant
def _build_median_rank_masks(device: torch.device, height: int, width: int, radius: int) -> dict[int, Tensor]:
    """Map each rank to the flat 0/1 mask of the pixels whose disk of `radius` has its median at that rank."""
    median_ranks = count_disk_pixels(device, height, width, radius) // 2
    return {int(rank): (median_ranks == rank).float() for rank in sorted(set(median_ranks.flatten().tolist()))}


def _apply_extremum_filter(images: Tensor, size: int, *, is_maximum: bool) -> Tensor:
    """Select the maximum or the minimum of each square window of side `size` of `images`."""
    values = images.detach()
    if is_eager_cpu(values) and values.numel() > _MAX_VALUES_FOR_POOLING:
        exact = _grow_extremum_window(values, size, torch.maximum if is_maximum else torch.minimum)
    else:
        pooled = functional.max_pool2d(values if is_maximum else -values, size, 1, size // 2)
        pooled = pooled[..., : values.shape[2], : values.shape[3]]
        exact = pooled if is_maximum else -pooled
    if not images.requires_grad:
        return exact
    padded = pad_images(images, size // 2, (size - 1) // 2, "edge")
    return _attach_tie_gradient(padded, WindowLayout.for_square(images, size), exact)


def _grow_extremum_window(images: Tensor, size: int, select: Callable[..., Tensor]) -> Tensor:
    """Grow the window by one neighbor at a time, shifting the whole batch as one array and restoring the edges."""
    source = images.contiguous()
    buffers = torch.empty_like(source), torch.empty_like(source)
    passes = [(dim, extent) for dim in (2, 3) for extent in range(1, size)]
    for index, (dim, extent) in enumerate(passes):
        target = buffers[index % 2]
        offset = images.shape[3] if dim == 2 else 1
        flat_source = source.view(-1)
        flat_target = target.view(-1)[offset:] if extent % 2 else target.view(-1)[:-offset]
        select(flat_source[offset:], flat_source[:-offset], out=flat_target)
        edge_index = 0 if extent % 2 else -1
        target.select(dim, edge_index).copy_(source.select(dim, edge_index))
        source = target
    return source if passes else images.clone()


def _attach_tie_gradient(padded: Tensor, layout: WindowLayout, exact: Tensor) -> Tensor:
    """Return `exact`, selected from the windows of `padded`, with the surrogate gradient of this module."""

    def distribute_gradient(padded_chunk: Tensor, selected: Tensor, gradient: Tensor) -> Tensor:
        distances = torch.stack(layout.get_views(padded_chunk)).sub_(layout.flatten(selected)).abs_()
        weights = distances.mul_(-math.log2(math.e) / _TIE_TEMPERATURE).clamp_min_(-_MAX_TIE_EXPONENT).exp2_()
        return layout.scatter_add(weights.mul_(layout.flatten(gradient) / weights.sum(0)), padded_chunk)

    return attach_custom_gradient(
        lambda gradient: map_chunks(distribute_gradient, padded.detach(), exact, gradient, copy_count=2),
        padded,
        exact=exact,
    )


def _select_median_3x3(flat: Tensor, row_stride: int) -> Tensor:
    """Return the 3x3 medians of `flat` padded planes. Each column of three is sorted once, for three windows."""

    def get_neighbors(values: Tensor, offset: int) -> list[Tensor]:
        return [values.narrow(2, index * offset, values.shape[2] - 2 * offset) for index in range(3)]

    def select_median(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        return third.clamp(first.minimum(second), first.maximum(second))

    top, center, bottom = get_neighbors(flat, row_stride)
    low = top.minimum(center)
    high = top.maximum(center)
    return select_median(
        reduce(torch.maximum, get_neighbors(low.minimum(bottom), 1)),
        reduce(torch.minimum, get_neighbors(high.maximum(bottom), 1)),
        select_median(*get_neighbors(bottom.clamp(low, high), 1)),
    )


def _select_ranks(values: list[Tensor], ranks: tuple[int, ...]) -> list[Tensor]:
    """Return the elementwise order statistics `ranks` of `values`. A sorting network is 10x as fast as sorting."""
    for comparator in _build_selection_network(len(values), ranks):
        first = values[comparator.low_index]
        second = values[comparator.high_index]
        if comparator.is_low_used:
            values[comparator.low_index] = torch.minimum(first, second)
        if comparator.is_high_used:
            values[comparator.high_index] = torch.maximum(first, second)
    return [values[rank] for rank in ranks]


@cache
def _build_selection_network(value_count: int, ranks: tuple[int, ...]) -> list[_Comparator]:
    """Return the comparators of a sorting network for `value_count` values on which `ranks` depend."""
    used_indices = set(ranks)
    comparators = []
    for low_index, high_index in reversed(list(_generate_merge_exchanges(value_count))):
        if low_index in used_indices or high_index in used_indices:
            comparators.append(
                _Comparator(low_index, high_index, low_index in used_indices, high_index in used_indices)
            )
            used_indices |= {low_index, high_index}
    return comparators[::-1]


def _generate_merge_exchanges(value_count: int) -> Iterator[tuple[int, int]]:
    """Generate the index pairs of Batcher's merge exchange sort of `value_count` values."""
    highest_bit = 1 << (value_count - 1).bit_length() >> 1
    bit = highest_bit
    while bit:
        limit = highest_bit
        required_bit = 0
        distance = bit
        while distance:
            for index in range(value_count - distance):
                if index & bit == required_bit:
                    yield index, index + distance
            distance = limit - bit
            required_bit = bit
            limit >>= 1
        bit >>= 1
