"""The prediction path of a deployed classifier, shared by the server, `Guarded` and latency measurements."""

import statistics
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from athena.classifiers import Classifier
from athena.core.models import promote_predicted_classes
from athena.ensemble import compile_model

_LATENCY_WARMUP_COUNT = 2
_LATENCY_REPEAT_COUNT = 5


@dataclass(frozen=True)
class Predictions:
    """A classifier's results for a batch, on the CPU.

    Attributes:
        labels: [N] labels, with -1 for a rejection.
        probabilities: [N,K] float64 probabilities whose argmax is the label, with zeros for a rejected image; or None.
        agreement: [N] weighted fractions of the members that predict the ensemble's class; or None.
    """

    labels: Tensor
    probabilities: Tensor | None = None
    agreement: Tensor | None = None


@torch.no_grad()
def predict_labels(classifier: Classifier, images: object, *, early_stop: bool = False) -> Predictions:
    """Classify images without computing probabilities.

    Args:
        classifier: Any classifier.
        images: A batch [N,C,H,W] in [0,1].
        early_stop: Whether an ensemble may skip members that can't change the vote. The duration of the call then
            reveals how close the vote was.

    Returns:
        The labels, and the agreement if all members of an ensemble were run.
    """
    if early_stop or not hasattr(classifier, "predict_with_agreement"):
        return Predictions(classifier.predict(images).cpu())
    labels, agreement = classifier.predict_with_agreement(images)
    return Predictions(labels.cpu(), agreement=agreement.cpu())


@torch.no_grad()
def predict_probabilities(classifier: Classifier, images: object) -> Predictions:
    """Return the labels and probabilities of `classifier` for `images` [N,C,H,W], from one pass where it offers one."""
    agreement = None
    if hasattr(classifier, "predict_with_details"):
        details = classifier.predict_with_details(images)
        labels = details.labels
        scores = details.scores
        agreement = details.agreement.cpu()
    elif hasattr(classifier, "predict_with_scores") and not _overrides_predict(classifier):
        labels, scores = classifier.predict_with_scores(images)
    else:
        labels = classifier.predict(images)
        scores = promote_predicted_classes(classifier(images).to(labels.device), labels.clamp_min(0))
    labels = labels.cpu()
    return Predictions(labels, scores.cpu().double().softmax(1) * (labels >= 0)[:, None], agreement)


def measure_served_latency(model: nn.Module, image: Tensor) -> float:
    """Measure the time that the server's default prediction path takes, without HTTP and image decoding.

    Args:
        model: Any classifier. It is compiled, which takes seconds, and an ensemble runs all its members and detectors.
        image: One image [1,C,H,W] in [0,1].

    Returns:
        The median duration in seconds, after warm-up.
    """
    classifier = compile_model(model, image)
    durations = []
    for _ in range(_LATENCY_WARMUP_COUNT + _LATENCY_REPEAT_COUNT):
        start_time = time.perf_counter()
        predict_labels(classifier, image)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[_LATENCY_WARMUP_COUNT:])


def _overrides_predict(classifier: Classifier) -> bool:
    """Return whether a subclass defines `predict` but inherits `predict_with_scores`, which would then bypass it."""
    for cls in type(classifier).__mro__:
        if "predict_with_scores" in vars(cls):
            return False
        if "predict" in vars(cls):
            return True
    return False
