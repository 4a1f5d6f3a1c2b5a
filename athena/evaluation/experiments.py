"""The experiments of a study beside its evaluations. Each gives JSON."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from athena import attacks
from athena.attacks import AttackResult
from athena.attacks.attacked_model import AttackedModel
from athena.attacks.greedy_members import run_greedy_attack
from athena.core import seeds
from athena.core.intervals import ProportionEstimate
from athena.core.progress import track_progress
from athena.ensemble.smoothing import Smoothed
from athena.evaluation.context import EvaluationContext, ImageBatch
from athena.evaluation.plans import EFFORTS
from athena.evaluation.threat_models import run_partial_knowledge_attack
from athena.evaluation.transfer import SparseImages
from athena.evaluation.worst_case import WorstCase

_DISSIMILARITY_LIMITS = (0.05, 0.1, 0.2, 0.3, 0.5, 1.0)
_CERTIFICATION_SAMPLE_COUNTS = {"quick": 100, "standard": 500, "thorough": 5000}
_KNOWN_FRACTIONS = (0.2, 0.4, 0.6, 0.8, 1.0)

ImageSink = Callable[[str, Tensor], object]
"""Receives, under a name, images [N,C,H,W] that are within the study's threat."""


def measure_greedy_attack(
    context: EvaluationContext, show_progress: bool, limits: Sequence[float] = _DISSIMILARITY_LIMITS
) -> list[dict[str, Any]]:
    """Return the accuracy under the greedy attack at each of the dissimilarity `limits`."""

    def attack(batch: ImageBatch) -> dict[str, Tensor]:
        clean = batch.feasible_set.clean
        results = run_greedy_attack(context.model, clean, replace(batch.criterion, targets=None), limits)
        scorer = replace(context.scorer, clean=clean, labels=batch.criterion.labels)
        is_correct = [scorer.is_correct(images, scorer.predict(images, "greedy")) for images in results]
        return {"correct": torch.stack(is_correct).float().mean(1).cpu()}

    batch_outcomes = []
    with track_progress("Greedy attack", len(context.data), show=show_progress) as update_progress:
        for batch in context.iterate_batches():
            with seeds.seeded(context.seed, "greedy", int(batch.indices[0])):
                stored = context.state_store.get_or_compute(partial(attack, batch), "greedy", limits, batch.indices)
            batch_outcomes.append(stored["correct"])
            update_progress(len(batch.indices), "all limits")
    outcomes = zip(limits, torch.cat(batch_outcomes, 1), strict=True)
    return [{"cap": limit, "accuracy": _to_json(correct)} for limit, correct in outcomes]


def measure_smoothing_certificate(context: EvaluationContext, smoothed: Smoothed, effort: str) -> dict[str, Any]:
    """Return the certified accuracy by L2 radius, and at the radius of the smallest L2 ball around the threat."""
    sample_count = _CERTIFICATION_SAMPLE_COUNTS[effort]

    def certify() -> dict[str, Tensor]:
        with seeds.seeded(context.seed, "certificate"):
            certificate = smoothed.certify(context.data.pixels, draws=sample_count)
        return {"radii": torch.where(certificate.labels.cpu() == context.data.labels, certificate.radius.cpu(), -1)}

    radii = context.state_store.get_or_compute(certify, "certificate", smoothed.sigma, *smoothed.parameters())["radii"]
    threat_radius = context.threat.compute_l2_radius(context.data.shape)
    curve_radii = [smoothed.sigma * step / 4 for step in range(13)]
    return {
        "sigma": smoothed.sigma,
        "draws": sample_count,
        "radius": threat_radius,
        "accuracy": _to_json(radii >= threat_radius),
        "curve": [{"radius": radius, "accuracy": _to_json(radii >= radius)} for radius in curve_radii],
    }


def measure_partial_knowledge(
    context: EvaluationContext, effort: str, add_images: ImageSink, show_progress: bool
) -> list[dict[str, Any]]:
    """Return the accuracy against the number of members that the attacker knows."""
    points = {}
    with track_progress("Attacking with some members known", sum(_KNOWN_FRACTIONS), show=show_progress) as update:
        context = replace(context, update_progress=update)
        for fraction in _KNOWN_FRACTIONS:
            worst_case = WorstCase.start(context, f"grey-box with {fraction:.0%} of the members")
            member_count = run_partial_knowledge_attack(context, worst_case, EFFORTS[effort], fraction, fraction)
            add_images(f"an attacker with {member_count} members", worst_case.images)
            accuracy = context.estimate_accuracy(worst_case.images, "known members")
            points[member_count] = {"members": member_count, "accuracy": asdict(accuracy)}
    return list(points.values())


def measure_other_attacks(
    context: EvaluationContext, undefended: nn.Module, correct: Tensor, add_images: ImageSink, show_progress: bool
) -> list[dict[str, Any]]:
    """Return the accuracy under further zero-knowledge attacks, most of which have a budget of another kind.

    `add_images` gets those images within the threat that succeed more often than the defense's `correct` [N] allows.
    """
    if not AttackedModel(undefended, context.model.sample, probe_thoroughly=False).surrogates:
        return []
    threat = context.threat
    _, height, width = context.data.shape
    pixel_count = max(1, min(100, height * width // 20))
    side = min(height, width, max(2, min(height, width) // 6))
    other_attacks: dict[tuple[str, str], Callable[..., AttackResult]] = {
        ("Carlini-Wagner", str(threat)): partial(attacks.carlini_wagner, threat=threat),
        ("DeepFool", str(threat)): partial(attacks.deepfool, threat=threat),
        ("universal", str(threat)): partial(attacks.universal, threat=threat),
        ("JSMA", f"{pixel_count} pixels"): partial(attacks.jsma, pixels=pixel_count),
        ("one-pixel", "1 pixel"): partial(attacks.one_pixel, population=min(400, 2 * height * width)),
        ("rotation and translation", "15 degrees, 2 pixels"): attacks.spatial,
        ("patch", f"{side}x{side} pixels"): partial(attacks.patch, side=side),
    }

    def run(name: str, limit: str) -> dict[str, Tensor]:
        result = other_attacks[name, limit](undefended, context.data.pixels, context.data.labels, seed=context.seed)
        outcomes = {"undefended": result.correct, "defense": context.score(result.adversarial, name).float().mean(0)}
        indices = ((outcomes["defense"] < correct) & (limit == str(threat))).nonzero().flatten()
        return outcomes | {"indices": indices, "images": result.adversarial[indices]}

    rows = []
    with track_progress("Other attacks on the undefended model", len(other_attacks), show=show_progress) as update:
        for name, limit in other_attacks:
            stored = context.state_store.get_or_compute(partial(run, name, limit), name, correct)
            if len(stored["indices"]):
                add_images(name, SparseImages(stored["indices"], stored["images"]).to_dense(context.data))
            accuracies = {"undefended": _to_json(stored["undefended"]), "accuracy": _to_json(stored["defense"])}
            rows.append({"name": name, "limit": limit, **accuracies})
            update(1, name)
    return rows


def _to_json(outcomes: Tensor) -> dict[str, float]:
    return asdict(ProportionEstimate.from_outcomes(outcomes))
