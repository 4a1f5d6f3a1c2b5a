"""Noise for differential privacy, from the operating system's cryptographically secure generator.

The generators of torch and NumPy are predictable from their outputs, and no seed has any effect here.
"""

import math
import secrets

import numpy as np
from numpy.typing import NDArray
from scipy import special

Float64Array = NDArray[np.float64]

_GRID_BITS = 10


def draw_poisson_sample(population_size: int, expected_size: int) -> NDArray[np.intp]:
    """Return the indices of a subset that has each index with a probability of `expected_size / population_size`.

    The probability is rounded down to a multiple of 2**-64, so it never exceeds the one that was accounted for.
    """
    return np.flatnonzero(_draw_words(population_size) < expected_size * 2**64 // population_size)


def add_gaussian_noise(values: Float64Array, sigma: float) -> Float64Array:
    """Return `values` plus independent Gaussian noise of standard deviation `sigma`, rounded to a fixed grid."""
    signs, tail_probabilities = _draw_tails(values.shape)
    return _round_to_grid(values + sigma * signs * special.ndtri(tail_probabilities), sigma)


def add_laplace_noise(values: Float64Array, scale: float) -> Float64Array:
    """Return `values` plus independent Laplace noise of the given `scale`, rounded to a fixed grid."""
    signs, tail_probabilities = _draw_tails(values.shape)
    return _round_to_grid(values + scale * signs * np.log(2 * tail_probabilities), scale)


def _draw_words(word_count: int) -> NDArray[np.uint64]:
    return np.frombuffer(secrets.token_bytes(8 * word_count), np.uint64)


def _draw_tails(shape: tuple[int, ...]) -> tuple[Float64Array, Float64Array]:
    """Return random signs, and uniform values in (0, 0.5] from 63 bits. Both tails then have the same resolution."""
    words = _draw_words(math.prod(shape)).reshape(shape)
    return 1.0 - 2.0 * (words & 1), ((words >> 1) + 0.5) * 2.0**-64


def _round_to_grid(noisy_values: Float64Array, noise_scale: float) -> Float64Array:
    """Round to multiples of a power of two that is about a thousandth of `noise_scale`.

    The set of floats that a sum can reach depends on the noise-free value, so its low bits can identify that value
    (Mironov 2012). Every grid point is reachable from every value, and rounding is post-processing.
    """
    spacing = 2.0 ** (math.floor(math.log2(noise_scale)) - _GRID_BITS)
    return np.round(noisy_values / spacing) * spacing + 0.0  # adding zero turns -0.0 into 0.0
