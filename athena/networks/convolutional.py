"""Convolutional networks. Saved zoos depend on their class names, attribute names and layer order."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from athena.core import seeds
from athena.core.image_io import Shape
from athena.networks.layout import Normalize

Activation = Callable[[], nn.Module]
BlockFactory = Callable[[int, int, int, Activation], nn.Module]


class Residual(nn.Module):
    """The basic block of He et al. (2016), from `in_channels` to `out_channels`, downsampling by `stride`."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: Activation = nn.ReLU) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_build_branch(in_channels, out_channels, stride, activation))
        projection = [] if in_channels == out_channels else _build_conv_norm(in_channels, out_channels, stride, 1)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, features: Tensor) -> Tensor:
        return (self.branch(features) + self.shortcut(features)).relu()


class WideBlock(nn.Module):
    """The pre-activation block of Zagoruyko and Komodakis (2016). Its arguments are those of `Residual`."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: Activation = nn.ReLU) -> None:
        super().__init__()
        self.opening = nn.Sequential(nn.BatchNorm2d(in_channels), activation())
        self.branch = nn.Sequential(*_build_branch(in_channels, out_channels, stride, activation)[:-1])
        is_identity = in_channels == out_channels
        self.shortcut = None if is_identity else _build_conv_norm(in_channels, out_channels, stride, 1)[0]

    def forward(self, features: Tensor) -> Tensor:
        activated = self.opening(features)
        return self.branch(activated) + (features if self.shortcut is None else self.shortcut(activated))


class ShakeBlock(nn.Module):
    """Two branches that training mixes with one random weight forward and another backward (Gastaldi 2017)."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: Activation = nn.ReLU) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(activation(), *_build_branch(in_channels, out_channels, stride, activation)) for _ in range(2)
        )
        self.shortcut = nn.Sequential()
        if in_channels != out_channels:
            self.shortcut.extend([activation(), *_build_conv_norm(in_channels, out_channels, stride, 1)])

    def forward(self, features: Tensor) -> Tensor:
        first, second = (branch(features) for branch in self.branches)
        if not self.training:
            return self.shortcut(features) + (first + second) / 2
        forward_weight, backward_weight = seeds.draw_uniform(first, 2, len(first), 1, 1, 1).to(first.dtype)
        correction = ((forward_weight - backward_weight) * (second - first)).detach()
        return self.shortcut(features) + first.lerp(second, backward_weight) + correction


def small_cnn(shape: Shape, classes: int) -> nn.Module:
    """Build "small-cnn": two convolutions and two dense layers, and a further stage for each doubling above 32 pixels.

    Args:
        shape: The (channels, height, width) of the images.
        classes: The number of classes K.

    Returns:
        A module from images [N,C,H,W] in [0,1] to logits [N,K].
    """
    in_channels, height, width = shape
    layers: list[nn.Module] = [Normalize()]
    stage = 0
    while stage < 2 or max(height, width) > 8:
        out_channels = min(32 << stage, 128)
        convolution, normalization = _build_conv_norm(in_channels, out_channels)
        layers.append(convolution)
        if max(height, width) > 4:  # pooling first leaves a quarter of the work to the layers after it
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            height = math.ceil(height / 2)
            width = math.ceil(width / 2)
        layers += [normalization, nn.ReLU(inplace=True)]
        in_channels = out_channels
        stage += 1
    hidden_layer = nn.Linear(in_channels * height * width, 128, bias=False)
    return nn.Sequential(*layers, nn.Flatten(), hidden_layer, nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, classes))


def build_resnet(
    shape: Shape,
    class_count: int,
    *,
    widths: tuple[int, ...],
    blocks_per_stage: int,
    block: BlockFactory = Residual,
    activation: Activation = nn.ReLU,
) -> nn.Module:
    """Build a residual network. For images larger than 64 pixels, its stem divides each side by 4.

    Args:
        shape: The (channels, height, width) of the images.
        class_count: The number of classes K.
        widths: The channel count of each stage. Every stage after the first halves each side.
        blocks_per_stage: The number of blocks in each stage.
        block: The class of the blocks.
        activation: The class of the nonlinearity.

    Returns:
        A module from images [N,C,H,W] in [0,1] to logits [N,K].
    """
    in_channels = widths[0] if block is Residual else 16
    if max(shape[1:]) > 64:
        stem = [*_build_conv_norm(shape[0], in_channels, 2, 7), activation(), nn.MaxPool2d(3, 2, 1)]
    else:
        stem = [*_build_conv_norm(shape[0], in_channels), activation()]
    layers = [Normalize(), *stem]
    for stage, width in enumerate(widths):
        for block_index in range(blocks_per_stage):
            layers.append(block(in_channels, width, 2 if stage and not block_index else 1, activation))
            in_channels = width
    if block is not Residual:  # the other blocks end before their activation
        layers += [nn.BatchNorm2d(in_channels), activation()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, class_count))


def _build_branch(in_channels: int, out_channels: int, stride: int, activation: Activation) -> list[nn.Module]:
    first_layers = _build_conv_norm(in_channels, out_channels, stride)
    return [*first_layers, activation(), *_build_conv_norm(out_channels, out_channels)]


def _build_conv_norm(in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels)]
