"""Searches for sponge examples: inputs that maximize latency or activation density (Shumailov et al. 2021)."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.projected_gradient import StepSchedule, build_loss, run_pgd
from athena.core import seeds
from athena.core.geometry import expand_per_image
from athena.core.models import use_eval_mode
from athena.core.threat import Threat
from athena.ensemble import Ensemble

Workload = Callable[[Tensor], object]
"""A function of images [N,C,H,W] whose duration is measured."""

POPULATION_SIZE = 12
_UNBOUNDED_THREAT = Threat("linf", 1)
_SCHEDULE = StepSchedule(30, first_step=0.1, last_step=0.01)


@torch.no_grad()
def measure_duration(workload: Workload, image: Tensor) -> float:
    """Return the seconds that `workload` takes for one `image` [C,H,W], including its work on an accelerator."""
    start_time = time.perf_counter()
    workload(image[None])
    if not image.is_cpu and torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start_time


def generate_extreme_images(like: Tensor) -> Tensor:
    """Return uniform noise, binary noise, constant and subnormal images with the shape and device of `like` [C,H,W]."""
    noise = seeds.draw_uniform(like)
    return torch.stack([noise, noise.round(), noise * 0, noise * 0 + 1, noise * 1e-39, noise * 1e-20])


def run_genetic_search(workload: Workload, population: Tensor, generation_count: int) -> Tensor:
    """Return the image [C,H,W] that is slowest for `workload`, after `generation_count` generations from `population`.

    The slowest images survive, and produce children by uniform crossover, rescaling and noise.
    """

    def select_parents(images: Tensor) -> Tensor:
        durations = torch.tensor([min(measure_duration(workload, image) for _ in range(2)) for image in images])
        return images[durations.argsort(descending=True)[: POPULATION_SIZE // 2]]

    parents = select_parents(population)
    for _ in range(generation_count):
        children = torch.where(seeds.draw_uniform(parents) < 0.5, parents, parents.roll(1, 0))
        noise_level, log_scale = map(expand_per_image, seeds.draw_uniform(parents, 2, len(parents)))
        children = children * 2 ** (2 * log_scale - 1) + 0.3 * noise_level**4 * seeds.draw_normal(parents)
        parents = select_parents(torch.cat([parents, children.clamp(0, 1)]))
    return parents[0]


def find_split_vote_images(attacked_model: AttackedModel, images: Tensor) -> Tensor:
    """Return `images` [N,C,H,W] optimized so that the members' mean probabilities of the top two classes are equal."""

    def compute_negative_margin(iterates: Tensor) -> Tensor:
        scores = attacked_model.surrogate.compute_logits(iterates).log_softmax(2).logsumexp(0)
        return scores.topk(2).values.diff()[:, 0]

    return _maximize_objective(compute_negative_margin, images)


def find_dense_images(model: nn.Module, images: Tensor) -> Tensor:
    """Return `images` [N,C,H,W] optimized to activate as many of the ReLU units of `model` as possible."""
    return _maximize_objective(
        lambda iterates: _compute_mean_activity(model, iterates, lambda values: torch.sigmoid(4 * values)), images
    )


@torch.no_grad()
def measure_activation_density(model: nn.Module, images: Tensor) -> float:
    """Return the fraction of the ReLU units of `model` that are active on `images` [N,C,H,W]."""
    return float(_compute_mean_activity(model, images, lambda values: (values > 0).float()).mean())


def _maximize_objective(compute_values: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return run_pgd(build_loss(compute_values), images, _UNBOUNDED_THREAT.build_feasible_set(images), _SCHEDULE).images


def _compute_mean_activity(model: nn.Module, images: Tensor, compute_activity: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the mean [N] of `compute_activity` over the inputs of all `nn.ReLU` layers of `model`."""
    total_activity = images.new_zeros(len(images))
    unit_count = 0

    def record_activity(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        nonlocal total_activity, unit_count
        if len(inputs[0]) == len(images):
            total_activity = total_activity + compute_activity(inputs[0].float()).flatten(1).sum(1)
            unit_count += inputs[0][0].numel()

    with ExitStack() as hooks, use_eval_mode(model):
        for layer in model.modules():
            if isinstance(layer, nn.ReLU):
                hooks.enter_context(layer.register_forward_pre_hook(record_activity))
        # An ensemble's engine fuses layers and merges batches, so its members are called directly.
        for module in model.members if isinstance(model, Ensemble) else [model]:
            module(images)
    return total_activity / max(1, unit_count)
