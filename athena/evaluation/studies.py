"""A set of evaluations that together describe a defense: what `athena evaluate` prints and the report draws."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from athena.attacks.attacked_model import use_attack_settings
from athena.core.threat import Threat
from athena.data import Data
from athena.ensemble import Ensemble
from athena.ensemble.smoothing import Smoothed
from athena.evaluation import experiments
from athena.evaluation.comparing import compare_models, drop_images
from athena.evaluation.comparison import describe_budgets
from athena.evaluation.context import EvaluationContext, build_context, open_state_store
from athena.evaluation.examples import build_examples
from athena.evaluation.results import FORMAT, EvaluationResult
from athena.evaluation.robust_accuracy import add_transferred_images, evaluate
from athena.evaluation.worst_case import WorstCase
from athena.strategies import STRATEGIES, get_strategy

_BUDGET_FACTORS = (0.25, 0.5, 1.5, 2.0)


@dataclass(frozen=True)
class Study:
    """The evaluations of a defense and of the models that it is compared with.

    Attributes:
        headline: The name of the defense itself.
        verdicts: The results by model name. Only the defense's own result has `adversarial` images.
        details: Further measurements of the defense, as JSON.
        data: The evaluated images.
        by_budget: The defense's result for each requested threat, in ascending order.
    """

    headline: str
    verdicts: dict[str, EvaluationResult]
    details: dict[str, Any] = field(repr=False)
    data: Data
    by_budget: dict[Threat, EvaluationResult] = field(repr=False)

    @property
    def verdict(self) -> EvaluationResult:
        """The result of the defense itself."""
        return self.verdicts[self.headline]

    def to_json(self) -> dict[str, Any]:
        """Return everything but the tensors, in the format of docs/comparing.md."""
        verdicts = {name: result.to_json() for name, result in self.verdicts.items()}
        return {"format": FORMAT, "headline": self.headline, "verdicts": verdicts, **self.details}


def study(
    model: nn.Module,
    data: object,
    threat: Threat,
    *,
    budgets: Iterable[float | str] = (),
    strategies: Iterable[str] | None = None,
    full: bool = True,
    effort: str = "standard",
    target: object = None,
    mask: object = None,
    undefended: nn.Module | None = None,
    seed: int = 0,
    state_directory: str | PathLike[str] | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> Study:
    """Evaluate a model and, for an ensemble, its undefended model, its baselines and other strategies.

    The model itself goes first. Each other model also meets the images found before its turn, and in the end the
    model meets them all.

    Args:
        model: Any module from images in [0,1] to class scores, or a `Classifier`.
        data: Anything that `load_data` takes.
        threat: The budget of the headline result.
        budgets: Further values of eps at which to evaluate the model. Each starts from the next smaller one's result.
        strategies: The strategies to compare. The default is all five.
        full: Whether to add all threat models, accuracy against budget and members known, more attacks and examples.
        effort: As for `evaluate`.
        target: As for `evaluate`.
        mask: As for `evaluate`.
        undefended: As for `evaluate`.
        seed: As for `evaluate`.
        state_directory: As for `evaluate`.
        ray: As for `evaluate`.
        progress: Whether to show progress on standard error.

    Returns:
        The results and their JSON.

    Raises:
        AthenaError: If an argument is invalid.
    """
    undefended = getattr(model, "undefended", None) if undefended is None else undefended
    options: dict[str, Any] = {"target": target, "mask": mask, "undefended": undefended, "effort": effort}
    options |= {"seed": seed, "state_directory": state_directory, "ray": ray, "progress": progress}
    with use_attack_settings():
        context = build_context(model, data, threat, seed, target=target, mask=mask)
        requested_threats = {threat, *(Threat(threat.norm, eps) for eps in budgets)}
        headline = model.strategy if isinstance(model, Ensemble) else "model"
        models = _collect_models(model, undefended, headline, strategies)
        threat_models = ["zero-knowledge"] * (undefended is not None)
        threat_models += ["black-box", *["grey-box"] * (len(context.model.weights) > 1)] if full else []
        distinct_models = {headline: model} | {name: other for name, other in models.items() if other is not model}
        comparison = compare_models(
            distinct_models, context.data, threat, threat_models={headline: threat_models}, keep_images=False, **options
        )
        results = {name: by_threat[threat] for name, by_threat in comparison.results.items()}
        all_threats = requested_threats.union(map(threat.scale, _BUDGET_FACTORS if full else ()))
        evaluate_budgets = partial(_evaluate_budgets, model, context.data, requested_threats, options)
        transferred = WorstCase.start(context, "transfer")
        add_images = partial(transferred.add_images, context)
        by_budget = evaluate_budgets([other for other in all_threats if other.eps < threat.eps], None, add_images)
        if state_directory is not None:
            context = open_state_store(context, Path(state_directory), undefended, "study", effort)
        details = _run_experiments(context, models, results[headline], add_images, full, progress)
        by_budget[threat] = results[headline] = add_transferred_images(
            results[headline], model, context.data, {"the other attacks": transferred.images}, **options
        )
        by_budget |= evaluate_budgets([other for other in all_threats if other.eps > threat.eps], results[headline])
        if len(by_budget) > 1:
            details["budgets"] = describe_budgets(by_budget.values())
        if full:
            details["examples"] = build_examples(context, results[headline])
    verdicts = {name: results.get(name, results[headline]) for name in models}
    requested_results = {budget: result for budget, result in by_budget.items() if budget in requested_threats}
    return Study(headline, verdicts, details, context.data, requested_results)


def _collect_models(
    model: nn.Module, undefended: nn.Module | None, headline: str, strategies: Iterable[str] | None
) -> dict[str, nn.Module]:
    """Return the models of the study's table by name. Over one member, every strategy is the model itself."""
    models = {headline: model} if undefended is None else {"undefended": undefended, headline: model}
    if not isinstance(model, Ensemble) or model.has_custom_decision:
        return models
    for name in (get_strategy(strategy).name for strategy in (STRATEGIES if strategies is None else strategies)):
        models.setdefault(name, model if len(model.members) == 1 else model.variant(strategy=name))
    return models | model.baselines


