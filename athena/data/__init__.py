"""Image datasets, and the files that they are read from."""

from athena.data.dataset import Data
from athena.data.loading import load_data, load_images

__all__ = ["Data", "load_data", "load_images"]
