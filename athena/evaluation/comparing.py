"""`compare_models`: several models under several threats, each also attacked with the others' adversarial images."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import use_attack_settings
from athena.core.errors import AthenaError, build_unknown_name_error, require_counts
from athena.core.threat import Threat
from athena.data import Data
from athena.evaluation.autoattack import build_autoattack, require_autoattack
from athena.evaluation.comparison import Comparison
from athena.evaluation.context import EvaluationContext, build_context, open_state_store
from athena.evaluation.external_attacks import ExternalAttacks, parse_attacks
from athena.evaluation.results import EvaluationResult
from athena.evaluation.robust_accuracy import add_transferred_images, evaluate
from athena.evaluation.robustness_curve import RobustnessCurve, compute_robustness_curve
from athena.evaluation.run_record import describe_data, is_private_model
from athena.evaluation.shards import decode_result, encode_result
from athena.evaluation.shared_data import load_shared_data
from athena.evaluation.state_store import EvaluationStateStore
from athena.evaluation.transfer import SparseImages, TransferPool


def compare_models(
    models: Mapping[str, nn.Module],
    data: object,
    threats: Threat | Iterable[Threat],
    *,
    effort: str = "standard",
    attacks: ExternalAttacks = (),
    autoattack: bool = False,
    curves: bool = False,
    split: str = "test",
    max_images: int | None = None,
    target: object = None,
    mask: object = None,
    threat_models: Mapping[str, Iterable[str]] | None = None,
    undefended: nn.Module | None = None,
    keep_images: bool = True,
    seed: int = 0,
    state_directory: str | PathLike[str] | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> Comparison:
    """Evaluate several models on the same images, and attack each with the images found for the others too.

    Args:
        models: The models by name, which take the same input. The first is evaluated first, and is the reference of
            the paired differences.
        data: Labeled images, as `load_data` takes them. Classes are matched to each model by name.
        threats: One or more budgets. Each starts from the result of the next smaller one in its norm.
        effort: As for `evaluate`.
        attacks: External attacks, each with its own column: Foolbox attacks, functions of (model, images, labels,
            threat), or images [N,C,H,W].
        autoattack: Whether to add a column for AutoAttack, in its randomized version for a randomized model.
        curves: Whether to add the robustness curve in each norm of each deterministic model with a gradient.
        split: "train" or "test", where `data` has splits.
        max_images: The size of a random sample. The default is all images.
        target: As for `evaluate`.
        mask: As for `evaluate`.
        threat_models: As for `evaluate`, by model name.
        undefended: The model that a zero-knowledge attacker has. The default is each ensemble's own.
        keep_images: If False, memory and disk hold only a few copies of the images, however many models there are.
            Each model but the first then has an empty `adversarial`, and meets only the images of earlier models.
        seed: As for `evaluate`. It also draws the sample.
        state_directory: As for `evaluate`.
        ray: As for `evaluate`.
        progress: Whether to show progress on standard error.

    Returns:
        The results, with tables and paired differences.

    Raises:
        AthenaError: If an argument is invalid, or the models can't be given the same images and labels.
    """
    threat_list = _validate_arguments(models, threats, threat_models or {}, max_images)
    if autoattack:
        if target is not None or mask is not None:
            raise AthenaError("AutoAttack takes no target or mask, so autoattack=True can't go with them.")
        require_autoattack()
    with use_attack_settings():
        # Probes must not count against a guarded model's query budget.
        unguarded_models = {name: getattr(model, "unguarded_model", model) for name, model in models.items()}
        data_by_name = load_shared_data(unguarded_models, data, split, max_images, seed)
        first_data = next(iter(data_by_name.values()))
        if target is not None and any(other.classes != first_data.classes for other in data_by_name.values()):
            raise AthenaError("target is a class index, so it needs models with the same order of classes.")
        options = {"target": target, "mask": mask, "undefended": undefended, "seed": seed, "ray": ray}
        options |= {"effort": effort, "state_directory": state_directory, "progress": progress}
        external = _parse_shared_attacks(attacks, first_data)
        run = _ComparisonRun(models, data_by_name, threat_models or {}, external, autoattack, keep_images, options)
        results = run.compare_under(threat_list)
        curves_by_name = {name: run.compute_curves(name, results[name]) for name in models if curves}
    return Comparison(results, first_data, curves_by_name)


@dataclass(frozen=True)
class _ComparisonRun:
    """The arguments of `compare_models`. `options` are those that every call of `evaluate` gets."""

    models: Mapping[str, nn.Module]
    data_by_name: Mapping[str, Data]
    threat_models: Mapping[str, Iterable[str]]
    attacks: dict[str, Any]
    has_autoattack: bool
    keep_images: bool
    options: dict[str, Any]

    def compare_under(self, threats: list[Threat]) -> dict[str, dict[Threat, EvaluationResult]]:
        """Return each model's results under `threats`, which run in ascending order."""
        results: dict[Threat, dict[str, EvaluationResult]] = {}
        latest_by_norm: dict[str, dict[str, EvaluationResult]] = {}
        for threat in sorted(threats, key=lambda threat: threat.eps):
            results[threat] = self._compare_at(threat, latest_by_norm.get(threat.norm, {}))
            latest_by_norm[threat.norm] = results[threat]
        return {name: {threat: self._redact(name, results[threat][name]) for threat in threats} for name in self.models}

    def compute_curves(self, name: str, results: Mapping[Threat, EvaluationResult]) -> dict[str, RobustnessCurve]:
        """Return the curves of the model `name` by norm, with the successes of its `results`, and no images."""
        model = self._build_context(next(iter(results)), name).model
        if model.is_randomized or not model.surrogates:
            return {}
        options = {key: self.options[key] for key in ("effort", "target", "mask", "seed", "progress")}
        curves: dict[str, RobustnessCurve] = {}
        for threat, result in results.items():
            curve = curves.get(threat.norm) or compute_robustness_curve(
                self.models[name], self.data_by_name[name], threat.norm, **options
            )
            is_nearer = (result.correct == 0) & (curve.distances > threat.eps)
            curve.distances[is_nearer] = threat.eps
            curves[threat.norm] = replace(curve, adversarial=curve.adversarial[:0].clone(), record=result.record or {})
        return curves

    def _redact(self, name: str, result: EvaluationResult) -> EvaluationResult:
        """Return `result` of the model `name`, whose record does not identify the images if any model is private."""
        if result.record is None or not any(map(is_private_model, self.models.values())):
            return result
        return replace(result, record=result.record | {"data": describe_data(self.data_by_name[name], is_private=True)})

    def _compare_at(self, threat: Threat, starts: Mapping[str, EvaluationResult]) -> dict[str, EvaluationResult]:
        """Return each model's result under `threat`. `starts` are their results under a smaller one, if any."""
        names = list(self.models)
        kept_names = names if self.keep_images else names[:1]
        pool = TransferPool(cache(partial(self._build_context, threat)))
        results = {}
        for name in kept_names:
            results[name] = self._evaluate(name, threat, pool, start=starts.get(name))
            pool.images[name] = SparseImages(torch.arange(len(results[name].correct)), results[name].adversarial)
            if self.options["progress"] and name == names[0] and len(names) > 1:
                print(f"{name}: {results[name]}", file=sys.stderr)
        if len(kept_names) < len(names):
            store = self._open_store(pool)
            for name in names[1:]:
                stored = store.get_or_compute(partial(self._evaluate_and_reduce, name, threat, pool), name)
                result = decode_result(stored)
                pool.images[name] = SparseImages(stored["indices"], result.adversarial)
                pool.lowest_correct = dict(zip(self._list_recipients(name), stored["lowest_correct"], strict=True))
                results[name] = drop_images(replace(result, threat=threat))
        for name in kept_names if len(names) > 1 else ():
            results[name] = self._add_pooled_images(name, results[name], pool)
        return results

    def _build_context(self, threat: Threat, name: str) -> EvaluationContext:
        goal = {key: self.options[key] for key in ("target", "mask")}
        return build_context(self.models[name], self.data_by_name[name], threat, self.options["seed"], **goal)

    def _evaluate(self, name: str, threat: Threat, pool: TransferPool, **overrides: Any) -> EvaluationResult:
        model = self.models[name]
        options = self.options | overrides
        if options["progress"] and len(self.models) > 1:
            position = list(self.models).index(name) + 1
            options["progress"] = f"Attacking {name} at {threat} (model {position} of {len(self.models)})"
        if model is options["undefended"] and name not in self.threat_models:
            options["undefended"] = None
        autoattack = build_autoattack(pool.get_context(name).model, threat) if self.has_autoattack else {}
        options |= {"attacks": self.attacks | autoattack, "threat_models": self.threat_models.get(name)}
        result = evaluate(model, self.data_by_name[name], threat, **options)
        if self.has_autoattack and not autoattack:
            note = f"AutoAttack was not run at {threat}: it needs a gradient, and L-inf, L2 or L1."
            return replace(result, notes=[*result.notes, note])
        return result

    def _add_pooled_images(self, name: str, result: EvaluationResult, pool: TransferPool) -> EvaluationResult:
        images = {"the other models": pool.merge_for(name)}
        options = self.options | {"state_directory": None}
        return add_transferred_images(result, self.models[name], self.data_by_name[name], images, **options)

    def _evaluate_and_reduce(self, name: str, threat: Threat, pool: TransferPool) -> dict[str, Tensor]:
        """Return the encoded result of the model `name`, with only those images that another model must still meet."""
        result = self._add_pooled_images(name, self._evaluate(name, threat, pool, state_directory=None), pool)
        recipient_names = self._list_recipients(name)
        useful = pool.select_useful(result.adversarial, recipient_names)
        lowest_correct = torch.stack([pool.lowest_correct[recipient] for recipient in recipient_names])
        tensors = encode_result(replace(result, adversarial=useful.images))
        return tensors | {"indices": useful.indices, "lowest_correct": lowest_correct}

    def _list_recipients(self, name: str) -> list[str]:
        """Return the first model, and those after the model `name`."""
        names = list(self.models)
        return [names[0], *names[names.index(name) + 1 :]]

    def _open_store(self, pool: TransferPool) -> EvaluationStateStore:
        """Return the store of reduced results. Nothing tells whether an external attack has changed, so it has none."""
        directory = self.options["state_directory"]
        if directory is None or self.attacks:
            return EvaluationStateStore(None)
        first_name = next(iter(self.models))
        threat_models = {name: list(names) for name, names in self.threat_models.items()}
        settings = (list(self.models), threat_models, self.options["effort"], self.has_autoattack)
        context = open_state_store(pool.get_context(first_name), Path(directory), self.options["undefended"], *settings)
        store = context.state_store.narrow(pool.images[first_name].images)
        for name in self.models:
            store = store.narrow_to_model(pool.get_context(name).model).narrow(self.data_by_name[name].labels)
        return store


