"""Finding and decoding image files."""

import math
import struct
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from athena.core.errors import AthenaError, format_list, require_counts
from athena.core.image_io import Shape, is_grayscale, to_pixels
from athena.core.outputs import is_output_directory

MAX_PIXELS = 80_000_000
MIXED_SIDE = 224
_MAX_PREPARED_SIDE = 1024
_MAX_IN_MEMORY_BYTES = 2**28
_MAX_DECODER_THREADS = 8
_FILES_PER_BATCH = 64
_SMALL_FILE_BYTES = 2**13
_SYSTEM_PREFIXES = (".", "__MACOSX", "@eaDir")
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# Some of these can't be decoded. They are listed so that they are reported, not skipped.
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
IMAGE_SUFFIXES |= {".jp2", ".heic", ".heif", ".jxl", ".svg", ".psd", ".dng", ".cr2", ".nef", ".dcm"}
DECODING_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    LookupError,
    TypeError,
    RuntimeError,
    struct.error,
    Image.DecompressionBombError,
    AthenaError,
)


@dataclass(frozen=True)
class FileListing:
    """Image files and their labels, before any is decoded.

    Attributes:
        files: The paths.
        labels: Each file's class index, or None if the files are unlabeled.
        classes: The class names by label, or None if `labels` index a model's output.
        are_labels_from_file_names: Whether `classes` are WordNet ids that prefix the file names.
    """

    files: list[Path]
    labels: list[int] | None = None
    classes: list[str] | None = None
    are_labels_from_file_names: bool = False


class ChosenShape(NamedTuple):
    """The `shape` that files are converted to, and whether it `is_inferred` from files that differ."""

    shape: Shape
    is_inferred: bool


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` without hidden and system files, sorted alike on every operating system.

    Raises:
        AthenaError: If it can't be listed.
    """
    try:
        entries = [entry for entry in directory.iterdir() if not entry.name.startswith(_SYSTEM_PREFIXES)]
    except OSError as error:
        raise AthenaError(f"Can't list the directory {directory}: {error.strerror}.") from error
    return sorted(entries, key=lambda entry: entry.name)


def is_image_file(path: Path) -> bool:
    """Return whether `path`, which is no directory, is an image by its suffix or else by its content.

    Raises:
        AthenaError: If it is a broken link, which may have led to images.
    """
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if path.is_symlink() and not path.exists():
        raise AthenaError(f"{path} is a broken link to {path.readlink()}. Repair or remove it.")
    if not path.is_file():
        return False
    try:
        with path.open("rb") as stream, open_image(stream):
            return True
    except DECODING_ERRORS:
        return False


def find_image_files(directory: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every image file below `directory` in sorted order, except in Athena's output directories."""
    real_path = directory.resolve()
    if real_path in _ancestors:
        return
    for entry in list_visible_entries(directory):
        if not entry.is_dir():
            yield from [entry] if is_image_file(entry) else []
        elif not is_output_directory(entry):
            yield from find_image_files(entry, (*_ancestors, real_path))


def contains_images(directory: Path) -> bool:
    """Return whether `directory` has an image file below it, and is no output directory."""
    return not is_output_directory(directory) and next(find_image_files(directory), None) is not None


def choose_shape(
    files: Sequence[Path], shape: Shape | None, size: tuple[int, int] | None, largest: int | None
) -> ChosenShape:
    """Choose the shape to decode `files` to. See `load_data` for `shape`, `size` and `largest`."""
    is_inferred = False
    if shape is None:
        file_shapes = list(_map_images(files, _read_shape))
        shape = _find_common_shape(file_shapes, largest)
        is_inferred = len({file_shape[:1] if size else file_shape for file_shape in file_shapes}) > 1
    if size is not None:
        require_counts(height=size[0], width=size[1])
        shape = (shape[0], size[0], size[1])
    return ChosenShape(shape, is_inferred)


def read_images(
    files: Sequence[Path],
    shape: Shape | None = None,
    *,
    size: tuple[int, int] | None = None,
    largest: int | None = None,
) -> Tensor:
    """Decode `files` to uint8 [N,C,H,W]. More than 256 MiB are kept in a memory-mapped temporary file.

    See `load_data` for `shape`, `size` and `largest`.

    Raises:
        AthenaError: If files can't be decoded, naming them, or the temporary file can't be written.
    """
    image_shape = choose_shape(files, shape, size, largest).shape
    images = _map_images(files, lambda image: to_pixels(image, image_shape))
    if len(files) * math.prod(image_shape) > _MAX_IN_MEMORY_BYTES:
        return torch.from_numpy(_store_on_disk(images, (len(files), *image_shape)))
    pixels = np.empty((len(files), *image_shape), np.uint8)
    for index, image in enumerate(images):
        pixels[index] = image
    return torch.from_numpy(pixels)


def open_image(stream: BinaryIO) -> Image.Image:
    """Read the header of the image in `stream`. Given a path, Pillow maps the file, which scrambles a rotated TIFF."""
    Image.init()
    return Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])


def _store_on_disk(images: Iterable[NDArray[np.uint8]], array_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Write the file before mapping it, since a write through a mapping raises SIGBUS on a full disk."""
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(image.tobytes() for image in images)
            file.flush()
            return np.memmap(file, np.uint8, shape=array_shape)
    except OSError as error:
        raise AthenaError(
            f"Can't store {math.prod(array_shape) >> 20} MiB of decoded images in {tempfile.gettempdir()}: "
            f"{error.strerror}. Set TMPDIR to a disk with more free space."
        ) from error


def _map_images[T](files: Sequence[Path], function: Callable[[Image.Image], T]) -> Iterator[T]:
    """Yield `function` of each opened file. The unreadable files are named together in one error at the end."""

    def read_file(file: Path) -> T | str:
        try:
            with file.open("rb") as stream, open_image(stream) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels")
                return function(image)
        except UnidentifiedImageError:
            return f"{file} (damaged, or in an unsupported format)"
        except DECODING_ERRORS as error:
            return f"{file} ({error})"

    failures = []
    with ThreadPoolExecutor(min(_MAX_DECODER_THREADS, torch.get_num_threads())) as pool:
        for start in range(0, len(files), _FILES_PER_BATCH):
            batch = files[start : start + _FILES_PER_BATCH]
            # Pillow releases the GIL while it decodes, but a small file's time is mostly spent in Python.
            use_threads = batch[0].is_file() and batch[0].stat().st_size > _SMALL_FILE_BYTES
            for result in pool.map(read_file, batch) if use_threads else map(read_file, batch):
                if isinstance(result, str):
                    failures.append(result)
                else:
                    yield result
    if failures:
        raise AthenaError(f"Can't read {format_list(failures)}. Convert or remove these images.")


def _read_shape(image: Image.Image) -> Shape:
    # Pillow already reports a TIFF's size upright.
    is_transposed = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    width, height = image.size[::-1] if is_transposed else image.size
    return 1 if is_grayscale(image) else 3, height, width


def _find_common_shape(shapes: list[Shape], largest: int | None) -> Shape:
    """Return the most common size, in color if any image is. It is reduced unless it looks prepared for a model."""
    size_counts = Counter(shape[1:] for shape in shapes)
    (height, width), _ = size_counts.most_common(1)[0]
    is_prepared = len(size_counts) == 1 and (largest is None or max(height, width) <= _MAX_PREPARED_SIDE)
    scale = 1.0 if is_prepared else min(1.0, (largest or MIXED_SIDE) / max(height, width))
    return max(shape[0] for shape in shapes), max(1, round(height * scale)), max(1, round(width * scale))
