"""Reading images that are already in the program: tensors, arrays, datasets and loaders."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, TensorDataset

from athena.core.errors import AthenaError, format_list
from athena.core.image_io import Shape
from athena.core.inputs import as_pixels, as_tensor
from athena.data.dataset import Data, build_data

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "class", "fine_label")


def read_in_memory_source(source: object, shape: Shape | None) -> Data:
    """Collect the images of `source`, and its labels if it has any.

    Args:
        source: Images, (images, labels), or a dataset, loader or iterable of images, (image, label) pairs or dicts.
        shape: The (channels, height, width) that Pillow images are converted to and arrays must have, or None.

    Raises:
        AthenaError: If `source` is none of these, or is empty.
    """
    if isinstance(source, TensorDataset):
        return build_data(*_unpack_item(source.tensors), shape)
    if isinstance(source, Tensor | np.ndarray | Image.Image | Mapping) or _is_images_and_labels(source):
        return build_data(*_unpack_item(source), shape)
    images = []
    labels = []
    for image, label in _iterate_samples(source):
        images.append(as_pixels(image, shape=shape, image_count=1)[0])
        labels.append(label if label is None or isinstance(label, str) else as_tensor(label, "labels"))
    if not images:
        raise AthenaError("The dataset is empty.")
    if all(label is None for label in labels):
        return build_data(images, None, shape)
    data = Data(images, labels, _find_class_names(source))
    # An ImageFolder takes its classes from the directories that it finds.
    return data.replace(are_classes_inferred=data.are_classes_inferred or hasattr(_unwrap_dataset(source), "samples"))


def _is_images_and_labels(source: object) -> bool:
    """Whether `source` is (images, labels), rather than a list of two samples."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    first, second = source
    if isinstance(second, tuple | list):
        return not second or not (isinstance(second[0], Image.Image) or getattr(second[0], "ndim", 0) > 1)
    is_same_kind = getattr(first, "ndim", 0) == getattr(second, "ndim", 0) > 2
    return not isinstance(second, Image.Image | Mapping) and not is_same_kind


def _unpack_item(item: object) -> tuple[Any, Any]:
    """Return the image or batch in `item`, and its labels or None."""
    if isinstance(item, Mapping):
        image_key = next((key for key in _IMAGE_KEYS if key in item), None)
        label_key = next((key for key in _LABEL_KEYS if key in item), None)
        if image_key is None or (label_key is None and len(item) > 1):
            raise AthenaError(f"A sample must have the keys 'image' and 'label', got {format_list(item)}.")
        return item[image_key], item.get(label_key)
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _iterate_samples(source: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each (image, label or None) of a dataset, loader or iterable, whether or not its items are batches."""
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        if not isinstance(source, Sized):
            raise AthenaError("The Dataset must have a length.")
        source = map(source.__getitem__, range(len(source)))
    if not isinstance(source, Iterable):
        raise AthenaError(f"Data must be a name, a path, (images, labels) or a Dataset, got {type(source).__name__}.")
    is_batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    for images, labels in map(_unpack_item, source):
        if not is_batched and getattr(images, "ndim", 0) != 4:
            yield images, labels
        elif labels is None:
            yield from ((image, None) for image in images)
        else:
            labels = labels if isinstance(labels, list | tuple) else torch.atleast_1d(as_tensor(labels, "labels"))
            if len(labels) != len(images):
                raise AthenaError(f"A batch has {len(images)} images but {len(labels)} labels.")
            yield from zip(images, labels, strict=True)


def _unwrap_dataset(source: Any) -> Any:
    """Return the dataset inside any loaders and subsets."""
    while hasattr(source, "dataset") and not hasattr(source, "classes"):
        source = source.dataset
    return source


def _find_class_names(source: object) -> list[str] | None:
    """Return the class names that a torchvision or Hugging Face dataset has for its labels."""
    dataset = _unwrap_dataset(source)
    if isinstance(dataset, ConcatDataset):
        class_lists = [_find_class_names(part) for part in dataset.datasets]
        if len({tuple(classes) for classes in class_lists if classes is not None}) > 1:
            raise AthenaError("The parts of the ConcatDataset have different classes, so their labels would merge.")
        return class_lists[0] if None not in class_lists else None
    if getattr(dataset, "target_transform", None) is not None:
        return None
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        return next((getattr(features[key], "names", None) for key in _LABEL_KEYS if key in features), None)
    return getattr(dataset, "classes", None)
