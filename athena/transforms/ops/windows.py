"""Sliding windows as views of flattened planes, in which every shifted copy of a plane is contiguous."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.grids import list_disk_offsets


class WindowLayout(NamedTuple):
    """The windows of a padded plane. A flat plane has the padded row length, with unused values after each row.

    Attributes:
        height: The height without padding.
        width: The width without padding.
        size: The side of the window's bounding square, which is one more than the total padding of an axis.
        positions: The (row, column) of each pixel of the window in that square.
    """

    height: int
    width: int
    size: int
    positions: Sequence[tuple[int, int]]

    @classmethod
    def for_square(cls, images: Tensor, size: int) -> "WindowLayout":
        """Return the layout of a square window of side `size` on the unpadded `images` [N,C,H,W]."""
        return cls(images.shape[2], images.shape[3], size, [divmod(index, size) for index in range(size**2)])

    @classmethod
    def for_disk(cls, images: Tensor, radius: int) -> "WindowLayout":
        """Return the layout of a disk of `radius` on the unpadded `images` [N,C,H,W]."""
        positions = [(row + radius, column + radius) for row, column in list_disk_offsets(radius)]
        return cls(images.shape[2], images.shape[3], 2 * radius + 1, positions)

    @property
    def row_stride(self) -> int:
        """The distance between vertical neighbors in a flat plane."""
        return self.width + self.size - 1

    @property
    def flat_length(self) -> int:
        """The length L of a flat plane."""
        return (self.height - 1) * self.row_stride + self.width

    def get_views(self, padded: Tensor) -> list[Tensor]:
        """Return one flat view [N,C,L] of the contiguous `padded` planes for each position of the window."""
        flat = padded.flatten(2)
        row_stride = self.row_stride
        length = self.flat_length
        return [flat.narrow(2, row * row_stride + column, length) for row, column in self.positions]

    def flatten(self, planes: Tensor) -> Tensor:
        """Convert unpadded `planes` [N,C,H,W] to flat planes [N,C,L], with zeros in the unused places."""
        return functional.pad(planes, (0, self.size - 1)).flatten(2).narrow(2, 0, self.flat_length)

    def unflatten(self, flat: Tensor) -> Tensor:
        """Return the view [N,C,H,W] of the `flat` planes [N,C,L]."""
        return flat.unfold(2, self.width, self.row_stride)

    def scatter_add(self, values: Tensor, padded: Tensor) -> Tensor:
        """Apply the transpose of `get_views` to `values` [positions,N,C,L], giving the shape of `padded`."""
        total = padded.new_zeros(padded.shape)
        for view, position_values in zip(self.get_views(total), values.unbind(), strict=True):
            view.add_(position_values)
        return total
