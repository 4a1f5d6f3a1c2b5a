"""Attackers who know less than the white-box one."""

import math

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.boundary import build_hopskipjump_attack
from athena.attacks.criterion import Criterion
from athena.attacks.eot_loss import EOTLoss
from athena.attacks.gradient import build_gradient_attack
from athena.attacks.minimum_norm import build_carlini_wagner_attack, build_deepfool_attack
from athena.attacks.physical import build_universal_attack
from athena.attacks.projected_gradient import StepSchedule, run_pgd
from athena.attacks.random_search import build_square_attack
from athena.attacks.scorer import Attack
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.threat import FeasibleSet
from athena.ensemble import Ensemble
from athena.evaluation.context import EvaluationContext
from athena.evaluation.plans import EFFORTS, Effort
from athena.evaluation.substitute import build_substitute_attack
from athena.evaluation.worst_case import WorstCase

THREAT_MODELS = ("zero-knowledge", "black-box", "grey-box", "white-box")
_SUBSTITUTE_QUERY_COUNT = 100


def run_zero_knowledge_attacks(
    context: EvaluationContext, worst_case: WorstCase, effort: Effort, undefended: nn.Module, progress_weight: float = 0
) -> None:
    """Attack the `undefended` model, and send those images to the defense unchanged."""
    threat = context.threat
    proxy = AttackedModel(undefended, context.model.sample)
    # The cheapest go first, since each attack gets only the images that are still classified correctly.
    attacks = {
        "FGSM": build_gradient_attack("fgsm", threat),
        "MIM": build_gradient_attack("mim", threat, effort.step_count),
    }
    if effort is EFFORTS["quick"]:
        attacks["PGD"] = build_gradient_attack("pgd", threat, effort.step_count)
    else:
        attacks["BIM"] = build_gradient_attack("bim", threat, effort.step_count)
        attacks["PGD"] = build_gradient_attack("pgd", threat, 2 * effort.step_count)
    if effort is EFFORTS["thorough"]:
        attacks["Carlini-Wagner"] = build_carlini_wagner_attack(threat)
        attacks["DeepFool"] = build_deepfool_attack(threat)
        attacks["universal"] = build_universal_attack()
    if not proxy.surrogates:
        attacks = _build_score_attacks(context, effort)
    for name, attack in attacks.items():
        worst_case.run_attack(context, name, attack, proxy=proxy, progress_weight=progress_weight / len(attacks))


def run_black_box_attacks(
    context: EvaluationContext, worst_case: WorstCase, effort: Effort, progress_weight: float = 0
) -> float:
    """Attack with queries alone, and return the decrease of accuracy."""
    attacks = _build_score_attacks(context, effort)
    if not context.threat.geometry.is_discrete and context.mask is None:
        stop_early = not context.model.is_randomized
        attacks["HopSkipJump"] = build_hopskipjump_attack(context.threat, effort.query_count, stop_early=stop_early)
    return sum(
        worst_case.run_attack(context, name, attack, progress_weight=progress_weight / len(attacks))
        for name, attack in attacks.items()
    )


def run_grey_box_attacks(
    context: EvaluationContext, worst_case: WorstCase, effort: Effort, known_fraction: float, progress_weight: float = 0
) -> None:
    """Run one attacker who has `known_fraction` of the members, and one who has all but assumes another strategy."""
    run_partial_knowledge_attack(context, worst_case, effort, known_fraction, progress_weight / 3)
    assumed_strategy = "mean_probability" if context.model.strategy.attack_loss == "mean_logit" else "mean_logit"
    proxy = _get_ensemble(context).variant(strategy=assumed_strategy)
    _transfer_from(context, worst_case, effort, proxy, "all members, not the strategy", 2 * progress_weight / 3)


def run_partial_knowledge_attack(
    context: EvaluationContext, worst_case: WorstCase, effort: Effort, known_fraction: float, progress_weight: float = 0
) -> int:
    """Attack a random `known_fraction` of the members, which contains every smaller one. Return their number."""
    ensemble = _get_ensemble(context)
    voters = ensemble.weights.nonzero().flatten().cpu()
    with seeds.seeded(context.seed, "known members"):
        known_members = voters[torch.randperm(len(voters))][: math.ceil(known_fraction * len(voters) - 1e-9)].tolist()
    proxy = ensemble.variant(members=known_members, strategy="mean_logit", detectors=())
    _transfer_from(
        context, worst_case, effort, proxy, f"{len(known_members)} of {len(voters)} members", progress_weight
    )
    return len(known_members)


def _get_ensemble(context: EvaluationContext) -> Ensemble:
    ensemble = context.model.classifier
    if not isinstance(ensemble, Ensemble) or len(ensemble.members) < 2:
        raise AthenaError("The grey-box threat model needs an ensemble of two or more members.")
    return ensemble


def _build_score_attacks(context: EvaluationContext, effort: Effort) -> dict[str, Attack]:
    return {
        "substitute": build_substitute_attack(context.threat, min(effort.query_count, _SUBSTITUTE_QUERY_COUNT)),
        "Square": build_square_attack(effort.query_count),
    }


def _transfer_from(
    context: EvaluationContext,
    worst_case: WorstCase,
    effort: Effort,
    model: nn.Module,
    name: str,
    progress_weight: float,
) -> None:
    """Go as far past the boundary of `model` as the budget allows, since the real defense is a different one."""

    def attack(proxy: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        loss = EOTLoss(proxy, proxy.surrogate, criterion)
        schedule = StepSchedule(2 * effort.step_count, momentum=0.8)
        start = feasible_set.get_random_start()
        return run_pgd(loss, start, feasible_set, schedule, keep_best=not loss.is_stochastic).images

    proxy = AttackedModel(model, context.model.sample)
    attacks: dict[str, Attack] = {name: attack}
    if not proxy.surrogates:
        attacks = {f"{name}: {kind}": attack for kind, attack in _build_score_attacks(context, effort).items()}
    for attack_name, proxy_attack in attacks.items():
        worst_case.run_attack(
            context, attack_name, proxy_attack, proxy=proxy, progress_weight=progress_weight / len(attacks)
        )
