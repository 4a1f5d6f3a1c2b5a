"""The best subset of an ensemble within limits on size and latency, and learned member weights."""

from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from athena.attacks.criterion import gather_class_scores
from athena.classifiers.matching import load_evaluation_data
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.intervals import ProportionEstimate
from athena.core.models import enable_gradients
from athena.core.optimization import minimize_lbfgs
from athena.core.progress import track_progress
from athena.core.threat import Threat
from athena.data import Data
from athena.data.duplicates import group_duplicate_images
from athena.data.provenance import extend_provenance
from athena.ensemble import Ensemble
from athena.ensemble.ensemble import require_ensemble
from athena.selection.candidates import (
    ATTACK_STEPS,
    Candidate,
    attack_undefended_model,
    build_equal_weights,
    compute_candidate_logits,
    measure_member_latency,
    predict_subset,
    require_valid_limits,
    run_forward_selection,
    score_images,
    stack_logits,
    sum_latencies,
)
from athena.selection.member_diversity import compute_psi
from athena.strategies import Strategy

_MIN_IMAGE_COUNT = 30
_DEFAULT_MAX_MEMBERS = 12


@dataclass(frozen=True)
class SubsetResult:
    """A subset of the members, measured on images that were not used to select it.

    Attributes:
        members: The member names.
        seconds: The sum of the members' latencies for one image.
        clean: The clean accuracy of their vote, without detectors.
        zero_knowledge: Its accuracy on adversarial examples for the undefended model.
        psi: `Diversity.psi` on those adversarial examples.
    """

    members: list[str]
    seconds: float
    clean: ProportionEstimate
    zero_knowledge: ProportionEstimate
    psi: float


@dataclass(frozen=True)
class Selection:
    """The result of `select`.

    Attributes:
        defense: The ensemble of the selected members.
        chosen: Its measurements.
        whole: The measurements of the original ensemble.
        frontier: The measurements of the best subset of each size.
        threat: The threat that the members were selected against.
    """

    defense: Ensemble = field(repr=False)
    chosen: SubsetResult
    whole: SubsetResult = field(repr=False)
    frontier: list[SubsetResult] = field(repr=False)
    threat: Threat

    def to_json(self) -> dict[str, Any]:
        """Return the threat, the selected members' weights and all measurements."""
        return {
            "threat": self.threat.to_json(),
            "weights": self.defense.weights.tolist(),
            "chosen": asdict(self.chosen),
            "whole": asdict(self.whole),
            "frontier": [asdict(result) for result in self.frontier],
        }


