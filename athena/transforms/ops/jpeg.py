"""The default encoder and decoder of libjpeg as tensor operations, bit for bit, without the lossless entropy coding.

The codec's integers are held in float32, because accelerators have no integer matrix product. Every intermediate value
has at most 24 significant bits, so all arithmetic is exact in any order of summation.
"""

import io
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.execution import cache_constant, get_constant

BLOCK_SIZE = 8

# The left half of the "islow" DCT matrix, scaled by sqrt(8) * 2**13. The codec sums rounded constants, so
# equal cosines differ by up to 2. Even rows continue symmetrically, and odd rows antisymmetrically.
_DCT_HALF_ROWS = (
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)
_LOW_BIT_COUNT = 6
# Color matrices, scaled by 2**16. Chroma is centered on 0.
_RGB_TO_YCBCR = ((19595, 38470, 7471), (-11059, -21709, 32768), (32768, -27439, -5329))
_YCBCR_ROUNDING = ((32768,), (32767,), (32767,))
_CHROMA_TO_RGB = ((0, 91881), (-22554, -46802), (116130, 0))


class _DCTMatrices(NamedTuple):
    """The DCT matrix [8,8], and its split `full = (high + low) * 2**_LOW_BIT_COUNT` into integers and fractions."""

    full: Tensor
    high: Tensor
    low: Tensor


def simulate_jpeg(levels: Tensor, quality: int) -> Tensor:
    """Compute the result of encoding and decoding images with libjpeg.

    Args:
        levels: Float32 [N,C,H,W] integers from 0 to 255. With 3 channels they are RGB, coded as YCbCr 4:2:0. Otherwise
            each channel is coded as a grayscale image.
        quality: The encoder's setting, from 1 to 100.

    Returns:
        Float32 [N,C,H,W] integers from 0 to 255.
    """
    luma_steps, chroma_steps = get_quantization_tables(levels.device, quality)
    if levels.shape[1] != 3:
        return _code_planes(levels - 128, luma_steps).add(128)
    device = levels.device
    ycbcr = (get_constant(device, _RGB_TO_YCBCR) @ levels.flatten(2)).add_(get_constant(device, _YCBCR_ROUNDING))
    ycbcr = ycbcr.mul_(2**-16).floor_().view_as(levels)
    luma = _code_planes(ycbcr[:, :1] - 128, luma_steps)
    chroma = _upsample_chroma(_code_planes(_downsample_chroma(ycbcr[:, 1:]), chroma_steps), *levels.shape[2:])
    color_offsets = (get_constant(device, _CHROMA_TO_RGB) @ chroma.flatten(2)).mul_(2**-16).add_(0.5).floor_()
    return color_offsets.view_as(levels).add_(luma + 128).clamp_(0, 255)


@cache_constant
def get_quantization_tables(device: torch.device, quality: int) -> tuple[Tensor, Tensor]:
    """Return the encoder's quantization steps at `quality` for luma and for chroma, each [64] in row-major order."""
    buffer = io.BytesIO()
    Image.new("RGB", (BLOCK_SIZE, BLOCK_SIZE)).save(buffer, "JPEG", quality=quality)
    tables = Image.open(buffer).quantization  # type: ignore[attr-defined]
    return get_constant(device, tuple(tables[0])), get_constant(device, tuple(tables[1]))


def pad_to_multiple(planes: Tensor, row_multiple: int, column_multiple: int, mode: str = "replicate") -> Tensor:
    """Pad `planes` [N,C,H,W] at the bottom and right until the sides are multiples, by default as the encoder does."""
    padding = (0, -planes.shape[3] % column_multiple, 0, -planes.shape[2] % row_multiple)
    return functional.pad(planes, padding, mode=mode) if any(padding) else planes


def split_blocks(planes: Tensor) -> Tensor:
    """Rearrange `planes` [N,C,H,W], whose sides are multiples of 8, to row-major blocks [N*C*H*W/64, 64]."""
    block_columns = planes.shape[3] // BLOCK_SIZE
    return planes.reshape(-1, BLOCK_SIZE, block_columns, BLOCK_SIZE).transpose(1, 2).reshape(-1, BLOCK_SIZE**2)


