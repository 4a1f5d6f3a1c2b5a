"""Validation at the public entry points. Past them, images are float32 [N,C,H,W] in [0,1] and labels int64 [N]."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.image_io import Shape, to_pixels

ROUND_OFF = 1e-5
MAX_CLASSES = 100_000


def as_images(images: object, *, shape: Shape | None = None, image_count: int | None = None) -> Tensor:
    """Convert one image or a batch to float32 [N,C,H,W] in [0,1]. Gradients flow through.

    Args:
        images: A tensor, an array, a Pillow image or a list of them; uint8 or floats; channels first or last.
        shape: The expected (channels, height, width). Pillow images are converted to it.
        image_count: The expected N. Like `shape`, it resolves an ambiguous order of axes.

    Returns:
        The batch, on the device of `images`.

    Raises:
        AthenaError: If the shape doesn't fit, or values are outside [0,1] or not finite.
    """
    return to_float(as_pixels(images, shape=shape, image_count=image_count))


def to_float(pixels: Tensor) -> Tensor:
    """Scale uint8 `pixels` to float32 in [0,1]. Floats are returned as they are."""
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels


def as_pixels(images: object, *, shape: Shape | None = None, image_count: int | None = None) -> Tensor:
    """Like `as_images`, but uint8 `images` stay uint8, which takes a quarter of the memory."""
    items = [images] if isinstance(images, Image.Image) else images
    if isinstance(items, list | tuple) and items and all(isinstance(item, Image.Image) for item in items):
        images = [to_pixels(item, shape) for item in items]
    pixels = _arrange_axes(as_tensor(images, "images"), shape, image_count).contiguous()
    if 0 in pixels.shape[1:]:
        raise AthenaError(f"Images of shape {tuple(pixels.shape)} have no pixels.")
    return pixels if pixels.dtype == torch.uint8 else _validate_range(pixels.float())


def as_labels(labels: object, *, image_count: int | None = None, class_count: int | None = None) -> Tensor:
    """Convert labels to int64 [N].

    Args:
        labels: Class indices shaped (N,) or (N,1), or one-hot rows.
        image_count: The expected N, if it is known.
        class_count: The number of classes, if it is known.

    Returns:
        The class indices.

    Raises:
        AthenaError: If the labels have another shape or count, or are not integers in [0, class_count).
    """
    values = torch.atleast_1d(as_tensor(labels, "labels")).detach()
    if values.ndim == 2 and values.shape[1] > 1:
        if not (((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all()):
            raise AthenaError(f"Labels of shape {tuple(values.shape)} must be one-hot: a single 1 in each row.")
        values = values.long().argmax(1)
    if values.numel() != len(values):
        raise AthenaError(f"Labels must have shape (N,) or (N,1), or be one-hot, got {tuple(values.shape)}.")
    indices = values.flatten().long()
    if values.is_floating_point() and (indices != values.flatten()).any():
        raise AthenaError("Labels must be whole numbers: the index of each image's class.")
    if image_count is not None and len(indices) != image_count:
        raise AthenaError(f"There are {image_count} images but {len(indices)} labels.")
    class_limit = class_count or MAX_CLASSES
    invalid_labels = indices[(indices < 0) | (indices >= class_limit)]
    if len(invalid_labels):
        raise AthenaError(f"Label {int(invalid_labels[0])} is out of range: classes run from 0 to {class_limit - 1}.")
    return indices


def as_tensor(values: object, name: str) -> Tensor:
    """Convert a tensor, an array or a list of either to a tensor.

    Raises:
        AthenaError: If `values` are not numbers of one shape and dtype. The message calls them `name`.
    """
    if isinstance(values, Tensor):
        return values
    if isinstance(values, list | tuple) and values and all(isinstance(item, Tensor | np.ndarray) for item in values):
        tensors = [as_tensor(item, name) for item in values]
        if len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
            raise AthenaError(f"The {name} differ in size, channels or dtype. Convert them to one shape first.")
        return torch.stack(tensors)
    try:
        # torch accepts neither read-only arrays nor negative strides.
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise AthenaError(f"The {name} must be numbers in a tensor or array, got {type(values).__name__}.") from error


def _arrange_axes(values: Tensor, shape: Shape | None, image_count: int | None) -> Tensor:
    """Return the view of `values` as [N,C,H,W] that fits `shape` and `image_count`."""
    is_feature_matrix = values.ndim == 2 and len(values) == image_count != 1
    if values.ndim == 1 or is_feature_matrix:
        raise AthenaError(
            f"Images must have shape [N,C,H,W], got flat feature vectors of shape {tuple(values.shape)}. "
            "Reshape them, as with x.reshape(-1, 1, 28, 28), and let the model flatten its input."
        )
    if values.ndim == 4:
        views = [values, values.permute(0, 3, 1, 2)]
    elif values.ndim == 3:
        views = [values[None], values.permute(2, 0, 1)[None], values[:, None]]
    elif values.ndim == 2:
        views = [values[None, None]]
    else:
        raise AthenaError(f"Images must have shape [N,C,H,W], or be one image, got {tuple(values.shape)}.")
    views = [view for view in views if len(view) == image_count] or views
    if shape is not None:
        for view in views:
            if view.shape[1:] == shape:
                return view
        raise AthenaError(f"Expected images of shape {shape} (channels, height, width), got {tuple(values.shape)}.")
    if values.ndim == 4 and values.shape[1] <= 4:
        return values
    return next((view for view in views if view.shape[1] in (1, 3)), views[0])


def _validate_range(images: Tensor) -> Tensor:
    """Return `images` with round-off beyond [0,1] clamped, and reject any larger excess."""
    if not len(images):
        return images
    minimum, maximum = map(float, images.detach().aminmax())
    if minimum >= 0 and maximum <= 1:
        return images
    if minimum >= -ROUND_OFF and maximum <= 1 + ROUND_OFF:
        return images + (images.clamp(0, 1) - images).detach()
    if not np.isfinite([minimum, maximum]).all():
        raise AthenaError("The images hold NaN or infinite values. Remove or repair those images.")
    if minimum < -ROUND_OFF:
        remedy = "They look normalized: pass the raw pixels, and normalize inside the network."
    else:
        remedy = "Divide them by 255, or pass uint8." if 2 < maximum <= 255 else "Scale them into that range."
    raise AthenaError(f"Images must lie in [0,1], but these run from {minimum:.4g} to {maximum:.4g}. {remedy}")
