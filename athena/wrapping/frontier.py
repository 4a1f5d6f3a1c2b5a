"""The frontier of latency against accuracy over subsets of the candidate transformations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from athena.core.errors import AthenaError
from athena.core.hardware import get_model_device
from athena.core.progress import track_progress
from athena.core.threat import Threat
from athena.data import Data
from athena.ensemble import Member
from athena.ensemble.frozen import freeze_network
from athena.selection.candidates import (
    ATTACK_STEPS,
    Candidate,
    attack_undefended_model,
    compute_candidate_logits,
    measure_member_latency,
    predict_subset,
    run_forward_selection,
    score_images,
    sum_latencies,
)
from athena.strategies import Strategy
from athena.transforms import Transform

# Successive halving: each round ends at this fraction of the images, and then keeps this many candidates.
_ROUNDS = ((0.12, 12), (0.35, 8), (1.0, 8))
_MIN_ROUND_IMAGES = 20
_MIN_VOTE_SIZE = 3
_LATENCY_BUCKET_RATIO = 1.5


class FrontierPoint(BaseModel):
    """One set of members, measured on the calibration images that selected it.

    Attributes:
        transforms: The specs of the members' transformations.
        latency: The estimated served seconds for one image.
        clean_accuracy: The accuracy of their vote on the clean images.
        zero_knowledge_accuracy: Its accuracy under a short attack on the undefended model.
        accuracy_loss: The estimated loss of clean accuracy, plus one standard error.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    transforms: list[dict[str, Any]]
    latency: float
    clean_accuracy: float
    zero_knowledge_accuracy: float
    accuracy_loss: float


