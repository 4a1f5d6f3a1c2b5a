"""Linear filters and edge magnitudes, with the true gradient."""

from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from athena.transforms.ops.gradients import clip_to_unit_range
from athena.transforms.ops.grids import (
    blur_images,
    build_correlation_map,
    build_gaussian_kernel,
    pad_images,
    to_grayscale,
)

_LUMINANCE_WEIGHTS = (0.2125, 0.7154, 0.0721)
_DERIVATIVE_KERNEL = (1.0, 0.0, -1.0)
_SMOOTHING_KERNELS = {
    "sobel": (1 / 4, 2 / 4, 1 / 4),
    "scharr": (3 / 16, 10 / 16, 3 / 16),
    "prewitt": (1 / 3, 1 / 3, 1 / 3),
}


def apply_gaussian_filter(images: Tensor, *, sigma: Annotated[float, Field(gt=0, le=100)] = 1.0) -> Tensor:
    """Blur each channel of `images` [N,C,H,W] by `sigma` pixels, with SciPy's truncation and padding."""
    return clip_to_unit_range(blur_images(images, build_gaussian_kernel(sigma, int(4 * sigma + 0.5)), "symmetric"))


def compute_edge_magnitude(images: Tensor, *, operator: Literal["sobel", "roberts", "scharr", "prewitt"]) -> Tensor:
    """Apply an edge `operator` to the grayscale of `images` [N,C,H,W], scaled as in scikit-image, in all C channels."""
    grayscale = to_grayscale(images, _LUMINANCE_WEIGHTS)
    if operator == "roberts":
        padded = pad_images(grayscale, 0, 1, "edge")
        first_derivative = padded[..., 1:, 1:] - grayscale
        second_derivative = padded[..., 1:, :-1] - padded[..., :-1, 1:]
    else:
        first_derivative = _correlate(grayscale, _DERIVATIVE_KERNEL, _SMOOTHING_KERNELS[operator])
        second_derivative = _correlate(grayscale, _SMOOTHING_KERNELS[operator], _DERIVATIVE_KERNEL)
    mean_square = (first_derivative * first_derivative).addcmul(second_derivative, second_derivative).mul(0.5)
    # The lower bound keeps the gradient of the square root finite in constant regions.
    return mean_square.clamp(1e-12, 1.0).sqrt().expand_as(images)


def _correlate(images: Tensor, width_kernel: tuple[float, ...], height_kernel: tuple[float, ...]) -> Tensor:
    """Correlate `images` with the outer product of `height_kernel` and `width_kernel`, replicating the edges."""
    width_map = build_correlation_map(images.device, width_kernel, "edge", images.shape[3])
    height_map = build_correlation_map(images.device, height_kernel, "edge", images.shape[2])
    return height_map.map_height(width_map.map_width(images))
