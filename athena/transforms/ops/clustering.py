"""Color quantization by k-means in the CIELAB color space."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from athena.transforms.ops.bounds import IterationCount
from athena.transforms.ops.execution import get_constant
from athena.transforms.ops.gradients import attach_identity_gradient

_MAX_SAMPLED_PIXELS = 1024
# The sRGB primaries and the D65 white point. kornia's conversions upload theirs at every call.
_RGB_TO_XYZ = ((0.412453, 0.357580, 0.180423), (0.212671, 0.715160, 0.072169), (0.019334, 0.119193, 0.950227))
_XYZ_TO_RGB = (
    (3.2404813432005266, -1.5371515162713185, -0.4985363261688878),
    (-0.9692549499965682, 1.8759900014898907, 0.0415559265582928),
    (0.0556466391351772, -0.2040413383665112, 1.0573110696453443),
)
_WHITE_POINT = ((0.95047,), (1.0,), (1.08883,))


def quantize_colors(
    images: Tensor, *, clusters: Annotated[int, Field(ge=2, le=64)], rounds: IterationCount = 8
) -> Tensor:
    """Replace each color by its k-means center, computed for each image from a deterministic initialization.

    Args:
        images: [N,C,H,W].
        clusters: The number of centers.
        rounds: The number of Lloyd iterations after the last center is added.

    Returns:
        [N,C,H,W], with the identity gradient: a soft assignment to the centers gave no stronger attacks.
    """
    colors = _to_lab(images.detach().flatten(2))
    stride = math.ceil(colors.shape[2] / _MAX_SAMPLED_PIXELS)
    while stride > 1 and math.gcd(stride, images.shape[3]) > 1:  # a common factor would sample only some columns
        stride += 1
    centers = _run_k_means(colors[..., ::stride].contiguous(), clusters, rounds)
    nearest_indices = _compute_relative_distances(colors, centers).min(1, keepdim=True).indices
    palette = _from_lab(centers.mT).clamp(0, 1)
    return attach_identity_gradient(images, exact=palette.gather(2, nearest_indices.expand_as(colors)).view_as(images))


def _run_k_means(points: Tensor, cluster_count: int, iteration_count: int) -> Tensor:
    """Return centers [N,`cluster_count`,C] of `points` [N,C,P], adding each by splitting the cluster of most error."""
    channel_count = points.shape[1]
    moments = torch.cat([torch.ones_like(points[:, :1]), points, points.square()], 1).mT
    centers = points.mean(2)[:, None]
    for _ in range(cluster_count - 1 + iteration_count):
        distances = _compute_relative_distances(points, centers)
        memberships = distances.eq_(distances.amin(1, keepdim=True))
        counts, sums, square_sums = (memberships @ moments).split([1, channel_count, channel_count], dim=2)
        centers = torch.where(counts > 0, sums / counts.clamp_min(1), centers)
        if centers.shape[1] < cluster_count:
            squared_errors = (square_sums - counts * centers.square()).clamp_min(0)
            split_indices = squared_errors.sum(2, keepdim=True).argmax(1, keepdim=True).expand(-1, 1, channel_count)
            variances = (squared_errors / counts.clamp_min(1)).gather(1, split_indices)
            offsets = 0.8 * variances.sqrt() * (variances == variances.amax(2, keepdim=True))
            split_centers = centers.gather(1, split_indices)
            centers = torch.cat(
                [centers.scatter(1, split_indices, split_centers - offsets), split_centers + offsets], 1
            )
    return centers


def _compute_relative_distances(points: Tensor, centers: Tensor) -> Tensor:
    """Return squared distances [N,K,P] from `centers` [N,K,C] to `points` [N,C,P], minus each point's squared norm."""
    distances = centers.square().sum(2, keepdim=True)
    for channel in range(points.shape[1]):
        distances = distances.addcmul(centers[..., channel, None], points[:, channel, None], value=-2)
    return distances


def _to_lab(colors: Tensor) -> Tensor:
    """Convert `colors` [N,C,P] to CIELAB if C is 3 and to lightness if C is 1. Other values of C stay as they are."""
    from kornia.color import rgb_to_linear_rgb  # imported here because the import is slow

    if colors.shape[1] not in (1, 3):
        return colors
    linear_rgb = rgb_to_linear_rgb(colors.expand(-1, 3, -1)[..., None])[..., 0]
    xyz = get_constant(colors.device, _RGB_TO_XYZ) @ linear_rgb / get_constant(colors.device, _WHITE_POINT)
    x, y, z = torch.where(xyz > 0.008856, xyz.clamp_min(0.008856) ** (1 / 3), 7.787 * xyz + 4 / 29).split(1, 1)
    lightness = 116 * y - 16
    return lightness if colors.shape[1] == 1 else torch.cat([lightness, 500 * (x - y), 200 * (y - z)], 1)


def _from_lab(colors: Tensor) -> Tensor:
    """Invert `_to_lab` for `colors` [N,C,P]."""
    from kornia.color import linear_rgb_to_rgb

    if colors.shape[1] not in (1, 3):
        return colors
    is_grayscale = colors.shape[1] == 1
    y = (colors[:, :1] + 16) / 116
    x = y if is_grayscale else colors[:, 1:2] / 500 + y
    z = y if is_grayscale else (y - colors[:, 2:] / 200).clamp_min(0)
    roots = torch.cat([x, y, z], 1)
    xyz = torch.where(roots > 0.2068966, roots**3, (roots - 4 / 29) / 7.787) * get_constant(colors.device, _WHITE_POINT)
    rgb = linear_rgb_to_rgb((get_constant(colors.device, _XYZ_TO_RGB) @ xyz)[..., None])[..., 0]
    return rgb[:, 1:2] if is_grayscale else rgb
