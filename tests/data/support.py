"""Image files and re-encoded copies for the data tests."""

import io

import numpy as np
from PIL import Image

from athena import Data
from athena.core.image_io import to_pil_image, to_pixels


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_images(root, *names):
    """Write a flat 3x3 image for each name. Its gray level is its position among `names`, from 1."""
    for level, name in enumerate(names, 1):
        save_image(root / name, Image.new("L", (3, 3), level))
    return root


def get_levels(data):
    return data.pixels[:, 0, 0, 0].tolist()


def get_label_names(data):
    return [data.classes[label] for label in data.labels]


def save_npz(path, data):
    np.savez(path, images=data.pixels.numpy(), labels=data.labels.numpy())
    return path


def reencode_images(data, *, scale=1, quality=None):
    """Return `data` as it is read back after being resized by `scale` and saved as PNG, or as JPEG of `quality`."""
    images = []
    for tensor in data.images:
        image = to_pil_image(tensor)
        buffer = io.BytesIO()
        resized = image.resize((round(image.width * scale), round(image.height * scale)))
        resized.save(buffer, **({"format": "JPEG", "quality": quality} if quality else {"format": "PNG"}))
        images.append(to_pixels(Image.open(buffer), data.shape))
    return Data(images, data.labels)
