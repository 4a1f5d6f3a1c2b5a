"""A trained zoo."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from athena.core.errors import build_unknown_name_error
from athena.core.image_io import Shape
from athena.data import Data
from athena.ensemble import Ensemble, Member
from athena.ensemble.detectors import Detector
from athena.ensemble.patch_masking import PatchCleanser
from athena.zoo.manifest import Manifest, PrivacyRecord


@dataclass(frozen=True)
class Zoo:
    """Weak defenses that were trained on one dataset, from `train_zoo` or `load_zoo`.

    Attributes:
        members: The weak defenses.
        undefended: The same network trained with no transformation. A private or partitioned zoo has None.
        manifest: The zoo's settings and records.
        directory: Where the zoo is saved, or None.
        baselines: The adversarially trained and the smoothed network by name, if the recipe had `baselines`.
        detectors: The detectors, calibrated for all members at their saved weights.
    """

    members: list[Member] = field(repr=False)
    undefended: nn.Module | None = field(repr=False)
    manifest: Manifest = field(repr=False)
    directory: Path | None
    baselines: dict[str, nn.Module] = field(default_factory=dict, repr=False)
    detectors: list[Detector] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        # An evaluation of any one network must leave out the same images as one of the ensemble.
        for module in (self.undefended, *self.baselines.values(), *self.members):
            if module is not None and self.manifest.data is not None:
                vars(module)["provenance"] = self.manifest.data
        for member in self.members if self.privacy else ():
            vars(member)["is_private"] = True

    @property
    def classes(self) -> list[str]:
        """The class names by label."""
        return self.manifest.classes

    @property
    def shape(self) -> Shape:
        """The input's (channels, height, width)."""
        wrapped = self.manifest.wrapped
        return wrapped.build_shape(self.manifest.shape) if wrapped else self.manifest.shape

    @property
    def privacy(self) -> PrivacyRecord | None:
        """The `method`, `epsilon` and `delta` of a private zoo, or None."""
        return self.manifest.privacy

    @property
    def validation_accuracy(self) -> dict[str, float | None]:
        """Each network's accuracy in [0,1] on the validation split, by name. It is None without such a split."""
        return {record.name: record.validation_accuracy for record in self.manifest.networks}

    def ensemble(
        self,
        strategy: str | None = None,
        *,
        members: Sequence[str] | None = None,
        weights: Sequence[float] | Tensor | None = None,
        detectors: Iterable[Detector] | None = None,
    ) -> Ensemble:
        """Combine the members into a defense.

        Args:
            strategy: The strategy's name. The default is the saved one.
            members: The names of the members to use. The default is all.
            weights: One weight for each of those members. The default is the saved weights.
            detectors: The detectors, or `()` for none. The default is the zoo's.

        Returns:
            The ensemble, which shares the zoo's networks. Its `is_private` tells whether the zoo is private.

        Raises:
            AthenaError: If a name is unknown, or if `members` or `weights` invalidates the calibration of a detector
                and `detectors` is not given.
        """
        indices_by_name = {member.name: index for index, member in enumerate(self.members)}
        for name in set(members or ()) - indices_by_name.keys():
            raise build_unknown_name_error("member", name, indices_by_name)
        ensemble_class = PatchCleanser if self.manifest.double_masking else Ensemble
        ensemble = ensemble_class(
            self.members,
            strategy or self.manifest.strategy,
            weights=[record.weight for record in self.manifest.members],
            shape=self.shape,
            classes=self.classes,
            undefended=self.undefended,
            baselines=self.baselines,
            detectors=self.detectors,
            provenance=self.manifest.data,
            is_private=self.privacy is not None,
        )
        if members is None and weights is None and detectors is None:
            return ensemble
        member_indices = None if members is None else [indices_by_name[name] for name in members]
        return ensemble.variant(members=member_indices, weights=weights, detectors=detectors)

    def seen(self, data: Data) -> Data:
        """Return the images of `data` that the networks were trained on, or all of them if none is recognized."""
        if self.manifest.data is None:
            return data
        is_training_image = self.manifest.data.find_fitted_images(data, training_only=True)
        return data[is_training_image] if is_training_image.any() else data

    def unseen(self, data: Data) -> Data:
        """Return the images of `data` that no network, detector or selection was fitted on.

        Raises:
            AthenaError: If there is none.
        """
        return self.manifest.data.unseen(data) if self.manifest.data else data
