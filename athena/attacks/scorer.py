"""The one scorer, and the input validation and batching that every public attack shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel, use_attack_settings
from athena.attacks.budgets import Budget
from athena.attacks.criterion import Criterion
from athena.classifiers import as_classifier
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.geometry import expand_per_image
from athena.core.hardware import compute_batch_size
from athena.core.inputs import as_images, as_labels, as_tensor, to_float
from athena.core.threat import FeasibleSet

SCORING_SAMPLE_COUNT = 20
"""The number of independent draws on which a randomized model is scored."""

Attack = Callable[[AttackedModel, FeasibleSet, Criterion], Tensor]
"""Proposes one image [N,C,H,W] for each clean image of the feasible set."""


@dataclass(frozen=True)
class AttackResult:
    """The outcome of an attack on N images, as the real model decided it.

    Attributes:
        adversarial: The attack's images [N,C,H,W], always within the budget.
        success: Whether `success_rate` is at least a half [N].
        distance: The distance [N] from the clean images, in the unit of the budget.
        predictions: The labels [N] of the first draw, with -1 for a rejection.
        success_rate: The fraction [N] of draws on which the attack succeeds: 0 or 1 for a deterministic model.
        correct: The fraction [N] of draws that count as correct.
        queries: The number of images sent to the model, probes included, before the result was scored.
        gradients: The number of images that were differentiated.
        notes: What a reader needs to know about the gradients that were used.
    """

    adversarial: Tensor
    success: Tensor
    distance: Tensor
    predictions: Tensor
    success_rate: Tensor
    correct: Tensor
    queries: int = 0
    gradients: int = 0
    notes: tuple[str, ...] = ()

    @property
    def accuracy(self) -> float:
        """The accuracy, or expected accuracy, under this one attack: an upper bound on robust accuracy."""
        return float(self.correct.cpu().double().mean())


@dataclass
class AttackScorer:
    """Scores one image for each of `clean` [N,C,H,W] on the real model, with draws that no attacker has seen."""

    model: AttackedModel
    clean: Tensor
    labels: Tensor
    seed: int

    def predict(self, images: Tensor, stream: str, sample_count: int = SCORING_SAMPLE_COUNT) -> Tensor:
        """Return the labels [S,N] of `images` over the draws of the random stream named `stream`."""
        with seeds.seeded(self.seed, "scorer", stream):
            batches = images.split(compute_batch_size("attack", images))
            predictions = [
                self.model.predict_samples(to_float(batch.to(self.model.device)), sample_count) for batch in batches
            ]
        return torch.cat(predictions, 1).to(self.labels.device)

    def is_correct(self, images: Tensor, predictions: Tensor) -> Tensor:
        """Return whether each of `predictions` [S,N] for `images` counts as correct.

        With a detector, a perturbed image is correct only where its clean image is, and then also if it is rejected
        (Tramer 2022). Otherwise a detector that rejected everything would be perfectly robust.
        """
        criterion = self.model.build_criterion(self.labels)
        can_reject = bool(self.model.detectors) or criterion.reject_class is not None or bool((predictions < 0).any())
        if criterion.can_abstain or not can_reject:
            return predictions == self.labels
        is_handled = ((predictions == self.labels) | (predictions < 0)) & self.is_clean_correct[: len(predictions)]
        return torch.where(self.is_perturbed(images), is_handled, predictions == self.labels)

    def is_perturbed(self, images: Tensor) -> Tensor:
        """Return whether each of `images` differs from its clean image, as [N] booleans."""
        batch_size = compute_batch_size("attack", images)
        pairs = zip(images.split(batch_size), self.clean.split(batch_size), strict=True)
        return torch.cat([(to_float(batch) != to_float(clean)).flatten(1).any(1) for batch, clean in pairs])

    @cached_property
    def is_clean_correct(self) -> Tensor:
        """Whether each draw [S,N] on the clean images is correct."""
        return self.predict(self.clean, "clean") == self.labels


def judge(
    model: nn.Module,
    images: object,
    labels: object,
    adversarial: object,
    threat: Budget,
    *,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Score adversarial images from any source on the real model.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        adversarial: One image for each clean image. Those beyond the budget are projected into it first.
        threat: The budget.
        target: One class, or one for each image, that counts as a success. By default any wrong class does.
        seed: The seed of the draws of a randomized model.

    Returns:
        The outcome for each image.

    Raises:
        AthenaError: If the shapes differ, or an argument is invalid.
    """
    candidates = to_float(as_tensor(adversarial, "adversarial images"))
    return run_attack(model, images, labels, threat, lambda *_: candidates, target=target, seed=seed, is_batched=False)


