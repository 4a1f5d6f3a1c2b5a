"""`reproduce_experiments`: train the zoo, and run every experiment that is not finished yet."""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from athena.attacks.attacked_model import use_attack_settings
from athena.classifiers.matching import load_evaluation_data
from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.hardware import choose_device
from athena.data import Data, load_data
from athena.evaluation.context import build_context, open_state_store
from athena.evaluation.results import FORMAT
from athena.evaluation.run_record import build_run_record
from athena.evaluation.state_store import STATE_DIRECTORY, encode_text
from athena.reproduction import adaptive, costs, zero_knowledge
from athena.reproduction.protocols import COLOR_TRANSFORM_SETTINGS, PROTOCOLS, SCALES, Scale
from athena.reproduction.setting import ExperimentResult, ExperimentSetting
from athena.transforms import Transform, get, get_default_set_name, names, resolve_transform_set
from athena.zoo import train_zoo
from athena.zoo.recipe import Recipe, read_recipe

Experiment = Callable[[ExperimentSetting], ExperimentResult]

EXPERIMENTS: dict[str, Experiment] = {
    "attack strengths": zero_knowledge.measure_attack_strengths,
    "size and diversity": zero_knowledge.measure_size_and_diversity,
    "threat models": adaptive.measure_threat_models,
    "attacks on the members": adaptive.measure_member_attacks,
    "query distances": adaptive.measure_query_distances,
    "overhead": costs.measure_overhead,
}


def reproduce_experiments(
    dataset: str,
    directory: str | PathLike[str],
    *,
    scale: str = "small",
    data: str | PathLike[str] | None = None,
    recipe: str | PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run the experiments of the ATHENA paper.

    Args:
        dataset: "mnist", "cifar10" or "cifar100".
        directory: Where the zoo and the finished experiments are kept, so that a second call resumes.
        scale: "smoke", "small", "medium" or "full".
        data: The path of a local copy of the dataset. By default it is downloaded.
        recipe: A recipe whose members and training settings replace those of `scale`.
        seed: The seed of the samples, the training and the attacks.
        device: The default is a GPU if there is one.
        ray: The address of a Ray cluster, for training and for the threat models.
        progress: Whether to show the time estimate and progress on standard error.

    Returns:
        The results as JSON, which `athena.report.save` takes.

    Raises:
        AthenaError: If an argument is invalid, or `directory` holds a zoo that was of other data or another seed.
    """
    for kind, name, choices in (("dataset", dataset, PROTOCOLS), ("scale", scale, SCALES)):
        if name not in choices:
            raise build_unknown_name_error(kind, name, choices)
    start_time = time.perf_counter()
    protocol = PROTOCOLS[dataset]
    size = SCALES[scale]
    source = dataset if data is None else data
    train = _load_training_sample(source, dataset, size, seed)
    training = dict({} if recipe else size.training or protocol.full_training)
    training |= {"baselines": protocol.threat, "seed": seed}
    resolved_recipe = read_recipe(recipe, training)
    transforms = resolve_transform_set(resolved_recipe.transforms) if recipe else _choose_transforms(train, size)
    estimate = costs.estimate_duration(resolved_recipe, transforms, train, protocol, size, choose_device(device))
    if progress:
        durations = [timedelta(seconds=math.ceil(seconds)) for seconds in (sum(estimate), *estimate)]
        message = "Estimated time from the start, on one device: {} ({} of training, {} of experiments)."
        print(message.format(*durations), file=sys.stderr)
    root = Path(directory).expanduser()
    zoo_directory = root / "-".join(["zoo", dataset, scale, *([Path(recipe).stem] if recipe else [])])
    options: dict[str, Any] = {"ray": ray, "progress": progress}
    zoo = train_zoo(
        train, recipe=recipe, transforms=transforms, out=zoo_directory, device=device, **options, **training
    )
    if zoo.undefended is None:
        raise AthenaError(f"The recipe {recipe} trains no undefended model, which the zero-knowledge attacks need.")
    defense = zoo.ensemble("majority", detectors=())
    test = load_evaluation_data(defense, source, max_images=size.test_image_count, seed=seed)
    attacked = test.sample(size.attacked_image_count, seed=seed)
    options["state_directory"] = root / STATE_DIRECTORY
    setting = ExperimentSetting(protocol, size, defense, zoo.undefended, test, attacked, seed, options)
    return {
        "format": FORMAT,
        "dataset": dataset,
        "scale": scale,
        "notes": _list_notes(setting, resolved_recipe, len(train), data is not None),
        **_run_experiments(setting),
        "estimated_seconds": sum(estimate),
        "seconds": time.perf_counter() - start_time,
    }


def _load_training_sample(source: str | PathLike[str], dataset: str, scale: Scale, seed: int) -> Data:
    train = load_data(source)
    expected_count = PROTOCOLS[dataset].class_count
    if len(train.classes) != expected_count:
        raise AthenaError(f"{dataset} has {expected_count} classes, but {source} has {len(train.classes)}.")
    return train.sample(scale.training_image_count or len(train), seed=seed)


def _choose_transforms(data: Data, scale: Scale) -> list[Transform]:
    if scale.member_count is not None:
        return resolve_transform_set(get_default_set_name(data.shape))[: scale.member_count]
    settings = COLOR_TRANSFORM_SETTINGS if data.shape[0] > 1 else {}
    return [get(name, label=name, **settings.get(name, {})) for name in names("athena72")]


def _run_experiments(setting: ExperimentSetting) -> dict[str, Any]:
    """Return the JSON keys "experiments" and "record". An experiment whose result is stored is not run again."""
    with use_attack_settings():
        context = build_context(setting.defense, setting.test, setting.protocol.threat, setting.seed)
        record = build_run_record(context, setting.scale.effort)
        baseline_weights = [weight for model in setting.defense.baselines.values() for weight in model.parameters()]
        directory = setting.evaluation_options["state_directory"]
        store = open_state_store(context, directory, setting.undefended, setting.scale, *baseline_weights).state_store
    results = {}
    for position, name in enumerate(EXPERIMENTS, 1):
        if setting.evaluation_options["progress"]:
            print(f"Experiment {position} of {len(EXPERIMENTS)}: {name}", file=sys.stderr)
        stored = store.get_or_compute(partial(_run_experiment, name, setting), name)
        results[name] = json.loads(stored["json"].numpy().tobytes())
    return {"experiments": results, "record": record}


def _run_experiment(name: str, setting: ExperimentSetting) -> dict[str, Tensor]:
    start_time = time.perf_counter()
    with seeds.seeded(setting.seed, name), torch.no_grad():
        result = asdict(EXPERIMENTS[name](setting))
    return {"json": encode_text(json.dumps(result | {"seconds": time.perf_counter() - start_time}))}


def _list_notes(
    setting: ExperimentSetting, recipe: Recipe, training_image_count: int, is_local_copy: bool
) -> list[str]:
    _, epoch_count = recipe.compute_schedule(round(training_image_count * (1 - recipe.validation)))
    summary = (
        f"{len(setting.defense.members)} members ({recipe.network}), trained for {epoch_count} epochs on a sample of "
        f"{training_image_count:,} images."
    )
    local_copy_note = f"The images are from a local copy, {setting.test.source}, which may differ from the original."
    return [summary, setting.scale.caveat, *[local_copy_note] * is_local_copy, *setting.test.notes]
