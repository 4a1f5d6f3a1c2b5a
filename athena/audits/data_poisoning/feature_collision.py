"""Clean-label poisoning by feature collision (Shafahi et al. 2018)."""

from dataclasses import dataclass

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from athena.attacks.criterion import mask_class_scores
from athena.attacks.projected_gradient import StepSchedule, build_loss, run_pgd
from athena.audits.data_poisoning.features import compute_dataset_features, compute_features
from athena.core import seeds
from athena.core.hardware import compute_batch_size
from athena.core.threat import Threat
from athena.data import Data
from athena.ensemble import Ensemble

POISONS_PER_TARGET = 5
_FINE_TUNING_IMAGE_COUNT = 500
_SCHEDULE = StepSchedule(60, first_step=0.3, last_step=0.01)


@dataclass(frozen=True)
class CollisionResult:
    """The result of a feature collision attack.

    Attributes:
        success_rate: The fraction of targets that got the attacker's class, or None if there was no target.
        example: [3,C,H,W]: a target, a base image and its poison. It is empty if there was no target.
    """

    success_rate: float | None
    example: Tensor


def run_feature_collision(
    ensemble: Ensemble, train: Data, test: Data, threat: Threat, target_count: int
) -> CollisionResult:
    """Attack a victim who refits every member's last layer on 500 images and the poisons.

    A poison keeps the correct label of its base image, but has the target's features in all members.

    Args:
        ensemble: The pretrained feature extractors.
        train: The source of the fine-tuning images, among which are the base images.
        test: The source of the targets. Only correctly classified images are used.
        threat: The allowed distance between a poison and its base image.
        target_count: The maximum number of targets.
    """
    fine_tuning_data = train.sample(_FINE_TUNING_IMAGE_COUNT, seed=seeds.draw_seed())
    clean_features = [compute_dataset_features(member, fine_tuning_data) for member in ensemble.members]

    def compute_refitted_logits(poisons: Data, queries: Data) -> Tensor:
        logits = torch.full((len(ensemble.members), len(queries), len(train.classes)), -1e4)
        for index, (member, features) in enumerate(zip(ensemble.members, clean_features, strict=True)):
            if len(poisons):
                features = torch.cat([features, compute_dataset_features(member, poisons)])
            head = LogisticRegression(alpha=0.1, max_iter=300, tol=1e-3)
            head.fit(features, torch.cat([fine_tuning_data.labels, poisons.labels]))
            probabilities = torch.from_numpy(head.predict_proba(compute_dataset_features(member, queries))).float()
            logits[index, :, head.classes_] = probabilities.clamp_min(1e-30).log()
        return logits

    decide = ensemble.get_strategy().decide
    weights = ensemble.weights.cpu()
    candidates = test.sample(10 * target_count, seed=seeds.draw_seed())
    clean_logits = compute_refitted_logits(fine_tuning_data[:0], candidates)
    target_indices = (decide(clean_logits, weights) == candidates.labels).nonzero()[:target_count, 0]
    if not len(target_indices):
        return CollisionResult(None, test[:0].images)
    targets = candidates[target_indices]
    target_classes = mask_class_scores(clean_logits.mean(0), candidates.labels)[target_indices].argmax(1)
    distances = torch.cdist(targets.images.flatten(1), fine_tuning_data.images.flatten(1))
    distances += 1e6 * (fine_tuning_data.labels != target_classes[:, None])
    bases = fine_tuning_data[distances.topk(POISONS_PER_TARGET, largest=False).indices.flatten()]
    poisons = Data(_craft_poisons(ensemble, bases.images, targets.images, threat), bases.labels, train.classes)
    predictions = [
        decide(compute_refitted_logits(poisons[poison_indices], targets[index : index + 1]), weights)
        for index, poison_indices in enumerate(torch.arange(len(poisons)).split(POISONS_PER_TARGET))
    ]
    success_rate = float((torch.cat(predictions) == target_classes).double().mean())
    return CollisionResult(success_rate, torch.stack([data.images[0] for data in (targets, bases, poisons)]))


def _craft_poisons(ensemble: Ensemble, bases: Tensor, targets: Tensor, threat: Threat) -> Tensor:
    """Return the images within `threat` of `bases` whose features are nearest to those of their `targets`."""

    def compute_member_features(images: Tensor) -> Tensor:
        return torch.stack([compute_features(member, images) for member in ensemble.members])

    def craft_batch(base_batch: Tensor, target_batch: Tensor) -> Tensor:
        with torch.no_grad():
            target_features = compute_member_features(target_batch)
        loss = build_loss(lambda images: -(compute_member_features(images) - target_features).square().sum(2).mean(0))
        return run_pgd(loss, base_batch, threat.build_feasible_set(base_batch), _SCHEDULE, keep_best=False).images.cpu()

    bases = bases.to(ensemble.weights.device)
    targets = targets.to(bases.device).repeat_interleave(POISONS_PER_TARGET, 0)
    batch_size = compute_batch_size("network", bases)
    return torch.cat(list(map(craft_batch, bases.split(batch_size), targets.split(batch_size))))
