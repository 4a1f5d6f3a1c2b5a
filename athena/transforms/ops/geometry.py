"""Transformations that move pixels. Each maps images [N,C,H,W] to the same shape, with the true gradient."""

import math
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from athena.transforms.ops.bounds import FiniteFloat, Fraction, PositiveFloat
from athena.transforms.ops.execution import cache_constant, draw_samples, is_eager_cpu
from athena.transforms.ops.gradients import attach_custom_gradient, clip_to_unit_range
from athena.transforms.ops.grids import AxisMap, transpose_planes


def _require_ascending(positions: list[float]) -> list[float]:
    """Return the two `positions`, or raise ValueError if they are not in strictly ascending order."""
    if positions[0] >= positions[1]:
        raise ValueError(f"the first fraction must be less than the second, got {positions}")
    return positions


SignedFraction = Annotated[float, Field(ge=-1, le=1)]
ControlPoints = Annotated[list[Fraction], Field(min_length=2, max_length=2), AfterValidator(_require_ascending)]

_IDENTITY_CONTROL_POINTS = [0.25, 0.5]
_FLIP_DIMENSIONS = {"horizontal": (3,), "vertical": (2,), "both": (2, 3)}
_MIN_SIDE_FOR_SLICING = 65


def copy_images(images: Tensor) -> Tensor:
    """Return an unchanged copy of `images`."""
    return images.clone()


def rotate_images(images: Tensor, *, degrees: FiniteFloat) -> Tensor:
    """Rotate `images` counterclockwise about the center by `degrees`, with zero fill."""
    height, width = images.shape[2:]
    if degrees % 180 == 0:
        return images.flip(2, 3) if degrees % 360 else images.clone()
    if degrees % 90 == 0 and height == width:
        return transpose_planes(images).flip(2 if degrees % 360 == 90 else 3)
    return _sample_shared_grid(images, _build_rotation_grid(images.device, height, width, degrees), "zeros", False)


def flip_images(images: Tensor, *, axis: Literal["horizontal", "vertical", "both"]) -> Tensor:
    """Mirror `images` along `axis`."""
    return images.flip(_FLIP_DIMENSIONS[axis])


def shift_images(images: Tensor, *, right: SignedFraction, down: SignedFraction) -> Tensor:
    """Translate `images` by the fractions `right` and `down` of their sides, bilinearly and with zero fill."""
    height, width = images.shape[2:]
    if not is_eager_cpu(images) or min(height, width) < _MIN_SIDE_FOR_SLICING or max(abs(right), abs(down)) == 1:
        return stretch_images(images, across=[0.25 + right, 0.5 + right], down=[0.25 + down, 0.5 + down])
    return attach_custom_gradient(
        lambda gradient: _shift_by_slicing(gradient, -down * height, -right * width),  # the transposed map
        images,
        exact=_shift_by_slicing(images.detach(), down * height, right * width),
    )


def stretch_images(images: Tensor, *, across: ControlPoints, down: ControlPoints) -> Tensor:
    """Scale and translate each axis, bilinearly and with zero fill.

    Args:
        images: [N,C,H,W].
        across: The fractions of the width to which the columns at 0.25 and 0.5 of the width move.
        down: The same for the rows and the height.

    Returns:
        [N,C,H,W].
    """
    output = images
    if across != _IDENTITY_CONTROL_POINTS:
        output = _build_stretch_map(images.device, images.shape[3], across[0], across[1]).map_width(output)
    if down != _IDENTITY_CONTROL_POINTS:
        output = _build_stretch_map(images.device, images.shape[2], down[0], down[1]).map_height(output)
    # In IEEE float32, interpolating two values never exceeds 1. An accelerator's matrix product may be less precise.
    return output if output is not images and is_eager_cpu(images) else clip_to_unit_range(output)


def distort_images(
    images: Tensor, *, axis: Literal["x", "y"], amplitude: Fraction = 0.2, waves: PositiveFloat = 1.0
) -> Tensor:
    """Roll each column (`axis` "x") or row ("y") along a sine wave.

    Args:
        images: [N,C,H,W].
        axis: The axis along which the phase of the wave advances.
        amplitude: The largest displacement, as a fraction of the side.
        waves: The number of periods in the image.

    Returns:
        [N,C,H,W].
    """
    source_indices = _build_wave_indices(images.device, images.shape[2], images.shape[3], axis, amplitude, waves)
    planes = images.flatten(2)
    return planes.gather(2, source_indices.expand_as(planes)).view_as(images)


