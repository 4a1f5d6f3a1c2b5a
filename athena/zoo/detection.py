"""Fitting detectors at a stated false positive rate, and storing them."""

import math
import re
import secrets
from pathlib import Path
from typing import Literal

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.nn import functional

from athena.attacks.projected_gradient import StepSchedule, build_loss, run_pgd
from athena.classifiers.matching import find_fitted_images, load_unseen_data
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.files import format_validation_errors
from athena.core.geometry import expand_per_image
from athena.core.image_io import to_uint8
from athena.core.inputs import to_float
from athena.core.models import enable_gradients
from athena.core.progress import ProgressCallback, track_progress
from athena.core.threat import Threat
from athena.data import Data
from athena.data.provenance import extend_provenance, remove_fitted_images
from athena.ensemble import Ensemble
from athena.ensemble.detectors import Detector, DisagreementDetector, TrainedDetector
from athena.ensemble.ensemble import require_ensemble
from athena.networks import small_cnn
from athena.transforms import get
from athena.zoo import storage
from athena.zoo.manifest import DETECTOR, DetectorRecord, Manifest, build_member_record
from athena.zoo.recipe import DetectionSettings, TrainingSettings
from athena.zoo.training import train_network

_ATTACKED_VALUE_COUNT = 2**18
_MAX_TRAINING_IMAGES = 3000
_ATTACK_SCHEDULE = StepSchedule(5, first_step=0.5, last_step=0.5, momentum=0)
_DETECTOR_FILE_PATTERN = re.compile(rf"{DETECTOR}(-[0-9a-f]{{8}})?\.safetensors")


def add_detector(
    defense: Ensemble,
    held_out: object,
    *,
    kind: Literal["disagreement", "trained", "both"] = "both",
    false_alarms: float = 0.05,
    seed: int = 0,
    progress: bool = True,
) -> Ensemble:
    """Return `defense` with detectors, by which it predicts -1 for images that appear adversarial.

    Args:
        defense: The ensemble. It is not modified.
        held_out: Clean images, as `load_data` takes them. Those that `defense` was trained on are left out. A trained
            detector is trained on up to half of them, and calibrated on the others.
        kind: Whether to detect by the members' disagreement, by a trained network, or by both.
        false_alarms: The maximum expected false positive rate on new images from the distribution of `held_out`.
        seed: The seed of the detector's training.
        progress: Whether to show progress on standard error.

    Returns:
        An ensemble of the same networks. Its provenance includes `held_out`, which evaluations then leave out.

    Raises:
        AthenaError: If a setting is invalid, or `held_out` has too few images for `false_alarms`.
    """
    require_ensemble(defense)
    try:
        settings = DetectionSettings(kind=kind, false_alarms=false_alarms)
    except ValidationError as error:
        raise AthenaError(f"Invalid detector settings: {format_validation_errors(error)}.") from error
    data = load_unseen_data(defense, held_out)
    # The members agree more on their training images, which would make the threshold too low.
    data = remove_fitted_images(data, find_fitted_images(defense, data, training_only=True))
    detectors = fit_detectors(defense.variant(detectors=()), data, settings, seed, progress)
    return defense.variant(detectors=detectors, provenance=extend_provenance(defense.provenance, data, "detector"))


def require_detector_image_count(image_count: int, settings: DetectionSettings) -> None:
    """Raise `AthenaError` if `image_count` images are too few to calibrate the false positive rate of `settings`."""
    min_image_count = _compute_min_image_count(settings)
    if image_count < min_image_count:
        raise AthenaError(
            f"A detector with false_alarms={settings.false_alarms:g} needs {min_image_count} held-out images, "
            f"got {image_count}."
        )


