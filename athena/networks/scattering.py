"""A network that learns from very few images, or under heavy noise: fixed wavelet features, then one linear layer.

The features are first-order scattering coefficients (Bruna and Mallat 2013). They depend on no data, so they cost no
privacy (Tramer and Boneh 2021), and members that share them still share no training sample.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from athena.core.image_io import Shape
from athena.networks.layout import to_channels_last

_ORIENTATION_COUNT = 8
_MAX_CELLS_PER_SIDE = 7
_MAX_IMAGE_SIDE = 64


class Scattering(nn.Module):
    """Maps images [N,C,H,W] to features [N,F]: edge magnitudes at 8 orientations and 2 scales, and the mean color.

    Each is pooled over a grid of at most 7x7 cells.
    """

    fine_wavelets: Tensor
    coarse_wavelets: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fine_wavelets", _build_wavelets(0.9, 2), persistent=False)
        self.register_buffer("coarse_wavelets", _build_wavelets(1.8, 4), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            images = functional.avg_pool2d(images, math.ceil(max(images.shape[2:]) / _MAX_IMAGE_SIDE), ceil_mode=True)
            grayscale = to_channels_last(images.mean(1, keepdim=True))
            grid_size = [min(_MAX_CELLS_PER_SIDE, side) for side in images.shape[2:]]
            fine_edges = _compute_edge_features(grayscale, self.fine_wavelets, 1, grid_size)
            coarse_edges = _compute_edge_features(grayscale, self.coarse_wavelets, 2, grid_size)
            colors = _standardize_features(_pool_cells(images, grid_size))
            return torch.cat([fine_edges, coarse_edges, 0.4 * colors], 1) * 8


class ScatterLinear(nn.Module):
    """The network "scatter-linear": the fixed features `front`, then the linear layer `head`, which starts at zero.

    Args:
        shape: The (channels, height, width) of the images.
        classes: The number of classes.
    """

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.front = Scattering()
        self.head = nn.Linear(self.front(torch.zeros(1, *shape)).shape[1], classes)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.front(images))


def _compute_edge_features(grayscale: Tensor, wavelets: Tensor, stride: int, grid_size: list[int]) -> Tensor:
    """Return the pooled, standardized modulus [N,F] of the responses of `grayscale` [N,1,H,W] to `wavelets`."""
    squared = functional.conv2d(grayscale, wavelets, stride=stride, padding=wavelets.shape[2] // 2).square()
    modulus = (squared[:, :_ORIENTATION_COUNT] + squared[:, _ORIENTATION_COUNT:] + 1e-8).sqrt()
    pooled = _pool_cells(modulus, grid_size)
    # A component that all images share slows learning. Most of it is a cell's mean over the orientations.
    return _standardize_features(pooled - 0.85 * pooled.mean(1, keepdim=True))


def _pool_cells(feature_maps: Tensor, grid_size: list[int]) -> Tensor:
    """Return the square root of the mean of `feature_maps` over overlapping windows, one for each cell."""
    channel_count = feature_maps.shape[1]
    half_cells = functional.adaptive_avg_pool2d(feature_maps, (2 * grid_size[0], 2 * grid_size[1]))
    # The binomial taps [1, 3, 3, 1] / 8, computed on the device because an upload would synchronize.
    taps = (4 - torch.arange(-3, 4, 2, device=feature_maps.device).abs()).to(feature_maps.dtype) / 8
    window = (taps[:, None] * taps).expand(channel_count, 1, 4, 4)
    return (functional.conv2d(half_cells, window, stride=2, padding=1, groups=channel_count) + 1e-3).sqrt()


def _standardize_features(feature_maps: Tensor) -> Tensor:
    """Return `feature_maps` flattened to [N,F], with zero mean and unit L2 norm for each image."""
    features = feature_maps.flatten(1)
    return functional.normalize(features - features.mean(1, keepdim=True), eps=1e-2)


def _build_wavelets(sigma: float, radius: int) -> Tensor:
    """Return Morlet wavelets [2*orientations,1,side,side] of width `sigma`: the real, then the imaginary parts."""
    offsets = torch.arange(-radius, radius + 1.0)
    angles = torch.arange(_ORIENTATION_COUNT).view(-1, 1, 1) * math.pi / _ORIENTATION_COUNT
    parallel = offsets * angles.cos() + offsets[:, None] * angles.sin()
    perpendicular = offsets[:, None] * angles.cos() - offsets * angles.sin()
    envelope = torch.exp(-(parallel.square() + 0.4 * perpendicular.square()) / (2 * sigma**2))
    envelope = envelope / envelope.sum((1, 2), keepdim=True)
    wavelets = envelope * torch.exp(1j * 1.6 / sigma * parallel)
    wavelets = wavelets - envelope * wavelets.sum((1, 2), keepdim=True)
    return torch.cat([wavelets.real, wavelets.imag])[:, None]
