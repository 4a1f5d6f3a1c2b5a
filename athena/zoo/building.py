"""Training a whole zoo: plan it, merge the plan with the output directory, and train what is missing."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.hardware import choose_device
from athena.core.progress import ProgressCallback, track_progress
from athena.core.workers import Workers
from athena.data import Data
from athena.data.provenance import extend_provenance
from athena.ensemble import Ensemble, Member
from athena.ensemble.detectors import Detector
from athena.networks import NetworkFactory
from athena.transforms import Transform
from athena.transforms.specs import TransformSet
from athena.zoo import detection, planning, storage
from athena.zoo.jobs import MemberJob, choose_workers, group_jobs, train_members
from athena.zoo.loading import assemble_zoo, collect_custom_transforms, load_member, restore_transform
from athena.zoo.manifest import HARDENED, Manifest
from athena.zoo.recipe import HardeningSettings, Recipe, read_recipe
from athena.zoo.resuming import choose_progress_file, merge_with_saved, read_resumable_manifest
from athena.zoo.signatures import compute_member_signature
from athena.zoo.zoo import Zoo

# With more networks, writing the manifest after each one would take longer than training it.
_MAX_UNTHROTTLED_NETWORKS = 200
_MANIFEST_INTERVAL_SECONDS = 1


def train_zoo(
    data: object,
    *,
    recipe: str | PathLike[str] | None = None,
    transforms: TransformSet | None = None,
    network: Any = None,
    out: str | PathLike[str] | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Zoo:
    """Train one member for each transformation, and the undefended network. Arguments override the recipe.

    Args:
        data: Anything that `load_data` takes.
        recipe: The name of a shipped recipe, or a TOML file.
        transforms: A set's name, a set file, or a list. The default is the members already in `out`, or else the
            shipped set for the images' shape.
        network: A built-in name, "timm/NAME", "torchvision/NAME", a factory, or a scikit-learn classifier.
        out: The directory in which each member is saved as it finishes. A second call trains only the members that
            are new, missing or damaged.
        device: The default is every GPU, or else the CPU.
        workers: The maximum number of worker processes.
        ray: The address of a Ray cluster to train on.
        progress: Whether to show progress on standard error.
        **settings: The other keys of a recipe, which docs/zoos.md lists.

    Returns:
        The zoo, including the members that `out` already had.

    Raises:
        AthenaError: If a setting is invalid, `out` holds another zoo, or an assumption of `privacy` or `partitions`
            does not hold.
    """
    directory = None if out is None else Path(out).expanduser()
    saved = read_resumable_manifest(directory)
    resolved_recipe = read_training_recipe(recipe, settings, network, saved)
    factory = resolved_recipe.network if network is None else network
    dataset = planning.load_for_training(data, factory, saved=saved)
    plan = planning.plan_zoo(resolved_recipe, transforms, factory, dataset, saved)
    target_device = choose_device(device)
    with nullcontext() if directory is None else storage.lock_directory(directory):
        manifest = plan.manifest
        if directory is not None:
            manifest = merge_with_saved(directory, manifest, dataset, keep_strategy=resolved_recipe.strategy is None)
        jobs = _create_jobs(manifest, plan, factory)
        run = _TrainingRun(manifest, directory, dataset, plan.split.validation_indices, progress)
        run.train_missing_networks(jobs, choose_workers(dataset, device, workers, ray, list(jobs.values())))
        return run.finish(target_device, resolved_recipe.seed)


def read_training_recipe(
    recipe: str | PathLike[str] | None, settings: Mapping[str, Any], network: object, saved: Manifest | None = None
) -> Recipe:
    """Return `recipe` with `settings` and `network` applied. The resumed zoo `saved` gives the default optimizer."""
    arguments = {**settings, "network": network if isinstance(network, str) else None}
    return read_recipe(recipe, arguments, {"optimizer": saved.training.optimizer} if saved and saved.training else {})


def _create_jobs(manifest: Manifest, plan: planning.ZooPlan, factory: str | NetworkFactory) -> dict[str, MemberJob]:
    """Return a job for each network of `manifest`, by name. The recipe's `hardening` applies to members alone."""
    standard = plan.training.replace(hardening=None)
    settings_by_name = {record.name: plan.training for record in manifest.members}
    if manifest.baseline_settings:
        settings_by_name[HARDENED] = standard.replace(
            hardening=HardeningSettings(threats=manifest.baseline_settings.threats),
            epochs=manifest.baseline_settings.epochs or standard.epochs,
        )
    custom_transforms = collect_custom_transforms(plan.transforms)
    training_indices = plan.split.training_indices
    return {
        record.name: MemberJob(
            record.name,
            restore_transform(record, custom_transforms, manifest.shape),
            factory,
            settings_by_name.get(record.name, standard),
            training_indices if record.part is None else plan.split.partitions[record.part],
            plan.noise_multiplier,
        )
        for record in manifest.networks
    }


class _TrainedMember(NamedTuple):
    member: Member
    validation_accuracy: float | None


