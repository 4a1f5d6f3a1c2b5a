"""A wrapped model, and its saved form."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import cast

from torch import nn

from athena.classifiers.adapters import ModelSource
from athena.classifiers.matching import get_class_names
from athena.classifiers.single_model import SingleModelClassifier
from athena.core.errors import AthenaError
from athena.core.outputs import open_output_directory
from athena.data import Data
from athena.data.provenance import extend_provenance
from athena.ensemble import Ensemble, Member
from athena.ensemble.detectors import Detector
from athena.ensemble.patch_masking import PatchCleanser
from athena.strategies import Strategy, get_strategy
from athena.transforms import Transform, get
from athena.wrapping.frontier import Frontier
from athena.wrapping.summary import Summary
from athena.zoo import storage
from athena.zoo.detection import fit_detectors, record_detectors
from athena.zoo.manifest import UNDEFENDED, Manifest, NetworkRecord, build_member_record
from athena.zoo.planning import require_distinct_names
from athena.zoo.recipe import DetectionSettings
from athena.zoo.wrapped import build_wrap_record

FRONTIER_KEY = "frontier"


class WrappedDefense(Ensemble):
    """An ensemble whose members share one deployed model. `athena.wrap` builds it.

    Args:
        transforms: The members' transformations.
        strategy: The strategy of the vote.
        source: The deployed model.
        classifier: That model with its normalization, shape and class names.

    Attributes:
        summary: The measurements, or None if there were no images to measure on.
        frontier: The other trade-offs of latency against accuracy, or None if no members were selected.
        detection: The settings of the detectors, or None if there are none.
    """

    summary: Summary | None = None
    frontier: Frontier | None = None
    detection: DetectionSettings | None = None

    def __init__(
        self,
        transforms: Sequence[Transform],
        strategy: Strategy,
        source: ModelSource,
        classifier: SingleModelClassifier,
    ) -> None:
        members = [Member(transform, classifier.model) for transform in transforms]
        super().__init__(
            members, strategy, shape=classifier.shape, classes=classifier.classes, undefended=classifier.model
        )
        self._source = source

    def add_detectors(self, data: Data, settings: DetectionSettings, *, seed: int, progress: bool) -> None:
        """Fit detectors with `settings` on the clean images of `data`, and record those in the provenance."""
        detectors = fit_detectors(self.variant(detectors=()), data, settings, seed, progress)
        self.detectors = cast(Sequence[Detector], nn.ModuleList(detectors))
        self.detection = settings
        self.provenance = extend_provenance(self.provenance, data, "detector")

    def save(self, path: str | PathLike[str]) -> None:
        """Write a directory at `path` that `load_zoo` and the commands open like any zoo.

        Raises:
            AthenaError: If the image shape is unknown, the strategy is not built in, or `path` already holds a zoo.
        """
        with open_output_directory(path, reserved=storage.ZOO_FILE_PATTERNS) as output:
            self.write_files(output.staging)

    def write_files(self, directory: Path) -> None:
        """Write the weights and then the manifest into `directory`, replacing any that are there."""
        if self.shape is None:
            raise AthenaError("Saving needs the image shape. Pass shape=(channels, height, width), or some images.")
        transforms = [member.transform for member in self.members]
        require_distinct_names(transforms)
        strategy_name = get_strategy(self.strategy).name  # a user-defined strategy can't be saved
        wrap_record = build_wrap_record(self._source, self.members[0].network, self.shape)
        wrap_record.summary = self.summary.to_json() if self.summary else None
        weights_record = build_member_record(get("clean", label=UNDEFENDED))
        weights_record.sha256 = storage.write_weights(directory, weights_record, self._source.stored_module)
        manifest = Manifest(
            shape=(self.shape[0], self.shape[1], self.shape[2]),
            classes=self.classes or get_class_names(self.members[0].network, self.shape),
            strategy=strategy_name,
            double_masking=isinstance(self, PatchCleanser),
            network=NetworkRecord(name=self._source.name),
            wrapped=wrap_record,
            undefended=weights_record,
            members=[build_member_record(transform) for transform in transforms],
            data=self.provenance,
            detection=self.detection,
            measurements={FRONTIER_KEY: self.frontier.model_dump()} if self.frontier else {},
        )
        record_detectors(directory, manifest, list(self.detectors))


class WrappedPatchCleanser(PatchCleanser, WrappedDefense):
    """A `WrappedDefense` whose members are masks, and which decides by double masking."""
