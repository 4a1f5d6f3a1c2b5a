"""The Radon transform of each channel and its reconstruction inside the inscribed circle, as in scikit-image."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.bounds import FiniteFloat, Fraction
from athena.transforms.ops.execution import cache_constant
from athena.transforms.ops.gradients import attach_surrogate_gradient, clip_to_unit_range

AngleCount = Annotated[int, Field(ge=1, le=720)]
Reconstruction = Callable[..., Tensor]

_MAX_SIDE_FOR_MATRIX = 40
_GOLDEN_ANGLE = 180 / ((1 + math.sqrt(5)) / 2) ** 2


def reconstruct_by_back_projection(
    images: Tensor, *, angles: AngleCount = 28, start: FiniteFloat = -100.0, stop: FiniteFloat = 128.0
) -> Tensor:
    """Project `images` [N,C,H,W] at `angles` angles in [`start`, `stop`) degrees, and invert with a ramp filter."""
    return _reconstruct(images, _run_filtered_back_projection, _list_angles(start, stop, angles))


def reconstruct_by_sart(
    images: Tensor,
    *,
    angles: AngleCount = 28,
    start: FiniteFloat = -150.0,
    stop: FiniteFloat = 150.0,
    relaxation: Fraction = 0.15,
) -> Tensor:
    """Project images, and invert with one iteration of SART (Andersen and Kak 1984).

    Args:
        images: [N,C,H,W].
        angles: The number of projections.
        start: The first angle, in degrees.
        stop: The end of the range of angles, which is excluded.
        relaxation: The step size of each update.

    Returns:
        [N,C,H,W].
    """
    return _reconstruct(images, _run_sart_iteration, _list_angles(start, stop, angles), relaxation)


def _list_angles(start: float, stop: float, angle_count: int) -> tuple[float, ...]:
    """Return `angle_count` evenly spaced values in [`start`, `stop`)."""
    return tuple(start + (stop - start) * index / angle_count for index in range(angle_count))


def _reconstruct(images: Tensor, method: Reconstruction, *arguments: object) -> Tensor:
    """Apply the linear `method` to each plane of `images`, centered on a black square."""
    height, width = images.shape[2:]
    side = max(height, width)
    top = (side - height) // 2
    left = (side - width) // 2
    planes = functional.pad(images, (left, side - width - left, top, side - height - top)).flatten(0, 1)
    if side <= _MAX_SIDE_FOR_MATRIX:
        planes = (planes.flatten(1) @ _build_matrix(images.device, side, method, arguments)).view_as(planes)
    else:  # recomputing the true gradient in the backward pass saves the memory of every angle
        exact = method(planes.detach(), *arguments)
        planes = attach_surrogate_gradient(lambda inputs: method(inputs, *arguments), planes, exact=exact)
    return clip_to_unit_range(planes[:, top : top + height, left : left + width].reshape(images.shape))


@cache_constant
def _build_matrix(device: torch.device, side: int, method: Reconstruction, arguments: tuple[object, ...]) -> Tensor:
    """Return the [P,P] matrix of `method` on flattened planes of `side` by `side` pixels."""
    return method(torch.eye(side**2, dtype=torch.float32, device=device).view(-1, side, side), *arguments).flatten(1)


def _locate_ray_points(detector_offsets: Tensor, ray_offsets: Tensor, degrees: float, side: int) -> Tensor:
    """Return the (column, row) [...,2] of the points at the given offsets from the center, for rays at `degrees`."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    columns = side // 2 + detector_offsets * cos + ray_offsets * sin
    rows = side // 2 - detector_offsets * sin + ray_offsets * cos
    return torch.stack([columns, rows], -1)


def _sample_bilinear(planes: Tensor, points: Tensor) -> Tensor:
    """Interpolate square `planes` [B,S,S] at `points` [R,T,2], with zeros outside, giving [B,R,T]."""
    grid = (points * 2 + 1) / planes.shape[-1] - 1
    return functional.grid_sample(planes[None], grid[None], align_corners=False)[0]


def _scatter_bilinear(values: Tensor, points: Tensor, side: int) -> Tensor:
    """Apply the transpose of `_sample_bilinear` to `values` [B,R,T], for `points` inside the plane."""
    corners = points.floor().clamp(0, max(side - 2, 0))
    column_fractions, row_fractions = (points - corners).flatten(0, 1).unbind(1)
    indices = (corners[..., 1] * side + corners[..., 0]).long().flatten()
    values = values.flatten(1)
    planes = values.new_zeros(values.shape[0], side * side + side + 1)
    for row_offset, row_weights in ((0, 1 - row_fractions), (side, row_fractions)):
        for column_offset, column_weights in ((0, 1 - column_fractions), (1, column_fractions)):
            corner_indices = (indices + (row_offset + column_offset)).expand_as(values)
            planes.scatter_add_(1, corner_indices, values * (row_weights * column_weights))
    return planes[:, : side * side].unflatten(1, (side, side))


