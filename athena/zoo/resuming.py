"""Resuming, repairing and extending a saved zoo, without replacing anything that has been trained."""

from collections.abc import Iterator
from pathlib import Path

import torch

from athena.core.errors import AthenaError, format_list
from athena.data import Data
from athena.data.provenance import extend_provenance
from athena.zoo.loading import is_same_spec
from athena.zoo.manifest import Manifest
from athena.zoo.storage import MANIFEST_FILE, PENDING_MANIFEST_FILE, read_manifest


def read_resumable_manifest(directory: Path | None) -> Manifest | None:
    """Read the latest training state in `directory`.

    Returns:
        The manifest, or None if `directory` is None or no network has been saved there.

    Raises:
        AthenaError: If `directory` holds something that can't be trained further.
    """
    if directory is None:
        return None
    has_weights = any(directory.glob("*.safetensors"))
    if not (directory / MANIFEST_FILE).exists():
        if has_weights:
            raise AthenaError(
                f"{directory} holds weights but no {MANIFEST_FILE}. Restore that file, or choose another directory."
            )
        return None
    progress_file = choose_progress_file(directory)
    saved = read_manifest(directory, progress_file if (directory / progress_file).exists() else MANIFEST_FILE)
    if not has_weights and not any(record.sha256 for record in saved.networks):
        return None
    if saved.training is None:
        raise AthenaError(f"{directory} already holds a wrapped model. Choose another directory.")
    if saved.removed_options:
        raise AthenaError(
            f"{directory} was trained with {format_list(saved.removed_options)}, which this release has removed, so no "
            "member can be added or repaired in the same way. Train a new zoo in another directory, or continue this "
            "one with Athena 0.2.0."
        )
    if saved.privacy and not saved.untrained_names:
        raise AthenaError(f"{directory} holds a finished private zoo. More training would spend more than its epsilon.")
    return saved


def choose_progress_file(directory: Path) -> str:
    """Return the name of the manifest that a run in `directory` updates. A finished zoo's own stays valid meanwhile."""
    is_finished = (directory / MANIFEST_FILE).exists() and not read_manifest(directory).untrained_names
    return PENDING_MANIFEST_FILE if is_finished else MANIFEST_FILE


def merge_with_saved(directory: Path, planned: Manifest, data: Data, *, keep_strategy: bool) -> Manifest:
    """Add the new members, baselines and detectors of a plan to the zoo in `directory`, which the caller has locked.

    Args:
        directory: The zoo's directory.
        planned: The manifest from `plan_zoo`.
        data: The dataset that `planned` describes.
        keep_strategy: Whether the saved strategy takes precedence over the planned one.

    Returns:
        The merged manifest, or `planned` if no network has been saved.

    Raises:
        AthenaError: If the saved zoo has other data, settings, network or transformations.
    """
    saved = read_resumable_manifest(directory)
    if saved is None:
        return planned
    planned_names = {record.name for record in planned.members}
    kept_records = {record.name: record for record in saved.members if record.sha256 or record.name in planned_names}
    differences = list(_describe_differences(saved, planned))
    differences += [
        f"{record.name} was a different transformation"
        for record in planned.members
        if record.name in kept_records and not is_same_spec(kept_records[record.name].transform, record.transform)
    ]
    if differences:
        raise AthenaError(f"{directory} already holds another zoo: {'; '.join(differences)}. Choose another directory.")
    _upgrade_provenance(saved, planned, data)
    members = [*kept_records.values(), *(record for record in planned.members if record.name not in kept_records)]
    if members != saved.members or planned.detection not in (None, saved.detection):
        saved.detection = planned.detection or saved.detection
        saved.detectors = []
        saved.measurements = {}
    saved.members = members
    if not saved.baselines:
        saved.baseline_settings = planned.baseline_settings
        saved.baselines = planned.baselines
    if not keep_strategy:
        saved.strategy = planned.strategy
    return saved


def _describe_differences(saved: Manifest, planned: Manifest) -> Iterator[str]:
    """Yield each reason, other than a member's transformation, for which `planned` can't continue `saved`."""
    for name, saved_value in saved.training or ():
        if saved_value != getattr(planned.training, name):
            yield f"{name} was {saved_value}, not {getattr(planned.training, name)}"
    if saved.shape != planned.shape:
        yield f"the images had the shape {saved.shape}, not {planned.shape}"
    elif _get_fingerprint(saved) is None:
        yield "it is an unfinished private zoo with no record of its data"
    elif (saved.classes, _get_fingerprint(saved)) != (planned.classes, _get_fingerprint(planned)):
        yield "the data was different"
    if (saved.network.layout or saved.network.name) != (planned.network.layout or planned.network.name):
        yield f"the network was a different one, {saved.network.name}"
    if saved.baselines and planned.baselines and saved.baseline_settings != planned.baseline_settings:
        yield f"the baselines had {saved.baseline_settings}"
    has_fixed_members = saved.privacy or saved.members[0].part is not None
    if has_fixed_members and [record.name for record in saved.members] != [record.name for record in planned.members]:
        yield "it had other members, which share one privacy budget or one partitioning"


def _get_fingerprint(manifest: Manifest) -> str | None:
    return manifest.data.fingerprint if manifest.data else manifest.pending_fingerprint


def _upgrade_provenance(saved: Manifest, planned: Manifest, data: Data) -> None:
    """Replace a record from before format 3, which has no hashes of the training images, now that `data` is here."""
    if saved.data is None or planned.data is None or saved.data.version == planned.data.version:
        return
    provenance = planned.data.model_copy(update={"fitted": [*planned.data.fitted, *saved.data.fitted]})
    if saved.detectors:  # those releases fitted them on the whole validation split
        provenance = extend_provenance(provenance, data[torch.tensor(saved.data.validation)], "detector")
    saved.data = provenance
