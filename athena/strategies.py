"""Strategies, which combine member logits [M,N,K] into one label for each image.

Weights are float32 [M] and sum to one. No built-in strategy depends on the member order: a tied vote goes to the class
with more first choices, then to the higher mean probability, then to the lower class index. "partition_vote" and
"minimax" break ties by class index alone, as their certificates require.

Attacks call these functions at every step, so they use neither host synchronization nor float64, which MPS lacks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.models import promote_predicted_classes

AttackLoss = Literal["scores", "mean_logit", "vote", "top2", "random_member"]
"""The loss in `attacks/losses.py` that fits a strategy. "scores" is the margin of `soften`, and fits any."""

# Votes and probabilities are summed in int64 fixed point. Integer addition is associative, so member order is moot.
_FIXED_POINT_SCALE = 2.0**40
_VOTE_TIE_TOLERANCE = int(1e-7 * _FIXED_POINT_SCALE)  # float32 weights of 0.1 and 0.2 tie with one of 0.3


@dataclass(frozen=True)
class Strategy:
    """A rule that combines members, with what attacks and early stopping need to know about it.

    Attributes:
        name: The name in reports. A user-defined strategy can't reuse a built-in name.
        decide: Maps (logits [M,N,K], weights [M]) to the real labels [N].
        soften: Maps the same arguments to differentiable log-scores [N,K] that approximate `decide`.
        compute_votes: Maps logits to values [M,N,K] in [0,1], if `decide` returns the class with the highest weighted
            sum of those values. It enables early stopping.
        attack_loss: The loss that gradient attacks use.
        is_vote: Whether `decide` depends on each member's ranking of the classes, and not on the logits' scale.
        is_randomized: Whether `decide` draws random numbers.
        select_members: Maps (weights, image count) to member indices [N], if `decide` returns the label of that one
            member for each image. Only those members are then run.
    """

    name: str
    decide: Callable[[Tensor, Tensor], Tensor]
    soften: Callable[[Tensor, Tensor], Tensor]
    compute_votes: Callable[[Tensor], Tensor] | None = None
    attack_loss: AttackLoss = "scores"
    is_vote: bool = False
    is_randomized: bool = False
    select_members: Callable[[Tensor, int], Tensor] | None = None

    def __post_init__(self) -> None:
        if self.attack_loss not in get_args(AttackLoss):
            raise build_unknown_name_error("attack_loss", self.attack_loss, get_args(AttackLoss))

    def compute_scores(self, logits: Tensor, weights: Tensor) -> Tensor:
        """Return finite log-scores [N,K] whose argmax is `decide` and whose gradient is that of `soften`.

        Args:
            logits: Finite member logits [M,N,K].
            weights: Member weights [M].
        """
        labels = self.decide(logits.detach(), weights)
        return promote_predicted_classes(self.soften(logits, weights), labels).log_softmax(1)


def compute_vote_fractions(member_labels: Tensor, weights: Tensor, class_count: int) -> Tensor:
    """Return the float32 sum [N,K] of `weights` [M] that votes for each class, given `member_labels` [M,N]."""
    return _count_votes(member_labels, weights, class_count).float() / _FIXED_POINT_SCALE


def compute_minimax_scores(logits: Tensor, weights: Tensor) -> Tensor:
    """Return the float32 score [N,K] of each class in its worst pairwise contest.

    The score of class k is the minimum over j != k of the sum of `weights` [M] of the members whose `logits` [M,N,K]
    rank k strictly above j.
    """
    return _count_minimax_votes(logits, weights).float() / _FIXED_POINT_SCALE


def draw_members(weights: Tensor, image_count: int) -> Tensor:
    """Return `image_count` member indices, drawn independently with the probabilities `weights` [M]."""
    cumulative_weights = weights.cumsum(0)  # unlike `multinomial`, this exports with a free `image_count`
    samples = seeds.draw_uniform(weights, image_count, 1) * cumulative_weights[-1]
    return (samples >= cumulative_weights[:-1]).sum(1)


def _to_fixed_point(values: Tensor) -> Tensor:
    return (values * _FIXED_POINT_SCALE).long()


def _count_votes(member_labels: Tensor, weights: Tensor, class_count: int) -> Tensor:
    """Return the fixed-point sum [N,K] of `weights` for each class. MPS has no int64 `scatter_add`."""
    is_selected = member_labels[..., None] == torch.arange(class_count, device=member_labels.device)
    return (is_selected * _to_fixed_point(weights)[:, None, None]).sum(0)


def _count_minimax_votes(logits: Tensor, weights: Tensor) -> Tensor:
    """Return `compute_minimax_scores` in fixed point. The loop over opponents avoids a tensor [M,N,K,K]."""
    fixed_weights = _to_fixed_point(weights)[:, None, None]
    class_indices = torch.arange(logits.shape[2], device=logits.device)
    min_counts = fixed_weights.sum(0)
    for opponent in range(logits.shape[2]):
        counts = ((logits > logits[..., opponent, None]) * fixed_weights).sum(0)
        min_counts = torch.where(class_indices == opponent, min_counts, torch.minimum(min_counts, counts))
    return min_counts


def _sum_probabilities(logits: Tensor, weights: Tensor) -> Tensor:
    """Return the fixed-point weighted mean [N,K] of the members' probabilities."""
    return _to_fixed_point(logits.softmax(2) * weights[:, None, None]).sum(0)