def _build_centered_axis(planes: Tensor) -> Tensor:
    """Return the offset [S] of each column of `planes` [B,S,S] from the center."""
    return torch.arange(planes.shape[-1], dtype=torch.float32, device=planes.device) - planes.shape[-1] // 2


def _project(planes: Tensor, degrees: float) -> Tensor:
    """Return the line integrals [B,S] of `planes` [B,S,S] along the rays at `degrees`."""
    axis = _build_centered_axis(planes)
    return _sample_bilinear(planes, _locate_ray_points(axis, axis[:, None], degrees, len(axis))).sum(1)


def _run_filtered_back_projection(planes: Tensor, angles: tuple[float, ...]) -> Tensor:
    """Project `planes` [B,S,S] at `angles`, filter each projection and sum the back projections."""
    axis = _build_centered_axis(planes)
    side = len(axis)
    # The ramp filter in the spatial domain, from each ray to each position of a detector padded by 2 at both ends.
    offsets = torch.arange(-2, side + 2, dtype=torch.float32, device=planes.device) - (axis[:, None] + side // 2)
    ramp = (-2.0 * (offsets % 2) / (math.pi * offsets).square().clamp_min(1)).masked_fill_(offsets == 0, 0.5)
    total = planes.new_zeros(planes.shape[0], side * side)
    for degrees in angles:
        filtered = _project(planes, degrees) @ ramp
        positions = axis * math.cos(math.radians(degrees)) - axis[:, None] * math.sin(math.radians(degrees))
        positions = (positions + side // 2 + 2).clamp(0, side + 2).flatten()
        indices = positions.long().expand_as(total)
        total = total.add_(filtered.gather(1, indices)).addcmul_(filtered.diff().gather(1, indices), positions.frac())
    is_in_circle = axis.square() + axis[:, None].square() <= (side // 2) ** 2
    return total.view_as(planes) * is_in_circle * (math.pi / (2 * len(angles)))


def _run_sart_iteration(planes: Tensor, angles: tuple[float, ...], relaxation: float) -> Tensor:
    """Starting from zero, back-project the residual of `planes` [B,S,S] at each angle under a Hamming window."""
    detector_offsets = _build_centered_axis(planes)[:, None]
    side = len(detector_offsets)
    radius = max(side // 2 - 1, 0)
    half_lengths = (radius**2 - detector_offsets.square()).clamp_min(0).sqrt()
    interval_counts = 2 * (2 * half_lengths).ceil()
    point_indices = torch.arange(4 * radius + 1, dtype=torch.float32, device=planes.device)
    spacing = 2 * half_lengths / interval_counts.clamp_min(1) * (point_indices <= interval_counts)
    ray_offsets = half_lengths - point_indices * spacing
    window = spacing * (0.53836 - 0.46164 * torch.cos(2 * math.pi * point_indices / (interval_counts - 1)))
    estimate = torch.zeros_like(planes)
    for degrees in _sort_by_golden_angle(angles):
        points = _locate_ray_points(detector_offsets, ray_offsets, degrees, side)
        fractions = points.frac()
        squared_weights = 1 - 2 * fractions * (1 - fractions)
        norms = (spacing.square() * squared_weights[..., 0] * squared_weights[..., 1]).sum(1)
        residuals = _project(planes, degrees) - (_sample_bilinear(estimate, points) * spacing).sum(2)
        updates = (residuals * relaxation / norms.clamp_min(1e-6))[..., None] * window
        estimate = estimate + _scatter_bilinear(updates, points, side)
    return estimate


def _sort_by_golden_angle(angles: tuple[float, ...]) -> list[float]:
    """Order `angles` as scikit-image does: each is the one nearest to a target that advances by the golden angle."""
    remaining_angles = sorted(angles)
    target = remaining_angles.pop(0)
    ordered_angles = [target]
    while remaining_angles:
        target = (target + _GOLDEN_ANGLE) % 180
        next_index = sum(angle < target for angle in remaining_angles)
        neighbors = remaining_angles[next_index % len(remaining_angles)], remaining_angles[next_index - 1]
        nearest = min(neighbors, key=lambda angle: abs(target - angle) % -180)
        remaining_angles.remove(nearest)
        ordered_angles.append(nearest)
    return ordered_angles
