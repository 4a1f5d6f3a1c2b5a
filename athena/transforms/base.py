"""The base class that defines the contract of a transformation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from athena.core.hardware import compute_batch_size, use_precision
from athena.core.inputs import as_images
from athena.core.replaying import run_with_replay

_MAX_CHUNKS_WITHOUT_REPLAY = 8
_FIT_BATCH_SIZE = 256

GradientKind = Literal["exact", "smooth", "identity"]
"""The true gradient, a surrogate gradient (BPDA with a smooth approximation), or BPDA with the identity."""

BatchSource = Callable[[], Iterable[Tensor]]
"""Each call starts a new pass over a dataset, in [N,C,H,W] batches."""


class Transform(nn.Module, ABC):
    """A map from float32 [N,C,H,W] images in [0,1] to images of the same shape, range and device.

    The output is exact, with or without gradients. The input is never modified, and no image's output depends on the
    other images in its batch.

    Args:
        name: Identifies the transformation, and the ensemble member that uses it.
    """

    name: str

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.training = False

    @property
    @abstractmethod
    def spec(self) -> dict[str, Any]:
        """A JSON-serializable description, from which `resolve_transform` rebuilds the transformation."""

    @property
    @abstractmethod
    def is_randomized(self) -> bool:
        """Whether each call draws new random numbers."""

    @property
    @abstractmethod
    def gradient(self) -> GradientKind:
        """Whether the backward pass computes the true gradient or a BPDA approximation."""

    @property
    def is_capturable(self) -> bool:
        """Whether `run` can be captured in a CUDA graph with its backward pass, and exported with a free batch size.

        A capture needs one warm-up call, backward pass included, with the same image size and device. A recorded
        randomized transformation draws from torch's default generator, so each replay has new random numbers.
        """
        return False

    @abstractmethod
    def _transform_batch(self, images: Tensor) -> Tensor:
        """Transform validated, non-empty `images` [N,C,H,W] in one piece."""

    def forward(self, images: object) -> Tensor:
        """Validate and transform images.

        Args:
            images: One image or a batch: a tensor, an array or PIL images, as uint8 or as floats in [0,1].

        Returns:
            Float32 [N,C,H,W] images in [0,1].

        Raises:
            AthenaError: If `images` can't be read as images.
        """
        return self.run(as_images(images))

    def run(self, images: Tensor) -> Tensor:
        """Transform images without validating them. A large batch is split into chunks to bound temporary memory.

        Args:
            images: Float32 [N,C,H,W] in [0,1].

        Returns:
            Contiguous images of the same shape, range and device.
        """
        if torch.compiler.is_exporting():  # comparing the batch size with a number would constrain it
            return self._transform_in_float32(images)
        image_count = images.shape[0]
        if image_count <= 1:
            return self._transform_in_float32(images) if image_count else images
        chunk_size = compute_batch_size("transform", images)
        if image_count <= chunk_size:
            return self._transform_in_float32(images)
        needs_replay = image_count > _MAX_CHUNKS_WITHOUT_REPLAY * chunk_size
        transform_chunk = self._transform_with_replay if needs_replay else self._transform_in_float32
        return torch.cat([transform_chunk(chunk) for chunk in images.split(chunk_size)])

    def _transform_in_float32(self, images: Tensor) -> Tensor:
        """Transform `images` without autocast or TF32. On the CPU, an unneeded context would cost as much as a flip."""
        if images.is_cpu and not torch.is_autocast_enabled("cpu"):
            return self._transform_batch(images).contiguous()
        with use_precision(images.device, use_bfloat16=False):
            return self._transform_batch(images).contiguous()

    def _transform_with_replay(self, images: Tensor) -> Tensor:
        """Transform `images` without storing intermediate tensors: the backward pass recomputes them."""
        return run_with_replay(lambda: self._transform_in_float32(images), [images])

    def compute_dependency_mask(self, height: int, width: int) -> Tensor:
        """Compute which input pixels can affect the output.

        Args:
            height: The image height in pixels.
            width: The image width in pixels.

        Returns:
            A bool [H,W] CPU tensor. No change to the pixels where it is False changes the output. It is exact for
            `mask_rectangles`, `pixel_partition` and chains of them; a chain that starts with those has their mask,
            and every other transformation has True everywhere.
        """
        return torch.ones(height, width, dtype=torch.bool, device="cpu")

    def fit(self, images: object) -> Self:
        """Compute the parameters that depend on training data, if the transformation has any.

        Args:
            images: Training images, in any form that `forward` accepts.

        Returns:
            This transformation.

        Raises:
            AthenaError: If `images` can't be read as images, or statistics are needed and there are no images.
        """
        validated_images = as_images(images)
        self.fit_batches(lambda: validated_images.split(_FIT_BATCH_SIZE))
        return self

    def fit_batches(self, batches: BatchSource) -> None:
        """Like `fit`, for a dataset that is read one batch at a time.

        Args:
            batches: Returns an iterable of float32 [N,C,H,W] batches. It may be called several times.
        """

    def extra_repr(self) -> str:
        return self.name