def drop_images(result: EvaluationResult) -> EvaluationResult:
    """Return `result` with an empty `adversarial` [0,C,H,W], which frees the memory of its images."""
    return replace(result, adversarial=result.adversarial[:0].clone())


def _validate_arguments(
    models: object, threats: Threat | Iterable[Threat], threat_models: Mapping[str, object], max_images: int | None
) -> list[Threat]:
    """Check the arguments of `compare_models` that have these names, and return the distinct `threats`."""
    if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) for name in models):
        raise AthenaError("models must be a dict of one or more models by name, such as {'ours': a, 'baseline': b}.")
    threat_list = list(threats) if isinstance(threats, Iterable) else [threats]
    if not threat_list or not all(isinstance(threat, Threat) for threat in threat_list):
        raise AthenaError(f"threats must be one or more athena.Threat, such as Threat('linf', 8/255), got {threats!r}.")
    if not isinstance(threat_models, Mapping):
        raise AthenaError(f"threat_models must be a dict of lists by model name, got {threat_models!r}.")
    for name in threat_models.keys() - models.keys():
        raise build_unknown_name_error("model", name, models)
    require_counts(max_images=1 if max_images is None else max_images)
    return list(dict.fromkeys(threat_list))


def _parse_shared_attacks(attacks: ExternalAttacks, data: Data) -> dict[str, Any]:
    """Return `attacks` by name, or raise `AthenaError` for one that would attack its own model instead of each."""
    parsed = parse_attacks(attacks, data)
    for name, attack in parsed.attack_objects.items():
        if hasattr(attack, "generate") or hasattr(attack, "run_standard_evaluation"):
            raise AthenaError(
                f"The attack {name} is bound to one model and budget. Pass a function of (model, images, labels, "
                "threat) that builds it, or autoattack=True."
            )
    return parsed.images | parsed.attack_objects