class _TrainingRun:
    """The driver of one `train_zoo` call. It distributes the jobs, and is the only writer to the locked `directory`."""

    def __init__(
        self, manifest: Manifest, directory: Path | None, data: Data, validation_indices: Tensor, show_progress: bool
    ) -> None:
        self._manifest = manifest
        self._directory = directory
        self._data = data
        self._validation_indices = validation_indices
        self._show_progress = show_progress
        self._records = {record.name: record for record in manifest.networks}
        self._members: dict[str, Member] = {}
        self._progress_file = choose_progress_file(directory) if directory else storage.MANIFEST_FILE

    def train_missing_networks(self, jobs: dict[str, MemberJob], workers: Workers) -> None:
        """Load the networks of `jobs` that are saved and intact, and train and save the others on `workers`."""
        if self._directory is not None:
            self._load_saved_networks(self._directory, jobs)
        self._save_progress()
        pending_jobs = [job for job in jobs.values() if job.name not in self._members]
        pending_jobs.sort(key=lambda job: job.training.hardening is None)  # the longest first
        _, height, width = self._data.shape
        description = f"Training {len(pending_jobs)} networks at {height}x{width}"
        interval = _MANIFEST_INTERVAL_SECONDS if len(jobs) > _MAX_UNTHROTTLED_NETWORKS else 0
        saved_at = time.monotonic()
        with track_progress(description, len(pending_jobs), show=self._show_progress) as update_progress:
            groups = group_jobs(pending_jobs, self._data, workers)
            for _, results in workers.run(_run_jobs, groups, (self._data, self._validation_indices), update_progress):
                for result in results:
                    self._store(result, jobs[result.member.name].transform)
                if time.monotonic() >= saved_at + interval:
                    self._save_progress()
                    saved_at = time.monotonic()
        self._save_progress()

    def finish(self, device: torch.device, seed: int) -> Zoo:
        """Fit any missing detectors with `seed`, publish the manifest, and return the zoo on `device`."""
        zoo = assemble_zoo(self._manifest, self._members, [], self._directory, device)
        detectors = self._load_saved_detectors()
        if self._manifest.detection and not detectors:
            settings = self._manifest.detection
            images = detection.sample_detector_images(self._data[self._validation_indices], settings, seed)
            detectors = detection.fit_detectors(zoo.ensemble(), images, settings, seed, self._show_progress)
            self._manifest.data = extend_provenance(self._manifest.data, images, "detector")
            detection.record_detectors(self._directory, self._manifest, detectors)
        elif self._directory is not None:
            storage.write_manifest(self._directory, self._manifest)
        if self._directory is not None:
            (self._directory / storage.PENDING_MANIFEST_FILE).unlink(missing_ok=True)
        return replace(zoo, detectors=[detector.to(device) for detector in detectors])

    def _load_saved_networks(self, directory: Path, jobs: dict[str, MemberJob]) -> None:
        # A damaged private member is an error: training it again would spend more of the budget.
        repairable_errors = () if self._manifest.privacy else (storage.DamagedWeightsError,)
        for name, record in self._records.items():
            if record.sha256:
                with suppress(*repairable_errors):
                    job = jobs[name]
                    self._members[name] = load_member(directory, self._manifest, record, job.transform, job.network)

    def _load_saved_detectors(self) -> list[Detector]:
        if self._directory is not None:
            with suppress(storage.DamagedWeightsError):
                return detection.load_detectors(self._directory, self._manifest)
        return []

    def _store(self, result: _TrainedMember, transform: Transform) -> None:
        record = self._records[result.member.name]
        member = Member(transform, result.member.network, name=record.name).eval()
        self._members[record.name] = member
        record.validation_accuracy = result.validation_accuracy
        if self._directory is not None:
            record.sha256 = storage.write_weights(self._directory, record, member.network)
            if self._manifest.network.layout is not None:
                record.signature = compute_member_signature(member, self._manifest.shape)

    def _save_progress(self) -> None:
        if len(self._members) == len(self._records):
            self._manifest.pending_fingerprint = None
        if self._directory is not None:
            storage.write_manifest(self._directory, self._manifest, self._progress_file)


def _run_jobs(
    jobs: Sequence[MemberJob], shared: tuple[Data, Tensor], device: torch.device, update_progress: ProgressCallback
) -> list[_TrainedMember]:
    """Train and validate the members of `jobs` on a worker. `shared` is the data and its validation indices."""
    data, validation_indices = shared
    results = []
    for job, member in zip(jobs, train_members(jobs, data, device, update_progress), strict=True):
        # A partition is validated on no more images than it was trained on, to keep the cost in proportion.
        indices = validation_indices[: len(job.indices) if job.training.partitions else None]
        accuracy = _compute_accuracy(member, data, indices, job.training.seed) if len(indices) else None
        results.append(_TrainedMember(member.cpu(), accuracy))
    return results


def _compute_accuracy(member: Member, data: Data, indices: Tensor, seed: int) -> float:
    classifier = Ensemble([member], shape=data.shape)
    with seeds.seeded(seed, "validation", member.name):
        predictions = torch.cat([classifier.predict(images) for images in data.iterate_batches(512, indices)])
    return float((predictions == data.labels[indices]).double().mean())
