"""The overhead of the ensemble, and the estimate of a run's duration."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from athena.audits.findings import Table
from athena.classifiers import as_classifier
from athena.core.hardware import use_precision
from athena.data import Data
from athena.evaluation.plans import EFFORTS, GREEDY_PIXELS, PATCH_POSITIONS, SPARSE_SEARCH
from athena.output_defenses import measure_served_latency
from athena.reproduction.protocols import Protocol, Scale
from athena.reproduction.setting import ExperimentResult, ExperimentSetting
from athena.transforms import Transform
from athena.zoo.manifest import SMOOTHED, UNDEFENDED
from athena.zoo.planning import fit_transforms
from athena.zoo.pretrained import create_member_network
from athena.zoo.recipe import Recipe

_BATCH_SIZE = 64
_ADVERSARIAL_TRAINING_PASSES = 6
_GREEDY_GRADIENTS = 60
_SMOOTHING_PASSES = 30
_DISCRETE_STAGES = (GREEDY_PIXELS.name, PATCH_POSITIONS.name, SPARSE_SEARCH.name)


class DurationEstimate(NamedTuple):
    """The seconds that `training` and the `experiments` take from the start, on one device."""

    training: float
    experiments: float


def estimate_duration(
    recipe: Recipe, transforms: list[Transform], data: Data, protocol: Protocol, scale: Scale, device: torch.device
) -> DurationEstimate:
    """Time the network and the transformations on one batch, and multiply by the work of the run.

    Args:
        recipe: The training settings.
        transforms: The members' transformations.
        data: The training images.
        protocol: The attacks to run.
        scale: The size of the run.
        device: The device to time on.

    Returns:
        The estimate. Attacks skip the images that are already misclassified, so a weak defense takes less time.
    """
    images = data.sample(_BATCH_SIZE).images.to(device)
    network = create_member_network(recipe.network, data.shape, len(data.classes)).to(device)
    fitted_transforms = [item.to(device) for item in fit_transforms(transforms, data, torch.arange(len(images)), 0)]

    def differentiate() -> object:
        with torch.enable_grad(), use_precision(device, use_bfloat16=device.type == "cuda"):
            return torch.autograd.grad(network(images).sum(), list(network.parameters()), allow_unused=True)

    gradient_seconds = _measure_seconds(differentiate, device) / len(images)
    transform_seconds = _measure_seconds(lambda: [item.run(images) for item in fitted_transforms], device) / len(images)
    query_seconds = gradient_seconds / 3
    ensemble_query_seconds = len(transforms) * query_seconds + transform_seconds
    ensemble_gradient_seconds = len(transforms) * gradient_seconds + 2 * transform_seconds

    training_image_count = len(data) * (1 - recipe.validation)
    epoch_count = recipe.compute_schedule(int(training_image_count))[1]
    member_passes = len(transforms) * (_ADVERSARIAL_TRAINING_PASSES if recipe.hardening else 1)
    epoch_seconds = (member_passes + 2 + _ADVERSARIAL_TRAINING_PASSES) * gradient_seconds + transform_seconds
    effort = EFFORTS[scale.effort]
    plan_cost = sum(stage.cost for stage in effort.plan if stage.name not in _DISCRETE_STAGES)
    zero_knowledge_seconds = (len(protocol.attack_settings) + 2) * (
        scale.step_count * gradient_seconds + ensemble_query_seconds + _SMOOTHING_PASSES * query_seconds
    )
    adaptive_seconds = (
        (plan_cost + 9 * effort.step_count + _GREEDY_GRADIENTS) * ensemble_gradient_seconds
        + (2 * effort.query_count + scale.query_count) * ensemble_query_seconds
        + plan_cost * (2 + _SMOOTHING_PASSES * (SMOOTHED in scale.attacked_baselines)) * gradient_seconds
    )
    return DurationEstimate(
        training_image_count * epoch_count * epoch_seconds,
        scale.test_image_count * zero_knowledge_seconds + scale.attacked_image_count * adaptive_seconds,
    )


def measure_overhead(setting: ExperimentSetting) -> ExperimentResult:
    """Measure the weights, latency and throughput of the undefended model, and of half and all of the members."""
    member_count = len(setting.defense.members)
    models: dict[str, nn.Module] = {UNDEFENDED: setting.undefended}
    for size in dict.fromkeys(((member_count + 1) // 2, member_count)):
        models[f"{size} members"] = setting.defense.variant(members=range(size), detectors=())
    images = setting.test.images[:256]
    device = setting.defense.weights.device
    costs: dict[str, dict[str, Any]] = {
        name: {
            "megabytes": sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6,
            "latency_seconds": measure_served_latency(model, images[:1]),
            "images_per_second": len(images) / _measure_seconds(partial(as_classifier(model).predict, images), device),
        }
        for name, model in models.items()
    }
    rows = [
        [name, f"{cost['megabytes']:.1f}", f"{1000 * cost['latency_seconds']:.1f}", f"{cost['images_per_second']:,.0f}"]
        for name, cost in costs.items()
    ]
    header = ["model", "MB of weights", "ms for one image, compiled", f"images per second, in batches of {len(images)}"]
    note = "Wall-clock times on the device of the run record, which other load on the machine distorts."
    return ExperimentResult({"costs": costs}, [Table("Overhead", header, rows, note)])


def _measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the shortest of three calls of `function`, the first of which warms up `device`."""
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        function()
        torch.zeros((), device=device).item()  # waits for the queued kernels
        durations.append(time.perf_counter() - start_time)
    return min(durations)
