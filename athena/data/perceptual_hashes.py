"""Hashes of single images that survive JPEG compression and resizing, and a near-linear search among them.

An image is reduced to its lowest DCT frequencies. Each hash bit is the parity of one quantized random projection of
these features (universal quantization, Boufounos and Rane, 2011). The Hamming distance of two hashes grows with the
feature distance up to a few times the match radius, and is that of random bits beyond it. So a hash confirms a copy of
its image, but unlike a pHash it is no thumbnail. It has only 128 bits, since with more a search can invert it.

The constants of the features and the projection are part of the zoo format.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft

from athena.data.dataset import Data

Features = NDArray[np.float32]
Hashes = NDArray[np.uint64]
"""[N, HASH_WORDS]"""
Indices = NDArray[np.intp]

HASH_WORDS = 2
_HASH_BITS = 64 * HASH_WORDS
MATCH_DISTANCE = 0.2  # the expected fraction of differing bits at the match radius
_FREQUENCY_COUNT = 8
_FEATURE_COUNT = _FREQUENCY_COUNT**2 + 3
_RING_NORM = 25.0
_RING_NOISE_FLOOR = 3.0
_MEAN_WEIGHT = 0.3
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

_REFERENCE_COUNT = 1000
_NEIGHBOR_RANK = 3
_MAX_RADIUS_STEPS = 14
_BAND_COUNT = 64
_MAX_BUCKET_SIZE = 16
_BATCH_SIZE = 2048


class MatchedPairs(NamedTuple):
    """Pairs of matching hashes, as arrays of equal length. A distance is the fraction of differing bits."""

    query_indices: Indices
    stored_indices: Indices
    distances: NDArray[np.float64]


class Projection(NamedTuple):
    """Hash bit i is the parity of floor(features @ matrix + dither)[i]. `matrix` is [67, 128], `dither` [128]."""

    matrix: NDArray[np.float32]
    dither: NDArray[np.float32]


def compute_features(data: Data) -> Features:
    """Return [N, 67] features: the 8x8 lowest DCT coefficients of the luma, and the mean color, in 8-bit levels.

    Resampling attenuates all frequencies of one magnitude about equally, so each such ring is scaled to a fixed norm.
    """
    channel_count, height, width = data.shape
    row_basis = _build_dct_basis(height)
    column_basis = _build_dct_basis(width)
    frequencies = np.arange(_FREQUENCY_COUNT)
    # The first ring has three coefficients that nearly vanish for a centered object, so it joins the second.
    rings = np.hypot(frequencies[:, None], frequencies).round().clip(min=2).ravel()
    rings[0] = _FREQUENCY_COUNT
    is_same_ring = (rings[:, None] == rings).astype(np.float32)
    features = np.zeros((len(data), _FEATURE_COUNT), np.float32)
    batch_size = max(1, 2**20 // math.prod(data.shape))
    for start in range(0, len(data), batch_size):
        batch = data.pixels[start : start + batch_size]
        pixels = batch.numpy().astype(np.float32) * (1 if batch.dtype == torch.uint8 else 255)
        luma = np.einsum("nchw,c->nhw", pixels, _LUMA_WEIGHTS) if channel_count == 3 else pixels.mean(1)
        coefficients = (row_basis @ luma @ column_basis.T).reshape(len(batch), -1)
        ring_norms = np.sqrt(coefficients**2 @ is_same_ring + _RING_NOISE_FLOOR**2)
        features[start : start + batch_size, :-3] = coefficients / ring_norms * _RING_NORM * (rings < _FREQUENCY_COUNT)
        colors = pixels.mean((2, 3)) if channel_count == 3 else coefficients[:, :1]
        features[start : start + batch_size, -3:] = colors * (_MEAN_WEIGHT / math.sqrt(3))
    return features


def choose_match_radii(features: Features, side: int) -> NDArray[np.float64]:
    """Return each image's match radius [N], from a few discrete values.

    The largest radius covers the error of JPEG compression on images whose shorter side is `side` pixels. Where
    distinct images lie closer, as the ones of MNIST or the frames of a fixed camera do, it shrinks with their spacing.
    """
    max_radius = max(30 / math.sqrt(side), 4.0)
    distinct = np.unique(features.round(2), axis=0)
    if len(distinct) <= _NEIGHBOR_RANK:
        return np.full(len(features), round(max_radius, 3))
    references = torch.from_numpy(distinct[:: math.ceil(len(distinct) / _REFERENCE_COUNT)]).double()
    # Small results that outlive their batch would fragment the heap, so that it grew by every distance matrix.
    spacing = np.empty(len(features))
    batch_size = _BATCH_SIZE // 4
    for start in range(0, len(features), batch_size):
        distances = torch.cdist(torch.from_numpy(features[start : start + batch_size]).double(), references)
        spacing[start : start + batch_size] = distances.topk(_NEIGHBOR_RANK + 1, largest=False).values[:, -1].numpy()
    # The nearest distinct image is closer in a large dataset than among the references.
    spacing_fraction = 0.33 * min(1.0, 2 * _REFERENCE_COUNT / len(distinct)) ** 0.15
    steps = (2 * np.log2(max_radius / (spacing_fraction * spacing + 1e-9))).round().clip(0, _MAX_RADIUS_STEPS)
    radii: NDArray[np.float64] = (max_radius * 2 ** (-steps / 2)).round(3)
    return radii


def build_projection(radius: float) -> Projection:
    """Return the projection whose hashes differ in `MATCH_DISTANCE` of their bits at a feature distance of `radius`."""
    uniform = _derive_words("projection", (_FEATURE_COUNT + 1) * _HASH_BITS).reshape(-1, _HASH_BITS) / 2.0**64
    quantization_step = radius * math.sqrt(2 / math.pi) / MATCH_DISTANCE
    matrix = np.sign(uniform[1:] - 0.5) / quantization_step
    return Projection(matrix.astype(np.float32), (2 * uniform[0]).astype(np.float32))


def compute_hashes(features: Features, radius: float) -> Hashes:
    """Return hashes of `features` [N, 67] that match when their features are within about `radius`."""
    matrix, dither = build_projection(radius)
    hashes = np.empty((len(features), HASH_WORDS), "<u8")
    for start in range(0, len(features), _BATCH_SIZE):
        cells = np.floor(features[start : start + _BATCH_SIZE] @ matrix + dither).astype(np.int32)
        hashes[start : start + _BATCH_SIZE] = np.packbits(cells.astype(np.uint8) & 1, axis=1).view("<u8")
    return hashes


def find_matching_pairs(
    queries: Hashes, stored: Hashes, max_distance: float = MATCH_DISTANCE
) -> Iterator[MatchedPairs]:
    """Yield the pairs of `queries` and `stored` within `max_distance`, some repeatedly, in linear time.

    Only hashes that agree on one of 64 random bit subsets (bands) are compared, and at most 16 for each query and band.
    """
    band_bits = max(8, len(stored).bit_length() + 1)
    table_bits = band_bits + 2
    for band, mask in enumerate(_build_band_masks(band_bits)):
        stored_buckets = _compute_buckets(stored[:, band % HASH_WORDS] & mask, table_bits)
        query_buckets = _compute_buckets(queries[:, band % HASH_WORDS] & mask, table_bits)
        bucket_sizes = np.bincount(stored_buckets, minlength=2**table_bits)
        bucket_starts = bucket_sizes.cumsum() - bucket_sizes
        order = stored_buckets.argsort(stable=True)
        query_indices = np.flatnonzero(bucket_sizes[query_buckets])
        for offset in range(min(_MAX_BUCKET_SIZE, int(bucket_sizes.max()))):
            query_indices = query_indices[bucket_sizes[query_buckets[query_indices]] > offset]
            stored_indices = order[bucket_starts[query_buckets[query_indices]] + offset]
            differences = np.bitwise_count(queries.take(query_indices, 0) ^ stored.take(stored_indices, 0))
            distances = differences @ np.full(HASH_WORDS, 1 / _HASH_BITS)
            is_match = distances <= max_distance
            yield MatchedPairs(query_indices[is_match], stored_indices[is_match], distances[is_match])


@cache
def _build_band_masks(band_bits: int) -> list[np.uint64]:
    """Return masks of `band_bits` random bits. The first is a whole word, so that an exact copy is always found."""
    bit_orders = _derive_words("bands", (_BAND_COUNT - 1) * 64).reshape(-1, 64).argsort()
    return [~np.uint64(0), *(np.uint64(1) << bit_orders[:, :band_bits].astype(np.uint64)).sum(1)]


def _compute_buckets(words: NDArray[np.uint64], table_bits: int) -> Indices:
    """Map `words` to [0, 2**table_bits) by Fibonacci hashing."""
    return ((words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - table_bits)).astype(np.intp)


def _build_dct_basis(length: int) -> NDArray[np.float32]:
    """Return the [8, length] lowest DCT rows, scaled so that a coefficient doesn't depend on the resolution."""
    rows: NDArray[np.float32] = fft.idct(np.eye(_FREQUENCY_COUNT, length, dtype=np.float32), norm="ortho")
    return rows / math.sqrt(length)


def _derive_words(label: str, word_count: int) -> NDArray[np.uint64]:
    """Return pseudorandom words for `label` that, unlike a generator's, are the same in every library version."""
    return np.frombuffer(hashlib.shake_256(label.encode()).digest(8 * word_count), "<u8")