def _select_winner(vote_counts: list[Tensor], probabilities: Tensor | None = None) -> Tensor:
    """Return the argmax [N] of `vote_counts[0]`. Later counts break ties, then `probabilities`, then the index."""
    is_tied = torch.ones_like(vote_counts[0], dtype=torch.bool)
    for counts in vote_counts:
        counts = torch.where(is_tied, counts, -2 * _VOTE_TIE_TOLERANCE)
        is_tied = counts >= counts.amax(1, keepdim=True) - _VOTE_TIE_TOLERANCE
    return torch.where(is_tied, 0 if probabilities is None else probabilities, -1).argmax(1)


def _find_top2_classes(logits: Tensor) -> Tensor:
    """Return each member's two best classes [M,N,2]. Unlike `topk`, equal logits go to the lower index."""
    first_classes = logits.argmax(2, keepdim=True)
    second_classes = logits.scatter(2, first_classes, -torch.inf).argmax(2, keepdim=True)
    return torch.cat([first_classes, second_classes], 2)


def _decide_majority(logits: Tensor, weights: Tensor) -> Tensor:
    vote_counts = _count_votes(logits.argmax(2), weights, logits.shape[2])
    return _select_winner([vote_counts], _sum_probabilities(logits, weights))


def _decide_partition_vote(logits: Tensor, weights: Tensor) -> Tensor:
    return _select_winner([_count_votes(logits.argmax(2), weights, logits.shape[2])])


def _decide_minimax(logits: Tensor, weights: Tensor) -> Tensor:
    return _select_winner([_count_minimax_votes(logits, weights)])


def _decide_top2(logits: Tensor, weights: Tensor) -> Tensor:
    top2_classes = _find_top2_classes(logits)
    first_counts = _count_votes(top2_classes[..., 0], weights, logits.shape[2])
    second_counts = _count_votes(top2_classes[..., 1], weights, logits.shape[2])
    return _select_winner([first_counts + second_counts, first_counts], _sum_probabilities(logits, weights))


def _decide_mean_probability(logits: Tensor, weights: Tensor) -> Tensor:
    return _sum_probabilities(logits, weights).argmax(1)


def _decide_mean_logit(logits: Tensor, weights: Tensor) -> Tensor:
    if len(logits) == 1:
        return logits[0].argmax(1)
    # Logits are unbounded, so they can't be summed in fixed point. Sorting makes the summation order canonical.
    return (logits * weights[:, None, None]).permute(1, 2, 0).contiguous().sort(2).values.sum(2).argmax(1)


