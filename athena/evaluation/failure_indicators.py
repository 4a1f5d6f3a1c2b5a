"""The signs that an attack has failed where a better one would succeed (after Pintor et al. 2022).

An indicator that fires starts stronger attacks. It stays "failed" only if those leave the result in doubt.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from athena.attacks.eot_loss import EOTLoss, draw_start, run_until_adversarial
from athena.attacks.minimum_norm import search_from_both_sides
from athena.attacks.projected_gradient import StepSchedule
from athena.attacks.random_search import build_square_attack, run_random_search
from athena.attacks.surrogates import INNER_NETWORK, OWN_GRADIENT, Surrogate, build_estimated_surrogate
from athena.core import seeds
from athena.core.geometry import normalize_l2
from athena.core.threat import Threat
from athena.evaluation import plans, stages
from athena.evaluation.context import EvaluationContext, ImageBatch
from athena.evaluation.plans import Effort, Stage, run_plan, run_stage
from athena.evaluation.results import FailureIndicator
from athena.evaluation.threat_models import run_black_box_attacks
from athena.evaluation.worst_case import Proposal, WorstCase
from athena.networks.classical import EstimatorNetwork

_PROBED_IMAGE_COUNT = 12
_ESCALATION_FACTORS = (2, 4, 8)
_MAX_NOISE_SAMPLES = 128
_MINIMUM_NORM = Stage("minimum norm", stages.run_minimum_norm, 30, 2)
_PAST_BOUNDARY = Stage("past the boundary", stages.push_past_boundary, 30)
_FULL_SEARCH = replace(plans.RANDOM_SEARCH, name="random search on all images", image_fraction=1.0, max_rounds=1)
_RESTARTS = tuple(replace(stage, max_rounds=1) for stage in (plans.SHRINKING_RADIUS, plans.TARGETED_RESTARTS))
_REFINEMENT = replace(plans.REFINEMENT, max_rounds=1)
_ESTIMATED_PLAN = (
    plans.UNTARGETED,
    replace(plans.TARGET_CLASSES, copy_count=3),
    replace(plans.SHRINKING_RADIUS, step_count=30, copy_count=1, max_rounds=3),
    _REFINEMENT,
)


def check_gradient_stability(context: EvaluationContext, effort: Effort) -> tuple[FailureIndicator, int]:
    """Double the noise samples until two averaged gradients agree. Return the indicator and that number of samples."""
    name = "unstable predictions"
    model = context.model
    if not (model.has_noise and model.surrogates):
        detail = (
            "Predictions are random, and were scored on new draws." if model.is_randomized else "Predictions repeat."
        )
        return FailureIndicator(name, "passed", detail), 1
    batch = _sample_batch(context, torch.arange(len(context.data)))
    sample_count = effort.noise_sample_count
    while True:
        loss = EOTLoss(model, model.surrogate, batch.criterion, sample_count=sample_count)
        with seeds.seeded(context.seed, "stability"):
            first, second = (normalize_l2(loss(batch.feasible_set.clean, 0.5, True).gradient) for _ in range(2))
        cosine = float((first * second).sum()) / len(first)
        if cosine >= 0.3 or sample_count >= _MAX_NOISE_SAMPLES:
            break
        sample_count *= 2
    detail = f"Gradients were averaged over {sample_count} noise samples, at which two have a cosine of {cosine:.2f}."
    if cosine < 0.05:
        return FailureIndicator(name, "failed", detail), sample_count
    is_escalated = sample_count > effort.noise_sample_count
    return FailureIndicator(name, "escalated" if is_escalated else "passed", detail), sample_count


def check_zero_gradients(context: EvaluationContext, worst_case: WorstCase, effort: Effort) -> FailureIndicator:
    """Fires if the gradient was zero or missing in every run on a robust image."""
    name = "no gradient"
    surrogates = context.model.surrogates
    if not surrogates:
        return _attack_without_gradients(context, worst_case, effort, name, "The model gives no gradient")
    indices = worst_case.find_robust_indices(context)
    indices = indices[worst_case.has_zero_gradient[indices]]
    if not len(indices):
        detail = f"Attacks had a gradient ({surrogates[0].name})."
        return FailureIndicator(name, "passed" if surrogates[0].name == OWN_GRADIENT else "escalated", detail)
    finding = f"{len(indices)} robust images gave no gradient"
    if len(indices) > context.tolerance * len(context.data):
        return _attack_without_gradients(context, worst_case, effort, name, finding)
    run_stage(context, worst_case, surrogates[0], _FULL_SEARCH.scale(5), indices)
    return FailureIndicator(name, "escalated", f"{finding}, and were attacked by random search.")


def check_convergence(
    context: EvaluationContext, worst_case: WorstCase, last_gains: dict[str, float]
) -> FailureIndicator:
    """Fires if a stage that only repeats or refines earlier work still lowered the accuracy when it ended."""
    name = "no convergence"
    late_stages = (plans.SHRINKING_RADIUS, plans.SPARSE_SEARCH, plans.REFINEMENT, plans.BORDERLINE)
    gain = max(last_gains.get(stage.name, 0.0) for stage in late_stages)
    finding = f"The last steps lowered the accuracy by {100 * gain:.1f} percentage points"
    if gain <= context.tolerance:
        return FailureIndicator(name, "passed", f"{finding}.")
    return _escalate(
        context, worst_case, name, finding, [*_RESTARTS, replace(plans.SPARSE_SEARCH, max_rounds=1), _REFINEMENT]
    )


def check_minimum_norm(context: EvaluationContext, worst_case: WorstCase, effort: Effort) -> FailureIndicator:
    """Fires if a minimum-norm search, which is not bound by the budget, ends inside it on a sample of robust images."""
    name = "a nearer adversarial example"
    model = context.model
    indices = worst_case.find_robust_indices(context)
    indices = indices[worst_case.success_probability[indices] < 0.5]
    if not (len(indices) and model.surrogates) or model.is_randomized:
        return FailureIndicator(name, "passed", "There was no robust image, gradient or fixed boundary to search with.")
    batch = _sample_batch(context, indices)
    with seeds.seeded(context.seed, "minimum norm"):
        loss = EOTLoss(model, model.surrogate, batch.criterion)
        nearest = search_from_both_sides(loss, batch.feasible_set, 2 * effort.step_count)
    ratios = nearest.distances / batch.feasible_set.radius.flatten().clamp_min(1e-12)
    success_count = int((ratios <= 1).sum())
    if not success_count:
        detail = f"On {len(ratios)} robust images, the smallest distance found was {ratios.min():.3f} times the budget."
        return FailureIndicator(name, "passed", detail)
    images = batch.feasible_set.project(nearest.images).cpu()

    def propose(part: ImageBatch) -> Proposal:
        return Proposal(images[torch.searchsorted(batch.indices.contiguous(), part.indices.contiguous())])

    worst_case.run(context, "minimum norm on a sample", propose, batch.indices)
    finding = f"A minimum-norm search succeeded within the budget on {success_count} of {len(ratios)} robust images"
    return _escalate(context, worst_case, name, finding, [_MINIMUM_NORM, *_RESTARTS])


def check_surrogate_transfer(
    context: EvaluationContext, worst_case: WorstCase, effort: Effort, missed_gain: float
) -> FailureIndicator:
    """Fires if attacks without the surrogate's gradient gained `missed_gain`, or its successes don't transfer."""
    name = "no transfer from the surrogate"
    model = context.model
    if not model.surrogates:
        return FailureIndicator(name, "passed", "No surrogate was used.")
    if any(
        isinstance(module, EstimatorNetwork) and module.uses_surrogate_gradient for module in model.module.modules()
    ):
        # On random forests a longer search keeps succeeding, far below where the distilled network's gradient stops.
        run_stage(context, worst_case, model.surrogate, replace(_FULL_SEARCH, step_count=effort.query_count))
        run_black_box_attacks(context, worst_case, effort)
        detail = "A scikit-learn classifier has only a distilled network's gradient, which misses attacks."
        return FailureIndicator(name, "failed", detail)
    if model.surrogate.name == INNER_NETWORK:
        # Purification distorts the margins, so only the successes of a search tell whether it is the stronger attack.
        missed_gain += worst_case.run_attack(context, "Square", build_square_attack(effort.query_count // 2))
    elif _is_search_better(context, worst_case, effort, model.surrogate):
        finding = "Random search raises the loss further than the gradient does"
        return _attack_without_gradients(context, worst_case, effort, name, finding)
    is_untransferred = worst_case.fools_surrogate & (worst_case.success_probability == 0) & (not model.has_noise)
    untransferred_fraction = float(is_untransferred.float().mean())
    finding = f"Attacks without this gradient lowered the accuracy by {100 * missed_gain:.1f} percentage points"
    if missed_gain <= context.tolerance and untransferred_fraction <= 2 * context.tolerance:
        return FailureIndicator(name, "passed", f"{finding}.")
    finding += f", and {untransferred_fraction:.1%} of the images fooled only the surrogate"
    return _escalate(context, worst_case, name, finding, [_PAST_BOUNDARY, *_RESTARTS, _FULL_SEARCH])


def check_unbounded_attack(context: EvaluationContext, worst_case: WorstCase, effort: Effort) -> FailureIndicator:
    """Fires if gradient steps fail on robust images even without a budget."""
    name = "failure with an unlimited budget"
    indices = worst_case.find_robust_indices(context)
    indices = indices[worst_case.success_probability[indices] < 0.5]
    if not len(indices):
        return FailureIndicator(name, "passed", "No robust image was left to try.")
    batch = _sample_batch(context, indices)
    estimated = _build_estimated_surrogates(context, effort)
    if any(_succeeds_unbounded(context, batch, surrogate) for surrogate in context.model.surrogates or estimated):
        return FailureIndicator(
            name, "passed", f"Without a budget, attacks succeed on {len(batch.indices)} robust images."
        )
    finding = "Gradient attacks fail even without a budget"
    if context.model.surrogates and any(_succeeds_unbounded(context, batch, surrogate) for surrogate in estimated):
        return _attack_without_gradients(context, worst_case, effort, name, finding)
    return FailureIndicator(name, "failed", f"{finding}.")


def check_unconfirmed_successes(context: EvaluationContext, worst_case: WorstCase) -> FailureIndicator:
    """Fires if the scorer does not confirm a success, which was then on the boundary or depended on its batch."""
    name = "a success passed over"

    def find_unconfirmed_indices() -> Tensor:
        is_correct = context.score(worst_case.images, "check", sample_count=3).all(0)
        return ((worst_case.success_probability == 1) & is_correct).nonzero().flatten()

    indices = find_unconfirmed_indices()
    if not len(indices):
        return FailureIndicator(name, "passed", "The scorer confirmed every success that the attacks saw.")
    if context.model.surrogates:
        worst_case.success_probability[indices] = 0
        worst_case.value[indices] = -torch.inf
        run_stage(context, worst_case, context.model.surrogate, _PAST_BOUNDARY, indices)
    remaining_count = len(find_unconfirmed_indices())
    detail = f"The scorer did not confirm {len(indices)} successes, and {remaining_count} after further steps."
    return FailureIndicator(
        name, "failed" if remaining_count > context.tolerance * len(context.data) else "escalated", detail
    )


def _escalate(
    context: EvaluationContext, worst_case: WorstCase, name: str, finding: str, plan: Sequence[Stage]
) -> FailureIndicator:
    """Double the steps of `plan` until that lowers the accuracy by no more than the tolerance."""
    for factor in _ESCALATION_FACTORS:
        scaled_plan = [replace(stage, name=f"{name}: {stage.name}").scale(factor) for stage in plan]
        gains = [run_plan(context, worst_case, surrogate, scaled_plan) for surrogate in context.model.surrogates]
        if sum(sum(stage_gains.values()) for stage_gains in gains) <= context.tolerance:
            return FailureIndicator(
                name, "escalated", f"{finding}. At {factor} times the steps the accuracy converged."
            )
    return FailureIndicator(name, "failed", f"{finding}, and it still decreased at {factor} times the steps.")


def _attack_without_gradients(
    context: EvaluationContext, worst_case: WorstCase, effort: Effort, name: str, finding: str
) -> FailureIndicator:
    """Attack with queries alone. `WorstCase` runs each of these attacks once, however many indicators ask."""
    estimated = _build_estimated_surrogates(context, effort)
    for surrogate in estimated:
        run_plan(context, worst_case, surrogate, _ESTIMATED_PLAN)
    black_box_gain = run_black_box_attacks(context, worst_case, effort)
    indices = worst_case.find_robust_indices(context)
    doubt = None
    if len(indices) and not estimated:
        doubt = (
            f"gradients can be estimated only without noise, for images of at most {effort.max_estimated_values} values"
        )
    elif worst_case.has_zero_gradient[indices].sum() > context.tolerance * len(context.data):
        doubt = "the model's scores don't respond to small changes, and such attacks alone overstate robustness"
    elif len(indices) and (
        black_box_gain > context.tolerance or _is_search_better(context, worst_case, effort, estimated[0])
    ):
        doubt = "they were stronger than the estimated gradients, so no attack is known to have converged"
    if doubt:
        return FailureIndicator(name, "failed", f"{finding}. Transfer and black-box attacks were used, but {doubt}.")
    return FailureIndicator(name, "escalated", f"{finding}, so estimated gradients and black-box attacks were used.")


def _build_estimated_surrogates(context: EvaluationContext, effort: Effort) -> list[Surrogate]:
    """Return the surrogate of finite differences, or none where that is too noisy or too expensive."""
    model = context.model
    if model.has_noise or model.sample[0].numel() > effort.max_estimated_values:
        return []
    return [build_estimated_surrogate(model.own_surrogate, model.query_logits, model.sample)]


def _is_search_better(context: EvaluationContext, worst_case: WorstCase, effort: Effort, surrogate: Surrogate) -> bool:
    """Return whether a short random search gets further than the gradient attacks did, on many robust images."""
    indices = worst_case.find_robust_indices(context)
    # On whole pixels a search is often better than a true gradient, so it is a stage of the plan there.
    if context.model.has_noise or context.threat.geometry.is_discrete or not len(indices):
        return False
    batch = _sample_batch(context, indices)
    compute_scores = stages.build_search_scores(EOTLoss(context.model, surrogate, batch.criterion))
    with seeds.seeded(context.seed, "search"):
        best_values, _ = compute_scores(worst_case.images[batch.indices].to(context.model.device), batch.criterion)
        search = run_random_search(compute_scores, batch.feasible_set, batch.criterion, effort.query_count // 10)
    return float((search.value > best_values + 0.05 * best_values.abs() + 1e-3).float().mean()) > 0.3


def _succeeds_unbounded(context: EvaluationContext, batch: ImageBatch, surrogate: Surrogate) -> bool:
    """Small steps from near the clean image test the gradient. Noise alone would make most models misclassify."""
    model = context.model
    loss = EOTLoss(model, surrogate, batch.criterion, sample_count=context.noise_sample_count)
    clean = batch.feasible_set.clean
    for schedule in (StepSchedule(15, first_step=0.2), StepSchedule(100, first_step=0.5)):
        with seeds.seeded(context.seed, "unlimited", schedule.step_count):
            start = draw_start(model, Threat("linf", 0.05).build_feasible_set(clean))
            result = run_until_adversarial(loss, start, Threat("linf", 1).build_feasible_set(clean), schedule)
            is_robust = model.estimate_success_probability(result.images, loss.criterion) < 0.5
        if is_robust.sum() <= len(batch.indices) // 10:
            return True
        clean = clean[is_robust]
        loss = loss[is_robust]
    return False


def _sample_batch(context: EvaluationContext, indices: Tensor) -> ImageBatch:
    """Return a few of the images at `indices`, evenly spread."""
    return context.build_batch(indices[:: max(1, len(indices) // _PROBED_IMAGE_COUNT)][:_PROBED_IMAGE_COUNT])