def select(
    defense: Ensemble,
    held_out: object,
    threat: Threat,
    *,
    max_members: int | None = None,
    max_latency: float | None = None,
    weighted: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Selection:
    """Select the members with the best accuracy on clean images and under an attack on the undefended model.

    This optimizes zero-knowledge accuracy: `athena.evaluate` gives the white-box accuracy of the result.

    Args:
        defense: The ensemble, which must have an `undefended` model.
        held_out: At least 30 labeled images that no member was trained on. Two thirds select the members and are
            recorded in the result's provenance, so that later evaluations exclude them. The rest measure the result.
        threat: The threat to select against.
        max_members: The maximum number of members. The default is 12, or no limit if `max_latency` is given.
        max_latency: The maximum sum of the members' seconds for one image on this machine.
        weighted: Whether to learn the weights of the selected members too.
        seed: The seed of the split and of the attack.
        progress: Whether to show progress on standard error.

    Returns:
        The smaller ensemble, with any detectors calibrated again, and the measurements.

    Raises:
        AthenaError: If a limit is invalid or no member fits it, or `held_out` has too few images.
    """
    require_valid_limits(max_members, max_latency)
    data = _load_selection_data(defense, held_out)
    max_members = max_members or (len(defense.members) if max_latency else _DEFAULT_MAX_MEMBERS)
    strategy = defense.get_strategy()
    is_test = draw_test_mask(data, len(data) // 3, seed)
    candidates = _evaluate_members(defense, data, threat, seed, progress)
    fitting_candidates = [replace(candidate, logits=candidate.logits[:, ~is_test]) for candidate in candidates]
    test_candidates = [replace(candidate, logits=candidate.logits[:, is_test]) for candidate in candidates]
    fitting_data = data[~is_test]

    def score_subset(subset: list[Candidate]) -> float:
        return float(score_images(subset, fitting_data.labels, strategy).mean())

    with seeds.seeded(seed, "selection"):
        ranking = run_forward_selection(fitting_candidates, score_subset, max_members, max_latency)
        sizes = range(1, len(ranking) + 1)
        best = max((ranking[:size] for size in sizes), key=score_subset)
        weights = _fit_weights(best, fitting_data.labels, strategy) if weighted else build_equal_weights(best)
        indices = [fitting_candidates.index(candidate) for candidate in ranking]
        test_ranking = [test_candidates[index] for index in indices]
        return Selection(
            _build_variant(defense, fitting_candidates, indices[: len(best)], weights, fitting_data),
            _measure_subset(test_ranking[: len(best)], data.labels[is_test], strategy, weights),
            _measure_subset(test_candidates, data.labels[is_test], strategy, defense.weights.cpu()),
            [_measure_subset(test_ranking[:size], data.labels[is_test], strategy) for size in sizes],
            threat,
        )


def learn_weights(
    defense: Ensemble, held_out: object, threat: Threat, *, seed: int = 0, progress: bool = True
) -> Ensemble:
    """Weight the members for accuracy on clean images and under an attack on the undefended model.

    Args:
        defense: The ensemble, which must have an `undefended` model.
        held_out: At least 30 labeled images that no member was trained on. They are recorded in the result's
            provenance, so that later evaluations exclude them.
        threat: The threat of the attack.
        seed: The seed of the attack.
        progress: Whether to show progress on standard error.

    Returns:
        The same members with the learned weights, and any detectors calibrated again.

    Raises:
        AthenaError: If `defense` has no undefended model, or `held_out` has too few images.
    """
    data = _load_selection_data(defense, held_out)
    candidates = _evaluate_members(defense, data, threat, seed, progress)
    weights = _fit_weights(candidates, data.labels, defense.get_strategy())
    return _build_variant(defense, candidates, range(len(candidates)), weights, data)


def draw_test_mask(data: Data, test_count: int, seed: int) -> Tensor:
    """Return [N] booleans that mark about `test_count` random images of `data`, with all duplicates on one side.

    Raises:
        AthenaError: If so many images are duplicates of each other that none can be held out.
    """
    group_indices = group_duplicate_images(data)
    with seeds.seeded(seed, "selection split"):
        group_ranks = torch.randperm(len(data))[group_indices]
    is_test = group_ranks < group_ranks.sort().values[test_count]
    if not is_test.any():
        raise AthenaError(f"Too many of the {len(data)} images are near-duplicates to hold any out. Pass other images.")
    return is_test


def _load_selection_data(defense: Ensemble, held_out: object) -> Data:
    require_ensemble(defense)
    if defense.has_custom_decision:
        raise AthenaError(
            f"Selection models the strategy's vote, but {type(defense).__name__} overrides that decision."
        )
    data = load_evaluation_data(defense, held_out, for_fitting=True)
    if len(data) < _MIN_IMAGE_COUNT:
        raise AthenaError(f"held_out must have at least {_MIN_IMAGE_COUNT} images, ideally thousands, got {len(data)}.")
    return data


def _evaluate_members(defense: Ensemble, data: Data, threat: Threat, seed: int, progress: bool) -> list[Candidate]:
    """Return each member of `defense` with its latency and its logits on `data`, clean and attacked."""
    if defense.undefended is None:
        raise AthenaError("Selection attacks the undefended model: build the Ensemble with undefended=.")
    candidates = []
    with track_progress("Evaluating members", len(defense.members) + ATTACK_STEPS, show=progress) as update_progress:
        adversarial = attack_undefended_model(defense.undefended, data, threat, seed)
        update_progress(ATTACK_STEPS, "attacked the undefended model")
        for member in defense.members:
            logits = compute_candidate_logits(member, data.pixels, adversarial, seed)
            candidates.append(Candidate(member, logits, measure_member_latency(member, adversarial[:1])))
            update_progress(1, member.name)
    return candidates


def _measure_subset(
    subset: Sequence[Candidate], labels: Tensor, strategy: Strategy, weights: Tensor | None = None
) -> SubsetResult:
    is_correct = predict_subset(subset, strategy, weights) == labels
    return SubsetResult(
        members=[candidate.member.name for candidate in subset],
        seconds=sum_latencies(subset),
        clean=ProportionEstimate.from_outcomes(is_correct[0]),
        zero_knowledge=ProportionEstimate.from_outcomes(is_correct[1]),
        psi=compute_psi(torch.stack([candidate.logits[1].argmax(1) == labels for candidate in subset])),
    )


def _fit_weights(subset: Sequence[Candidate], labels: Tensor, strategy: Strategy) -> Tensor:
    """Return the weights [M] that maximize the likelihood of `labels`, regularized towards equal weights."""
    with enable_gradients():
        logits = stack_logits(subset)
        repeated_labels = labels.repeat(2)
        log_weights = torch.zeros(len(subset))

    def compute_loss() -> Tensor:
        # The offset keeps the images that every member misclassifies from dominating the loss.
        likelihoods = gather_class_scores(strategy.soften(logits, log_weights.softmax(0)), repeated_labels).exp() + 0.05
        return log_weights.square().sum() / len(repeated_labels) - likelihoods.log().mean()

    minimize_lbfgs(compute_loss, [log_weights], 40, tolerance=1e-6)
    return log_weights.softmax(0)


def _build_variant(
    defense: Ensemble, candidates: Sequence[Candidate], indices: Sequence[int], weights: Tensor, data: Data
) -> Ensemble:
    """Return the members at `indices` with `weights`, given all `candidates` with their logits on `data`.

    A detector that depends on the members gets the threshold at which it rejects no more of `data` than before.
    """
    clean_logits = torch.stack([candidate.logits[0] for candidate in candidates])
    detectors = [copy(detector) for detector in defense.detectors]
    for detector in detectors:
        if detector.depends_on_members:
            previous_scores = detector.compute_scores(data.images, clean_logits, defense.weights.cpu())
            accepted_count = int((previous_scores <= detector.threshold).sum())
            scores = detector.compute_scores(data.images, clean_logits[list(indices)], weights)
            detector.threshold = float(scores.kthvalue(min(accepted_count + 1, len(data))).values)
    provenance = None if defense.is_private else extend_provenance(defense.provenance, data, "selection")
    return defense.variant(members=indices, weights=weights, detectors=detectors, provenance=provenance)
