"""Random augmentation of a batch [N,C,H,W] on its device, with static shapes and no host synchronization."""

import torch
from torch import Tensor
from torch.nn import functional

from athena.core import seeds
from athena.core.geometry import expand_per_image

_MAX_SHIFT_FRACTION = 1 / 16


def flip_randomly(images: Tensor) -> Tensor:
    """Return `images` with each one mirrored horizontally with probability 0.5."""
    is_flipped = seeds.draw_uniform(images, len(images)) < 0.5
    return torch.where(expand_per_image(is_flipped), images.flip(3), images)


def shift_randomly(images: Tensor) -> Tensor:
    """Return `images` with each one translated by whole pixels, up to a sixteenth of each side, and filled with 0."""
    image_count, _, height, width = images.shape
    max_rows = round(height * _MAX_SHIFT_FRACTION)
    max_columns = round(width * _MAX_SHIFT_FRACTION)
    padded = functional.pad(images, (max_columns, max_columns, max_rows, max_rows))
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    row_offsets = seeds.draw_integers(images, 2 * max_rows + 1, image_count)
    column_offsets = seeds.draw_integers(images, 2 * max_columns + 1, image_count)
    return windows[torch.arange(image_count, device=images.device), :, row_offsets, column_offsets]


def apply_cutout(images: Tensor, side_fraction: float) -> Tensor:
    """Return `images` with a gray rectangle of `side_fraction` of each side at a random center (DeVries 2017)."""
    if not side_fraction:
        return images
    is_row_covered, is_column_covered = (
        (torch.linspace(0, 1, side, device=images.device) - seeds.draw_uniform(images, len(images), 1)).abs()
        < side_fraction / 2
        for side in images.shape[2:]
    )
    return images.masked_fill(is_row_covered[:, None, :, None] & is_column_covered[:, None, None, :], 0.5)
