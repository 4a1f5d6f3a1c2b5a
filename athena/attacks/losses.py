"""The losses of gradient attacks, as functions of member logits [M,N,K].

Margins are measured in units of each member's typical logit spread, so no loss depends on the scale of the logits. The
constants were tuned on Fashion-MNIST's test images 5,000 to 5,249, which no benchmark uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from athena.attacks.criterion import Criterion, gather_class_scores, mask_class_scores
from athena.strategies import AttackLoss, Strategy


@dataclass(frozen=True)
class Aggregation:
    """How member logits become a decision: the `strategy`, the member `weights` [M] and logit `scales` [M,1,1]."""

    strategy: Strategy
    weights: Tensor
    scales: Tensor


class LossTerms(NamedTuple):
    """The `loss` [N] to differentiate, and a `value` [N] that compares iterates and is negative before a success."""

    loss: Tensor
    value: Tensor


LogitLoss = Callable[[Tensor, Aggregation, Criterion, float], LossTerms]
"""Takes member logits [M,N,K], their aggregation, the criterion, and the completed fraction of the run."""


def compute_cross_entropy_loss(
    logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float
) -> LossTerms:
    """Return the cross-entropy of the strategy's scores, as log-odds so that it never saturates."""
    log_odds = criterion.compute_margin(aggregation.strategy.soften(logits, aggregation.weights), soft=True)
    return LossTerms(log_odds, log_odds)


def compute_score_margin_loss(
    logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float
) -> LossTerms:
    """Return the margin of the strategy's own scores, which is exact for a mean and breaks a tied vote."""
    margin = criterion.compute_margin(aggregation.strategy.soften(logits, aggregation.weights))
    return LossTerms(margin, margin)


def compute_adaptive_loss(logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float) -> LossTerms:
    """Return the loss that fits the strategy."""
    loss_name = "mean_logit" if len(logits) == 1 else aggregation.strategy.attack_loss
    return _LOSSES[loss_name](logits, aggregation, criterion, progress)


def compute_agreement_loss(
    logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float, vote_fraction: float
) -> LossTerms:
    """Return the loss that makes `vote_fraction` of the members rank one wrong class first."""
    scaled_logits = logits / aggregation.scales
    common_classes = criterion.loss_targets if criterion.targets is None else criterion.targets
    if common_classes is None:
        mean_logits = torch.tensordot(aggregation.weights, scaled_logits.detach(), 1)
        common_classes = criterion.mask_excluded_classes(mean_logits).argmax(1)
    margins = replace(criterion, targets=common_classes).compute_margin(scaled_logits)
    pivot = _compute_weighted_quantile(margins.detach(), aggregation.weights, 1 - vote_fraction + 2e-6)
    return LossTerms(_average_pivotal_margins(margins, pivot, aggregation.weights, progress), pivot)


def _compute_mean_logit_loss(
    logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float
) -> LossTerms:
    """At first every close class contributes to the gradient. At the end only the closest one does."""
    weights = aggregation.weights
    mean_logits = logits[0] if len(logits) == 1 else torch.tensordot(weights, logits, 1)
    mean_logits = mean_logits / (weights @ aggregation.scales.flatten())
    loss = criterion.compute_margin(mean_logits * (4 + 60 * progress), soft=True)
    return LossTerms(loss, criterion.compute_margin(mean_logits.detach()))


def _compute_vote_loss(logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float) -> LossTerms:
    """Move the members up to the median one, which decides a vote, towards one common class."""
    return _compute_vote_terms(logits, aggregation, criterion, progress)[0]


def _compute_vote_terms(
    logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float
) -> tuple[LossTerms, Criterion]:
    """Return the vote's loss, and the criterion with the common class as its `loss_targets`."""
    strategy = aggregation.strategy
    scaled_logits = logits / aggregation.scales
    pivot = _compute_weighted_quantile(criterion.compute_margin(scaled_logits.detach()), aggregation.weights)
    softness = 0.7 * pivot.abs() + _decay_geometrically(0.7, 0.05, progress)
    temperature = aggregation.scales * softness[:, None]
    scores = strategy.soften(
        logits / (temperature if strategy.is_vote else temperature.clamp_min(1)), aggregation.weights
    )
    common_criterion = criterion
    if criterion.loss_targets is None and criterion.targets is None:
        common_criterion = replace(criterion, loss_targets=criterion.mask_excluded_classes(scores).argmax(1))
    margins = common_criterion.compute_margin(scaled_logits)
    loss = _average_pivotal_margins(margins, pivot, aggregation.weights, progress)
    # The softened strategy is added because a plurality or one confident member can also decide.
    return LossTerms(loss + 0.3 * softness * criterion.compute_margin(scores), pivot), common_criterion


