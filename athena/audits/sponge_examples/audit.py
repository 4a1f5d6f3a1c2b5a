"""The availability audit: the latency of sponge examples, and the timing side channel of a vote."""

from functools import partial
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.audits.datasets import load_query_images
from athena.audits.findings import Audit, Gallery, Table, format_percent
from athena.audits.sponge_examples.search import (
    POPULATION_SIZE,
    Workload,
    find_dense_images,
    find_split_vote_images,
    generate_extreme_images,
    measure_activation_density,
    measure_duration,
    run_genetic_search,
)
from athena.classifiers import as_classifier
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.progress import track_progress
from athena.ensemble import Ensemble, compile_model
from athena.output_defenses import remove_output_defenses
from athena.output_defenses.prediction import predict_labels

_EARLY_STOP = "ensemble, stopping early"
_FULL_PASS = "ensemble, full pass"
_TIMING_REPEAT_COUNT = 15
_MAX_IMAGE_COUNT = 200
_SPLIT_VOTE_AGREEMENT = 0.7


def availability(
    model: nn.Module, data: object, *, generations: int = 8, seed: int = 0, progress: bool = True
) -> Audit:
    """Search for the slowest single image, and measure what the latency of a prediction reveals.

    Gradient attacks search for split votes and dense activations, and a genetic search for latency itself. Both of the
    server's prediction paths are measured, and each transformation of an ensemble. Run it on an idle machine.

    Args:
        model: Any image classifier.
        data: Typical images, labeled or not, of which at most 200 are used.
        generations: The number of generations of the genetic search.
        seed: The seed of the searches.
        progress: Whether to show progress.

    Returns:
        An audit with the figures "seconds", "worst_of_full_pass", "timing_auc" and "density".

    Raises:
        AthenaError: If `data` has fewer than 12 images, or `generations` is not positive.
    """
    require_counts(generations=generations)
    classifier: Any = as_classifier(remove_output_defenses(model))
    sample = load_query_images(classifier, data).sample(_MAX_IMAGE_COUNT, seed=seed)
    if len(sample) < POPULATION_SIZE:
        raise AthenaError(f"data must have at least {POPULATION_SIZE} images, got {len(sample)}.")
    attacked_model = AttackedModel(classifier, sample.images)
    images = sample.images.to(attacked_model.device)
    predict = partial(predict_labels, compile_model(classifier, images))
    members = classifier.members if isinstance(classifier, Ensemble) else []
    workloads: dict[str, Workload] = {member.name: member.transform.run for member in members}
    workloads |= {_EARLY_STOP: partial(predict, early_stop=True), _FULL_PASS: predict}
    latencies = {}
    slowest_images = {}
    with seeds.seeded(seed, "availability"), track_progress("Searching", len(workloads), show=progress) as update:
        starts = images[:POPULATION_SIZE]
        split_images = find_split_vote_images(attacked_model, starts) if attacked_model.surrogates else starts
        dense_images = find_dense_images(classifier, starts) if attacked_model.surrogates else starts
        for name, workload in workloads.items():
            population = torch.cat([images[:2], split_images, dense_images, generate_extreme_images(images[0])])
            slowest_images[name] = run_genetic_search(workload, population, generations)
            latencies[name] = _measure_latencies(workload, predict, slowest_images[name], images)
            update(1, name)
        probes = torch.cat([images, split_images])
        agreement = predict(probes).agreement
        timing_aucs = {
            name: _measure_timing_auc(workloads[name], probes, agreement) for name in (_EARLY_STOP, _FULL_PASS)
        }
        densities = {
            "typical": measure_activation_density(classifier, starts),
            "worst": measure_activation_density(classifier, dense_images),
        }
    return _build_audit(latencies, timing_aucs, densities, slowest_images)


def _measure_latencies(workload: Workload, full_pass: Workload, slowest: Tensor, images: Tensor) -> dict[str, float]:
    """Return the median seconds of `workload` on typical `images` and on `slowest`, and its ratio to `full_pass`.

    The search's own timings are biased upward by selection, so these are new. A full pass precedes each, which leaves
    the caches in the same state.
    """
    calls = [
        [(full_pass, images[0]), (workload, slowest), (full_pass, images[0]), (workload, image)]
        for image in images[:_TIMING_REPEAT_COUNT]
    ]
    durations = torch.tensor([[measure_duration(*call) for call in repeat] for repeat in calls])
    full_pass_seconds, worst_seconds, _, typical_seconds = durations.median(0).values.tolist()
    return {"typical": typical_seconds, "worst": worst_seconds, "of_full_pass": worst_seconds / full_pass_seconds}


def _measure_timing_auc(workload: Workload, images: Tensor, agreement: Tensor | None) -> float | None:
    """Return the AUC with which the duration of `workload` detects a split vote, or None if `images` have one kind."""
    if agreement is None:
        return None
    is_split = agreement < _SPLIT_VOTE_AGREEMENT
    if is_split.all() or not is_split.any():
        return None
    order = torch.randperm(len(images)).repeat(3)
    return float(
        roc_auc_score(is_split[order], [measure_duration(workload, images[index]) for index in order.tolist()])
    )


def _build_audit(
    latencies: dict[str, dict[str, float]],
    timing_aucs: dict[str, float | None],
    densities: dict[str, float],
    slowest_images: dict[str, Tensor],
) -> Audit:
    worst_ratio = max(latency["of_full_pass"] for latency in latencies.values())
    latency_rows = [
        [name, f"{1000 * row['typical']:.2f}", f"{1000 * row['worst']:.2f}", f"{row['worst'] / row['typical']:.2f}"]
        for name, row in latencies.items()
    ]
    note = (
        f"Active ReLU units: {format_percent(densities['typical'])} on typical images, and "
        f"{format_percent(densities['worst'])} at most. This affects latency only on hardware that skips zeros."
    )
    timing_rows = [[name, "not measurable" if auc is None else f"{auc:.2f}"] for name, auc in timing_aucs.items()]
    tables = [
        Table("Latency in milliseconds", ["transformation or model", "typical", "worst", "ratio"], latency_rows, note),
        Table(
            "Detecting a split vote by its latency", ["path", "AUC"], timing_rows, "At 0.5, latency reveals nothing."
        ),
    ]
    headline = f"The slowest input found takes {worst_ratio:.2f} times as long as a full pass on a typical image."
    figures = {"seconds": latencies, "worst_of_full_pass": worst_ratio, "timing_auc": timing_aucs, "density": densities}
    images = torch.stack(list(slowest_images.values())).cpu()
    gallery = Gallery.from_images("The slowest inputs", images, slowest_images)
    return Audit("availability", headline, figures, tables, (), [gallery])