def swirl_images(images: Tensor, *, strength: FiniteFloat = 3.0, radius: PositiveFloat = 65.0) -> Tensor:
    """Apply scikit-image's swirl to `images`: `strength` radians at the center, decaying within `radius` pixels."""
    grid = _build_swirl_grid(images.device, images.shape[2], images.shape[3], strength, radius)
    return _sample_shared_grid(images, grid, "reflection", True)


def deskew_images(images: Tensor) -> Tensor:
    """Move the center of mass of `images` to the center, and shear away their slant. It suits writing on black."""
    rows, columns = (
        (torch.arange(side, device=images.device, dtype=images.dtype) + 0.5) * 2 / side - 1 for side in images.shape[2:]
    )
    mass = images.mean(1) + 1e-6
    mass = mass / mass.sum((1, 2), keepdim=True)
    center_x = mass.sum(1) @ columns
    center_y = mass.sum(2) @ rows
    centered_rows = rows - center_y[:, None]
    covariance = ((mass @ columns) * centered_rows).sum(1)
    slant = (covariance / ((mass.sum(2) * centered_rows.square()).sum(1) + 1e-3)).clamp(-1, 1)
    ones = torch.ones_like(slant)
    matrices = torch.stack([ones, slant, center_x, 0 * ones, ones, center_y], 1).view(-1, 2, 3)
    return clip_to_unit_range(
        grid_sample(images, affine_grid(matrices, list(images.shape), False), align_corners=False)
    )


def resize_and_pad_randomly(images: Tensor, *, smallest: Annotated[float, Field(ge=0.1, le=1)] = 0.8) -> Tensor:
    """Scale each of `images` by a factor in [`smallest`, 1] and place it at random on black (Xie et al. 2018)."""
    scale = draw_samples(torch.rand, images, images.shape[0]) * (1 - smallest) + smallest
    position = draw_samples(torch.rand, images, images.shape[0], 2) * 2 - 1
    return warp_images(images, scale=scale, offset=position * (1 - scale[:, None]) / 2)


def warp_images(
    images: Tensor, *, degrees: Tensor | None = None, scale: Tensor | None = None, offset: Tensor | None = None
) -> Tensor:
    """Rotate and scale each image about its center and then translate it, bilinearly and with zero fill.

    Args:
        images: [N,C,H,W] in [0,1].
        degrees: [N] counterclockwise angles.
        scale: [N] magnification factors.
        offset: [N,2] translations to the right and down, as fractions of the width and the height.

    Returns:
        [N,C,H,W] in [0,1], differentiable in every argument.
    """
    return clip_to_unit_range(
        grid_sample(images, _build_warp_grid(images, degrees, scale, offset), align_corners=False)
    )


def _build_warp_grid(images: Tensor, degrees: Tensor | None, scale: Tensor | None, offset: Tensor | None) -> Tensor:
    """Return the sampling grid [N,H,W,2] for the arguments of `warp_images`."""
    image_count, _, height, width = images.shape
    radians = images.new_zeros(image_count) if degrees is None else degrees.deg2rad()
    cos = radians.cos()
    sin = radians.sin()
    linear = torch.stack([cos, -sin * height / width, sin * width / height, cos], 1).view(-1, 2, 2)
    if scale is not None:
        linear = linear / scale.view(-1, 1, 1)
    translation = images.new_zeros(image_count, 2, 1) if offset is None else -2 * linear @ offset[..., None]
    return affine_grid(torch.cat([linear, translation], 2), list(images.shape), align_corners=False)


