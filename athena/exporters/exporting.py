"""`export_model`: the whole defense as one checked file."""

import copy
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from athena.classifiers import SingleModelClassifier, as_classifier
from athena.core import seeds
from athena.core.errors import AthenaError, format_list
from athena.core.hardware import use_precision
from athena.core.models import promote_predicted_classes, use_eval_mode
from athena.core.outputs import require_new_file, write_new_file
from athena.ensemble import Ensemble, SingleMemberEnsemble, onnx_runtime
from athena.ensemble.compiling import get_sample_images, is_plain
from athena.exporters.formats import SERIALIZER_BY_SUFFIX, SerializedModel

_Serializer = Callable[[nn.Module, Tensor, list[str] | None], SerializedModel]

_MAX_SAMPLE_PIXELS = 2**19
_SCORE_TOLERANCE = 1e-3
# Round-off moves a few images across a discontinuity, such as a quantization level or the detector's threshold.
_MAX_MISMATCH_FRACTION = 0.05


def export_model(model: nn.Module, path: str | PathLike[str], sample_images: object = None) -> Path:
    """Write `model`, with its transformations, strategy and detectors, to one file that runs without Athena.

    The input "images" is float32 [N,C,H,W] in [0,1], for any N. The outputs are "labels", int64 [N] with -1 for a
    rejection, and "scores", float32 log-scores [N,K]. The file is written only if it reproduces both on the sample.

    Args:
        model: An ensemble or a single model. It is not modified.
        path: A new file that ends in ".onnx", or in ".pt2" for `torch.export.load`.
        sample_images: Images to check on, which also give the input shape. The default is noise of `model.shape`.
            They are not stored.

    Returns:
        The path of the file.

    Raises:
        AthenaError: If `path` exists or has another suffix, if `model` has prediction methods of its own, or if a part
            can't be exported exactly. The message names each such member.
    """
    output_path = Path(path).expanduser()
    serialize = SERIALIZER_BY_SUFFIX.get(output_path.suffix.lower())
    if serialize is None:
        raise AthenaError(f"path must end in {' or '.join(SERIALIZER_BY_SUFFIX)}, got {str(path)!r}.")
    if output_path.suffix.lower() == ".onnx":
        onnx_runtime.require_runtime()
    require_new_file(output_path)
    with torch.inference_mode(False), torch.no_grad(), seeds.seeded(0, "export"):
        defense = _build_defense(model)
        images = get_sample_images(defense.ensemble, sample_images)
        images = images[: max(2, _MAX_SAMPLE_PIXELS // images.shape[2:].numel())]
        with use_eval_mode(defense), use_precision(images.device, use_bfloat16=False):
            defense.ensemble.member_logits(images[:2])  # raises the model's own errors, which are not export errors
            for member in defense.ensemble.members:
                member(images[:2])  # a first call probes the network, which can't be traced
            try:
                content = _serialize_checked(defense, images, serialize)
            except Exception as error:  # the exporters and runtimes share no narrower base class
                raise _build_export_error(defense, images, serialize, error) from error
    write_new_file(output_path, content)
    return output_path


class _Defense(nn.Module):
    """The decision of `ensemble` with no input validation and no data-dependent control flow.

    Args:
        ensemble: A plain ensemble on the CPU.
        reject_class: The class that is labeled -1, if there is one.
    """

    def __init__(self, ensemble: Ensemble, reject_class: int | None = None) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.reject_class = reject_class

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return labels [N] and log-scores [N,K] for `images` [N,C,H,W]."""
        ensemble = self.ensemble
        logits = ensemble.compute_member_logits(images).clamp(-1e30, 1e30)
        strategy = ensemble.get_strategy()
        labels = strategy.decide(logits, ensemble.weights)
        scores = promote_predicted_classes(strategy.soften(logits, ensemble.weights), labels).log_softmax(1)
        if self.reject_class is not None:
            labels = labels.where(labels != self.reject_class, -1)
        for detector in ensemble.detectors:
            labels = labels.where(detector.compute_scores(images, logits, ensemble.weights) <= detector.threshold, -1)
        return labels, scores

    def select_members(self, indices: list[int]) -> "_Defense":
        """Return the mean logit of the members at `indices`, with no detector."""
        weights = [1.0] * len(indices)
        return _Defense(self.ensemble.variant(members=indices, weights=weights, strategy="mean_logit", detectors=()))


def _build_defense(model: nn.Module) -> _Defense:
    classifier = cast(nn.Module, as_classifier(model))
    reject_class = None
    if is_plain(classifier, Ensemble):
        ensemble = cast(Ensemble, classifier).variant()
    elif is_plain(classifier, SingleModelClassifier):
        single_model = cast(SingleModelClassifier, classifier)
        ensemble = SingleMemberEnsemble(single_model.model, shape=single_model.shape, classes=single_model.classes)
        ensemble.members[0].name = "the model"
        reject_class = single_model.reject_class
    else:
        raise AthenaError(
            f"{type(model).__name__} has prediction methods or hooks of its own, which can't be exported. "
            "Export the ensemble or model inside it, or serve it with `athena serve`."
        )
    return _Defense(ensemble if ensemble.weights.is_cpu else copy.deepcopy(ensemble).cpu(), reject_class)


def _serialize_checked(defense: _Defense, images: Tensor, serialize: _Serializer) -> bytes:
    """Return the file's bytes. Raise `ValueError` if its outputs for `images` differ from those of `defense`."""
    with seeds.detect_random_draws() as draws:
        expected_labels, expected_scores = defense(images)
    serialized = serialize(defense, images[:2], defense.ensemble.classes)
    # Two batch sizes, other than the traced one, show that the size is free.
    labels, scores = map(torch.cat, zip(serialized.run(images[:1]), serialized.run(images[1:]), strict=True))
    if draws.has_drawn:
        _check_randomized(defense, images, serialize, serialized)
        return serialized.content
    tolerance = _SCORE_TOLERANCE * (1 + expected_scores.abs())
    is_mismatch = (labels != expected_labels) | ~((scores - expected_scores).abs() <= tolerance).all(1)
    if is_mismatch.float().mean() > _MAX_MISMATCH_FRACTION:
        raise ValueError(f"its outputs differ on {int(is_mismatch.sum())} of {len(images)} images")
    return serialized.content


def _check_randomized(defense: _Defense, images: Tensor, serialize: _Serializer, serialized: SerializedModel) -> None:
    """Check that the deterministic members match, and that the file resamples its noise as `defense` does."""
    members = defense.ensemble.members
    indices = []
    for index, member in enumerate(members):
        with seeds.detect_random_draws() as draws:
            member(images[:2])
        if not draws.has_drawn:
            indices.append(index)
    if indices:
        _serialize_checked(defense.select_members(indices), images, serialize)
    scores = serialized.run(images)[1]
    if not scores.isfinite().all():
        raise ValueError("its scores are not finite")
    if scores.equal(serialized.run(images)[1]) and not defense(images)[1].equal(defense(images)[1]):
        raise ValueError("its random numbers are constants in the file")


def _build_export_error(defense: _Defense, images: Tensor, serialize: _Serializer, error: Exception) -> AthenaError:
    """Return the error for a failed export, after exporting each member alone to find those at fault."""
    failures = []
    for index, member in enumerate(defense.ensemble.members):
        try:
            _serialize_checked(defense.select_members([index]), images, serialize)
        except Exception as member_error:
            failures.append(f"{member.name} ({_summarize_error(member_error)})")
    if not failures:
        return AthenaError(
            f"The strategy {defense.ensemble.strategy!r} or a detector can't be exported exactly: "
            f"{_summarize_error(error)}. Use another, or serve the defense with `athena serve`."
        )
    return AthenaError(
        f"Can't export exactly: {format_list(failures)}. Leave such members out with `members=`, try the other format, "
        "or serve the model with `athena serve`."
    )


def _summarize_error(error: BaseException) -> str:
    """Return the first line of the root cause of `error`."""
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
