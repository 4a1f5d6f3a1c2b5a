"""The stages of one `wrap` run."""

import hashlib
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from athena.classifiers.adapters import ModelSource
from athena.classifiers.loading import build_classifier
from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.intervals import ProportionEstimate
from athena.core.threat import Threat
from athena.data import Data
from athena.data.provenance import DataProvenance, extend_provenance, remove_fitted_images
from athena.ensemble.certificates import certify_robustness
from athena.evaluation import EvaluationResult, evaluate
from athena.evaluation.plans import EFFORTS
from athena.output_defenses import measure_served_latency
from athena.transforms import Transform, needs_fitting
from athena.wrapping.defense import WrappedDefense, WrappedPatchCleanser
from athena.wrapping.frontier import FrontierSearch, build_frontier
from athena.wrapping.members import DEFAULT_MAX_MEMBERS, find_defense_within_latency, iterate_member_sets
from athena.wrapping.resuming import CalibrationResult, WrapOutput, load_calibration_result
from athena.wrapping.settings import WrapSettings
from athena.wrapping.splitting import load_images, split_images
from athena.wrapping.summary import Summary
from athena.wrapping.transform_sets import build_candidate_transforms, get_default_threat
from athena.zoo.wrapped import compute_signature

_FITTING_BATCH_SIZE = 64
_MAX_QUICK_ROBUST_ACCURACY = 0.1


