"""The input layer of the built-in networks, and the memory layout in which convolutions are fastest."""

from torch import Tensor, nn


class Normalize(nn.Module):
    """Maps images [N,C,H,W] from [0,1] to [-2,2], in channels-last layout, where convolutions are twice as fast."""

    def forward(self, images: Tensor) -> Tensor:
        return to_channels_last((images - 0.5) * 4)


def to_channels_last(images: Tensor) -> Tensor:
    """Return `images` [N,C,H,W] with channels-last strides, also for C = 1."""
    # Reshaping sets the strides even for one channel, where `contiguous(memory_format=...)` changes nothing.
    pixels = images.permute(0, 2, 3, 1)
    return pixels.flatten().view(pixels.shape).permute(0, 3, 1, 2)
