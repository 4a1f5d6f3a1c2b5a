"""Round trips through lossy codecs, with surrogate gradients."""

import io
import math
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from athena.core.errors import AthenaError
from athena.transforms.ops import jpeg
from athena.transforms.ops.execution import cache_constant, get_constant, is_eager_cpu, map_chunks
from athena.transforms.ops.gradients import attach_custom_gradient, attach_surrogate_gradient
from athena.transforms.ops.grids import blur_images, to_grayscale

Quality = Annotated[int, Field(ge=1, le=100)]

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MIN_PIXELS_FOR_LIBJPEG = 96 * 96  # smaller images are faster as tensor operations, which cost less for each call
_MAX_JPEG_SIDE = 65500
_MAX_WEBP_SIDE = 16383


def compress_jpeg(images: Tensor, *, quality: Quality) -> Tensor:
    """Encode and decode images exactly as libjpeg does, on their own device.

    Args:
        images: [N,C,H,W]. Three channels are coded as YCbCr 4:2:0; any other number as grayscale planes.
        quality: The encoder's setting.

    Returns:
        [N,C,H,W].
    """
    values = images.detach()
    height, width = images.shape[2:]
    if is_eager_cpu(images) and height * width >= _MIN_PIXELS_FOR_LIBJPEG and max(height, width) <= _MAX_JPEG_SIDE:
        exact = _run_codec(values, "JPEG", quality)
    else:
        exact = map_chunks(lambda chunk: jpeg.simulate_jpeg((chunk * 255).round_(), quality).div_(255), values)
    return attach_custom_gradient(
        lambda gradient: _compute_jpeg_surrogate_gradient(gradient, values, quality), images, exact=exact
    )


def compress_webp(images: Tensor, *, quality: Quality = 50) -> Tensor:
    """Encode and decode images with libwebp, on the CPU.

    Args:
        images: [N,C,H,W]. Three channels are coded as color; any other number as grayscale planes.
        quality: The encoder's setting.

    Returns:
        [N,C,H,W] on the device of `images`, with the gradient of a light blur.

    Raises:
        AthenaError: If a side is longer than the format allows.
    """
    if max(images.shape[2:]) > _MAX_WEBP_SIDE:
        raise AthenaError(f"WebP allows at most {_MAX_WEBP_SIDE} pixels a side, got {tuple(images.shape[2:])}.")
    exact = _run_codec(images.detach(), "WEBP", quality)
    return attach_surrogate_gradient(lambda inputs: blur_images(inputs, (0.1, 0.8, 0.1), "edge"), images, exact=exact)


def _run_codec(images: Tensor, codec: str, quality: int) -> Tensor:
    """Encode and decode each of `images` with Pillow's `codec`: in color for 3 channels, else plane by plane."""
    mode = "RGB" if images.shape[1] == 3 else "L"
    height, width = images.shape[2:]
    # NumPy's casts to and from uint8 are vectorized, and torch's are not.
    levels = (images * 255).round_().cpu().numpy().astype(np.uint8).reshape(-1, len(mode), height, width)
    for planes in levels:
        buffer = io.BytesIO()
        Image.merge(mode, [Image.fromarray(plane) for plane in planes]).save(buffer, codec, quality=quality)
        decoded = Image.open(buffer, formats=[codec])
        bands = (decoded if decoded.mode == mode else decoded.convert(mode)).split()
        for plane, band in zip(planes, bands, strict=True):
            plane[:] = np.asarray(band)
    return torch.from_numpy(levels.astype(np.float32)).div_(255).reshape(images.shape).to(images.device)


def _compute_jpeg_surrogate_gradient(gradient: Tensor, images: Tensor, quality: int) -> Tensor:
    """Pass the luma component of `gradient` through a smooth quantizer, and its chroma through a low-pass filter."""
    if images.shape[1] != 3:
        return _compute_quantizer_gradient(gradient, images, quality)
    weights = get_constant(gradient.device, _LUMA_WEIGHTS).view(3, 1, 1)
    channel_sum = gradient.sum(1, keepdim=True)
    luma_gradient = _compute_quantizer_gradient(channel_sum, to_grayscale(images, _LUMA_WEIGHTS), quality)
    return weights * luma_gradient + 0.5 * blur_images(gradient - weights * channel_sum, (0.25, 0.5, 0.25), "edge")


def _compute_quantizer_gradient(gradient: Tensor, planes: Tensor, quality: int) -> Tensor:
    """Scale each DCT coefficient of `gradient` by a slope that peaks where that of `planes` is at a threshold."""
    dct = _build_orthonormal_block_dct(planes.device)
    steps, _ = jpeg.get_quantization_tables(planes.device, quality)
    blocks = jpeg.split_blocks(jpeg.pad_to_multiple(planes * 255 - 128, jpeg.BLOCK_SIZE, jpeg.BLOCK_SIZE))
    cosines = (blocks @ dct.T).div_(steps).mul_(2 * math.pi).cos_()
    spectrum = jpeg.split_blocks(jpeg.pad_to_multiple(gradient, jpeg.BLOCK_SIZE, jpeg.BLOCK_SIZE, "constant")) @ dct.T
    return jpeg.merge_blocks(spectrum.addcmul(spectrum, cosines, value=-0.8) @ dct, planes.shape)


@cache_constant
def _build_orthonormal_block_dct(device: torch.device) -> Tensor:
    """Return the [64,64] matrix of the two-dimensional DCT of a row-major block."""
    indices = torch.arange(jpeg.BLOCK_SIZE, dtype=torch.float32, device=device)
    basis = torch.cos((indices + 0.5) * indices[:, None] * math.pi / jpeg.BLOCK_SIZE)
    basis = basis / basis.norm(dim=1, keepdim=True)
    return torch.kron(basis, basis)