def _evaluate_budgets(
    model: nn.Module,
    data: Data,
    requested_threats: set[Threat],
    options: dict[str, Any],
    threats: list[Threat],
    start: EvaluationResult | None,
    add_images: experiments.ImageSink = lambda name, images: None,
) -> dict[Threat, EvaluationResult]:
    """Evaluate `model` under `threats` in ascending order, each from the last one's result, and the first from `start`.

    A threat that is not among `requested_threats` is only a point of the curve. It gets the quick effort, and its
    images are neither kept nor stored.
    """
    results = {}
    for threat in sorted(threats, key=lambda threat: threat.eps):
        is_requested = threat in requested_threats
        overrides: dict[str, Any] = {} if is_requested else {"effort": "quick", "state_directory": None}
        start = evaluate(model, data, threat, threat_models=(), start=start, **options | overrides)
        add_images(str(threat), start.adversarial)
        results[threat] = start if is_requested else drop_images(start)
    return results


def _run_experiments(
    context: EvaluationContext,
    models: dict[str, nn.Module],
    headline_result: EvaluationResult,
    add_images: experiments.ImageSink,
    is_full: bool,
    show_progress: bool,
) -> dict[str, Any]:
    effort = headline_result.effort
    details: dict[str, Any] = {}
    if context.model.ensemble:
        details["baselines"] = list(context.model.ensemble.baselines)
    if len(context.model.weights) > 1 and context.model.surrogates:
        details["greedy"] = experiments.measure_greedy_attack(context, show_progress)
        if is_full:
            details["members_known"] = experiments.measure_partial_knowledge(context, effort, add_images, show_progress)
    for smoothed in (model for model in models.values() if isinstance(model, Smoothed)):
        details["certified"] = experiments.measure_smoothing_certificate(context, smoothed, effort)
    if is_full and "undefended" in models:
        details["other_attacks"] = experiments.measure_other_attacks(
            context, models["undefended"], headline_result.correct, add_images, show_progress
        )
    return details
