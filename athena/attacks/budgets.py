"""What the scorer needs of an attack's budget, and the budget that is relative to each image."""

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.geometry import compute_dissimilarity, expand_per_image
from athena.core.threat import FeasibleSet, Threat


@runtime_checkable
class Budget(Protocol):
    """A limit on perturbations. `Threat` is one."""

    def build_feasible_set(self, clean: Tensor) -> FeasibleSet:
        """Return the images that the budget allows around `clean` [N,C,H,W]."""

    def compute_distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return the distance [N] between `images` and `clean`, in the unit of the budget."""


@dataclass(frozen=True)
class DissimilarityLimit:
    """Allows ||x' - x|| / ||x|| up to `max_dissimilarity` in the L2 norm."""

    max_dissimilarity: float

    def __post_init__(self) -> None:
        if not self.max_dissimilarity >= 0:
            raise AthenaError(f"max_dissimilarity must not be negative, got {self.max_dissimilarity}.")

    def build_feasible_set(self, clean: Tensor) -> FeasibleSet:
        """Return the L2 ball around each of `clean` [N,C,H,W] whose radius is proportional to its norm."""
        ball = Threat("l2", 0).build_feasible_set(clean)
        norms = expand_per_image(ball.geometry.compute_norm(clean)).clamp_min(1e-15)
        return replace(ball, radius=norms).scale(self.max_dissimilarity)

    def compute_distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return the dissimilarity [N] between `images` and `clean`."""
        return compute_dissimilarity(images, clean)
