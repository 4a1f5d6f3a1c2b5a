"""The resize and center crop that a pretrained model expects."""

from typing import Annotated, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

_Side = Annotated[int, Field(ge=1, le=2**14)]
_Level = Annotated[int, Field(ge=0, le=255)]
_MAX_RESIZED_TO_CROPPED_AREA = 64


class Preprocessing(BaseModel):
    """A resize, followed by a center crop to the model's input size that pads where the image is smaller.

    Attributes:
        resize: The (height, width) to resize to.
        mode: How the aspect ratio is treated. "shortest" keeps it, resizes the shorter side and rounds the other down,
            as torchvision's `Resize(int)` and Hugging Face's `shortest_edge` do. "cover" and "border" keep it and take
            the smallest size that covers `resize` or the largest that fits in it, as timm does for an oblong input and
            for its border mode. "squash" doesn't keep it.
        interpolation: The resampling filter.
        crop_rounding: How a half-pixel offset is rounded: to even (torchvision, timm) or down (Hugging Face).
        fill: The RGB color of the padding.
        backend: The library that resamples. Hugging Face uses torch, which differs from Pillow by a level in places.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    resize: tuple[_Side, _Side]
    mode: Literal["shortest", "cover", "squash", "border"] = "shortest"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = "bilinear"
    crop_rounding: Literal["round", "floor"] = "round"
    fill: tuple[_Level, _Level, _Level] = (0, 0, 0)
    backend: Literal["pillow", "torch"] = "pillow"

    def apply(self, image: Image.Image, height: int, width: int) -> Image.Image:
        """Return an L or RGB `image` resized and cropped to `height` by `width` pixels."""
        resized_width, resized_height = self._compute_resized_size(*image.size)
        left = self._compute_crop_offset(resized_width - width)
        top = self._compute_crop_offset(resized_height - height)
        resampling = Image.Resampling[self.interpolation.upper()]
        if resized_width * resized_height > _MAX_RESIZED_TO_CROPPED_AREA * width * height and min(left, top) >= 0:
            # Resizing all of a long, thin image could take gigabytes, so only the cropped region is resampled.
            scale = np.divide(image.size, (resized_width, resized_height))
            box = np.multiply([[left, top], [left + width, top + height]], scale).clip(max=image.size)
            return image.resize((width, height), resampling, box=tuple(box.ravel().tolist()))
        if self.backend == "torch" and self.interpolation in ("bilinear", "bicubic"):
            resized = _resize_with_torch(image, resized_height, resized_width, self.interpolation)
        else:
            resized = image.resize((resized_width, resized_height), resampling)
        canvas = Image.new("RGB", (width, height), self.fill).convert(image.mode)
        canvas.paste(resized, (-left, -top))
        return canvas

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the (width, height) of an image after the resize."""
        target_height, target_width = self.resize
        if self.mode == "squash":
            return target_width, target_height
        if self.mode == "shortest":
            side = min(self.resize)
            return side * width // min(width, height), side * height // min(width, height)
        ratios = (width / target_width, height / target_height)
        ratio = max(ratios) if self.mode == "border" else min(ratios)
        return max(1, round(width / ratio)), max(1, round(height / ratio))

    def _compute_crop_offset(self, excess: int) -> int:
        """Return where the crop starts on an axis with `excess` spare pixels. A negative offset pads."""
        return round(excess / 2) if self.crop_rounding == "round" and excess > 0 else int(excess / 2)


def _resize_with_torch(image: Image.Image, height: int, width: int, interpolation: str) -> Image.Image:
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(pixels, (height, width), mode=interpolation, antialias=True)
    return Image.fromarray(resized[0].permute(1, 2, 0).squeeze(2).numpy())
