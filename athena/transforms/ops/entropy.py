"""The local entropy filter of scikit-image, with a surrogate gradient from soft counts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.bounds import Radius
from athena.transforms.ops.execution import map_chunks
from athena.transforms.ops.gradients import attach_custom_gradient
from athena.transforms.ops.rank_filters import count_disk_pixels
from athena.transforms.ops.windows import WindowLayout

_OUTSIDE_LEVEL = -1e4


def compute_local_entropy(images: Tensor, *, radius: Radius = 2) -> Tensor:
    """Compute the entropy of the 8-bit values in the disk around each pixel.

    Args:
        images: [N,C,H,W].
        radius: The radius of the disk, in pixels.

    Returns:
        [N,C,H,W], as a fraction of the entropy of a disk whose values are all distinct.
    """
    layout = WindowLayout.for_disk(images, radius)
    pixel_counts = count_disk_pixels(images.device, images.shape[2], images.shape[3], radius)
    max_entropy = math.log(len(layout.positions))
    padded = functional.pad(images.detach() * 255, (radius,) * 4, value=_OUTSIDE_LEVEL)

    def compute_entropy(levels: Tensor) -> Tensor:
        windows = torch.stack(layout.get_views(levels.round()))
        counts = _count_matches(windows, lambda differences: differences.eq_(0))
        # With n values, of which the i-th occurs c_i times, the entropy is log(n) - sum(log(c_i)) / n.
        log_sums = counts.log_().mul_(windows.ge_(0)).sum(0)
        return layout.unflatten(((pixel_counts.log() - log_sums / pixel_counts) / max_entropy).clamp_(0, 1))

    def compute_surrogate_gradient(levels: Tensor, gradient: Tensor) -> Tensor:
        # The gradient of the same formula, where values that are d levels apart match by 1 / (1 + d**2).
        windows = torch.stack(layout.get_views(levels))
        counts = _count_matches(windows, lambda differences: differences.square_().add_(1).reciprocal_())
        count_gradients = layout.flatten(gradient) * (2 * 255 / max_entropy) / pixel_counts / counts
        window_gradients = torch.zeros_like(windows)
        for index in range(1, len(windows)):
            differences = windows[:index] - windows[index]
            slopes = differences.div_(differences.square().add_(1).square_())
            slopes *= count_gradients[:index] + count_gradients[index]
            window_gradients[:index].add_(slopes)
            window_gradients[index].sub_(slopes.sum(0))
        return layout.scatter_add(window_gradients, levels)[..., radius:-radius, radius:-radius]

    return attach_custom_gradient(
        lambda gradient: map_chunks(compute_surrogate_gradient, padded, gradient, copy_count=4),
        images,
        exact=map_chunks(compute_entropy, padded, copy_count=4),
    )


def _count_matches(windows: Tensor, compute_match: Callable[[Tensor], Tensor]) -> Tensor:
    """For each entry of `windows` [K,...], sum `compute_match` (even, and 1 at 0) of its differences from all K."""
    counts = torch.ones_like(windows)
    for index in range(1, len(windows)):
        matches = compute_match(windows[:index] - windows[index])
        counts[:index].add_(matches)
        counts[index].add_(matches.sum(0))
    return counts
