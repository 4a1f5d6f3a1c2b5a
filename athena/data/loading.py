"""The entry points for every source of images."""

import math
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

from torch import Tensor

from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.image_io import Shape
from athena.core.inputs import to_float
from athena.data.arrays import is_array_source, load_arrays
from athena.data.dataset import Data, build_data
from athena.data.image_directories import FileListing, choose_shape, find_image_files, is_image_file, read_images
from athena.data.label_files import read_label_file
from athena.data.layouts import list_directory
from athena.data.named import NAMES, load_named
from athena.data.splits import SPLIT_ROLES
from athena.data.tables import TABLE_SUFFIXES
from athena.data.torch_datasets import read_in_memory_source

_VALUES_PER_BATCH = 2**22


def load_data(
    source: object,
    split: str = "train",
    *,
    shape: Shape | None = None,
    size: tuple[int, int] | None = None,
    largest: int | None = None,
    classes: Sequence[str] | None = None,
    root: str | PathLike[str] | None = None,
) -> Data:
    """Load labeled images.

    Args:
        source: A dataset's name; the path of class directories, a label file, an IDX directory or a .npz file;
            (images, labels); or a `Dataset` or `DataLoader` of pairs or dicts.
        split: "train" or "test". A source without splits is loaded whole.
        shape: The (channels, height, width) that image files are converted to, and that arrays must have.
        size: Like `shape`, but only (height, width).
        largest: Without `shape` or `size`, the longer side in pixels that image files are reduced to if their sizes
            differ or exceed 1,024. By default only differing sizes are reduced, to 224.
        classes: The class names by label, instead of those found in the source.
        root: The directory that stores named datasets.

    Returns:
        The images and their labels.

    Raises:
        AthenaError: If the source is unreadable, ambiguous or unlabeled, or doesn't fit `shape`, `size` or `classes`.
    """
    data = load_optionally_labeled_data(source, split, shape=shape, size=size, largest=largest, root=root)
    if not data.has_labels:
        name = f"The {split} images of {source}" if isinstance(source, str | PathLike) else "The images"
        raise AthenaError(f"{name} have no labels. Use class directories, a label file, or (images, labels).")
    return data if classes is None else data.with_classes(classes).replace(has_class_names=True)


def load_optionally_labeled_data(
    source: object,
    split: str = "train",
    *,
    shape: Shape | None = None,
    size: tuple[int, int] | None = None,
    largest: int | None = None,
    root: str | PathLike[str] | None = None,
) -> Data:
    """Like `load_data`, but a flat directory, an image file or images alone give a `Data` without `has_labels`."""
    if split not in SPLIT_ROLES:
        raise build_unknown_name_error("split", split, SPLIT_ROLES)
    if isinstance(source, Data):
        data = source
    elif isinstance(source, str) and source in NAMES:
        data = load_named(source, split, Path(root) if root else None)
    elif not isinstance(source, str | PathLike):
        data = read_in_memory_source(source, shape)
    elif is_array_source(path := _resolve_path(source)):
        data = load_arrays(path, split, shape)
    else:
        listing = list_directory(path, split) if path.is_dir() else _list_file(path, split)
        data = _decode_listing(listing, shape, size, largest)
    if isinstance(source, str | PathLike):  # without the parent directories, which may name the user
        data = data.replace(source=f"{Path(source).absolute().name} ({split})")
    if shape is not None and data.shape != shape:
        raise AthenaError(f"Expected images of shape {shape} (channels, height, width), got {data.shape}.")
    if size is not None and data.shape[1:] != tuple(size):
        raise AthenaError(f"size={size} resizes only image files, and these images are arrays of shape {data.shape}.")
    return data


def load_images(source: str, shape: Shape, *, split: str = "test") -> Iterator[tuple[list[str], Tensor]]:
    """Read images that need no labels, one batch at a time.

    Args:
        source: An image file, a directory or label file (all of whose images are read), arrays, or a dataset's name.
        shape: The (channels, height, width) to convert them to.
        split: The split of arrays or of a named dataset.

    Yields:
        Each image's path, or `source[index]` for arrays, and the images as float32 [N,C,H,W] in [0,1].

    Raises:
        AthenaError: If there are no images, or they can't be read.
    """
    batch_size = max(1, _VALUES_PER_BATCH // math.prod(shape))
    if source in NAMES or is_array_source(_resolve_path(source)):
        data = load_optionally_labeled_data(source, split, shape=shape)
        for start in range(0, len(data), batch_size):
            batch = to_float(data.pixels[start : start + batch_size])
            yield [f"{source}[{start + offset}]" for offset in range(len(batch))], batch
        return
    path = _resolve_path(source)
    files = list(find_image_files(path)) if path.is_dir() else _list_file(path, None).files
    if not files:
        raise AthenaError(f"{path} holds no images.")
    for start in range(0, len(files), batch_size):
        batch_files = files[start : start + batch_size]
        yield [str(file) for file in batch_files], to_float(read_images(batch_files, shape))


def _resolve_path(source: str | PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        suggestion = build_unknown_name_error("dataset", str(path), NAMES)
        raise AthenaError(f"There is no file or directory {path}. {suggestion}")
    return path


def _list_file(path: Path, split: str | None) -> FileListing:
    """List one image file, or the images of a label file."""
    is_image = path.suffix.lower() not in TABLE_SUFFIXES and is_image_file(path)
    return FileListing([path]) if is_image else read_label_file(path, split)


def _decode_listing(
    listing: FileListing, shape: Shape | None, size: tuple[int, int] | None, largest: int | None
) -> Data:
    chosen_shape = choose_shape(listing.files, shape, size, largest)
    pixels = read_images(listing.files, chosen_shape.shape)
    return build_data(pixels, listing.labels, chosen_shape.shape, listing.classes).replace(
        is_shape_inferred=chosen_shape.is_inferred,
        are_classes_inferred=True,
        are_labels_from_file_names=listing.are_labels_from_file_names,
        labels_are_output_indices=listing.classes is None,
    )
