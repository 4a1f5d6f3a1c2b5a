"""`evaluate`: the robust accuracy of one model under one threat."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from athena.attacks.attacked_model import use_attack_settings
from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.progress import track_progress
from athena.core.threat import Threat
from athena.evaluation.context import EvaluationContext, build_context, open_state_store
from athena.evaluation.external_attacks import ExternalAttacks, ParsedAttacks, adapt_attack, parse_attacks
from athena.evaluation.plans import EFFORTS, Effort
from athena.evaluation.results import AttackRecord, EvaluationResult
from athena.evaluation.run_record import build_run_record
from athena.evaluation.shards import evaluate_on_cluster
from athena.evaluation.state_store import EvaluationStateStore
from athena.evaluation.summary import build_result
from athena.evaluation.threat_models import (
    THREAT_MODELS,
    run_black_box_attacks,
    run_grey_box_attacks,
    run_zero_knowledge_attacks,
)
from athena.evaluation.white_box import run_white_box_attacks
from athena.evaluation.worst_case import WorstCase


def evaluate(
    model: nn.Module,
    data: object,
    threat: Threat,
    *,
    effort: str = "standard",
    target: object = None,
    mask: object = None,
    threat_models: Iterable[str] | None = None,
    undefended: nn.Module | None = None,
    known: float = 0.5,
    attacks: ExternalAttacks = (),
    start: EvaluationResult | None = None,
    seed: int = 0,
    state_directory: str | PathLike[str] | None = None,
    ray: str | None = None,
    progress: bool | str = True,
) -> EvaluationResult:
    """Find the lowest robust accuracy of a model that the attacks can reach.

    Args:
        model: Any module from images in [0,1] to class scores, or a `Classifier`.
        data: Anything that `load_data` takes. Unlabeled images get the model's own predictions as labels.
        threat: The budget.
        effort: The white-box plan: "quick", "standard" or "thorough".
        target: One class, or one for each image. An image is then robust if it is classified correctly and no attack
            reaches that class.
        mask: Ones where the attacker may change an image, as [H,W], [C,H,W], [N,1,H,W] or [N,C,H,W].
        threat_models: Weaker attackers to report too: "zero-knowledge", "black-box" and "grey-box". The default is
            "zero-knowledge" where there is an undefended model.
        undefended: The model that a zero-knowledge attacker has. The default is the ensemble's own.
        known: The fraction of the members that a grey-box attacker has.
        attacks: Further attacks, in a list or by name: ART, Foolbox or AutoAttack objects, functions of (model,
            images, labels, threat), or images [N,C,H,W] that were made elsewhere.
        start: A result for the same model and images, such as that of a smaller budget. The images on which it
            succeeded within `threat` are not attacked again.
        seed: The seed of the attacks, and of the draws that a randomized model is scored on.
        state_directory: A directory in which an interrupted run resumes.
        ray: The address of a Ray cluster to evaluate shards of the images on.
        progress: Whether to show progress on standard error, or the title to show it under.

    Returns:
        The worst case for each image. Its `robust_accuracy` is None if a failure indicator distrusts the attacks.

    Raises:
        AthenaError: If an argument is invalid, or an attack breaks an image that is certified.
    """
    start_time = time.perf_counter()
    if effort not in EFFORTS:
        raise build_unknown_name_error("effort", effort, EFFORTS)
    if not 0 < known <= 1:
        raise AthenaError(f"known must be a fraction of the members in (0, 1], got {known}.")
    undefended = getattr(model, "undefended", None) if undefended is None else undefended
    with use_attack_settings():
        context = build_context(model, data, threat, seed, target=target, mask=mask)
        weights = _weigh_threat_models(threat_models, EFFORTS[effort], undefended, len(context.model.weights))
        external = parse_attacks(attacks, context.data)
        start_images = parse_attacks({"start": start.adversarial} if start else {}, context.data).images.get("start")
        if state_directory is not None:
            context = open_state_store(context, Path(state_directory), undefended, effort, known, start_images)
        title = progress if isinstance(progress, str) else f"Attacking {len(context.data)} images at {threat}"
        if ray is not None:
            options: dict[str, Any] = {"effort": effort, "threat_models": list(weights), "known": known, "seed": seed}
            job = partial(evaluate, threat=threat, undefended=undefended, progress=False, **options)
            result = evaluate_on_cluster(job, model, context, external, start, ray, title, bool(progress))
        else:
            plan = [stage for stage in EFFORTS[effort].plan if stage.condition(context, context.model.own_surrogate)]
            total_weight = sum(weights.values()) + sum(stage.cost for stage in plan)
            with track_progress(title, total_weight, show=bool(progress)) as update_progress:
                context = replace(context, update_progress=update_progress)
                result = _run_attackers(context, effort, weights, undefended, known, external, start_images)
        record = build_run_record(context, effort) | ({} if ray is None else {"device": "a Ray cluster"})
    return replace(result, seconds=time.perf_counter() - start_time, record=record)


def add_transferred_images(
    result: EvaluationResult, model: nn.Module, data: object, images: Mapping[str, Tensor], **options: Any
) -> EvaluationResult:
    """Return `result` after its model has also met `images` that were found for other models.

    Args:
        result: The evaluation of `model` on `data`.
        model: The evaluated model.
        data: The evaluated images.
        images: Adversarial images [N,C,H,W] by name.
        options: The other keyword arguments with which `evaluate` gave `result`.

    Returns:
        `result` itself if no image succeeds where it failed. Otherwise the attacks missed something, so the model is
        evaluated again from `result`, with the failure indicators told of `images`.
    """
    with use_attack_settings():
        target, mask = (options.get(name) for name in ("target", "mask"))
        context = build_context(model, data, result.threat, options.get("seed", 0), target=target, mask=mask)
        worst_case = WorstCase.start(context, "white-box")
        worst_case.add_images(context, "own attacks", result.adversarial)
        gain = sum(worst_case.add_images(context, f"images of {name}", tensor) for name, tensor in images.items())
        if gain <= (context.tolerance / 3 if context.model.is_randomized else 0):
            return result
        if gain <= context.tolerance:
            rebuilt = build_result(context, worst_case, result.effort, result.checks, result.attempts)
            merged = {"by_threat_model": result.by_threat_model | rebuilt.by_threat_model, "external": result.external}
            return replace(rebuilt, seconds=result.seconds, notes=result.notes, record=result.record, **merged)  # type: ignore[arg-type]
    options |= {"effort": result.effort, "start": result, "attacks": images, "threat_models": ()}
    repeated = evaluate(model, data, result.threat, **options)
    return replace(
        repeated,
        by_threat_model=result.by_threat_model | repeated.by_threat_model,
        external=result.external,
        notes=list(dict.fromkeys(result.notes + repeated.notes)),
        attempts=result.attempts + repeated.attempts,
        seconds=result.seconds + repeated.seconds,
    )


def _weigh_threat_models(
    threat_models: Iterable[str] | None, effort: Effort, undefended: nn.Module | None, member_count: int
) -> dict[str, float]:
    """Return the weaker attackers to run, each with its approximate cost in gradients of the whole defense."""
    if threat_models is None:
        threat_models = [] if undefended is None else ["zero-knowledge"]
    raw_names = [threat_models] if isinstance(threat_models, str) else threat_models
    names = {name.lower().replace("_", "-").replace("gray", "grey") for name in raw_names}
    for name in names.difference(THREAT_MODELS):
        raise build_unknown_name_error("threat model", name, THREAT_MODELS)
    if "zero-knowledge" in names and undefended is None:
        raise AthenaError("The zero-knowledge threat model needs the model without its defense: pass undefended=.")
    costs = {
        "zero-knowledge": 4 * effort.step_count / member_count,
        "black-box": effort.query_count / 2,
        "grey-box": 2.5 * effort.step_count,
    }
    return {name: cost for name, cost in costs.items() if name in names}


def _run_attackers(
    context: EvaluationContext,
    effort_name: str,
    threat_model_weights: dict[str, float],
    undefended: nn.Module | None,
    known_fraction: float,
    external: ParsedAttacks,
    start_images: Tensor | None,
) -> EvaluationResult:
    effort = EFFORTS[effort_name]
    records: list[AttackRecord] = []
    notes = []
    other_images = {}
    accuracy_by_threat_model = {}
    for name, weight in threat_model_weights.items():
        worst_case = WorstCase.start(context, name)
        if name == "black-box":
            run_black_box_attacks(context, worst_case, effort, weight)
        elif name == "grey-box":
            run_grey_box_attacks(context, worst_case, effort, known_fraction, weight)
        elif undefended is not None:
            run_zero_knowledge_attacks(context, worst_case, effort, undefended, weight)
        worst_case.save(context)
        records += worst_case.records
        other_images[f"images of the {name} attacker"] = worst_case.images
        accuracy_by_threat_model[name] = context.estimate_accuracy(worst_case.images, name)
    accuracy_by_attack = {}
    for name, attack in (external.images | external.attack_objects).items():
        # A supplied attack is not part of the stored state: nothing tells whether it has changed.
        unstored_context = replace(context, state_store=EvaluationStateStore(None))
        worst_case = WorstCase.start(unstored_context, "white-box")
        if name in external.images:
            worst_case.add_images(unstored_context, name, attack)
        else:
            worst_case.run_attack(
                unstored_context, name, adapt_attack(attack, context.model.user_module, context.threat)
            )
        if worst_case.records and context.threat.eps and not context.scorer.is_perturbed(worst_case.images).any():
            notes.append(f"The supplied attack {name} returned its input unchanged, so it adds no evidence.")
        records += worst_case.records
        other_images[f"supplied images of {name}"] = attack if name in external.images else worst_case.images
        accuracy_by_attack[name] = context.estimate_accuracy(worst_case.images, "supplied")
    worst_case = WorstCase.start(context, "white-box")
    if start_images is not None:
        worst_case.add_images(context, "images of an earlier result", start_images)
    indicators = run_white_box_attacks(context, worst_case, effort, other_images)
    result = build_result(context, worst_case, effort_name, indicators, records)
    return replace(
        result,
        by_threat_model=accuracy_by_threat_model | result.by_threat_model,
        external=accuracy_by_attack,
        notes=result.notes + notes,
    )