def _sample_shared_grid(images: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    """Sample all `images` bilinearly at the same `grid` [H,W,2]."""
    samples = images
    if is_eager_cpu(images):
        # Interpolation weights are computed once for each sample, and samples are the unit of parallelism.
        samples = images.reshape(math.gcd(len(images), torch.get_num_threads()), -1, *images.shape[2:])
    output = grid_sample(samples, grid.expand(samples.shape[0], -1, -1, -1), "bilinear", padding_mode, align_corners)
    return clip_to_unit_range(output.view_as(images))


def _shift_by_slicing(images: Tensor, row_shift: float, column_shift: float) -> Tensor:
    """Translate `images` by a number of pixels, with one pass over the visible region for each fractional shift."""
    output = torch.empty_like(images)
    rows = _clear_vacated_region(output, 2, row_shift)
    if not column_shift:
        _interpolate_shifted(images, rows, 2, row_shift)
        return output
    columns = _clear_vacated_region(rows, 3, column_shift)
    source = images.narrow(3, 0 if column_shift > 0 else images.shape[3] - columns.shape[3], columns.shape[3])
    if row_shift:
        source = _interpolate_shifted(source, images.new_empty(columns.shape), 2, row_shift)
    _interpolate_shifted(source, columns, 3, column_shift)
    return output


def _clear_vacated_region(output: Tensor, dim: int, shift: float) -> Tensor:
    """Set the part of `output` that a `shift` along `dim` leaves empty to zero, and return a view of the rest."""
    length = output.shape[dim]
    vacated_length = int(abs(shift))
    output.narrow(dim, 0 if shift > 0 else length - vacated_length, vacated_length).zero_()
    return output.narrow(dim, vacated_length if shift > 0 else 0, length - vacated_length)


def _interpolate_shifted(source: Tensor, target: Tensor, dim: int, shift: float) -> Tensor:
    """Write `source`, shifted along `dim`, to `target`, which excludes the vacated region. Return `target`."""
    length = target.shape[dim]
    fraction = abs(shift) % 1
    source = source.narrow(dim, 0 if shift > 0 else source.shape[dim] - length, length)
    inner_start = int(shift > 0)
    edge_index = 0 if shift > 0 else -1
    nearest = source.narrow(dim, inner_start, length - 1)
    neighbor = source.narrow(dim, 1 - inner_start, length - 1)
    torch.lerp(nearest, neighbor, fraction, out=target.narrow(dim, inner_start, length - 1))
    torch.mul(source.select(dim, edge_index), 1 - fraction, out=target.select(dim, edge_index))
    return target


@cache_constant
def _build_rotation_grid(device: torch.device, height: int, width: int, degrees: float) -> Tensor:
    """Return the sampling grid [H,W,2] of a rotation by `degrees`."""
    image = torch.empty(1, 1, height, width, dtype=torch.float32, device=device)
    return _build_warp_grid(image, image.new_full((1,), degrees), None, None)[0]


@cache_constant
def _build_stretch_map(device: torch.device, length: int, quarter_position: float, half_position: float) -> AxisMap:
    """Return the linear interpolation that moves 0.25 and 0.5 of an axis of `length` to the two positions."""
    targets = torch.arange(length, dtype=torch.float64)
    sources = (targets - quarter_position * length) * 0.25 / (half_position - quarter_position) + 0.25 * length
    indices = sources.floor()[:, None] + torch.arange(2)
    weights = (1 - (indices - sources[:, None]).abs()) * ((indices >= 0) & (indices < length))
    return AxisMap(device, indices.long().clamp(0, length - 1), weights, length)


@cache_constant
def _build_wave_indices(
    device: torch.device, height: int, width: int, axis: str, amplitude: float, period_count: float
) -> Tensor:
    """Return the flat source index [H*W] of each output pixel of `distort_images`."""
    indices = torch.arange(height * width).view(height, width)
    lines = indices.T if axis == "x" else indices
    for index, line in enumerate(lines):
        line.copy_(line.roll(int(len(line) * amplitude * math.sin(2 * math.pi * period_count * index / len(lines)))))
    return indices.flatten().to(device)


@cache_constant
def _build_swirl_grid(device: torch.device, height: int, width: int, strength: float, radius: float) -> Tensor:
    """Return the sampling grid [H,W,2] of `swirl_images`."""
    rows, columns = torch.meshgrid(torch.arange(height).double(), torch.arange(width).double(), indexing="ij")
    center = complex(width / 2, height / 2)
    offsets = torch.complex(columns, rows) - center
    sources = center + offsets * torch.exp(1j * strength * torch.exp(-offsets.abs() / (radius / 5 * math.log(2))))
    return (torch.view_as_real(sources) * 2 / torch.tensor([width - 1, height - 1]).clamp_min(1) - 1).float().to(device)
