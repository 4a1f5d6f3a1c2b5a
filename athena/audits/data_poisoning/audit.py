"""The poisoning audit: label flipping, feature collision, and screening of the unmodified data."""

from collections.abc import Sequence
from typing import Any

from sklearn.metrics import roc_auc_score

from athena.audits.data_poisoning.feature_collision import POISONS_PER_TARGET, run_feature_collision
from athena.audits.data_poisoning.label_flipping import flip_labels
from athena.audits.data_poisoning.poisoning_setup import PoisoningSetup, prepare_poisoning
from athena.audits.data_poisoning.screening import screen_samples
from athena.audits.findings import Audit, Chart, Gallery, Table, format_percent
from athena.audits.retraining import compute_accuracy
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.threat import Threat
from athena.ensemble import Ensemble

AccuracyCurves = dict[str, list[list[float]]]
"""Points (poisoned fraction, accuracy), by model and flipping method."""


def poisoning(
    data: object,
    test: object = None,
    *,
    shares: Sequence[float] = (0.1, 0.2, 0.4),
    collisions: int = 10,
    threat: Threat | None = None,
    sample_ids: Sequence[int] | None = None,
    **training: Any,
) -> Audit:
    """Measure the effect of label flipping and feature collision, and rank the suspect samples of the data as it is.

    Args:
        data: Labeled training images. They are not modified.
        test: Labeled test images, or None to hold out a fifth of `data`.
        shares: The fractions of the labels to flip.
        collisions: The number of test images to attack by feature collision.
        threat: The allowed perturbation of a clean-label poison. The default is L-inf 0.1.
        sample_ids: The number by which to report each sample. The default is its index.
        **training: `like=zoo`, or the arguments of `train_zoo`. The default ensemble has five members.

    Returns:
        An audit with the figures "accuracy", "ranking_auc", "collisions" and "suspects".

    Raises:
        AthenaError: If an argument is out of range, or `data` has fewer than 100 images.
    """
    require_counts(minimum=0, collisions=collisions)
    if not shares or not all(0 < fraction < 1 for fraction in shares):
        raise AthenaError(f"shares must be one or more fractions in (0, 1), got {list(shares)}.")
    fractions = sorted(shares)
    threat = threat or Threat("linf", 0.1)
    setup = prepare_poisoning(data, test, training)
    with seeds.seeded(setup.seed, "poisoning"):
        clean_models = {
            name: trainer.train_ensemble(f"Training the {name} model", setup.train)
            for name, trainer in setup.trainers.items()
        }
        curves = _measure_accuracy_curves(setup, clean_models, fractions)
        flipped_data = flip_labels(setup.train, fractions[-1])
        disagreement = screen_samples(flipped_data, setup.screening_trainer).disagreement
        ranking_auc = float(roc_auc_score(flipped_data.labels != setup.train.labels, disagreement))
        collision_results = {
            name: run_feature_collision(model, setup.train, setup.test, threat, collisions)
            for name, model in clean_models.items()
            if collisions
        }
    ranking = screen_samples(setup.data, setup.screening_trainer)
    sample_ids = range(len(setup.data)) if sample_ids is None else sample_ids
    tables = [_build_flipping_table(curves, fractions, ranking_auc)]
    galleries = [ranking.build_gallery(sample_ids)]
    success_rates = {name: result.success_rate for name, result in collision_results.items()}
    if collisions:
        tables.append(_build_collision_table(success_rates, collisions, threat))
        example = collision_results["undefended"].example
        galleries.append(Gallery.from_images("A feature collision", example, ("target", "base", "poison")))
    suspect_ids = [sample_ids[index] for index in ranking.get_worst_indices().tolist()]
    figures = {"accuracy": curves, "ranking_auc": ranking_auc, "collisions": success_rates, "suspects": suspect_ids}
    charts = [Chart("fraction of labels flipped", "accuracy", curves)]
    return Audit("poisoning", _format_headline(curves, fractions[-1]), figures, tables, charts, galleries)


def _measure_accuracy_curves(
    setup: PoisoningSetup, clean_models: dict[str, Ensemble], fractions: list[float]
) -> AccuracyCurves:
    """Retrain each of `clean_models` with each of `fractions` of its labels flipped, by both methods."""
    guides = {"random": None, "guided": clean_models["undefended"]}
    curves: AccuracyCurves = {}
    for name, model in clean_models.items():
        clean_accuracy = compute_accuracy(model, setup.test.pixels, setup.test.labels)
        curves |= {f"{name}, {method} flips": [[0.0, clean_accuracy]] for method in guides}
    for fraction in fractions:
        for method, guide in guides.items():
            flipped_data = flip_labels(setup.train, fraction, guide)
            for name, trainer in setup.trainers.items():
                title = f"Training the {name} model with {fraction:.0%} {method} flips"
                model = trainer.train_ensemble(title, flipped_data)
                accuracy = compute_accuracy(model, setup.test.pixels, setup.test.labels)
                curves[f"{name}, {method} flips"].append([fraction, accuracy])
    return curves


def _build_flipping_table(curves: AccuracyCurves, fractions: list[float], ranking_auc: float) -> Table:
    header = ["model", "0%", *(f"{fraction:.0%}" for fraction in fractions)]
    rows = [[name, *(format_percent(accuracy) for _, accuracy in points)] for name, points in curves.items()]
    note = (
        "Guided flips give the most confidently classified images their least likely label. "
        f"Screening ranks {fractions[-1]:.0%} random flips with an AUC of {ranking_auc:.3f}."
    )
    return Table("Accuracy by poisoned fraction", header, rows, note)


def _build_collision_table(success_rates: dict[str, float | None], target_count: int, threat: Threat) -> Table:
    rows = [
        [name, "no correctly classified target" if rate is None else format_percent(rate)]
        for name, rate in success_rates.items()
    ]
    note = (
        f"{target_count} targets, each with {POISONS_PER_TARGET} correctly labeled poisons within {threat}. "
        "The victim refits the last layers."
    )
    return Table("Feature collision", ["model", "attack success rate"], rows, note)


def _format_headline(curves: AccuracyCurves, max_fraction: float) -> str:
    def format_lowest_accuracy(model_name: str) -> str:
        return format_percent(min(points[-1][1] for name, points in curves.items() if name.startswith(model_name)))

    return (
        f"With {max_fraction:.0%} of the labels flipped, the undefended model has an accuracy of "
        f"{format_lowest_accuracy('undefended')} and the ensemble of {format_lowest_accuracy('ensemble')}, "
        f"against {format_percent(curves['ensemble, random flips'][0][1])} on clean labels."
    )
