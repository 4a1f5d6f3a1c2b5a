"""The cartoon effect: smoothed colors with black outlines, in OpenCV's 8-bit arithmetic."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from athena.transforms.ops.bilateral import apply_bilateral_filter
from athena.transforms.ops.bounds import OddWindowSize, PositiveFloat
from athena.transforms.ops.execution import cache_constant
from athena.transforms.ops.gradients import attach_surrogate_gradient
from athena.transforms.ops.grids import AxisMap, blur_images, build_gaussian_kernel, to_grayscale
from athena.transforms.ops.rank_filters import apply_median_filter

_LUMA_WEIGHTS = (9798 / 2**15, 19235 / 2**15, 3735 / 2**15)
_FIXED_GAUSSIAN_KERNELS = {
    3: (1, 2, 1),
    5: (1, 4, 6, 4, 1),
    7: (2, 7, 14, 18, 14, 7, 2),
    9: (4, 13, 30, 51, 60, 51, 30, 13, 4),
}
_OUTLINE_TEMPERATURE = 1.5


def apply_cartoon_effect(
    images: Tensor,
    *,
    window: Literal["mean", "gaussian"],
    levels: Annotated[int, Field(ge=0, le=8)],
    passes: Annotated[int, Field(ge=0, le=1000)],
    block: OddWindowSize,
    offset: Annotated[int, Field(ge=-255, le=255)],
    diameter: Annotated[int, Field(ge=1, le=1000)],
    sigma_colour: PositiveFloat,
    sigma_space: PositiveFloat = 30.0,
) -> Tensor:
    """Smooth the colors with a bilateral filter in a Gaussian pyramid, and draw outlines by adaptive thresholding.

    Args:
        images: [N,C,H,W].
        window: The weights of the local mean of the adaptive threshold.
        levels: How many times the image is halved before the bilateral filter.
        passes: The number of passes of the bilateral filter.
        block: The side of the window of the local mean, in pixels.
        offset: A pixel is black where its 3x3 median is at least this many 8-bit levels below the local mean.
        diameter: The diameter of the bilateral filter, in pixels.
        sigma_colour: Its range standard deviation, in 8-bit levels.
        sigma_space: Its spatial standard deviation, in pixels.

    Returns:
        [N,C,H,W]. The surrogate gradient is that of one wide blur and a sigmoid threshold.
    """
    colors = (images.detach() * 255).round_()
    grayscale = apply_median_filter(to_grayscale(colors, _LUMA_WEIGHTS).add(0.5).floor_())
    mask = (grayscale - _compute_local_mean(grayscale, window, block).round_()).gt_(-offset)
    pyramid_sizes = []
    for _ in range(levels):
        pyramid_sizes.append(colors.shape[2:])
        colors = blur_images(colors, _build_opencv_gaussian_kernel(5), "reflect", stride=2).add_(0.5).floor_()
    if passes:
        colors = apply_bilateral_filter(
            colors, pass_count=passes, diameter=diameter, sigma_color=sigma_colour, sigma_space=sigma_space
        )
    for height, width in reversed(pyramid_sizes):
        colors = _build_upsampling_map(images.device, width).map_width(colors)
        colors = _build_upsampling_map(images.device, height).map_height(colors).add_(0.5).floor_()

    def compute_surrogate(inputs: Tensor) -> Tensor:
        variance = 4**levels * passes * min(diameter / 4, sigma_space) ** 2 + 2 * (4**levels - 1) / 3
        sigma = min(max(math.sqrt(variance), 0.1), *inputs.shape[2:])
        blurred = blur_images(inputs, build_gaussian_kernel(sigma, math.ceil(2.5 * sigma)), "reflect")
        medians = apply_median_filter(to_grayscale(inputs, _LUMA_WEIGHTS)) * 255
        margins = medians - _compute_local_mean(medians, window, block) + offset - 0.5
        return blurred * mask + torch.sigmoid(margins / _OUTLINE_TEMPERATURE) * colors / 255

    return attach_surrogate_gradient(compute_surrogate, images, exact=(colors * mask).div_(255))


def _build_opencv_gaussian_kernel(size: int) -> tuple[float, ...]:
    """Return the Gaussian kernel that OpenCV uses when it is given a `size` and no standard deviation."""
    if size in _FIXED_GAUSSIAN_KERNELS:
        return tuple(weight / sum(_FIXED_GAUSSIAN_KERNELS[size]) for weight in _FIXED_GAUSSIAN_KERNELS[size])
    return build_gaussian_kernel(0.15 * size + 0.35, size // 2)


def _compute_local_mean(grayscale: Tensor, window: str, size: int) -> Tensor:
    """Average `grayscale` over a "mean" or "gaussian" `window` of side `size`."""
    if window == "mean":
        return blur_images(grayscale, (1.0,) * size, "edge") / size**2
    return blur_images(grayscale, _build_opencv_gaussian_kernel(size), "edge")


@cache_constant
def _build_upsampling_map(device: torch.device, output_length: int) -> AxisMap:
    """Return `output_length` values of one axis of pyrUp, which reflects the first edge and replicates the last."""
    input_length = (output_length + 1) // 2
    positions = torch.arange(output_length)
    indices = (positions[:, None] // 2 + torch.arange(-1, 2)).abs().clamp_max(input_length - 1)
    return AxisMap(device, indices, torch.tensor([[1, 6, 1], [0, 4, 4]])[positions % 2] / 8, input_length)
