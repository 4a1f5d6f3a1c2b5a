"""What all stages of one evaluation share, and which never changes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.scorer import SCORING_SAMPLE_COUNT, AttackScorer, as_targets
from athena.classifiers.matching import load_evaluation_data
from athena.core.errors import AthenaError
from athena.core.geometry import expand_per_image
from athena.core.hardware import compute_batch_size
from athena.core.inputs import as_tensor, to_float
from athena.core.intervals import ProportionEstimate
from athena.core.progress import ProgressCallback, ignore_progress
from athena.core.threat import FeasibleSet, Threat
from athena.data import Data
from athena.evaluation.state_store import EvaluationStateStore


class ImageBatch(NamedTuple):
    """Some of an evaluation's images: their `indices` [n] on the CPU, and their constraint and goal on the device."""

    indices: Tensor
    feasible_set: FeasibleSet
    criterion: Criterion


@dataclass(frozen=True)
class EvaluationContext:
    """The model, the images and the threat of one evaluation.

    Attributes:
        model: The attacked model.
        data: The N labeled images.
        threat: The budget.
        seed: The seed of every attack and of the scorer.
        scorer: Scores images on the real model.
        targets: The class [N] that each attack must reach, or None for any wrong class.
        mask: True [N,1,H,W] or [N,C,H,W] where a value may change, or None for everywhere.
        radii: A budget [N] for each image in place of `threat.eps`, or None.
        noise_sample_count: The number of noise samples that each gradient of a randomized model averages.
        state_store: Where progress is kept, so that an interrupted evaluation resumes.
        update_progress: Is told of completed work, in gradient steps for each image.
    """

    model: AttackedModel
    data: Data
    threat: Threat
    seed: int
    scorer: AttackScorer
    targets: Tensor | None = None
    mask: Tensor | None = None
    radii: Tensor | None = None
    noise_sample_count: int = 1
    state_store: EvaluationStateStore = EvaluationStateStore(None)  # noqa: RUF009
    update_progress: ProgressCallback = ignore_progress

    @property
    def tolerance(self) -> float:
        """The change of accuracy that is ordinary late in an evaluation: two images, or the luck of a draw."""
        return max(0.03 if self.model.is_randomized else 0.01, 2.5 / len(self.data))

    def build_batch(self, indices: Tensor) -> ImageBatch:
        """Return the images at `indices` [n] on the model's device."""
        device = self.model.device
        clean = to_float(self.data.pixels[indices].to(device))
        feasible_set = self.threat.build_feasible_set(
            clean, None if self.mask is None else self.mask[indices].to(device)
        )
        if self.radii is not None:
            feasible_set = replace(feasible_set, radius=expand_per_image(self.radii[indices].to(device)))
        targets = None if self.targets is None else self.targets[indices]
        return ImageBatch(indices, feasible_set, self.model.build_criterion(self.data.labels[indices], targets))

    def iterate_batches(self, indices: Tensor | None = None, copy_count: int = 1) -> Iterator[ImageBatch]:
        """Yield the images at `indices`, or all, in batches that leave room for `copy_count` copies of each."""
        indices = torch.arange(len(self.data)) if indices is None else indices
        if len(indices):
            batch_size = max(1, compute_batch_size("attack", self.model.sample) // copy_count)
            yield from map(self.build_batch, indices.chunk(-(-len(indices) // batch_size)))

    def score(self, images: Tensor, stream: str, sample_count: int = SCORING_SAMPLE_COUNT) -> Tensor:
        """Return whether each draw [S,N] on `images` counts as correct, in the random stream named `stream`.

        Under a targeted attack, an image is correct if its clean image is and the target is not reached.
        """
        predictions = self.scorer.predict(images, stream, sample_count)
        if self.targets is None:
            return self.scorer.is_correct(images, predictions)
        is_reached = (predictions == self.targets) & (self.targets != self.data.labels)
        return self.scorer.is_clean_correct[: len(predictions)] & ~is_reached

    def estimate_accuracy(self, images: Tensor, stream: str) -> ProportionEstimate:
        """Return the accuracy on `images` [N,C,H,W], with its interval."""
        return ProportionEstimate.from_outcomes(self.score(images, stream).float().mean(0))


def build_context(
    model: nn.Module, data: object, threat: Threat, seed: int, *, target: object = None, mask: object = None
) -> EvaluationContext:
    """Validate the arguments of `evaluate`, load the images and probe the model.

    Raises:
        AthenaError: If an argument is invalid.
    """
    if not isinstance(threat, Threat):
        raise AthenaError(f"threat must be an athena.Threat, such as Threat('linf', 8/255), got {threat!r}.")
    model = getattr(model, "unguarded_model", model)
    dataset = load_evaluation_data(model, data)
    attacked_model = AttackedModel(model, dataset.sample(8).images)
    return EvaluationContext(
        attacked_model,
        dataset,
        threat,
        seed,
        AttackScorer(attacked_model, dataset.pixels, dataset.labels, seed),
        targets=as_targets(target, len(dataset), attacked_model.class_count),
        mask=None if mask is None else _as_mask(mask, dataset),
    )


def open_state_store(
    context: EvaluationContext, directory: Path, undefended: nn.Module | None, *settings: object
) -> EvaluationContext:
    """Return `context` with its state in `directory`, under a hash of the models, the problem and `settings`."""
    store = EvaluationStateStore(directory).narrow_to_model(context.model)
    if undefended is not None:
        store = store.narrow_to_model(AttackedModel(undefended, context.model.sample, probe_thoroughly=False))
    problem = (context.data.compute_fingerprint(), context.threat, context.targets, context.mask, context.seed)
    return replace(context, state_store=store.narrow(*problem, *settings))


def _as_mask(mask: object, data: Data) -> Tensor:
    values = as_tensor(mask, "mask").detach().cpu()
    channel_count, height, width = data.shape
    if values.ndim == 3 and len(values) == len(data) and len(values) != channel_count:
        values = values[:, None]
    elif values.ndim == 3 and len(values) == len(data) > 1:
        raise AthenaError(
            f"A mask of shape {tuple(values.shape)} could be one for each image or for each channel. "
            f"Give it the shape {(len(data), 1, height, width)} or {(1, channel_count, height, width)}."
        )
    shape = (*[1] * (4 - values.ndim), *values.shape)
    if (
        len(shape) != 4
        or shape[2:] != (height, width)
        or shape[0] not in (1, len(data))
        or shape[1] not in (1, channel_count)
    ):
        raise AthenaError(
            f"mask must have the shape {(height, width)}, {data.shape} or {(len(data), 1, height, width)}, "
            f"got {tuple(values.shape)}."
        )
    if not ((values == 0) | (values == 1)).all() or not values.any():
        raise AthenaError(
            "mask must hold only 0 and 1, with 1 where the attacker may change the image, and not be empty."
        )
    return values.bool().view(shape).expand(len(data), -1, -1, -1)
