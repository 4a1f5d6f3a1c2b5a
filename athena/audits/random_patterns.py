"""Synthetic images that depend on no dataset."""

import torch
from torch import Tensor, nn

from athena.core.image_io import Shape, to_uint8


def generate_patterns(shape: Shape, image_count: int) -> Tensor:
    """Return `image_count` uint8 images of `shape`: noise on a grid of at most 8x8, upsampled, at random brightness."""
    coarse_noise = torch.randn(image_count, shape[0], *(min(8, max(2, side // 2)) for side in shape[1:]))
    smooth_noise = nn.functional.interpolate(coarse_noise, shape[1:], mode="bilinear")
    return to_uint8((0.6 * smooth_noise + 0.5 * torch.rand(image_count, 1, 1, 1)).clamp(0, 1))
