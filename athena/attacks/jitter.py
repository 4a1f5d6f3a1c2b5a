"""A distribution of small changes that an adversarial image must survive (Athalye et al. 2018)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.geometry import Geometry, expand_per_image
from athena.core.image_io import Shape
from athena.core.threat import FeasibleSet, Threat
from athena.transforms.ops.geometry import warp_images

_DISTANCE_SAMPLE_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class Jitter:
    """A random affine map followed by Gaussian noise, drawn anew for each image.

    Args:
        rotation: The largest rotation in degrees, in either direction.
        translation: The largest translation, as a fraction of the side.
        scale: The largest relative change of size.
        noise: The standard deviation of the noise, in pixel values on the [0,1] scale.

    Raises:
        AthenaError: If `rotation` is not in [0, 180], or another argument is not in [0, 1).
    """

    rotation: float = 0.0
    translation: float = 0.0
    scale: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.rotation <= 180:
            raise AthenaError(f"rotation must be in [0, 180] degrees, got {self.rotation}.")
        for name in ("translation", "scale", "noise"):
            if not 0 <= getattr(self, name) < 1:
                raise AthenaError(f"{name} must be in [0, 1), got {getattr(self, name)}.")

    def __call__(self, images: Tensor) -> Tensor:
        """Return `images` [N,C,H,W] under one independent draw each."""
        warped = self.warp(images, seeds.draw_uniform(images, len(images), 4, low=-1))
        noisy = warped + self.noise * seeds.draw_normal(images)
        return noisy + (noisy.clamp(0, 1) - noisy).detach()

    def warp(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Warp `images` [N,C,H,W] by `parameters` [N,4] in [-1,1]: rotation, scale and two translations."""
        return warp_images(
            images,
            degrees=parameters[:, 0] * self.rotation,
            scale=1 + parameters[:, 1] * self.scale,
            offset=parameters[:, 2:] * self.translation,
        )


@dataclass(frozen=True)
class _JitteredGeometry(Geometry):
    """The mean norm of a perturbation after a fixed set of affine maps, which are linear in the perturbation."""

    base: Geometry
    jitter: Jitter

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        with seeds.seeded(0, "jittered distance"):
            samples = seeds.draw_uniform(perturbation, _DISTANCE_SAMPLE_COUNT, 1, 4, low=-1)
        # A warp clips its output to [0,1], so the two signs are warped separately.
        signed_parts = torch.cat([perturbation.relu(), (-perturbation).relu()])
        warped = (self.jitter.warp(signed_parts, sample.expand(len(signed_parts), 4)).chunk(2) for sample in samples)
        return torch.stack([self.base.compute_norm(positive - negative) for positive, negative in warped]).mean(0)

    def compute_diameter(self, shape: Shape) -> float:
        return self.base.compute_diameter(shape)

    def compute_l2_radius(self, radius: float, shape: Shape) -> float:
        return torch.inf

    def draw_perturbation(self, clean: Tensor, radius: Tensor) -> Tensor:
        return self.base.draw_perturbation(clean, radius)

    def compute_step(self, gradient: Tensor, images: Tensor, radius: Tensor) -> Tensor:
        return self.base.compute_step(gradient, images, radius)

    def project(self, images: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        images = images.clamp(0, 1)
        norms = expand_per_image(self.compute_norm(images - clean)).clamp_min(1e-12)
        return clean.lerp(images, (radius / norms).clamp_max(1))


@dataclass(frozen=True)
class JitteredThreat:
    """A `Budget` on the mean distance between two images after the same `jitter`."""

    threat: Threat
    jitter: Jitter

    def __post_init__(self) -> None:
        if self.threat.geometry.is_discrete:
            raise AthenaError(f"transformed_distance needs the norm linf, l2 or l1, got {self.threat.norm}.")

    def build_feasible_set(self, clean: Tensor) -> FeasibleSet:
        """Return the images that the budget allows around `clean` [N,C,H,W]."""
        feasible_set = self.threat.build_feasible_set(clean)
        return replace(feasible_set, geometry=_JitteredGeometry(feasible_set.geometry, self.jitter))

    def compute_distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return the mean distance [N] after the jitter."""
        return self.build_feasible_set(clean).compute_distance(images)
