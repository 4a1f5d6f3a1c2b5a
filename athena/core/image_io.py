"""Conversions between Pillow images and pixel arrays."""

import base64
import io

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.preprocessing import Preprocessing as Preprocessing

Shape = tuple[int, int, int]
"""Channels, height and width of one image."""

_FLOAT_TOLERANCE = 0.5 / 255
_THUMBNAIL_SIDE = 128


class CroppedShape(tuple[int, int, int]):
    """A model's input shape that also says how an image of another size is converted to it.

    An image that already has the input size is used as it is, so saved adversarial images are read back unchanged.

    Attributes:
        crop: The fraction of the shorter side to take from the center, in one bicubic resampling. Or None.
        preprocessing: An exact resize and crop, which takes precedence over `crop`. Or None.
    """

    crop: float | None
    preprocessing: Preprocessing | None

    @classmethod
    def with_crop(cls, shape: Shape, crop: float | None, preprocessing: Preprocessing | None = None) -> Shape:
        """Return `shape` with `crop` and `preprocessing` attached, or `shape` itself if both are None."""
        if crop is None and preprocessing is None:
            return shape
        cropped_shape = cls(shape)
        cropped_shape.crop = crop
        cropped_shape.preprocessing = preprocessing
        return cropped_shape


def is_grayscale(image: Image.Image) -> bool:
    """Return whether the mode of `image` has no color channels."""
    return Image.getmodebase(image.mode) == "L"


def normalize_pil_image(image: Image.Image) -> Image.Image:
    """Return `image` as a viewer shows it: 8-bit grayscale or RGB, upright, with transparency over white.

    Raises:
        AthenaError: If the samples are floats outside [0,1], or signed or 32-bit integers, whose scale is unknown.
    """
    image.load()  # applies a TIFF's orientation
    if image.mode == "F" or image.mode.startswith("I"):
        return _scale_deep_image(image)
    image = _apply_orientation(image)
    mode = "L" if is_grayscale(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _convert_mode(image, mode)


def _apply_orientation(image: Image.Image) -> Image.Image:
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return image if is_upright else ImageOps.exif_transpose(image)


def _scale_deep_image(image: Image.Image) -> Image.Image:
    """Convert samples of more than 8 bits to mode L. Pillow's own conversion clips them where it should scale them."""
    samples = np.asarray(_apply_orientation(image))
    if image.mode == "F":
        white_level = 1
        has_known_scale = samples.min() >= -_FLOAT_TOLERANCE and samples.max() <= 1 + _FLOAT_TOLERANCE
    else:
        white_level = 4095 if image.getexif().get(ExifTags.Base.BitsPerSample) == 12 else 65535
        has_known_scale = image.mode != "I" or image.format == "PPM"  # Pillow opens a 16-bit PGM in mode I
    if not has_known_scale:
        raise AthenaError(
            f"The image has {samples.dtype} samples from {samples.min():.6g} to {samples.max():.6g}, and no defined "
            "white level. Convert it to unsigned 8- or 16-bit integers, or to floats in [0,1]."
        )
    levels = (samples * (255 / white_level)).round().clip(0, 255)
    levels[samples == image.info.get("transparency", -1)] = 255
    return Image.fromarray(levels.astype(np.uint8))


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert `image` to `mode`. Pillow would copy one that has it already, which is as slow as decoding it."""
    return image if image.mode == mode else image.convert(mode)


def to_pixels(image: Image.Image, shape: Shape | None = None) -> NDArray[np.uint8]:
    """Convert a Pillow image to an array.

    Args:
        image: An image in any mode. It is normalized by `normalize_pil_image`.
        shape: The (channels, height, width) to convert it to, or None to keep its own. A plain tuple resizes the whole
            image bilinearly, and a `CroppedShape` as it describes.

    Returns:
        uint8 [C,H,W].

    Raises:
        AthenaError: If `shape` has other than 1 or 3 channels, or the samples have no known scale.
    """
    image = normalize_pil_image(image)
    if shape is not None:
        if shape[0] not in (1, 3):
            raise AthenaError(f"Image files have 1 or 3 channels, but shape has {shape[0]}. Pass arrays instead.")
        image = _resize_image(_convert_mode(image, "L" if shape[0] == 1 else "RGB"), shape)
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def _resize_image(image: Image.Image, shape: Shape) -> Image.Image:
    _, height, width = shape
    if image.size == (width, height):
        return image
    if isinstance(shape, CroppedShape) and shape.preprocessing is not None:
        return shape.preprocessing.apply(image, height, width)
    if isinstance(shape, CroppedShape) and shape.crop is not None:
        return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC, bleed=(1 - shape.crop) / 2)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def to_uint8(images: Tensor) -> Tensor:
    """Round `images` in [0,1] to uint8 levels."""
    return (images.detach() * 255).round_().to(torch.uint8)


def to_pil_image(image: Tensor) -> Image.Image:
    """Convert one [C,H,W] `image` in [0,1] to a Pillow image. Other than 3 channels are averaged to grayscale."""
    pixels = to_uint8(image if len(image) == 3 else image.mean(0, keepdim=True))
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def to_png(image: Tensor, max_side: int | None = None) -> bytes:
    """Encode one [C,H,W] `image` in [0,1] as PNG, downscaled to at most `max_side` pixels a side if that is given."""
    pil_image = to_pil_image(image)
    if max_side:
        pil_image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    pil_image.save(buffer, "PNG")
    return buffer.getvalue()


def encode_thumbnail(image: Tensor) -> str:
    """Encode one [C,H,W] `image` in [0,1] as a small base64 PNG, as a report's JSON stores images."""
    return base64.b64encode(to_png(image, _THUMBNAIL_SIDE)).decode()