def _decide_random(logits: Tensor, weights: Tensor) -> Tensor:
    return logits.argmax(2).gather(0, draw_members(weights, logits.shape[1])[None])[0]


def _compute_top1_votes(logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_(2, logits.argmax(2, keepdim=True), 1)


def _compute_top2_votes(logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_(2, _find_top2_classes(logits), 1)


def _compute_probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(2)


def _compute_log_mean(log_values: Tensor, weights: Tensor) -> Tensor:
    return (log_values + weights.clamp_min(1e-30).log().to(log_values)[:, None, None]).logsumexp(0)


def _soften_probability(logits: Tensor, weights: Tensor) -> Tensor:
    return _compute_log_mean(logits.log_softmax(2), weights)


def _soften_mean_logit(logits: Tensor, weights: Tensor) -> Tensor:
    return (logits * weights.to(logits)[:, None, None]).sum(0).log_softmax(1)


def _soften_top2(logits: Tensor, weights: Tensor) -> Tensor:
    """Score each class by its soft membership in each member's top two, plus half a first vote for the tie rule."""
    if logits.shape[2] == 2:
        return _soften_probability(logits, weights)
    _, second_logits, third_logits = logits.topk(3, dim=2).values.split(1, dim=2)
    log_membership = logsigmoid(logits - torch.where(logits >= second_logits, third_logits, second_logits))
    return _compute_log_mean(torch.logaddexp(log_membership, logits.log_softmax(2) - 0.7), weights).log_softmax(1)


STRATEGIES = {
    strategy.name: strategy
    for strategy in (
        Strategy("majority", _decide_majority, _soften_probability, _compute_top1_votes, "vote", is_vote=True),
        Strategy("top2", _decide_top2, _soften_top2, _compute_top2_votes, "top2", is_vote=True),
        Strategy("mean_probability", _decide_mean_probability, _soften_probability, _compute_probabilities, "vote"),
        Strategy("mean_logit", _decide_mean_logit, _soften_mean_logit, attack_loss="mean_logit"),
        Strategy(
            "random",
            _decide_random,
            _soften_probability,
            attack_loss="random_member",
            is_vote=True,
            is_randomized=True,
            select_members=draw_members,
        ),
    )
}
PARTITION_VOTE = "partition_vote"
_BUILTIN_STRATEGIES = STRATEGIES | {
    PARTITION_VOTE: Strategy(
        PARTITION_VOTE, _decide_partition_vote, _soften_probability, _compute_top1_votes, "vote", is_vote=True
    ),
    "minimax": Strategy("minimax", _decide_minimax, _soften_mean_logit, attack_loss="mean_logit", is_vote=True),
}
# The paper's abbreviations. AVEO averages the members' outputs, which here are logits.
_NAME_BY_ABBREVIATION = {
    "mv": "majority",
    "t2mv": "top2",
    "avep": "mean_probability",
    "avel": "mean_logit",
    "aveo": "mean_logit",
    "rd": "random",
}


def get_strategy(strategy: str | Strategy) -> Strategy:
    """Return the built-in strategy of a name, or a `Strategy` object unchanged.

    Args:
        strategy: A name such as "majority", the paper's abbreviation such as "MV", or a `Strategy`.

    Raises:
        AthenaError: If the name is unknown, or a user-defined strategy has a built-in name, under which it would be
            reported and saved as the wrong rule.
    """
    name = strategy.name if isinstance(strategy, Strategy) else strategy
    key = str(name).lower().replace("-", "_")
    builtin = _BUILTIN_STRATEGIES.get(_NAME_BY_ABBREVIATION.get(key, key))
    if not isinstance(strategy, Strategy):
        if builtin is None:
            raise build_unknown_name_error("strategy", name, _BUILTIN_STRATEGIES)
        return builtin
    if builtin is not None and builtin != strategy:
        raise AthenaError(f"The strategy name {name!r} belongs to a built-in strategy. Use another name.")
    return strategy