def _compute_top2_loss(logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float) -> LossTerms:
    """Under a top-2 vote, the target class need not be any member's first choice.

    It wins once more than half of 2M events hold: that it is among a member's two best classes, and that the label is
    not. First choices matter only in a tie, when both classes are among every member's two best.
    """
    vote_terms, common_criterion = _compute_vote_terms(logits, aggregation, criterion, progress)
    if logits.shape[2] == 2 or common_criterion.loss_targets is None:
        return vote_terms
    scaled_logits = logits / aggregation.scales
    target_margins = _compute_top2_margin(scaled_logits, common_criterion.loss_targets)
    event_margins = torch.cat([target_margins, -_compute_top2_margin(scaled_logits, criterion.labels)])
    event_weights = aggregation.weights.repeat(2) / 2
    count_value = _compute_weighted_quantile(event_margins.detach(), event_weights)
    tie_value = vote_terms.value.minimum(target_margins.detach().amin(0))
    count_loss = _average_pivotal_margins(event_margins, count_value, event_weights, progress)
    return LossTerms(torch.where(tie_value > count_value, vote_terms.loss, count_loss), tie_value.maximum(count_value))


def _compute_random_member_loss(
    logits: Tensor, aggregation: Aggregation, criterion: Criterion, progress: float
) -> LossTerms:
    """When one member is drawn at random, every misclassifying member counts (after Dbouk and Shanbhag 2022).

    The weights narrow from all members to the nearest boundary not yet crossed, and include those just crossed.
    """
    scaled_logits = logits / aggregation.scales
    margins = replace(criterion, loss_targets=None).compute_margin(scaled_logits)
    gaps = -margins.detach()
    is_correct = gaps >= 0
    mean_gap = (gaps * is_correct).sum(0) / is_correct.sum(0).clamp_min(1)
    nearest_gap = gaps.masked_fill(~is_correct, torch.inf).amin(0).minimum(mean_gap)
    width = torch.lerp(0.7 * mean_gap, 0.4 * nearest_gap, progress) + 0.01
    loss_weights = torch.sigmoid(gaps / _decay_geometrically(0.12, 0.05, progress)) * torch.exp(-gaps.relu() / width)
    if criterion.loss_targets is not None and progress <= 0.3:
        margins = criterion.compute_margin(scaled_logits)
    wrong_fraction = aggregation.weights @ (~is_correct).float()
    return LossTerms(aggregation.weights @ (loss_weights * margins), wrong_fraction - 1 - 0.01 * nearest_gap.tanh())


def _average_pivotal_margins(margins: Tensor, pivot: Tensor, weights: Tensor, progress: float) -> Tensor:
    """Average `margins` [M,N] without those far above zero or far below `pivot` [N] (after Yu et al. 2022)."""
    gaps = -margins.detach()
    upper_width = _decay_geometrically(0.15, 0.04, progress) + pivot.relu()
    lower_width = (1.5 - progress) * pivot.abs() + upper_width
    loss_weights = torch.sigmoid(gaps / upper_width) * torch.sigmoid(2 * (pivot.abs() - gaps) / lower_width)
    loss_weights = weights[:, None] * loss_weights
    return (loss_weights * margins).sum(0) / loss_weights.sum(0).clamp_min(1e-12)


def _compute_top2_margin(logits: Tensor, class_indices: Tensor) -> Tensor:
    """Return how far [M,N] each sample's class is inside each member's two best classes."""
    return gather_class_scores(logits, class_indices) - mask_class_scores(logits, class_indices).topk(2).values[..., 1]


def _compute_weighted_quantile(values: Tensor, weights: Tensor, quantile: float = 0.5) -> Tensor:
    sorted_values, sort_indices = values.sort(0)
    is_below_quantile = weights[sort_indices].cumsum(0) < quantile - 1e-6
    quantile_index = is_below_quantile.sum(0, keepdim=True).clamp_max(len(values) - 1)
    return sorted_values.gather(0, quantile_index)[0]


def _decay_geometrically(first_value: float, last_value: float, progress: float) -> float:
    return first_value * (last_value / first_value) ** progress


_LOSSES: dict[AttackLoss, LogitLoss] = {
    "scores": compute_score_margin_loss,
    "mean_logit": _compute_mean_logit_loss,
    "vote": _compute_vote_loss,
    "top2": _compute_top2_loss,
    "random_member": _compute_random_member_loss,
}
