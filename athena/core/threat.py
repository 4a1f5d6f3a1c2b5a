"""The threat model, and the set of images that it allows around a batch."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Self

import torch
from torch import Tensor

from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.geometry import GEOMETRIES, Geometry, expand_per_image
from athena.core.image_io import Shape


@dataclass(frozen=True)
class FeasibleSet:
    """The images in [0,1] within `radius` of `clean` that equal `clean` outside `mask`.

    Attributes:
        geometry: How perturbations are measured.
        clean: The unperturbed images [N,C,H,W].
        radius: The budget [N,1,1,1] of each image.
        mask: True [N,1,H,W] or [N,C,H,W] where a value may change, or None for everywhere.
    """

    geometry: Geometry
    clean: Tensor
    radius: Tensor
    mask: Tensor | None = None

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, indices: Tensor | slice) -> Self:
        mask = None if self.mask is None else self.mask[indices]
        return replace(self, clean=self.clean[indices], radius=self.radius[indices], mask=mask)

    @property
    def diameter(self) -> float:
        """The radius that reaches every image."""
        _, channels, height, width = self.clean.shape
        return self.geometry.compute_diameter((channels, height, width))

    def scale(self, factor: float | Tensor) -> Self:
        """Return the set with its radius multiplied by `factor`, up to the diameter."""
        return replace(self, radius=(self.radius * factor).clamp_max(self.diameter))

    def get_random_start(self) -> Tensor:
        """Return one random feasible image [N,C,H,W] for each clean image."""
        return self.project(self.clean + self.geometry.draw_perturbation(self.clean, self.radius))

    def compute_step(self, gradient: Tensor, images: Tensor) -> Tensor:
        """Return the ascent step [N,C,H,W] at `images` whose length is of the order of the radius."""
        return self.geometry.compute_step(gradient if self.mask is None else gradient * self.mask, images, self.radius)

    def project(self, images: Tensor) -> Tensor:
        """Return the nearest feasible images [N,C,H,W]."""
        if self.mask is not None:
            images = torch.where(self.mask, images, self.clean)
        return self.geometry.project(images, self.clean, self.radius)

    def compute_distance(self, images: Tensor) -> Tensor:
        """Return the distance [N] of `images` from the clean images."""
        return self.geometry.compute_norm(images - self.clean)

    def is_feasible(self, images: Tensor) -> Tensor:
        """Return whether each image [N] is in the set, up to float32 round-off. An image with NaN is not."""
        is_valid = (images >= 0) & (images <= 1)
        if self.mask is not None:
            is_valid &= self.mask | (images == self.clean)
        radius = self.radius.flatten()
        limit = radius if self.geometry.is_discrete else radius * (1 + 1e-5) + 1e-6
        return is_valid.flatten(1).all(1) & (self.compute_distance(images) <= limit)

    def round_to_uint8_grid(self, images: Tensor) -> Tensor:
        """Return feasible images near `images` whose values are multiples of 1/255, as those of `clean` must be."""
        clean_levels = (self.clean * 255).round()
        level_changes = (images - self.clean) * 255
        rounded = self.clean
        # Truncation stays within the budget. Larger offsets round outwards, for as long as the budget allows it.
        for offset in (1e-3, 0.1, 0.2, 0.3, 0.4, 0.5):
            whole_changes = (level_changes + offset * level_changes.sign()).trunc()
            candidates = torch.where(whole_changes == 0, self.clean, (clean_levels + whole_changes) / 255)
            rounded = torch.where(expand_per_image(self.is_feasible(candidates)), candidates, rounded)
        return rounded


@dataclass(frozen=True, init=False)
class Threat:
    """The perturbations that an attacker may apply. Images always stay in [0,1].

    Args:
        norm: "linf", "l2" or "l1"; "l0" for a number of pixels, each with all its channels; or "patch" for one
            square of any content at any position.
        eps: The budget, as a number or as text such as "8/255". It is in pixel values on the [0,1] scale for the
            three norms, a pixel count for "l0", and the side in pixels for "patch".

    Raises:
        AthenaError: If `norm` is unknown, or `eps` is not a valid budget for it.
    """

    norm: str
    eps: float
    eps_text: str = field(compare=False, repr=False)

    def __init__(self, norm: str, eps: float | str) -> None:
        norm_name = str(norm).lower().replace("-", "").replace("_", "")
        if norm_name not in GEOMETRIES:
            raise build_unknown_name_error("norm", norm, GEOMETRIES)
        try:
            budget = float(Fraction(eps)) if isinstance(eps, str) else float(eps)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise AthenaError(f"eps must be a number or a fraction such as 8/255, got {eps!r}.") from error
        if not 0 <= budget < math.inf:
            raise AthenaError(f"eps must be finite and not negative, got {eps}.")
        if norm_name == "linf" and budget > 1:
            raise AthenaError(f"eps={budget:g} exceeds the pixel range [0,1]. Did you mean {budget:g}/255?")
        if GEOMETRIES[norm_name].is_discrete and not budget.is_integer():
            raise AthenaError(f"eps must be a whole number of pixels for the norm {norm_name!r}, got {eps}.")
        object.__setattr__(self, "norm", norm_name)
        object.__setattr__(self, "eps", budget)
        object.__setattr__(self, "eps_text", _format_budget(eps, budget))

    def __str__(self) -> str:
        return f"{self.geometry.display_name} {self.eps_text}"

    @property
    def geometry(self) -> Geometry:
        """The norm, random start, step and projection."""
        return GEOMETRIES[self.norm]

    def to_json(self) -> dict[str, str | float]:
        """Return the arguments that build this threat again."""
        return {"norm": self.norm, "eps": self.eps}

    def build_feasible_set(self, clean: Tensor, mask: Tensor | None = None) -> FeasibleSet:
        """Return the images that this threat allows around `clean`.

        Args:
            clean: Images [N,C,H,W] in [0,1].
            mask: True [N,1,H,W] or [N,C,H,W] where a value may change, or None for everywhere.

        Returns:
            The feasible set, on the device of `clean`.
        """
        return FeasibleSet(self.geometry, clean, clean.new_full((len(clean), 1, 1, 1), self.eps), mask)

    def scale(self, factor: float) -> "Threat":
        """Return the threat with `eps` multiplied by `factor`: at most 1 in L-inf, and rounded if it counts pixels."""
        eps = min(self.eps * factor, 1 if self.norm == "linf" else math.inf)
        return Threat(self.norm, round(eps) if self.geometry.is_discrete else eps)

    def compute_l2_radius(self, shape: Shape) -> float:
        """Return the radius of the smallest L2 ball that contains this threat, for images of `shape`."""
        return self.geometry.compute_l2_radius(self.eps, shape)

    def compute_distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return the distance [N] between `images` and `clean` [N,C,H,W], in the unit of `eps`."""
        return self.geometry.compute_norm(images - clean)

    def is_feasible(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return whether each of `images` [N,C,H,W] is in [0,1] and within `eps` of `clean`, as [N] booleans."""
        return self.build_feasible_set(clean).is_feasible(images)

    def get_random_start(self, clean: Tensor) -> Tensor:
        """Return one random feasible image for each of `clean` [N,C,H,W]."""
        return self.build_feasible_set(clean).get_random_start()

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return the feasible images nearest to `images` [N,C,H,W], around `clean`."""
        return self.build_feasible_set(clean).project(images)


def _format_budget(eps: float | str, budget: float) -> str:
    """Keep a fraction as it was typed. A float that is a whole number of 8-bit levels, such as 8 / 255, is shown so."""
    if isinstance(eps, str) and "/" in eps:
        return "".join(eps.split())
    levels = budget * 255
    if float(f"{budget:.4g}") != budget and math.isclose(levels, round(levels), rel_tol=1e-9):
        return f"{round(levels)}/255"
    return f"{budget:.4g}" if budget < 1e4 else f"{budget:.0f}"
