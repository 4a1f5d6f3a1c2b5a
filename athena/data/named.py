"""Public datasets, by name."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from athena.core.errors import AthenaError
from athena.data.arrays import has_idx_files, load_idx_directory
from athena.data.class_names import build_numbered_classes
from athena.data.dataset import Data

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_FASHION_CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
_TORCHVISION_NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
NAMES = ("digits", *_TORCHVISION_NAMES)


def load_named(name: str, split: str, root: Path | None) -> Data:
    """Load `split` of the dataset `name`, one of `NAMES`. torchvision downloads it into `root` if necessary.

    Raises:
        AthenaError: If it can't be downloaded or read.
    """
    if name == "digits":
        return _load_digits(split)
    if name == "fashion-mnist" and root is None and has_idx_files(DEBIAN_FASHION):
        return load_idx_directory(DEBIAN_FASHION, split, _FASHION_CLASSES)
    from torchvision import datasets  # takes a second to import

    root = root or Path(os.environ.get("ATHENA_DATA", "~/.cache/athena")).expanduser()
    try:
        with redirect_stdout(sys.stderr):
            dataset = getattr(datasets, _TORCHVISION_NAMES[name])(root, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise AthenaError(
            f"Can't get {name} into {root}: {str(error).splitlines()[0]} "
            "Put torchvision's files there, or give the path of a copy instead of the name."
        ) from error
    return Data(dataset.data, dataset.targets, build_numbered_classes(10) if name == "mnist" else dataset.classes)


def _load_digits(split: str) -> Data:
    """Load `split` of scikit-learn's 1,797 digits of 8x8 pixels. Every fifth is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    is_in_split = (np.arange(len(digits.target)) % 5 == 0) == (split == "test")
    pixels = (digits.images[is_in_split] * 255 / 16).round().astype(np.uint8)
    return Data(pixels, digits.target[is_in_split], build_numbered_classes(10))
