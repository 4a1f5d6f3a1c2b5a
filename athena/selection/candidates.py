"""Candidate members with their cached logits, and forward selection among them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from athena import attacks
from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import gather_class_scores
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.threat import Threat
from athena.data import Data
from athena.ensemble import Ensemble, Member
from athena.strategies import Strategy

ATTACK_STEPS = 5
_BLACK_BOX_QUERIES = 200
_TIMED_RUNS = 3
_SOFT_SCORE_SHARPNESS = 3


@dataclass(frozen=True, eq=False)
class Candidate:
    """A member that can be selected.

    Attributes:
        member: The member.
        logits: Its logits [2,N,K] on the clean images and on the adversarial examples for the undefended model.
        latency: Its seconds for one image.
    """

    member: Member
    logits: Tensor
    latency: float


def attack_undefended_model(model: nn.Module, data: Data, threat: Threat, seed: int) -> Tensor:
    """Return adversarial examples [N,C,H,W] for `model` on `data`, as a zero-knowledge attacker would craft them.

    Momentum makes the examples transfer best. A model without a gradient is attacked by queries.
    """
    if not AttackedModel(model, data[:8].images).surrogates:
        return attacks.square(
            model, data.pixels, data.labels, threat, queries=_BLACK_BOX_QUERIES, seed=seed
        ).adversarial
    attack = attacks.pgd if threat.geometry.is_discrete else attacks.mim
    return attack(model, data.pixels, data.labels, threat, steps=ATTACK_STEPS, seed=seed).adversarial


@torch.no_grad()
def compute_candidate_logits(member: Member, clean: Tensor, adversarial: Tensor, seed: int) -> Tensor:
    """Return the logits [2,N,K] of `member` on the `clean` and the `adversarial` images [N,C,H,W]."""
    single_member = Ensemble([member])
    with seeds.seeded(seed, "candidate", member.name):
        return torch.cat([single_member.member_logits(images).cpu() for images in (clean, adversarial)])


def measure_member_latency(member: Member, image: Tensor) -> float:
    """Return the median seconds that `member` takes for one `image` [1,C,H,W], after a warm-up."""
    single_member = Ensemble([member])
    durations = []
    for _ in range(1 + _TIMED_RUNS):
        start_time = time.perf_counter()
        single_member.predict(image).cpu()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def predict_subset(subset: Sequence[Candidate], strategy: Strategy, weights: Tensor | None = None) -> Tensor:
    """Return the labels [2,N] of the vote of `subset` on the clean and the adversarial images."""
    logits = stack_logits(subset)
    return strategy.decide(logits, build_equal_weights(subset) if weights is None else weights).view(2, -1)


def score_images(subset: Sequence[Candidate], labels: Tensor, strategy: Strategy) -> Tensor:
    """Return scores [2,N] in [0,1] for the vote of `subset` on each clean and each adversarial image.

    A score is the mean of the correctness and of a softened probability of the label in `labels` [N]. The soft half
    lowers the variance of a selection on few images.
    """
    soft_scores = strategy.soften(_SOFT_SCORE_SHARPNESS * stack_logits(subset), build_equal_weights(subset))
    probabilities = gather_class_scores(soft_scores, labels.repeat(2)).exp().view(2, -1)
    return ((predict_subset(subset, strategy) == labels) + probabilities) / 2


def stack_logits(subset: Sequence[Candidate]) -> Tensor:
    """Return the logits [M,2N,K] of `subset` on the clean images followed by the adversarial ones."""
    return torch.stack([candidate.logits.flatten(0, 1) for candidate in subset])


def build_equal_weights(subset: Sequence[Candidate]) -> Tensor:
    """Return weights [M] for `subset` that are equal and sum to 1."""
    return torch.full((len(subset),), 1 / len(subset))


def sum_latencies(subset: Sequence[Candidate]) -> float:
    """Return the seconds that the members of `subset` take for one image, one after another."""
    return sum(candidate.latency for candidate in subset)


def run_forward_selection(
    candidates: Sequence[Candidate],
    score_subset: Callable[[list[Candidate]], float],
    max_members: int,
    max_latency: float | None = None,
) -> list[Candidate]:
    """Repeatedly add the candidate that gives the highest score, for as long as one fits the limits.

    Args:
        candidates: The candidates.
        score_subset: Returns the score to maximize for a subset.
        max_members: The maximum number of members.
        max_latency: The maximum sum of the members' seconds for one image, or None for no limit.

    Returns:
        The selected candidates in order, so that each prefix is the selection for its size.

    Raises:
        AthenaError: If no candidate fits `max_latency`.
    """
    selected: list[Candidate] = []
    while len(selected) < max_members:
        extensions = [[*selected, candidate] for candidate in candidates if candidate not in selected]
        extensions = [subset for subset in extensions if max_latency is None or sum_latencies(subset) <= max_latency]
        if not extensions:
            break
        selected = max(extensions, key=score_subset)
    if not selected:
        min_latency = min(candidate.latency for candidate in candidates)
        raise AthenaError(f"No member fits max_latency={max_latency:g}: the fastest takes {min_latency:.3g} seconds.")
    return selected


def require_valid_limits(max_members: int | None, max_latency: float | None) -> None:
    """Raise `AthenaError` unless `max_members` is a positive integer and `max_latency` positive, where given."""
    if max_members is not None:
        require_counts(max_members=max_members)
    if max_latency is not None and not max_latency > 0:
        raise AthenaError(f"max_latency must be a positive number of seconds or None, got {max_latency}.")
