"""Masks for certified defenses: the output is independent of every pixel that is set to the fill value."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from athena.core.errors import AthenaError
from athena.transforms.ops.bounds import Fraction
from athena.transforms.ops.execution import cache_constant, get_constant

Fill = Fraction | Annotated[list[Fraction], Field(min_length=1)]
Rectangles = Annotated[list[Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)]], Field(min_length=1)]

# 2**32 divided by the plastic number and by its square: the increments of the R2 low-discrepancy sequence.
_COLUMN_INCREMENT = 3242174889
_ROW_INCREMENT = 2447445414


def mask_rectangles(images: Tensor, *, rectangles: Rectangles, fill: Fill = 0.5) -> Tensor:
    """Set rectangles to a constant, as PatchCleanser does (Xiang et al. 2022).

    Args:
        images: [N,C,H,W].
        rectangles: [top, left, height, width] of each rectangle, in pixels. Parts outside the image are ignored.
        fill: The value of the masked pixels, or one value for each channel.

    Returns:
        The masked images [N,C,H,W].

    Raises:
        AthenaError: If `fill` is a list whose length is not C.
    """
    is_kept = _build_rectangle_mask(images.device, images.shape[2], images.shape[3], tuple(map(tuple, rectangles)))
    return _apply_mask(images, is_kept, fill)


def keep_pixel_partition(
    images: Tensor, *, index: NonNegativeInt = 0, count: PositiveInt = 2, fill: Fill = 0.5
) -> Tensor:
    """Keep one of `count` disjoint subsets of the pixels, each with all its channels (Hammoudeh and Lowd 2023).

    The subsets cover the image, differ in size by at most one pixel, and are each spread evenly. They depend only on
    H, W and `count`.

    Args:
        images: [N,C,H,W].
        index: The subset to keep, from 0 to `count` - 1.
        count: The number of subsets.
        fill: The value of the other pixels, or one value for each channel.

    Returns:
        The masked images [N,C,H,W].

    Raises:
        AthenaError: If `index` is not less than `count`, or `fill` is a list whose length is not C.
    """
    if index >= count:
        raise AthenaError(f"pixel_partition needs index < count, got index={index} and count={count}.")
    partition_indices = _assign_partitions(images.device, images.shape[2], images.shape[3], count)
    return _apply_mask(images, partition_indices == index, fill)


def _apply_mask(images: Tensor, is_kept: Tensor, fill: float | list[float]) -> Tensor:
    """Return `images` with `fill` wherever `is_kept` [H,W] is False."""
    if not isinstance(fill, list):
        return torch.where(is_kept, images, get_constant(images.device, fill))
    if len(fill) != images.shape[1]:
        raise AthenaError(f"fill must have one value for each of the {images.shape[1]} channels, got {fill}.")
    return torch.where(is_kept, images, get_constant(images.device, tuple(fill))[:, None, None])


@cache_constant
def _build_rectangle_mask(
    device: torch.device, height: int, width: int, rectangles: tuple[tuple[int, ...], ...]
) -> Tensor:
    """Return a bool [H,W] tensor that is False inside `rectangles`."""
    is_kept = np.ones((height, width), dtype=bool)
    for top, left, rectangle_height, rectangle_width in rectangles:
        is_kept[top : top + rectangle_height, left : left + rectangle_width] = False
    return torch.from_numpy(is_kept).to(device)


@cache_constant
def _assign_partitions(device: torch.device, height: int, width: int, count: int) -> Tensor:
    """Return the partition index [H,W] of each pixel. Integer arithmetic makes it the same on every platform."""
    rows, columns = np.indices((height, width), dtype=np.int64)
    keys = (rows * _ROW_INCREMENT + columns * _COLUMN_INCREMENT) % 2**32
    ranks = keys.ravel().argsort(kind="stable").argsort()
    return torch.from_numpy(ranks * min(count, ranks.size) // ranks.size).view(height, width).to(device)
