"""Datasets stored as arrays: IDX directories, and .npz and .npy files."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from athena.core.errors import AthenaError, format_list
from athena.core.image_io import Shape
from athena.data.dataset import Data, build_data

MAX_ARRAY_BYTES = 2**34
_CHUNK_BYTES = 2**24
_IDX_PREFIXES = {"train": ("train",), "test": ("t10k", "test")}
_NPZ_SPLITS = {"train": ("train",), "test": ("test", "val", "valid")}
_NPZ_IMAGE_NAMES = ("images", "x", "data", "arr_0")
_NPZ_LABEL_NAMES = ("labels", "y", "targets", "arr_1")


def is_array_source(path: Path) -> bool:
    """Return whether `load_arrays` reads `path`."""
    return has_idx_files(path) if path.is_dir() else path.suffix.lower() in (".npz", ".npy")


def load_arrays(path: Path, split: str, shape: Shape | None) -> Data:
    """Load `split` of the IDX directory, .npz or .npy file at `path`, whose images have `shape` if that is given.

    Raises:
        AthenaError: If a file is missing, damaged or too large.
    """
    if path.is_dir():
        return load_idx_directory(path, split)
    if path.suffix.lower() == ".npy":
        return build_data(read_npy(path), None, shape)
    return _load_npz(path, split, shape)


def has_idx_files(directory: Path) -> bool:
    """Return whether `directory` has an image file named as MNIST's are."""
    return any(directory.glob("*images?idx3-ubyte*"))


def load_idx_directory(directory: Path, split: str, classes: list[str] | None = None) -> Data:
    """Load `split` from the files in `directory` that are named as MNIST's are, with the class names `classes`."""
    images = _read_idx_file(_find_idx_file(directory, split, "images"))
    return Data(images, _read_idx_file(_find_idx_file(directory, split, "labels")), classes)


def read_npy(path: Path) -> NDArray[Any]:
    """Return the array in the .npy file at `path`.

    Raises:
        AthenaError: If the file is unreadable, damaged or pickled.
    """
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise AthenaError(f"Can't read {path} as a .npy array of numbers: {error}") from error


def _find_idx_file(directory: Path, split: str, content: str) -> Path:
    """Return the file of the `content` ("images" or "labels") of `split`, gzipped or not."""
    prefixes = _IDX_PREFIXES[split]
    for pattern in (f"*{prefix}-{content}?idx?-ubyte{suffix}" for prefix in prefixes for suffix in ("", ".gz")):
        files = [file for file in sorted(directory.glob(pattern)) if file.is_file() and not file.name.startswith(".")]
        if len(files) > 1:
            names = format_list(file.name for file in files)
            raise AthenaError(f"{directory} holds several IDX datasets: {names}. Keep one in each directory.")
        if files:
            return files[0]
    raise AthenaError(f"{directory} has no IDX file of {split} {content}, such as {prefixes[0]}-{content}-idx*.")


def _read_idx_file(path: Path) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise ValueError("it lacks the header of an IDX file of bytes")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            byte_count = math.prod(shape)
            if byte_count > MAX_ARRAY_BYTES:
                raise ValueError("its header declares more than the limit of 16 GiB")
            # Reading in chunks allocates what the file holds, not what its header declares.
            content = bytearray()
            while len(content) <= byte_count and (chunk := file.read(_CHUNK_BYTES)):
                content += chunk
            if len(content) != byte_count:
                raise ValueError(f"its header declares {byte_count:,} bytes, but {len(content):,} follow")
            return np.frombuffer(content, np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise AthenaError(f"{path} is damaged: {error}.") from error
    except MemoryError as error:
        raise AthenaError(f"{path} doesn't fit in the available memory.") from error


def _load_npz(path: Path, split: str, shape: Shape | None) -> Data:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if sum(entry.file_size for entry in ZipFile(file).infolist()) > MAX_ARRAY_BYTES:
                raise AthenaError(f"{path} unpacks to more than the limit of 16 GiB.")
            keys = {key.lower(): key for key in archive.files}
            image_key, label_key = _find_npz_keys(path, keys, split)
            images = archive[image_key]
            labels = None if label_key is None else archive[label_key]
            classes = archive[keys["classes"]].tolist() if "classes" in keys else None
    except (OSError, EOFError, ValueError, BadZipFile, zlib.error) as error:
        raise AthenaError(f"{path} is not a readable .npz file of plain arrays: {error}.") from error
    except MemoryError as error:
        raise AthenaError(f"{path} is damaged, or doesn't fit in the available memory: {error}.") from error
    return build_data(images, labels, shape, classes)


def _find_npz_keys(path: Path, keys: dict[str, str], split: str) -> tuple[str, str | None]:
    """Return the keys of the images and labels of `split`, from `keys` by their lowercase form."""
    templates = [template for name in _NPZ_SPLITS[split] for template in (f"{{}}_{name}", f"{name}_{{}}")]
    for template in [*templates, "{}"]:
        image_key, label_key = (
            next((keys[key] for key in map(template.format, names) if key in keys), None)
            for names in (_NPZ_IMAGE_NAMES, _NPZ_LABEL_NAMES)
        )
        if image_key is None:
            continue
        if label_key is None and keys.keys() - {"classes"} != {image_key.lower()}:
            raise AthenaError(f"{path} has no array {template.format('labels')!r}. It holds: {format_list(keys)}.")
        return image_key, label_key
    raise AthenaError(f"{path} has no array named 'images', 'x' or 'x_{split}'. It holds: {format_list(keys)}.")
