"""The geometry of each threat model: its norm, random start, ascent step and projection.

Images and perturbations are [N,C,H,W]. A `radius` is [N,1,1,1], so every sample can have its own. No method
synchronizes with the host.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from athena.core import seeds
from athena.core.image_io import Shape

_TINY = 1e-30
_L2_PROJECTION_ITERATIONS = 4
_L1_BISECTION_ITERATIONS = 12


class Geometry(ABC):
    """A way to measure perturbations.

    Attributes:
        display_name: The name in reports.
        outer_radius_scale: The multiple of the radius at which a run from outside the budget starts.
        long_step: The largest useful step size, as a multiple of the radius.
        is_discrete: Whether the radius counts pixels.
    """

    display_name: str
    outer_radius_scale: float
    long_step: float
    is_discrete = False

    @abstractmethod
    def compute_norm(self, perturbation: Tensor) -> Tensor:
        """Return the size [N] of each perturbation."""

    @abstractmethod
    def compute_diameter(self, shape: Shape) -> float:
        """Return the radius that reaches every image of `shape`."""

    @abstractmethod
    def compute_l2_radius(self, radius: float, shape: Shape) -> float:
        """Return the largest L2 norm of a perturbation within `radius`."""

    @abstractmethod
    def draw_perturbation(self, clean: Tensor, radius: Tensor) -> Tensor:
        """Return a random perturbation, which `project` then makes feasible."""

    @abstractmethod
    def compute_step(self, gradient: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        """Return the ascent step at `images` whose length is of the order of `radius`."""

    @abstractmethod
    def project(self, images: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        """Return the nearest images within `radius` of `clean` and within [0,1].

        Both constraints are solved together, because clipping afterwards would leave part of the budget unused.
        """


class LinfGeometry(Geometry):
    """The largest change of any value."""

    display_name = "L-inf"
    outer_radius_scale = 4.0
    long_step = 1.0

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return perturbation.flatten(1).abs().amax(1)

    def compute_diameter(self, shape: Shape) -> float:
        return 1.0

    def compute_l2_radius(self, radius: float, shape: Shape) -> float:
        return radius * math.sqrt(math.prod(shape))

    def draw_perturbation(self, clean: Tensor, radius: Tensor) -> Tensor:
        return seeds.draw_uniform(clean, low=-1) * radius

    def compute_step(self, gradient: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        return gradient.sign() * radius

    def project(self, images: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        return images.clamp(clean - radius, clean + radius).clamp_(0, 1)


class L2Geometry(Geometry):
    """The Euclidean length."""

    display_name = "L2"
    outer_radius_scale = 20.0
    long_step = 6.0

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return _sum_per_image(perturbation.square()).sqrt().flatten()

    def compute_diameter(self, shape: Shape) -> float:
        return math.sqrt(math.prod(shape))

    def compute_l2_radius(self, radius: float, shape: Shape) -> float:
        return radius

    def draw_perturbation(self, clean: Tensor, radius: Tensor) -> Tensor:
        return _draw_scaled_noise(self, clean, radius)

    def compute_step(self, gradient: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        return normalize_gradient(gradient, images) * radius

    def project(self, images: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        # The solution is clip(scale * perturbation). Every iteration is feasible, and raises the scale towards it.
        perturbation = images - clean
        squared = perturbation.square()
        squared_clipped = (images.clamp(0, 1) - clean).square_()
        squared_radius = radius.square()
        squared_scale = (squared_radius / _sum_per_image(squared).clamp_min_(_TINY)).clamp_max_(1)
        for _ in range(_L2_PROJECTION_ITERATIONS):
            is_free = (squared_clipped - squared_scale * squared).sign_().clamp_min_(0)
            free_norm = _sum_per_image(squared * is_free).clamp_min_(_TINY)
            used_norm = _sum_per_image((squared_scale * squared).minimum(squared_clipped))
            squared_scale = (squared_scale + (squared_radius - used_norm).clamp_min_(0) / free_norm).clamp_max_(1)
        return clean.addcmul(perturbation, squared_scale.sqrt_()).clamp_(0, 1)


class L1Geometry(Geometry):
    """The sum of the absolute changes."""

    display_name = "L1"
    outer_radius_scale = 100.0
    long_step = 1.5

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return _sum_per_image(perturbation.abs()).flatten()

    def compute_diameter(self, shape: Shape) -> float:
        return math.prod(shape)

    def compute_l2_radius(self, radius: float, shape: Shape) -> float:
        return min(radius, math.sqrt(radius))

    def draw_perturbation(self, clean: Tensor, radius: Tensor) -> Tensor:
        return _draw_scaled_noise(self, clean, radius)

    def compute_step(self, gradient: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        # The step is Euclidean, twice as long as the farthest feasible image, and the projection makes it sparse.
        return normalize_gradient(gradient, images) * (2 * radius.minimum(radius.sqrt()))

    def project(self, images: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        # The solution is a soft threshold of the magnitudes, limited by the distance to 0 or 1.
        perturbation = images - clean
        magnitudes = perturbation.abs()
        limits = (images.clamp(0, 1) - clean).abs_()

        def apply_threshold(threshold: Tensor) -> Tensor:
            return (magnitudes - threshold).clamp_min_(0).clamp_max_(limits)

        interval = magnitudes.amax((1, 2, 3), keepdim=True)
        lower_threshold = torch.zeros_like(interval)
        for _ in range(_L1_BISECTION_ITERATIONS):
            interval = interval / 2
            is_over_budget = _sum_per_image(apply_threshold(lower_threshold + interval)) > radius
            lower_threshold = lower_threshold.addcmul(interval, is_over_budget)
        # The norm is linear between the two ends of the last interval, so interpolation uses the budget exactly.
        inner = apply_threshold(lower_threshold + interval)
        difference = apply_threshold(lower_threshold).sub_(inner)
        fraction = (radius - _sum_per_image(inner)) / _sum_per_image(difference).clamp_min_(_TINY)
        return clean.addcmul(perturbation.sign_(), inner.addcmul_(difference, fraction.clamp_(0, 1))).clamp_(0, 1)


class L0Geometry(Geometry):
    """The number of changed pixels. A pixel counts once, however many of its channels change."""

    display_name = "L0"
    outer_radius_scale = 30.0
    long_step = 1.0
    is_discrete = True

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return (perturbation != 0).any(1).flatten(1).sum(1).to(perturbation.dtype)

    def compute_diameter(self, shape: Shape) -> float:
        return shape[1] * shape[2]

    def compute_l2_radius(self, radius: float, shape: Shape) -> float:
        return math.sqrt(radius * shape[0])

    def draw_perturbation(self, clean: Tensor, radius: Tensor) -> Tensor:
        return (seeds.draw_uniform(clean) - clean) * seeds.draw_uniform(clean[:, :1]) ** 8

    def compute_step(self, gradient: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        return normalize_gradient(gradient, images) * (4 * (radius * images.shape[1]).sqrt())

    def project(self, images: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        clipped = images.clamp(0, 1)
        order = _compute_pixel_gains(images, clipped, clean).flatten(1).argsort(1, descending=True)
        is_leading = torch.arange(1, order.shape[1] + 1, device=order.device) <= radius.flatten(1)
        is_kept = torch.empty_like(is_leading).scatter_(1, order, is_leading)
        return torch.where(is_kept.view_as(clean[:, :1]), clipped, clean)


class PatchGeometry(Geometry):
    """The side of the smallest axis-aligned square that contains all changed pixels."""

    display_name = "patch"
    outer_radius_scale = 3.0
    long_step = 1.0
    is_discrete = True

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        is_changed = (perturbation != 0).any(1)
        return _compute_extent(is_changed.any(1)).maximum(_compute_extent(is_changed.any(2))).to(perturbation.dtype)

    def compute_diameter(self, shape: Shape) -> float:
        return max(shape[1:])

    def compute_l2_radius(self, radius: float, shape: Shape) -> float:
        return radius * math.sqrt(shape[0])

    def draw_perturbation(self, clean: Tensor, radius: Tensor) -> Tensor:
        return (seeds.draw_uniform(clean) - clean) * self.draw_mask(clean, radius)

    def compute_step(self, gradient: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        # Scaled by the gradient's magnitude, so that the projection moves the square to the most sensitive region.
        gradient = _mask_saturated_values(gradient, images)
        magnitudes = gradient.abs()
        return gradient.sign() * (magnitudes / magnitudes.amax((1, 2, 3), keepdim=True).clamp_min(_TINY)).sqrt()

    def project(self, images: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        clipped = images.clamp(0, 1)
        window_gains = _compute_pixel_gains(images, clipped, clean)
        side = radius.long()
        for dimension in (2, 3):
            window_gains = _sum_windows(window_gains, side, dimension)
        position = window_gains.flatten(1).argmax(1).view(-1, 1, 1, 1)
        width = clean.shape[3]
        return torch.where(build_square_mask(clean, position // width, position % width, side), clipped, clean)

    def draw_mask(self, clean: Tensor, radius: Tensor) -> Tensor:
        """Return a mask [N,1,H,W] of one uniformly placed square for each image."""
        side = radius.long()
        top, left = (
            (seeds.draw_uniform(radius) * (length - side + 1).clamp_min(1)).long() for length in clean.shape[2:]
        )
        return build_square_mask(clean, top, left, side)


GEOMETRIES: dict[str, Geometry] = {
    "linf": LinfGeometry(),
    "l2": L2Geometry(),
    "l1": L1Geometry(),
    "l0": L0Geometry(),
    "patch": PatchGeometry(),
}


def expand_per_image(values: Tensor) -> Tensor:
    """Return `values` [N] with the shape [N,1,1,1], which broadcasts over images."""
    return values.view(-1, 1, 1, 1)


def normalize_l2(vectors: Tensor) -> Tensor:
    """Scale each sample of `vectors` [N,C,H,W] to L2 norm 1, without overflow or underflow. Zero stays zero."""
    vectors = vectors / vectors.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-38)
    return vectors / torch.linalg.vector_norm(vectors, dim=(1, 2, 3), keepdim=True).clamp_min(1)


def compute_dissimilarity(images: Tensor, clean: Tensor) -> Tensor:
    """Return ||images - clean|| / ||clean|| [N] in the L2 norm, the budget of the greedy attack."""
    squared_ratio = _sum_per_image((images - clean).square()) / _sum_per_image(clean.square()).clamp_min(_TINY)
    return squared_ratio.sqrt().flatten()


def normalize_gradient(gradient: Tensor, images: Tensor) -> Tensor:
    """Scale `gradient` so that its part which can move `images` inside [0,1] has L2 norm 1.

    A value at 0 or 1 takes no part of the step's length. It keeps its bounded outward component all the same, or the
    projection would pull it back to make room for far weaker gradients.
    """
    gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-38)
    free_norm = torch.linalg.vector_norm(_mask_saturated_values(gradient, images), dim=(1, 2, 3), keepdim=True)
    return (gradient / free_norm.clamp_min(1e-15)).clamp_(-2, 2)


def _mask_saturated_values(gradient: Tensor, images: Tensor) -> Tensor:
    """Return `gradient` with zero where it points out of [0,1]."""
    return gradient * (images + gradient.sign()).clamp_(0, 1).sub_(images).abs_().sign_()


def build_square_mask(images: Tensor, top: Tensor, left: Tensor, side: Tensor | int) -> Tensor:
    """Return a mask [N,1,H,W] for `images` of the squares at `top` and `left` [N,1,1,1]."""
    rows = torch.arange(images.shape[2], device=images.device)[:, None] - top
    columns = torch.arange(images.shape[3], device=images.device) - left
    return ((rows >= 0) & (rows < side)) & ((columns >= 0) & (columns < side))


def _sum_per_image(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def _draw_scaled_noise(geometry: Geometry, clean: Tensor, radius: Tensor) -> Tensor:
    noise = seeds.draw_normal(clean)
    return noise * (seeds.draw_uniform(radius) * radius / expand_per_image(geometry.compute_norm(noise)))


def _compute_pixel_gains(images: Tensor, clipped: Tensor, clean: Tensor) -> Tensor:
    """Return how much keeping each pixel [N,1,H,W] reduces the squared distance to `images`."""
    return ((images - clean).square() - (images - clipped).square()).sum(1, keepdim=True)


def _compute_extent(is_set: Tensor) -> Tensor:
    """Return the length [N] from the first to the last true value in each row of `is_set` [N,L]."""
    return ((is_set.cumsum(1) > 0) & (is_set.flip(1).cumsum(1).flip(1) > 0)).sum(1)


def _sum_windows(values: Tensor, side: Tensor, dimension: int) -> Tensor:
    """Return the sums of `side` consecutive values from each index along `dimension` (2 or 3), cut at the border."""
    values = values.transpose(dimension, 3)
    length = values.shape[3]
    cumulative = functional.pad(values.cumsum(3), (1, 0))
    ends = (torch.arange(length, device=values.device) + side).clamp_max(length).expand_as(values)
    return (cumulative.gather(3, ends) - cumulative[..., :-1]).transpose(dimension, 3)
