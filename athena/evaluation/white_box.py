"""The white-box evaluation: a plan through every surrogate, and then the failure indicators."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from athena.core.progress import ProgressCallback
from athena.evaluation import failure_indicators
from athena.evaluation.context import EvaluationContext
from athena.evaluation.plans import EFFORTS, RANDOM_SEARCH, Effort, run_plan
from athena.evaluation.results import FailureIndicator
from athena.evaluation.worst_case import WorstCase


def run_white_box_attacks(
    context: EvaluationContext, worst_case: WorstCase, effort: Effort, other_images: Mapping[str, Tensor]
) -> list[FailureIndicator]:
    """Improve `worst_case` with all that the attacker can know, and check whether the attacks worked.

    Args:
        context: The evaluation.
        worst_case: The state to improve.
        effort: The plan and its limits.
        other_images: Images [N,C,H,W] from weaker attackers by name, which the plan is expected to match.

    Returns:
        The outcome of every failure indicator.
    """
    context.update_progress(0, "probing the gradients")
    stability, noise_sample_count = failure_indicators.check_gradient_stability(context, effort)
    context = replace(context, noise_sample_count=noise_sample_count)
    last_gains: dict[str, float] = {}
    for index, surrogate in enumerate(context.model.surrogates):
        if index == 0:
            last_gains = run_plan(context, worst_case, surrogate, effort.plan)
            context = replace(context, update_progress=_report_status_only(context))
            continue
        # Another surrogate gets the whole plan only if a short one shows that it finds what the first missed.
        trial_plan = [replace(stage, name=f"short {stage.name}") for stage in EFFORTS["quick"].plan]
        if sum(run_plan(context, worst_case, surrogate, trial_plan).values()) > context.tolerance / 2:
            run_plan(context, worst_case, surrogate, effort.plan)
    missed_gain = worst_case.sum_gains(RANDOM_SEARCH.name)
    missed_gain += sum(worst_case.add_images(context, name, images) for name, images in other_images.items())
    indicators = [
        failure_indicators.check_zero_gradients(context, worst_case, effort),
        stability,
        failure_indicators.check_convergence(context, worst_case, last_gains),
        failure_indicators.check_minimum_norm(context, worst_case, effort),
        failure_indicators.check_surrogate_transfer(context, worst_case, effort, missed_gain),
        failure_indicators.check_unbounded_attack(context, worst_case, effort),
        failure_indicators.check_unconfirmed_successes(context, worst_case),
    ]
    worst_case.save(context)
    return indicators


def _report_status_only(context: EvaluationContext) -> ProgressCallback:
    """Work beyond the first plan can't be foreseen, so it changes the status text and not the bar."""
    return lambda amount, status: context.update_progress(0, status)
