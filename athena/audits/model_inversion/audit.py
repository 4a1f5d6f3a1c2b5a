"""The model inversion audit: reconstructing an image of each class (Fredrikson et al. 2015)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.jitter import Jitter
from athena.attacks.projected_gradient import StepSchedule, build_loss, run_pgd
from athena.audits.datasets import load_labeled_images
from athena.audits.findings import Audit, Gallery, Table
from athena.audits.model_extraction.oracle import Oracle
from athena.audits.model_extraction.substitute import train_substitute
from athena.audits.random_patterns import generate_patterns
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.hardware import compute_batch_size
from athena.core.threat import Threat
from athena.output_defenses import Guarded

_RESTART_COUNT = 4
_MAX_CLASS_COUNT = 20
_MAX_IMAGES_PER_CLASS = 1000
_START_VALUE = 0.3
_JITTER = Jitter(translation=0.04, noise=0.15)
_TITLES = {"directly": "white-box", "through a copy": "black-box"}


def inversion(model: Any, data: object, *, queries: int = 3000, steps: int = 100, seed: int = 0) -> Audit:
    """Find the image that maximizes each class's probability, and correlate it with the class's real mean image.

    The white-box attack uses the model's gradient. The black-box attack uses that of a substitute, which is trained on
    the model's responses to random patterns. Correlations are taken after subtracting the mean over the classes.

    Args:
        model: Any image classifier. One without a gradient, or a `Guarded`, gets only the black-box attack.
        data: Labeled images, used only for comparison. The first 20 classes are reconstructed.
        queries: The number of queries for the substitute.
        steps: The number of gradient steps.
        seed: The seed of the queries and the attacks.

    Returns:
        An audit whose figure "likeness" has the mean correlation: "directly" for the white-box attack, and
        "through a copy" for the black-box one.

    Raises:
        AthenaError: If `data` has fewer than two classes, or an argument is out of range.
    """
    require_counts(steps=steps)
    images = load_labeled_images(model, data, "train")
    labels = images.labels.unique()[:_MAX_CLASS_COUNT]
    if len(labels) < 2:
        raise AthenaError(f"data must have images of at least two classes, got {len(labels)}.")
    class_means = torch.stack(
        [images[(images.labels == label).nonzero()[:_MAX_IMAGES_PER_CLASS, 0]].images.mean(0) for label in labels]
    )
    with seeds.seeded(seed, "inversion"):
        attacked_models = {}
        if isinstance(model, nn.Module) and not isinstance(model, Guarded):
            attacked_models["directly"] = AttackedModel(model, class_means)
        substitute = train_substitute(Oracle(model), generate_patterns(images.shape, queries), queries)
        attacked_models["through a copy"] = AttackedModel(substitute, class_means)
        start = torch.full_like(class_means, _START_VALUE)
        reconstructions = {
            name: _reconstruct_classes(attacked_model, start, labels, steps)
            for name, attacked_model in attacked_models.items()
            if attacked_model.surrogates
        }
    return _build_audit(reconstructions, class_means, [images.classes[label] for label in labels.tolist()])


def _reconstruct_classes(attacked_model: AttackedModel, start: Tensor, labels: Tensor, step_count: int) -> Tensor:
    """Return an image [N,C,H,W] for each of `labels`, optimized from `start`.

    Random jitter and the mean over restarts keep the result from being adversarial noise.
    """
    threat = Threat("l2", 0.25 * math.sqrt(start[0].numel()))
    schedule = StepSchedule(step_count, first_step=0.2, last_step=0.02, momentum=0.8)

    def reconstruct_batch(start_batch: Tensor, targets: Tensor) -> Tensor:
        def compute_log_odds(images: Tensor) -> Tensor:
            scores = attacked_model.surrogate.compute_logits(_JITTER(images)).log_softmax(2).logsumexp(0)
            return -Criterion(targets).compute_margin(scores, soft=True)

        feasible_set = threat.build_feasible_set(start_batch)
        return run_pgd(build_loss(compute_log_odds), start_batch, feasible_set, schedule, keep_best=False).images.cpu()

    starts = start.repeat(_RESTART_COUNT, 1, 1, 1).to(attacked_model.device)
    all_targets = labels.repeat(_RESTART_COUNT).to(attacked_model.device)
    batch_size = compute_batch_size("network", starts)
    batches = map(reconstruct_batch, starts.split(batch_size), all_targets.split(batch_size))
    return torch.cat(list(batches)).unflatten(0, (_RESTART_COUNT, -1)).mean(0)


def _compute_correlations(images: Tensor, class_means: Tensor) -> list[float]:
    """Return the correlation of each of `images` with its entry of `class_means`, both centered over the classes."""
    centered = torch.cat([(batch - batch.mean(0)).flatten(1) for batch in (images, class_means)])
    return centered.corrcoef().diagonal(len(images)).nan_to_num().tolist()


def _normalize_contrast(images: Tensor) -> Tensor:
    shifted = images - images.amin((1, 2, 3), keepdim=True)
    return shifted / shifted.amax((1, 2, 3), keepdim=True).clamp_min(1e-9)


def _build_audit(reconstructions: dict[str, Tensor], class_means: Tensor, class_names: list[str]) -> Audit:
    correlations = {name: _compute_correlations(images, class_means) for name, images in reconstructions.items()}
    mean_correlations = {name: sum(values) / len(values) for name, values in correlations.items()}
    rows = [
        [class_name, *(f"{values[index]:.2f}" for values in correlations.values())]
        for index, class_name in enumerate(class_names)
    ]
    note = (
        "Inversion reveals what a class looks like, which violates privacy where a class is one person or one secret."
    )
    table = Table("Correlation with the mean image", ["class", *map(_TITLES.__getitem__, correlations)], rows, note)
    galleries = [Gallery.from_images("The mean image of each class", class_means, class_names)]
    for name, images in reconstructions.items():
        galleries.append(
            Gallery.from_images(f"Reconstructed, {_TITLES[name]}", _normalize_contrast(images), class_names)
        )
    summary = " and ".join(f"{value:.2f} ({_TITLES[name]})" for name, value in mean_correlations.items())
    headline = f"The reconstructions have a correlation of {summary} with the classes' mean images."
    return Audit("inversion", headline, {"likeness": mean_correlations}, [table], (), galleries)
