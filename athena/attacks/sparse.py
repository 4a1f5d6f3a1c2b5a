"""Attacks that change a few pixels by any amount. A result's `distance` is the number of changed pixels."""

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.eot_loss import EOTLoss
from athena.attacks.losses import compute_cross_entropy_loss
from athena.attacks.scorer import AttackResult, count_copies_per_call, run_attack
from athena.core import seeds
from athena.core.errors import require_counts
from athena.core.threat import FeasibleSet, Threat

_MAX_STALLED_GENERATIONS = 10


def jsma(
    model: nn.Module, images: object, labels: object, *, pixels: int = 40, target: object = None, seed: int = 0
) -> AttackResult:
    """Saturate the most salient pixel, one after another, until the attack succeeds (after Papernot et al. 2016).

    Saliency is the margin's gradient times the distance that the pixel can move in that direction.

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        pixels: The maximum number of pixels to change.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid, or the model gives no gradient.
    """
    require_counts(pixels=pixels)

    def attack(attacked_model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        loss = EOTLoss(attacked_model, attacked_model.surrogate, criterion, compute_cross_entropy_loss)
        return saturate_salient_pixels(loss, feasible_set, pixels)

    return run_attack(model, images, labels, Threat("l0", pixels), attack, target=target, seed=seed)


def one_pixel(
    model: nn.Module,
    images: object,
    labels: object,
    *,
    pixels: int = 1,
    population: int = 400,
    generations: int = 100,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Search the positions and colors of a few pixels by differential evolution, from scores (Su et al. 2019).

    Args:
        model: A classifier of images in [0,1].
        images: The clean images [N,C,H,W].
        labels: Their labels [N].
        pixels: The number of pixels to change.
        population: The number of candidates for each image.
        generations: The maximum number of generations. An image is finished after ten without an improvement.
        target: One class, or one for each image, to reach. By default any wrong class is a success.
        seed: The seed of the attack's random draws.

    Returns:
        The scored outcome for each image.

    Raises:
        AthenaError: If an argument is invalid.
    """
    require_counts(pixels=pixels, population=population, generations=generations)

    def attack(attacked_model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        clean = feasible_set.clean

        def compute_fitness(candidates: Tensor, indices: Tensor) -> Tensor:
            scores = [
                attacked_model.query_scores(_set_pixels(clean[indices.repeat(len(batch))], batch.flatten(0, 1)))[1]
                for batch in candidates.split(count_copies_per_call(clean[indices]))
            ]
            return criterion[indices].compute_margin(torch.cat(scores).unflatten(0, candidates.shape[:2]))

        all_indices = torch.arange(len(clean), device=clean.device)
        genes = seeds.draw_uniform(clean, population, len(clean), pixels, 2 + clean.shape[1])
        genes[::2, ..., 2:].round_()  # the best color is usually a corner of the color cube
        fitness = compute_fitness(genes, all_indices)
        stalled_count = torch.zeros_like(all_indices)
        for _ in range(generations):
            best_fitness = fitness.amax(0)
            indices = all_indices[(best_fitness <= 0) & (stalled_count < _MAX_STALLED_GENERATIONS)]
            if not len(indices):
                break
            base, added, subtracted = genes[:, indices][seeds.draw_integers(clean, population, 3, population)]
            children = (base + 0.5 * (added - subtracted)).clamp(0, 1)
            child_fitness = compute_fitness(children, indices)
            is_better = (child_fitness >= fitness[:, indices])[..., None, None]
            genes[:, indices] = torch.where(is_better, children, genes[:, indices])
            fitness[:, indices] = fitness[:, indices].maximum(child_fitness)
            stalled_count = (stalled_count + 1) * (fitness.amax(0) <= best_fitness)
        return _set_pixels(clean, genes[fitness.argmax(0), all_indices])

    return run_attack(model, images, labels, Threat("l0", pixels), attack, target=target, seed=seed, is_black_box=True)


def saturate_salient_pixels(loss: EOTLoss, feasible_set: FeasibleSet, max_step_count: int) -> Tensor:
    """Return images [N,C,H,W] with the most salient pixels saturated in turn, in at most `max_step_count` steps."""
    clean = feasible_set.clean
    images = clean.clone()
    indices = torch.arange(len(clean), device=clean.device)
    step_count = min(max_step_count, int(feasible_set.radius.max()))
    for step in range(1, step_count + 1):
        indices = indices[loss.model.estimate_success_probability(images[indices], loss.criterion[indices], 2) < 1]
        if not len(indices):
            break
        current = images[indices]
        active_set = feasible_set[indices]
        gradient = loss[indices](current, 1, True).gradient
        saturated = (gradient > 0).float()
        if active_set.mask is not None:
            saturated = torch.where(active_set.mask, saturated, current)
        saliency = ((saturated - current) * gradient).sum(1, keepdim=True)
        saliency = saliency.masked_fill((current != active_set.clean).any(1, keepdim=True), torch.inf)
        ranks = saliency.flatten(1).argsort(1, descending=True).argsort(1).view_as(saliency)
        is_new = (ranks < (active_set.radius * step / step_count).round()) & saliency.isfinite()
        images[indices] = torch.where(is_new, saturated, current)
    return images


def _set_pixels(clean: Tensor, genes: Tensor) -> Tensor:
    """Return `clean` with the pixels of `genes` [N,pixels,2+C] set: row and column in [0,1], then the color."""
    height, width = clean.shape[2:]
    rows = (genes[..., 0] * height).long().clamp_max(height - 1)
    columns = (genes[..., 1] * width).long().clamp_max(width - 1)
    positions = (rows * width + columns)[:, None].expand(-1, clean.shape[1], -1)
    return clean.flatten(2).scatter(2, positions, genes[..., 2:].mT).view_as(clean)