class Frontier(BaseModel):
    """The sets of members that no smaller and faster set outperforms.

    Attributes:
        threat: The `Threat.to_json()` that they were selected against.
        strategy: The name of the strategy that they were selected for.
        points: The sets, from the lowest to the highest score.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    threat: dict[str, Any]
    strategy: str
    points: list[FrontierPoint]

    def __str__(self) -> str:
        lines = ["Frontier, on the calibration images (optimistic):", "  members  est. latency   clean  zero-knowledge"]
        lines += [
            f"{len(point.transforms):9}{1000 * point.latency:11.1f} ms"
            f"{point.clean_accuracy:8.1%}{point.zero_knowledge_accuracy:16.1%}"
            for point in self.points
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class FrontierSearch:
    """The problem that `build_frontier` solves.

    Attributes:
        model: The undefended model.
        model_latency: Its served seconds for one image.
        threat: The threat to select against.
        strategy: The strategy of the vote.
        max_accuracy_loss: The clean accuracy that a set may lose, as a fraction of the images.
        max_members: The size of the largest set.
        seed: The seed of the attack and of randomized transformations.
    """

    model: nn.Module
    model_latency: float
    threat: Threat
    strategy: Strategy
    max_accuracy_loss: float
    max_members: int
    seed: int


def build_frontier(search: FrontierSearch, transforms: Sequence[Transform], data: Data, *, progress: bool) -> Frontier:
    """Search the subsets of `transforms` for the best trade-offs of latency against accuracy.

    Args:
        search: The model, threat and limits.
        transforms: The candidate transformations.
        data: The calibration images, in random order.
        progress: Whether to show progress on standard error.

    Returns:
        The frontier of the sets that stay within `search.max_accuracy_loss`.

    Raises:
        AthenaError: If no set does.
    """
    candidates, scorer = _run_successive_halving(search, transforms, data, progress)
    # Greedy selection ignores latency, so it is repeated under tighter limits, where it takes cheaper members.
    max_latency = sum_latencies(run_forward_selection(candidates, scorer, search.max_members))
    while (max_latency := max_latency / 2) >= min(candidate.latency for candidate in candidates):
        run_forward_selection(candidates, scorer, search.max_members, max_latency)
    subsets = scorer.find_pareto_subsets()
    if not subsets:
        raise AthenaError(
            f"No set of members stays within max_accuracy_loss={search.max_accuracy_loss:g}. Increase it."
        )
    points = [scorer.measure_subset(subset) for subset in subsets]
    return Frontier(threat=search.threat.to_json(), strategy=search.strategy.name, points=points)


@dataclass(frozen=True)
class _SubsetScore:
    value: float
    accuracy_loss: float


class _SubsetScorer:
    """Scores subsets of candidates on the images of `data`, and remembers every subset that it has scored."""

    def __init__(self, search: FrontierSearch, undefended: Candidate, data: Data) -> None:
        self._search = search
        self._undefended = undefended
        self._data = data
        self._scores: dict[tuple[Candidate, ...], _SubsetScore] = {}
        self._undefended_scores = score_images([undefended], data.labels, search.strategy)[0]

    def __call__(self, subset: Sequence[Candidate]) -> float:
        if tuple(subset) not in self._scores:
            image_scores = score_images(subset, self._data.labels, self._search.strategy)
            losses = self._estimate_losses(subset, image_scores[0])
            # A set is biased towards the images that selected it, so its loss is counted one standard error higher.
            accuracy_loss = float(losses.mean() + losses.std() / math.sqrt(len(losses)))
            penalty = 3 * max(0, accuracy_loss - self._search.max_accuracy_loss)
            size_bonus = 0.01 * len(subset)  # larger sets vary less on new images
            value = float(image_scores.sum(0).mean()) - penalty + size_bonus
            self._scores[tuple(subset)] = _SubsetScore(value, accuracy_loss)
        return self._scores[tuple(subset)].value

    def find_pareto_subsets(self) -> list[tuple[Candidate, ...]]:
        """Return the scored subsets within the accuracy limit that no smaller and faster one outscores, worst first."""
        max_loss = self._search.max_accuracy_loss + 1e-6
        subsets = [subset for subset, score in self._scores.items() if score.accuracy_loss <= max_loss]
        # Fewer than three members can't outvote one, so such a set ranks below all others.
        subsets.sort(key=lambda subset: (len(subset) >= _MIN_VOTE_SIZE, self(subset)), reverse=True)
        pareto_costs: dict[tuple[Candidate, ...], tuple[int, int]] = {}
        for subset in subsets:
            bucket = round(math.log(sum_latencies(subset), _LATENCY_BUCKET_RATIO))
            if not any(size <= len(subset) and other_bucket <= bucket for size, other_bucket in pareto_costs.values()):
                pareto_costs[subset] = len(subset), bucket
        return list(reversed(pareto_costs))

    def measure_subset(self, subset: tuple[Candidate, ...]) -> FrontierPoint:
        """Return the frontier point of a scored `subset`."""
        accuracies = (predict_subset(subset, self._search.strategy) == self._data.labels).double().mean(1)
        return FrontierPoint(
            transforms=[candidate.member.transform.spec for candidate in subset],
            latency=sum_latencies(subset),
            clean_accuracy=float(accuracies[0]),
            zero_knowledge_accuracy=float(accuracies[1]),
            accuracy_loss=self._scores[subset].accuracy_loss,
        )

    def _estimate_losses(self, subset: Sequence[Candidate], clean_scores: Tensor) -> Tensor:
        """Return the loss [N] of clean accuracy on each image, relative to the undefended model."""
        if not self._data.labels_are_predictions:
            return self._undefended_scores - clean_scores
        # Most changed predictions were uncertain, and as often wrong as right: count the probability given up.
        probabilities = self._undefended.logits[0].softmax(1)
        labels = predict_subset(subset, self._search.strategy)[0]
        return probabilities.amax(1) - probabilities.gather(1, labels[:, None])[:, 0]


def _run_successive_halving(
    search: FrontierSearch, transforms: Sequence[Transform], data: Data, progress: bool
) -> tuple[list[Candidate], _SubsetScorer]:
    """Return the candidates that survive all rounds with their logits on all of `data`, and a scorer for them."""
    with track_progress("Selecting members", 2 * ATTACK_STEPS + len(transforms), show=progress) as update_progress:
        adversarial = attack_undefended_model(search.model, data, search.threat, search.seed)
        update_progress(2 * ATTACK_STEPS, "attacked the undefended model")
        sample_images = adversarial[:2].to(get_model_device(search.model, adversarial.device))
        network = freeze_network(search.model, sample_images) or search.model
        identity = Member("clean", network)
        undefended = Candidate(identity, compute_candidate_logits(identity, data.pixels, adversarial, search.seed), 0)
        # Serving compiles the network but not the transformation, whose time is what a member adds to the identity.
        identity_latency = measure_member_latency(identity, adversarial[:1])
        candidates = []
        for transform in transforms:
            member = Member(transform, network)
            transform_latency = max(0, measure_member_latency(member, adversarial[:1]) - identity_latency)
            candidates.append(Candidate(member, undefended.logits[:, :0], search.model_latency + transform_latency))
        start = 0
        for fraction, survivor_count in _ROUNDS:
            end = min(len(data), max(_MIN_ROUND_IMAGES, math.ceil(fraction * len(data))))
            for index, candidate in enumerate(candidates):
                logits = compute_candidate_logits(
                    candidate.member, data.pixels[start:end], adversarial[start:end], search.seed
                )
                candidates[index] = replace(candidate, logits=torch.cat([candidate.logits, logits], 1))
                update_progress((end - start) / len(data) * 2, candidate.member.name)
            scorer = _SubsetScorer(search, replace(undefended, logits=undefended.logits[:, :end]), data[:end])
            if end == len(data):
                break
            candidates = _select_survivors(candidates, scorer, max(survivor_count, search.max_members))
            start = end
    return candidates, scorer


def _select_survivors(candidates: list[Candidate], scorer: _SubsetScorer, survivor_count: int) -> list[Candidate]:
    """Return the best candidates by forward selection, with the fastest one and the identity, which loses nothing."""
    survivors = run_forward_selection(candidates, scorer, survivor_count)
    fastest = min(candidates, key=lambda candidate: candidate.latency)
    return [
        candidate
        for candidate in candidates
        if candidate in survivors or candidate is fastest or candidate.member.name == "clean"
    ]
