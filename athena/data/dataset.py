"""A labeled image dataset in memory."""

import hashlib
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError, format_list
from athena.core.image_io import Shape
from athena.core.inputs import as_labels, as_pixels, to_float
from athena.data.class_names import build_numbered_classes as build_numbered_classes
from athena.data.class_names import encode_class_names, match_class_names, normalize_class_name


class Data:
    """Images with their labels and class names. Indexing with a slice or a tensor returns a smaller `Data`.

    Args:
        images: N images in any form that `as_images` accepts.
        labels: Class indices shaped (N,) or (N,1), one-hot rows, or N class names.
        classes: The class names by index. The default is "0", "1" and so on, or the sorted names in `labels`.

    Attributes:
        pixels: [N,C,H,W] on the CPU, as uint8 if the images were, and otherwise float32 in [0,1].
        labels: int64 [N].
        classes: The class names by label.
        has_class_names: False if `classes` are only the labels' numbers.
        has_labels: False if the source had no labels, and `labels` are placeholders.
        labels_are_predictions: Whether `labels` are a model's own predictions.
        are_labels_from_file_names: Whether `classes` are WordNet ids that prefix the names of files.
        labels_are_output_indices: Whether `labels` are known to index a model's output.
        is_shape_inferred: Whether the files had mixed sizes or modes, so that one more could change `shape`.
        are_classes_inferred: Whether `classes` were derived from the samples, so that one more could change them.
        notes: What a report of a measurement must say about how these images were chosen or labeled.
        source: The name of the dataset or file that the images were loaded from, with the split, or None.

    Raises:
        AthenaError: If the images, labels or class names are invalid or don't correspond.
    """

    has_labels = True
    labels_are_predictions = False
    are_labels_from_file_names = False
    labels_are_output_indices = False
    is_shape_inferred = False
    notes: tuple[str, ...] = ()
    source: str | None = None
    _source_indices: Tensor | None = None

    def __init__(self, images: object, labels: object, classes: Sequence[str] | None = None) -> None:
        self.are_classes_inferred = classes is None
        if classes is not None:
            classes = [normalize_class_name(name) for name in classes]
        label_names = labels.tolist() if isinstance(labels, np.ndarray) and labels.dtype.kind in "UO" else labels
        if isinstance(label_names, list | tuple) and label_names and isinstance(label_names[0], str):
            labels, classes = encode_class_names([normalize_class_name(name) for name in label_names], classes)
        self.labels = as_labels(labels, class_count=None if classes is None else len(classes)).cpu()
        self.pixels = as_pixels(images, image_count=len(self.labels)).detach().cpu()
        if len(self.pixels) != len(self.labels):
            raise AthenaError(f"There are {len(self.pixels)} images but {len(self.labels)} labels.")
        self.has_class_names = classes is not None
        if classes is None:
            classes = build_numbered_classes(int(self.labels.max()) + 1 if len(self.labels) else 0)
        self.classes = list(classes)
        if len(set(self.classes)) < len(self.classes):
            raise AthenaError(f"Class names must differ from each other, got {format_list(self.classes)}.")

    @cached_property
    def images(self) -> Tensor:
        """All images as float32 [N,C,H,W] in [0,1]."""
        return to_float(self.pixels)

    @property
    def shape(self) -> Shape:
        """The (channels, height, width) of one image."""
        _, channel_count, height, width = self.pixels.shape
        return channel_count, height, width

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Data({len(self)} images of shape {self.shape}, {len(self.classes)} classes)"

    def __getitem__(self, index: slice | Tensor) -> "Data":
        if not isinstance(index, slice) and torch.as_tensor(index).ndim == 0:
            raise AthenaError("Index a Data with a slice or a tensor of indices. For one image, use .images[i].")
        source_indices = self.get_source_indices()[index]
        return self.replace(pixels=self.pixels[index], labels=self.labels[index], _source_indices=source_indices)

    def get_source_indices(self) -> Tensor:
        """Return each image's index [N] in the data as it was loaded or built, before any indexing or sampling."""
        return torch.arange(len(self)) if self._source_indices is None else self._source_indices

    def replace(self, **attributes: object) -> "Data":
        """Return a shallow copy with new values for `attributes`, which are not validated."""
        duplicate = copy(self)
        vars(duplicate).pop("images", None)
        vars(duplicate).update(attributes)
        return duplicate

    def iterate_batches(self, batch_size: int, indices: Tensor | None = None) -> Iterator[Tensor]:
        """Yield all images, or those at `indices`, as float32 batches of at most `batch_size`."""
        for batch_indices in (torch.arange(len(self)) if indices is None else indices).split(batch_size):
            yield to_float(self.pixels[batch_indices])

    def sample(self, count: int, *, seed: int = 0) -> "Data":
        """Return at most `count` images in their order, chosen at random by `seed`."""
        return self[self.sample_indices(count, seed)]

    def sample_indices(self, count: int, seed: int) -> Tensor:
        """Return the sorted indices of the images that `sample` returns for `count` and `seed`."""
        with seeds.seeded(seed, "sample"):
            return torch.randperm(len(self))[:count].sort().values

    def concatenate(self, other: "Data") -> "Data":
        """Return these images followed by those of `other`, which must have the same shape and classes."""
        has_same_dtype = self.pixels.dtype == other.pixels.dtype
        pixels = [data.pixels if has_same_dtype else data.images for data in (self, other)]
        labels = torch.cat([self.labels, other.labels])
        return self.replace(pixels=torch.cat(pixels), labels=labels, source=None, _source_indices=None)

    def exclude(self, other: "Data") -> "Data":
        """Return the images whose exact pixels are not in `other`."""
        excluded_hashes = set(other.compute_image_hashes())
        is_kept = [image_hash not in excluded_hashes for image_hash in self.compute_image_hashes()]
        return self[torch.tensor(is_kept, dtype=torch.bool)]

    def compute_fingerprint(self) -> str:
        """Return a hash of the pixels and labels in their order, the same for uint8 and float copies."""
        digest = hashlib.sha256(repr(self.shape).encode() + self.labels.numpy().tobytes())
        for image_bytes in self.iterate_canonical_bytes():
            digest.update(image_bytes)
        return digest.hexdigest()

    def compute_image_hashes(self) -> list[str]:
        """Return a 48-bit hexadecimal hash of each image's exact pixels."""
        return [hashlib.sha256(image_bytes).hexdigest()[:12] for image_bytes in self.iterate_canonical_bytes()]

    def iterate_canonical_bytes(self) -> Iterator[bytes]:
        """Yield each image as 16-bit levels, for hashing."""
        for batch in self.iterate_batches(max(1, 2**20 // self.pixels.shape[1:].numel())):
            yield from (image.tobytes() for image in (batch * 65535).round_().to(torch.uint16).numpy())

    def with_classes(self, classes: Sequence[str]) -> "Data":
        """Return the same images, labeled by the indices of their classes in a model's `classes`.

        Raises:
            AthenaError: If a class that has images matches none of `classes`, or two classes match the same one.
        """
        if not self.has_class_names:
            return self.relabel(as_labels(self.labels, class_count=len(classes)), classes)
        used_labels = self.labels.unique().tolist()
        return self.relabel(torch.tensor(match_class_names(self.classes, used_labels, classes))[self.labels], classes)

    def relabel(self, labels: Tensor, classes: Sequence[str]) -> "Data":
        """Return the same images with `labels` [N] that index the `classes` of a model."""
        return self.replace(
            labels=labels, classes=list(classes), are_classes_inferred=False, labels_are_output_indices=True
        )


def build_data(images: object, labels: Any, shape: Shape | None = None, classes: Sequence[str] | None = None) -> Data:
    """Return a `Data` of `images` that have or are converted to `shape`. If `labels` is None, it lacks `has_labels`."""
    if labels is None:
        pixels = as_pixels(images, shape=shape)
        return Data(pixels, torch.zeros(len(pixels))).replace(has_labels=False)
    label_count = len(labels) if isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) > 0 else 1
    return Data(as_pixels(images, shape=shape, image_count=label_count), labels, classes)
