"""Saving a subset of a zoo's members as a new zoo."""

from pathlib import Path

from athena.core.errors import AthenaError
from athena.core.files import write_atomically
from athena.ensemble import Ensemble
from athena.zoo import storage
from athena.zoo.detection import record_detectors
from athena.zoo.zoo import Zoo


def save_subset(zoo: Zoo, defense: Ensemble, output_directory: Path) -> None:
    """Copy the members of `defense` to a new zoo, with its strategy, weights, detectors and provenance.

    Args:
        zoo: The saved zoo that the members come from.
        defense: An ensemble of some of `zoo.members`.
        output_directory: The new zoo's directory.

    Raises:
        AthenaError: If `zoo` is not saved, or `output_directory` already holds a zoo.
    """
    if zoo.directory is None:
        raise AthenaError("Only the members of a saved zoo can be copied. Train it with out=.")
    manifest = zoo.manifest.model_copy(deep=True)
    records = {record.name: record for record in manifest.members}
    manifest.members = [
        records[member.name].model_copy(update={"weight": weight * len(defense.members)})
        for member, weight in zip(defense.members, defense.weights.tolist(), strict=True)
    ]
    manifest.strategy = defense.strategy
    manifest.data = None if manifest.privacy else defense.provenance
    manifest.detection = manifest.detection if defense.detectors else None
    # These were measured on all members.
    manifest.measurements = {}
    if manifest.wrapped:
        manifest.wrapped.summary = None
    with storage.lock_directory(output_directory):
        storage.require_no_zoo(output_directory)
        for record in manifest.networks:
            if record.sha256:
                write_atomically(output_directory / record.file, storage.read_verified_bytes(zoo.directory, record))
        record_detectors(output_directory, manifest, list(defense.detectors))
