"""Padding, separable linear maps and memory layouts that several families of operations use."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.execution import cache_constant, is_eager_cpu
from athena.transforms.ops.gradients import attach_custom_gradient

Border = Literal["edge", "reflect", "symmetric"]
"""Padding modes as numpy.pad names them: a a|a b, c b|a b and b a|a b."""

_MIN_SPARSE_LENGTH = 65
_MAX_DENSE_LENGTH = 1024
_MIN_VALUES_FOR_BLOCKED_TRANSPOSE = 2**12


@cache_constant
def build_padding_indices(device: torch.device, length: int, before: int, after: int, border: Border) -> Tensor:
    """Return the source index of each position of an axis of `length` that is padded by `before` and `after`."""
    return torch.from_numpy(np.pad(np.arange(length), (before, after), mode=border)).to(device)


def pad_images(images: Tensor, before: int, after: int, border: Border) -> Tensor:
    """Pad the height and the width of `images` [N,C,H,W] by `before` and `after` pixels, which may exceed them."""
    max_padding = max(before, after)
    if border == "edge" or (border == "symmetric" and max_padding <= 1):
        return functional.pad(images, (before, after) * 2, mode="replicate")
    if border == "reflect" and max_padding < min(images.shape[2:]):
        return functional.pad(images, (before, after) * 2, mode="reflect")
    rows, columns = (build_padding_indices(images.device, side, before, after, border) for side in images.shape[2:])
    return images.index_select(3, columns).index_select(2, rows)


def transpose_planes(images: Tensor) -> Tensor:
    """Swap the last two axes of `images` [...,H,W]."""
    if not is_eager_cpu(images) or images.numel() < _MIN_VALUES_FOR_BLOCKED_TRANSPOSE:
        return images.mT
    # In the channels-last layout, a channel shuffle runs a vectorized transpose: 3x as fast as a strided copy.
    *batch_shape, height, width = images.shape
    planes_as_pixels = images.reshape(1, -1, 1, height * width).permute(0, 3, 1, 2)
    return functional.channel_shuffle(planes_as_pixels, height).permute(0, 2, 3, 1).reshape(*batch_shape, width, height)


class AxisMap:
    """A sparse linear map of one image axis: output i is the sum over t of `weights[i, t] * input[indices[i, t]]`.

    Args:
        device: The device of the images.
        indices: Int64 [output length, taps].
        weights: Broadcastable to the shape of `indices`.
        input_length: The length of the axis in the input.
    """

    def __init__(self, device: torch.device, indices: Tensor, weights: Tensor, input_length: int) -> None:
        self.indices = indices.to(device)
        self.weights = weights.float().expand(indices.shape).to(device)
        self.input_length = input_length
        self.matrix = None
        if input_length <= _MAX_DENSE_LENGTH:
            self.matrix = self.weights.new_zeros(len(indices), input_length).scatter_add_(1, self.indices, self.weights)
        self._is_sparse_faster = input_length >= max(_MIN_SPARSE_LENGTH, 4 * indices.shape[1])

    def map_width(self, images: Tensor) -> Tensor:
        """Apply the map to the last axis of `images` [...,H,W]."""
        if self.matrix is None or (self._is_sparse_faster and is_eager_cpu(images)):
            return transpose_planes(self.map_height(transpose_planes(images)))
        return functional.linear(images, self.matrix)

    def map_height(self, images: Tensor) -> Tensor:
        """Apply the map to the second to last axis of `images` [...,H,W]."""
        if self._is_sparse_faster and is_eager_cpu(images):
            return attach_custom_gradient(self._scatter_rows, images, exact=self._gather_rows(images.detach()))
        if self.matrix is not None:
            return self.matrix @ images
        output = images.new_zeros(())
        for indices, weights in zip(self.indices.T, self.weights.T, strict=True):
            output = output.addcmul(images.index_select(-2, indices), weights[:, None])
        return output

    def _gather_rows(self, images: Tensor) -> Tensor:
        """Apply the map to the rows of `images` in one pass over memory."""
        offsets = torch.arange(0, self.indices.numel(), self.indices.shape[1])
        return _sum_weighted_rows(images, self.indices.flatten(), offsets, self.weights.flatten())

    def _scatter_rows(self, gradient: Tensor) -> Tensor:
        """Apply the transposed map to the rows of `gradient`."""
        sorted_indices, tap_order = self.indices.flatten().sort(stable=True)
        offsets = torch.searchsorted(sorted_indices, torch.arange(self.input_length))
        output_indices = tap_order // self.indices.shape[1]
        return _sum_weighted_rows(gradient, output_indices, offsets, self.weights.flatten()[tap_order])


def _sum_weighted_rows(images: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """Multiply each plane of `images` by the sparse matrix whose row i starts at entry `offsets[i]` (CSR format)."""
    *batch_shape, height, width = images.shape
    plane_indices = torch.arange(images.shape[:-2].numel())[:, None]
    rows = functional.embedding_bag(
        indices.add(plane_indices, alpha=height).view(-1),
        images.contiguous().view(-1, width),
        offsets.add(plane_indices, alpha=len(indices)).view(-1),
        mode="sum",
        per_sample_weights=weights.expand(len(plane_indices), -1).reshape(-1),
    )
    return rows.view(*batch_shape, len(offsets), width)


@cache_constant
def build_correlation_map(
    device: torch.device, kernel: tuple[float, ...], border: Border, length: int, stride: int = 1
) -> AxisMap:
    """Return the correlation of an axis of `length` with `kernel`, of odd length, at every `stride`-th position."""
    radius = len(kernel) // 2
    indices = build_padding_indices(device, length, radius, radius, border).unfold(0, len(kernel), stride)
    return AxisMap(device, indices.contiguous(), torch.tensor(kernel), length)


def blur_images(images: Tensor, kernel: Sequence[float], border: Border, *, stride: int = 1) -> Tensor:
    """Correlate the width and then the height of images with one kernel.

    Args:
        images: Float32 [N,C,H,W], with any range of values.
        kernel: An odd number of weights.
        border: The padding mode.
        stride: The distance between output pixels, in input pixels.

    Returns:
        [N, C, ceil(H / stride), ceil(W / stride)].
    """
    height_map = build_correlation_map(images.device, tuple(kernel), border, images.shape[-2], stride)
    width_map = build_correlation_map(images.device, tuple(kernel), border, images.shape[-1], stride)
    return height_map.map_height(width_map.map_width(images))


def build_gaussian_kernel(sigma: float, reach: int) -> tuple[float, ...]:
    """Return 2 * `reach` + 1 weights that sum to 1, from a Gaussian with a standard deviation of `sigma` pixels."""
    weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    return tuple((weights / weights.sum()).tolist())


def list_disk_offsets(radius: int) -> list[tuple[int, int]]:
    """Return the (row, column) offsets within `radius` pixels of the origin, in row-major order."""
    offsets = range(-radius, radius + 1)
    return [(row, column) for row in offsets for column in offsets if row**2 + column**2 <= radius**2]


def to_grayscale(images: Tensor, rgb_weights: tuple[float, float, float]) -> Tensor:
    """Reduce `images` to [N,1,H,W], with `rgb_weights` if they have 3 channels and with the mean otherwise."""
    if images.shape[1] != 3:
        return images if images.shape[1] == 1 else images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (red * rgb_weights[0]).add_(green, alpha=rgb_weights[1]).add_(blue, alpha=rgb_weights[2])


def sort_rows(values: Tensor) -> Tensor:
    """Sort the last axis of `values`. On the CPU, NumPy is 10x as fast as torch, which also computes indices."""
    return torch.from_numpy(np.sort(values.numpy())) if is_eager_cpu(values) else values.sort().values