def sample_detector_images(validation_data: Data, settings: DetectionSettings, seed: int) -> Data:
    """Return half of `validation_data`, or more if `settings` needs it. The rest remains for evaluations."""
    return validation_data.sample(max(_compute_min_image_count(settings), len(validation_data) // 2), seed=seed)


def fit_detectors(
    defense: Ensemble, data: Data, settings: DetectionSettings, seed: int, progress: bool
) -> list[Detector]:
    """Train and calibrate detectors. The caller records `data` in the defense's provenance.

    Args:
        defense: An ensemble without detectors.
        data: Clean images that no member was trained on.
        settings: The kind, and the false positive rate, which two detectors share equally.
        seed: The seed of the detector's training.
        progress: Whether to show progress on standard error.

    Returns:
        One or two detectors, on the device of `defense`.

    Raises:
        AthenaError: If `data` has too few images for the false positive rate.
    """
    require_detector_image_count(len(data), settings)
    detectors: list[Detector] = [] if settings.kind == "trained" else [DisagreementDetector()]
    with seeds.seeded(seed, "detector"):
        if settings.kind != "disagreement":
            shuffled_indices = torch.randperm(len(data))
            training_count = min(len(data) // 2, _MAX_TRAINING_IMAGES)
            with track_progress("Training the detector", 2, show=progress) as update_progress, enable_gradients():
                detectors.append(_train_detector(defense, data[shuffled_indices[:training_count]], update_progress))
            data = data[shuffled_indices[training_count:]]
        scores = torch.cat([_compute_scores(defense, detectors, images) for images in data.iterate_batches(256)], 1)
    # A new image exceeds the score of this rank with at most the stated probability (split conformal prediction).
    rank = math.ceil((len(data) + 1) * (1 - settings.false_alarms / len(detectors)) - 1e-9)
    for detector, detector_scores in zip(detectors, scores, strict=True):
        detector.threshold = float(detector_scores.kthvalue(min(rank, len(data))).values)
    return detectors


def record_detectors(directory: Path | None, manifest: Manifest, detectors: list[Detector]) -> None:
    """Put `detectors` into `manifest`, and save both in `directory` unless it is None.

    The weights of a previous detector stay in `directory` until the new manifest has replaced the one that names them.
    """
    manifest.detectors = [DetectorRecord(threshold=detector.threshold) for detector in detectors]
    current_files = {record.file for record in manifest.networks}
    for record, detector in zip(manifest.detectors, detectors, strict=True):
        if isinstance(detector, TrainedDetector) and directory is not None:
            record.network = build_member_record(get("clean", label=DETECTOR))
            if (directory / record.network.file).exists():
                record.network.file = f"{DETECTOR}-{secrets.token_hex(4)}.safetensors"
            record.network.sha256 = storage.write_weights(directory, record.network, detector.network)
            current_files.add(record.network.file)
    if directory is not None:
        storage.write_manifest(directory, manifest)
        for path in directory.iterdir():
            if _DETECTOR_FILE_PATTERN.fullmatch(path.name) and path.name not in current_files:
                path.unlink()


def load_detectors(directory: Path, manifest: Manifest) -> list[Detector]:
    """Return the detectors of `manifest` on the CPU.

    Raises:
        DamagedWeightsError: If a detector's file in `directory` is missing or damaged.
    """
    detectors: list[Detector] = []
    for record in manifest.detectors:
        if record.network is None:
            detectors.append(DisagreementDetector(record.threshold))
            continue
        with seeds.seeded(0, "placeholder weights"):
            network = small_cnn(manifest.shape, 2)
        storage.read_weights(directory, record.network, network)
        detectors.append(TrainedDetector(network, record.threshold).eval())
    return detectors


def _compute_min_image_count(settings: DetectionSettings) -> int:
    """Training takes half of the images, and each of two detectors gets half of the false positive rate."""
    return math.ceil({"disagreement": 1, "trained": 2, "both": 4}[settings.kind] / settings.false_alarms)


@torch.no_grad()
def _compute_scores(defense: Ensemble, detectors: list[Detector], images: Tensor) -> Tensor:
    """Return the scores [D,N] of `detectors` for `images`, on the CPU."""
    images = images.to(defense.weights.device)
    logits = defense.member_logits(images)
    return torch.stack([detector.compute_scores(images, logits, defense.weights).cpu() for detector in detectors])


def _compute_perturbations(defense: Ensemble, images: Tensor) -> Tensor:
    """Return an L-inf and an L2 perturbation [2N,C,H,W] for each of `images`, by BIM against all members."""
    predictions = defense.predict(images)

    def compute_losses(iterates: Tensor) -> Tensor:
        logits = defense.member_logits(iterates).permute(1, 2, 0)
        return functional.cross_entropy(
            logits, predictions[:, None].expand(-1, logits.shape[2]), reduction="none"
        ).mean(1)

    loss = build_loss(compute_losses)
    threats = [Threat("linf", 0.1), Threat("l2", 0.04 * images[0].numel() ** 0.5)]
    results = [
        run_pgd(loss, images, threat.build_feasible_set(images), _ATTACK_SCHEDULE, keep_best=False)
        for threat in threats
    ]
    perturbations = torch.cat([result.images - images for result in results])
    if not perturbations.any():
        raise AthenaError('A trained detector needs a defense with a gradient. Use kind="disagreement".')
    return perturbations


def _train_detector(defense: Ensemble, data: Data, update_progress: ProgressCallback) -> TrainedDetector:
    """Attack a few images of `data`, and train on all of them with those perturbations added at random scales."""
    device = defense.weights.device
    pixels = data.pixels.to(device)
    attacked_count = max(16, _ATTACKED_VALUE_COUNT // math.prod(data.shape))
    perturbations = _compute_perturbations(defense, to_float(pixels[:attacked_count]))
    update_progress(1, "attacked the defense")
    network = small_cnn(data.shape, 2).to(device)

    def compute_loss(indices: Tensor) -> Tensor:
        images = to_float(pixels[indices])
        scales = expand_per_image(8 ** seeds.draw_uniform(images, len(images), low=-1, high=0.3))
        perturbation_indices = seeds.draw_integers(images, len(perturbations), len(images))
        adversarial_images = (images + scales * perturbations[perturbation_indices]).clamp(0, 1)
        if pixels.dtype == torch.uint8:  # or the network would learn only to detect values between 8-bit levels
            adversarial_images = to_uint8(adversarial_images) / 255
        labels = torch.arange(2 * len(images), device=device) // len(images)
        return functional.cross_entropy(network(torch.cat([images, adversarial_images])), labels, label_smoothing=0.02)

    train_network(DETECTOR, network, compute_loss, len(data), TrainingSettings(batch_size=32), update_progress)
    return TrainedDetector(network).eval()
