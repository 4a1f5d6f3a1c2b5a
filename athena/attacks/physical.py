"""Attacks that could be carried out on a scene: a camera movement, a sticker, or one overlay for every image."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.budgets import DissimilarityLimit
from athena.attacks.criterion import Criterion
from athena.attacks.eot_loss import EOTLoss
from athena.attacks.losses import compute_cross_entropy_loss
from athena.attacks.projected_gradient import LossOutput, StepSchedule, run_pgd
from athena.attacks.scorer import Attack, AttackResult, count_copies_per_call, run_attack
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.geometry import PatchGeometry, expand_per_image
from athena.core.threat import FeasibleSet, Threat
from athena.transforms.ops.geometry import warp_images

_UNIVERSAL_BATCH_SIZE = 128


def spatial(
    model: nn.Module,
    images: object,
    labels: object,
    *,
    degrees: float = 15.0,
    pixels: float = 2.0,
    grid: int = 5,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Find the worst of a grid of rotations and translations (Engstrom et al. 2019). `distance` is the dissimilarity.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        degrees: The largest rotation, in either direction.
        pixels: The largest translation along each axis.
        grid: The number of values of each of the three parameters.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid.
    """
    require_counts(minimum=2, grid=grid)
    if not 0 <= degrees <= 180:
        raise AthenaError(f"degrees must be in [0, 180], got {degrees}.")
    if not 0 <= pixels < math.inf:
        raise AthenaError(f"pixels must be finite and not negative, got {pixels}.")

    def attack(attacked_model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        clean = feasible_set.clean
        axis = torch.linspace(-1, 1, grid, device=clean.device)
        limits = clean.new_tensor([degrees, pixels / clean.shape[3], pixels / clean.shape[2]])
        all_poses = (torch.cartesian_prod(axis, axis, axis) * limits).unique(dim=0)
        best_images = clean
        best_margin = criterion.compute_margin(attacked_model.query_scores(clean)[1])
        for pose_batch in all_poses.split(count_copies_per_call(clean)):
            poses = pose_batch.repeat_interleave(len(clean), 0)
            warped = warp_images(clean.repeat(len(pose_batch), 1, 1, 1), degrees=poses[:, 0], offset=poses[:, 1:])
            scores = attacked_model.query_scores(warped)[1].unflatten(0, (len(pose_batch), -1))
            for candidates, margin in zip(warped.split(len(clean)), criterion.compute_margin(scores), strict=True):
                best_images = torch.where(expand_per_image(margin > best_margin), candidates, best_images)
                best_margin = best_margin.maximum(margin)
        return best_images

    budget = DissimilarityLimit(math.inf)
    return run_attack(model, images, labels, budget, attack, target=target, seed=seed, is_black_box=True)


def patch(
    model: nn.Module,
    images: object,
    labels: object,
    *,
    side: int = 5,
    restarts: int = 4,
    steps: int = 25,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Optimize the content of one square in each image, at the best of a few random positions (Karmon et al. 2018).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        side: The side of the square in pixels.
        restarts: The number of random positions.
        steps: The number of gradient steps at each position.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    require_counts(side=side, restarts=restarts, steps=steps)

    def attack(attacked_model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        clean = feasible_set.clean
        if side > min(clean.shape[2:]):
            raise AthenaError(f"A patch with side={side} does not fit images of size {tuple(clean.shape[2:])}.")
        loss = EOTLoss(attacked_model, attacked_model.surrogate, criterion, compute_cross_entropy_loss)
        best_images = clean
        best_value = clean.new_full((len(clean),), -torch.inf)
        for _ in range(restarts):
            fixed_set = replace(feasible_set, mask=PatchGeometry().draw_mask(clean, feasible_set.radius))
            result = run_pgd(loss, clean, fixed_set, StepSchedule(steps))
            best_images = torch.where(expand_per_image(result.value > best_value), result.images, best_images)
            best_value = best_value.maximum(result.value)
        return best_images

    return run_attack(model, images, labels, Threat("patch", side), attack, target=target, seed=seed)


def universal(
    model: nn.Module,
    images: object,
    labels: object,
    threat: Threat,
    *,
    steps: int = 100,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Find one perturbation for all the images, by stochastic gradient ascent (after Shafahi et al. 2020).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        threat: The budget.
        steps: The number of steps, each on up to 128 images.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    attack = build_universal_attack(steps)
    return run_attack(model, images, labels, threat, attack, target=target, seed=seed, is_batched=False)


def build_universal_attack(steps: int = 100) -> Attack:
    """Return `universal` as an `Attack`."""
    require_counts(steps=steps)

    def attack(model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        clean = feasible_set.clean
        image_loss = EOTLoss(model, model.surrogate, criterion, compute_cross_entropy_loss)

        def apply_overlay(images: Tensor, overlay: Tensor) -> Tensor:
            return (images + 2 * (overlay - 0.5)).clamp(0, 1)

        def loss(overlay: Tensor, progress: float, needs_gradient: bool) -> LossOutput:
            indices = seeds.draw_uniform(clean, len(clean)).argsort()[:_UNIVERSAL_BATCH_SIZE]
            output = image_loss[indices](apply_overlay(clean[indices], overlay), progress, needs_gradient)
            # One perturbation can't succeed on every image, so those near their boundary have the most weight.
            width = output.value.abs().median() / 2 + 1e-6
            weights = torch.sigmoid(output.value / width) * torch.sigmoid(-3 * output.value / width)
            gradient = (output.gradient * expand_per_image(weights)).sum(0, keepdim=True)
            return LossOutput(output.value.mean()[None], output.is_adversarial.all()[None], gradient)

        # The perturbation is stored at half its size around mid-gray, where [0,1] never constrains it.
        gray = torch.full_like(clean[:1], 0.5)
        overlay_set = replace(feasible_set[:1], clean=gray).scale(1 if feasible_set.geometry.is_discrete else 0.5)
        schedule = StepSchedule(steps, first_step=0.3, momentum=0.8)
        return apply_overlay(clean, run_pgd(loss, gray, overlay_set, schedule, keep_best=False).images)

    return attack
