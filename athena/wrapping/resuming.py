"""The output directory of `wrap`, which a killed run can finish, and the reuse of an earlier run's frontier."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch
from pydantic import ValidationError

from athena.classifiers.single_model import SingleModelClassifier
from athena.core.errors import AthenaError
from athena.core.files import format_validation_errors, write_atomically
from athena.core.outputs import mark_output_directory
from athena.data.provenance import DataProvenance
from athena.strategies import Strategy
from athena.wrapping.defense import FRONTIER_KEY, WrappedDefense
from athena.wrapping.frontier import Frontier
from athena.zoo import storage
from athena.zoo.wrapped import compute_signature

_MARKER_NAME = ".unfinished-wrap"


@dataclass(frozen=True)
class WrapOutput:
    """The directory of one run. Until the run ends, a marker file lets the same run, and no other, write to it again.

    Attributes:
        directory: The output directory.
        fingerprint: A hash of the run's model, images and settings.
    """

    directory: Path
    fingerprint: str

    def has_saved_frontier(self) -> bool:
        """Return whether a killed run with this fingerprint saved its frontier."""
        is_saved = self._is_resumed() and (self.directory / storage.MANIFEST_FILE).exists()
        return is_saved and FRONTIER_KEY in storage.read_manifest(self.directory).measurements

    def require_writable(self) -> None:
        """Create the directory, and raise `AthenaError` if that fails or it holds a zoo that is not this run's."""
        mark_output_directory(self.directory)
        if not self._is_resumed():
            storage.require_no_zoo(self.directory)

    def save(self, defense: WrappedDefense, *, is_final: bool) -> None:
        """Write `defense`, which can then be opened. With `is_final`, no later run may replace it."""
        with storage.lock_directory(self.directory):
            self.require_writable()
            write_atomically(self.directory / _MARKER_NAME, self.fingerprint.encode())
            defense.write_files(self.directory)
            if is_final:
                (self.directory / _MARKER_NAME).unlink()

    def _is_resumed(self) -> bool:
        marker = self.directory / _MARKER_NAME
        return marker.is_file() and marker.read_bytes() == self.fingerprint.encode()


@dataclass(frozen=True)
class CalibrationResult:
    """The `frontier` if members were selected, and the `provenance` that records the images used so far."""

    frontier: Frontier | None
    provenance: DataProvenance | None


def load_calibration_result(
    source: WrappedDefense | str | PathLike[str], classifier: SingleModelClassifier, strategy: Strategy
) -> CalibrationResult:
    """Return the frontier of the wrapped model `source`, or of its directory, for `classifier` and `strategy`.

    Raises:
        AthenaError: If `source` has no frontier, wraps another model, or was selected for another strategy.
    """
    if isinstance(source, WrappedDefense):
        content = source.frontier
        provenance = source.provenance
        shape = source.shape
        signature = compute_signature(source.members[0].network, shape) if shape else []
    else:
        manifest = storage.read_manifest(Path(source).expanduser())
        content = manifest.measurements.get(FRONTIER_KEY)
        provenance = manifest.data
        shape = manifest.shape
        signature = manifest.wrapped.signature if manifest.wrapped else []
    if content is None or shape is None:
        raise AthenaError("reuse must be a wrapped model whose members were selected on calibration images.")
    is_same_shape = classifier.shape is None or tuple(classifier.shape) == tuple(shape)
    actual_signature = compute_signature(classifier.model, shape) if is_same_shape else []
    if len(actual_signature) != len(signature) or not torch.allclose(
        torch.tensor(actual_signature), torch.tensor(signature), atol=0.01
    ):
        raise AthenaError("reuse wraps a model with other outputs or another shape. Wrap with calibration instead.")
    try:
        frontier = Frontier.model_validate(content)
    except ValidationError as error:
        raise AthenaError(f"The frontier in {source} is damaged: {format_validation_errors(error)}.") from error
    if frontier.strategy != strategy.name:
        raise AthenaError(f"reuse was selected for strategy={frontier.strategy!r}, but strategy={strategy.name!r}.")
    return CalibrationResult(frontier, provenance)