def merge_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    """Invert the padding and `split_blocks`: rearrange `blocks` to planes, and crop them to `shape` [N,C,H,W]."""
    _, channel_count, height, width = shape
    block_columns = -(-width // BLOCK_SIZE)
    planes = blocks.view(-1, block_columns, BLOCK_SIZE, BLOCK_SIZE).transpose(1, 2)
    planes = planes.reshape(-1, channel_count, height + -height % BLOCK_SIZE, block_columns * BLOCK_SIZE)
    return planes[..., :height, :width]


def _code_planes(planes: Tensor, steps: Tensor) -> Tensor:
    """Quantize `planes` [N,C,H,W], integers from -128 to 127, in the DCT domain with `steps` [64], and decode them."""
    matrices = _build_dct_matrices(planes.device)
    # Each product contracts the last axis and puts the new one first, or the reverse, so no pass needs a transpose.
    rows = split_blocks(pad_to_multiple(planes, BLOCK_SIZE, BLOCK_SIZE)).view(-1, BLOCK_SIZE)
    # The first pass has 8-bit inputs, so the full matrix is exact.
    values = torch.addmm(get_constant(planes.device, 0.5), matrices.full, rows.T, alpha=2**-11).floor_()
    values = values.view(-1, BLOCK_SIZE).T
    coefficients = _multiply_and_descale((matrices.high, values), (matrices.low, values), 15).view(BLOCK_SIZE**2, -1)
    # The coefficients are scaled by 8. The factor just above 1 rounds ties away from zero and moves nothing else.
    steps = steps[:, None]
    values = coefficients.mul_((1 + 2**-16) / 8 / steps).round_().mul_(steps)
    for shift in (11, 18):
        values = values.view(BLOCK_SIZE, -1).T
        values = _multiply_and_descale((values, matrices.high), (values, matrices.low), shift)
    return merge_blocks(values.clamp_(-128, 127), planes.shape)


def _multiply_and_descale(
    high_factors: tuple[Tensor, Tensor], low_factors: tuple[Tensor, Tensor], shift: int
) -> Tensor:
    """Return `(product + 2**(shift - 1)) >> shift` for a product of up to 30 bits, from its high and low factors."""
    scale = 2.0 ** (_LOW_BIT_COUNT - shift)
    low_product = torch.addmm(get_constant(low_factors[0].device, 0.5 / scale), *low_factors).floor_()
    return low_product.addmm_(*high_factors, beta=scale, alpha=scale).floor_()


def _downsample_chroma(chroma: Tensor) -> Tensor:
    """Average the 2x2 blocks of `chroma` [N,2,H,W]. The rounding bias alternates between columns."""
    padded = pad_to_multiple(chroma, 2, 2 * BLOCK_SIZE)
    row_sums = padded[:, :, ::2] + padded[:, :, 1::2]
    biases = _build_alternating_row(chroma.device, 1 / 4, 2 / 4, padded.shape[3] // 2)
    return biases.add(row_sums[..., ::2] + row_sums[..., 1::2], alpha=1 / 4).floor_()


def _upsample_chroma(chroma: Tensor, height: int, width: int) -> Tensor:
    """Upsample `chroma` to `height` and `width` with the decoder's "fancy" triangle filter."""
    chroma = chroma[..., : (width + 1) // 2]
    if chroma.shape[3] <= 2:  # the decoder replicates such narrow rows
        return functional.interpolate(chroma, scale_factor=2)[..., :height, :width]
    upsampled = functional.interpolate(chroma, scale_factor=2, mode="bilinear")[..., :height, :width]
    return upsampled.add(_build_alternating_row(chroma.device, 8 / 16, 7 / 16, width)).floor_()


@cache_constant
def _build_alternating_row(device: torch.device, even_value: float, odd_value: float, length: int) -> Tensor:
    """Return `length` values: `even_value` at the even indices and `odd_value` at the odd ones."""
    return torch.tensor(([even_value, odd_value] * length)[:length], dtype=torch.float32, device=device)


@cache_constant
def _build_dct_matrices(device: torch.device) -> _DCTMatrices:
    """Return the codec's DCT matrix on `device`. The inverse DCT multiplies by its transpose."""
    left_half = torch.tensor(_DCT_HALF_ROWS, dtype=torch.float32, device=device)
    signs = _build_alternating_row(device, 1, -1, BLOCK_SIZE)[:, None]
    full = torch.cat([left_half, signs * left_half.flip(1)], 1)
    scaled = full / 2**_LOW_BIT_COUNT
    return _DCTMatrices(full, scaled.round(), scaled - scaled.round())
