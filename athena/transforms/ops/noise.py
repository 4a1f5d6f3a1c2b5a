"""Random noise, with the defaults of scikit-image's `random_noise`. Outputs are clipped to [0,1]."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError
from athena.transforms.ops.bounds import Fraction
from athena.transforms.ops.execution import draw_samples, get_constant
from athena.transforms.ops.gradients import attach_identity_gradient, clip_to_unit_range
from athena.transforms.ops.grids import sort_rows


def add_gaussian_noise(images: Tensor, *, variance: Fraction = 0.01) -> Tensor:
    """Add Gaussian noise of `variance` to `images` [N,C,H,W]."""
    return clip_to_unit_range(images.add(draw_samples(torch.randn, images), alpha=variance**0.5))


def add_local_variance_noise(images: Tensor, *, variance: Fraction | list[list[Fraction]] = 0.01) -> Tensor:
    """Add Gaussian noise with a variance for each pixel.

    Args:
        images: [N,C,H,W].
        variance: H lists of W values, or one value for all pixels.

    Returns:
        [N,C,H,W].

    Raises:
        AthenaError: If `variance` is a list of another shape.
    """
    if not isinstance(variance, list):
        return add_gaussian_noise(images, variance=variance)
    height, width = images.shape[2:]
    row_lengths = sorted({len(row) for row in variance})
    if len(variance) != height or row_lengths != [width]:
        raise AthenaError(f"variance must have {height} rows of {width} values, got {len(variance)} of {row_lengths}.")
    deviations = get_constant(images.device, tuple(map(tuple, variance))).sqrt()
    return clip_to_unit_range(images.addcmul(draw_samples(torch.randn, images), deviations))


def add_speckle_noise(images: Tensor, *, variance: Fraction = 0.01) -> Tensor:
    """Multiply `images` [N,C,H,W] by Gaussian noise of mean 1 and `variance`."""
    return clip_to_unit_range(images.addcmul(images, draw_samples(torch.randn, images), value=variance**0.5))


def add_salt_and_pepper_noise(images: Tensor, *, amount: Fraction = 0.05, salt: Fraction = 0.5) -> Tensor:
    """Replace the fraction `amount` of the values of `images`: the fraction `salt` of those by 1, the others by 0."""
    samples = draw_samples(torch.rand, images)
    # In-place comparisons keep the float dtype, in which they are vectorized.
    is_unchanged = samples.clone().ge_(amount)
    return torch.addcmul(samples.lt_(amount * salt), images, is_unchanged)


def add_poisson_noise(images: Tensor, *, photons: Annotated[float, Field(ge=1, le=1e6)] | None = None) -> Tensor:
    """Add shot noise.

    Args:
        images: [N,C,H,W].
        photons: The expected count for the value 1. The default is the number of distinct values in the image,
            rounded up to a power of two.

    Returns:
        [N,C,H,W], with the identity gradient, which is that of the expectation before clipping.
    """
    values = images.detach()
    rate: Tensor | float | None = photons
    if rate is None:
        distinct_counts = sort_rows(values.flatten(1)).diff().count_nonzero(1) + 1
        rate = distinct_counts.float().log2().ceil().exp2().view(-1, 1, 1, 1)
    counts = torch.poisson(values * rate, seeds.create_generator(images.device))
    return attach_identity_gradient(images, exact=counts.div_(rate).clamp_max_(1))