def clip_perturbation(candidates: Tensor, feasible_set: FeasibleSet) -> Tensor:
    """Return the feasible `candidates` [N,C,H,W] unchanged, and the others projected onto `feasible_set`."""
    clean = feasible_set.clean
    if candidates.shape != clean.shape:
        raise AthenaError(f"The attack gave images of shape {tuple(candidates.shape)}, expected {tuple(clean.shape)}.")
    candidates = candidates.detach().to(clean)
    is_feasible = feasible_set.is_feasible(candidates)
    if is_feasible.all():
        return candidates
    projected = feasible_set.project(torch.where(candidates.isfinite(), candidates, clean))
    projected = torch.where(expand_per_image(feasible_set.is_feasible(projected)), projected, clean)
    return torch.where(expand_per_image(is_feasible), candidates, projected)


def as_targets(target: object, image_count: int, class_count: int) -> Tensor | None:
    """Return `target`, one class or one for each image, as labels [N]. None stays None."""
    if target is None:
        return None
    targets = as_labels(target, class_count=class_count)
    return as_labels(targets.expand(image_count) if len(targets) == 1 else targets, image_count=image_count).to(
        "cpu", copy=True
    )


def run_attack(
    model: nn.Module,
    images: object,
    labels: object,
    budget: Budget,
    attack: Attack,
    *,
    target: object = None,
    seed: int = 0,
    is_batched: bool = True,
    is_black_box: bool = False,
) -> AttackResult:
    """Validate the input, run `attack`, and score its images.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images, in any form that `as_images` takes.
        labels: Their labels.
        budget: The limit on perturbations.
        attack: The function that proposes images.
        target: One class, or one for each image, for a targeted attack.
        seed: The seed of the attack and of the scorer.
        is_batched: Whether `attack` may get the images a batch at a time, which bounds its memory.
        is_black_box: Whether queries are scarce, so that the model is probed with only two.

    Returns:
        The outcome for each image, on the device of `images`.

    Raises:
        AthenaError: If an argument is invalid.
    """
    if not isinstance(budget, Budget):
        raise AthenaError(f"threat must be an athena.Threat, such as Threat('linf', 8/255), got {budget!r}.")
    with use_attack_settings():
        label_tensor = as_labels(labels)
        raw_images = as_images(images, shape=as_classifier(model).shape, image_count=len(label_tensor)).detach()
        attacked_model = AttackedModel(model, raw_images, probe_thoroughly=not is_black_box)
        clean = raw_images.to(attacked_model.device, copy=True)
        criterion = attacked_model.build_criterion(
            as_labels(label_tensor, image_count=len(clean), class_count=attacked_model.class_count).clone(),
            as_targets(target, len(clean), attacked_model.class_count),
        )
        feasible_set = budget.build_feasible_set(clean)
        batch_size = compute_batch_size("attack", clean) if is_batched else max(1, len(clean))
        adversarial = clean.clone()
        with seeds.seeded(seed, "attacker"):
            for start in range(0, len(clean), batch_size):
                batch = slice(start, start + batch_size)
                candidates = attack(attacked_model, feasible_set[batch], criterion[batch])
                adversarial[batch] = clip_perturbation(candidates, feasible_set[batch])
        query_count = attacked_model.query_counter.spent
        scorer = AttackScorer(attacked_model, clean, criterion.labels, seed)
        predictions = scorer.predict(adversarial, "attack")
        success_rate = criterion.is_adversarial(predictions).float().mean(0).to(raw_images.device)
        return AttackResult(
            adversarial=adversarial.to(raw_images.device),
            success=success_rate >= 0.5,
            distance=budget.compute_distance(adversarial, clean).to(raw_images.device),
            predictions=predictions[0].to(raw_images.device),
            success_rate=success_rate,
            correct=scorer.is_correct(adversarial, predictions).float().mean(0).to(raw_images.device),
            queries=query_count,
            gradients=attacked_model.gradient_count,
            notes=tuple(attacked_model.notes),
        )


def count_copies_per_call(images: Tensor) -> int:
    """Return how many variants of `images` to query at once. For a few images, a call costs more than they do."""
    return max(1, compute_batch_size("attack", images) // 4 // max(1, len(images)))