class WrapPipeline:
    """One run of `wrap`. Construction times the model and loads the images, so that a mistake fails early.

    Args:
        source: The deployed model.
        settings: The options that determine the defense.
        calibration: The `calibration` argument of `wrap`.
        test: The `test` argument of `wrap`.
        progress: Whether to show progress on standard error.

    Raises:
        AthenaError: If the model or the images can't be used, or the model alone exceeds the latency limit.
    """

    def __init__(
        self, source: ModelSource, settings: WrapSettings, calibration: object, test: object, *, progress: bool
    ) -> None:
        self._source = source
        self._settings = settings
        self._progress = progress
        self._classifier = build_classifier(source)
        if self._classifier.reject_class is not None:
            raise AthenaError("A vote can't keep a model's reject_class. Omit it, and use detector= to reject images.")
        if self._classifier.shape:
            self._require_feasible_latency()
        calibration_data = load_images(self._classifier, calibration, "train")
        self._data = split_images(calibration_data, load_images(self._classifier, test, "test"), settings)
        self._require_feasible_latency()

    def run(
        self, reuse: WrappedDefense | str | PathLike[str] | None, effort: str | None, output_directory: Path | None
    ) -> WrappedDefense:
        """Build, save and measure the defense. `reuse`, `effort` and `output_directory` (`out`) are as for `wrap`."""
        if effort is not None and effort not in EFFORTS:
            raise build_unknown_name_error("effort", effort, EFFORTS)
        output = None if output_directory is None else WrapOutput(output_directory, self._compute_fingerprint())
        if output:
            output.require_writable()
            reuse = output.directory if output.has_saved_frontier() else reuse
        calibration = self._calibrate() if reuse is None else self._reuse_calibration(reuse)
        defense = self._build_defense(calibration)
        if self._data.test:
            if output:
                output.save(defense, is_final=False)
            defense.summary = self._summarize(defense, self._data.test, effort)
        if output:
            output.save(defense, is_final=True)
        return defense

    @cached_property
    def _latency_image(self) -> Tensor:
        """One smooth image [1,C,H,W], on which a codec or a denoiser takes as long as on a photo."""
        if self._classifier.shape is None:
            raise AthenaError(
                "max_latency needs the image shape. Pass shape=(channels, height, width), or some images."
            )
        channel_count, height, width = self._classifier.shape
        with seeds.seeded(0, "latency image"):
            return nn.functional.interpolate(torch.rand(1, channel_count, 16, 16), (height, width), mode="bilinear")

    @cached_property
    def _undefended_latency(self) -> float:
        return measure_served_latency(self._classifier, self._latency_image)

    def _require_feasible_latency(self) -> None:
        max_latency = self._settings.max_latency
        if max_latency is not None and self._undefended_latency > max_latency:
            raise AthenaError(
                f"No defense fits max_latency={max_latency:g}: the undefended model alone takes "
                f"{self._undefended_latency:.3g} seconds for one image."
            )

    def _get_threat(self, data: Data) -> Threat:
        return self._settings.threat or get_default_threat(data.shape)

    def _get_model_provenance(self) -> DataProvenance | None:
        """Return the record of the images that the model was trained on, if Athena trained it."""
        return getattr(self._source.model, "provenance", None)

    def _compute_fingerprint(self) -> str:
        """Return a hash of the model, the images and the settings, which a repeated command reproduces."""
        shape = self._classifier.shape
        description = (
            shape and [round(value, 2) for value in compute_signature(self._classifier.model, shape)],
            [data and data.compute_fingerprint() for data in vars(self._data).values()],
            [transform.spec for transform in self._settings.transforms or ()],
            vars(replace(self._settings, transforms=None)) | {"strategy": self._settings.strategy.name},
        )
        return hashlib.sha256(repr(description).encode()).hexdigest()

    def _calibrate(self) -> CalibrationResult:
        """Select the members, or fit the statistics of the given transformations, if there are images to do it on."""
        data = self._data.selection
        settings = self._settings
        provenance = self._get_model_provenance()
        if data is None:
            return CalibrationResult(None, provenance)
        if settings.transforms is not None:
            for transform in settings.transforms:
                with seeds.seeded(settings.seed, "wrap", transform.name):
                    transform.fit_batches(lambda: data.iterate_batches(_FITTING_BATCH_SIZE))
            if not any(map(needs_fitting, settings.transforms)):
                return CalibrationResult(None, provenance)
            return CalibrationResult(None, extend_provenance(provenance, data, "calibration"))
        search = FrontierSearch(
            model=self._classifier.model,
            model_latency=self._undefended_latency,
            threat=self._get_threat(data),
            strategy=settings.strategy,
            max_accuracy_loss=settings.max_accuracy_loss,
            max_members=max(DEFAULT_MAX_MEMBERS, settings.max_members or 0),
            seed=settings.seed,
        )
        with seeds.seeded(settings.seed, "wrap"):
            frontier = build_frontier(search, build_candidate_transforms(data.shape), data, progress=self._progress)
        return CalibrationResult(frontier, extend_provenance(provenance, data, "calibration"))

    def _reuse_calibration(self, reuse: WrappedDefense | str | PathLike[str]) -> CalibrationResult:
        """Return the frontier of `reuse`, and adopt the threat that it was selected against unless one is given."""
        if not self._settings.selects_members:
            raise AthenaError("reuse supplies the members, so it can't go with transforms or a patch threat.")
        calibration = load_calibration_result(reuse, self._classifier, self._settings.strategy)
        if calibration.frontier and self._settings.threat is None:
            self._settings = replace(self._settings, threat=Threat(**calibration.frontier.threat))
        if self._data.test and calibration.provenance:
            is_fitted = calibration.provenance.find_fitted_images(self._data.test)
            self._data = replace(self._data, test=remove_fitted_images(self._data.test, is_fitted))
        return calibration

    def _build_defense(self, calibration: CalibrationResult) -> WrappedDefense:
        """Return the best defense within the limits, with its detectors."""
        settings = self._settings
        defenses = (
            self._assemble_defense(transforms, calibration)
            for transforms in iterate_member_sets(settings, self._classifier, calibration.frontier)
        )
        if settings.max_latency is None:
            return next(defenses)
        return find_defense_within_latency(defenses, self._latency_image, settings.max_latency)

    def _assemble_defense(self, transforms: list[Transform], calibration: CalibrationResult) -> WrappedDefense:
        settings = self._settings
        defense_class = WrappedPatchCleanser if settings.uses_patch_masks else WrappedDefense
        defense = defense_class(transforms, settings.strategy, self._source, self._classifier)
        defense.frontier = calibration.frontier
        defense.provenance = calibration.provenance
        if settings.threat and settings.uses_patch_masks:  # certifying no image checks the assumptions
            certify_robustness(defense, self._latency_image[:0], settings.threat, progress=False)
        if settings.detection and self._data.detector:
            defense.add_detectors(self._data.detector, settings.detection, seed=settings.seed, progress=self._progress)
        return defense

    def _evaluate(self, model: nn.Module, data: Data, effort: str | None, title: str) -> EvaluationResult:
        """Evaluate `model` at `effort`, or by default until the result is either low or from the standard effort."""
        options: dict[str, Any] = {"seed": self._settings.seed, "progress": self._progress and title}
        result = evaluate(model, data, self._get_threat(data), effort=effort or "quick", **options)
        # The standard effort spends most of its time on the last few images, which can't make a low bound reassuring.
        if effort is None and result.worst_case.value > _MAX_QUICK_ROBUST_ACCURACY:
            return evaluate(model, data, result.threat, effort="standard", start=result, **options)
        return result

    def _summarize(self, defense: WrappedDefense, data: Data, effort: str | None) -> Summary:
        threat = self._get_threat(data)
        data = data.replace(notes=())  # the summary has its own
        undefended = self._evaluate(self._classifier, data, effort, "Attacking the undefended model")
        defended = None
        certified = None
        if self._settings.uses_patch_masks:
            certificate = certify_robustness(defense, data, threat, progress=self._progress)
            is_correct = certificate.labels == data.labels
            clean = ProportionEstimate.from_outcomes(is_correct)
            certified = ProportionEstimate.from_outcomes(is_correct & certificate.certified)
        else:
            defended = self._evaluate(defense, data, effort, "Attacking the wrapped model")
            clean = defended.clean
        return Summary(
            members=[member.name for member in defense.members],
            undefended=undefended,
            defended=defended,
            clean=clean,
            certified=certified,
            undefended_latency=self._undefended_latency,
            latency=measure_served_latency(defense, self._latency_image),
            max_accuracy_loss=self._settings.max_accuracy_loss,
            labels_are_predictions=data.labels_are_predictions,
        )
