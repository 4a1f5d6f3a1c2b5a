"""Experiments with adversarial examples that were made for the undefended model."""

from collections.abc import Callable
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from athena import attacks
from athena.audits.findings import Chart, Table
from athena.classifiers import as_classifier
from athena.reproduction.protocols import AttackSetting
from athena.reproduction.setting import (
    ExperimentResult,
    ExperimentSetting,
    estimate_error,
    format_error,
    format_published,
)
from athena.selection.member_diversity import compute_psi
from athena.strategies import STRATEGIES
from athena.zoo.manifest import UNDEFENDED

_ATTACKS: dict[str, Callable[..., attacks.AttackResult]] = {
    "FGSM": attacks.fgsm,
    "BIM": attacks.bim,
    "PGD": attacks.pgd,
}
_NO_ATTACK = "none"
_SUBSET_SIZES = (2, 3, 6, 9, 12, 24, 48)
_SUBSET_COUNT = 200


def measure_attack_strengths(setting: ExperimentSetting) -> ExperimentResult:
    """Measure the error of every strategy and baseline of `setting` under each attack at each strength."""
    protocol = setting.protocol
    errors = {_NO_ATTACK: _measure_errors(setting, setting.test.images)}
    for attack in protocol.attack_settings:
        errors[str(attack)] = _measure_errors(setting, _run_attack(setting, attack))
    published_rows = [
        [
            str(attack),
            name,
            format_published(published_error),
            *(format_error(errors[key][name]) for key in (str(attack), _NO_ATTACK)),
        ]
        for attack, error_by_name in protocol.published_errors.items()
        for name, published_error in error_by_name.items()
    ]
    rows = [[attack, *(f"{error['value']:.1%}" for error in by_name.values())] for attack, by_name in errors.items()]
    tables = [
        Table(
            "Zero-knowledge error beside the published values",
            ["attack", "model", f"published ({protocol.published_source})", "measured", "measured without an attack"],
            published_rows,
            f"The adversarially trained baseline was trained at {protocol.threat}.",
        ),
        Table(
            "Zero-knowledge error by attack, strength and strategy",
            ["attack", *errors[_NO_ATTACK]],
            rows,
            f"{len(setting.test):,} images. The attacks see only the undefended model, so this is not robustness.",
        ),
    ]
    charts = []
    for (attack_name, norm_name), group in groupby(
        protocol.attack_settings, lambda item: (item.attack, item.threat.geometry.display_name)
    ):
        budgets = {_NO_ATTACK: 0.0} | {str(attack): attack.threat.eps for attack in group}
        series = {
            name: [[eps, errors[attack][name]["value"]] for attack, eps in budgets.items()]
            for name in (UNDEFENDED, "majority", "random", *setting.defense.baselines)
        }
        charts.append(Chart(f"{attack_name}, {norm_name} budget", "error", series))
    return ExperimentResult({"errors": errors}, tables, charts)


def measure_size_and_diversity(setting: ExperimentSetting) -> ExperimentResult:
    """Measure the majority vote's error under PGD for random subsets of the members, by their size and psi."""
    threat = setting.protocol.threat
    logits = setting.defense.member_logits(_run_attack(setting, AttackSetting("PGD", threat))).cpu()
    labels = setting.test.labels
    is_correct = logits.argmax(2) == labels
    points: list[dict[str, Any]] = []
    for size in [*(size for size in _SUBSET_SIZES if size < len(logits)), len(logits)]:
        subsets = [torch.randperm(len(logits))[:size] for _ in range(_SUBSET_COUNT if size < len(logits) else 1)]
        subsets.sort(key=lambda subset: compute_psi(is_correct[subset]))
        weights = torch.full((size,), 1 / size)
        errors = [
            estimate_error(STRATEGIES["majority"].decide(logits[subset], weights), labels)["value"]
            for subset in subsets
        ]
        decile_size = max(1, len(subsets) // 10)
        psi = fmean(compute_psi(is_correct[subset]) for subset in subsets)
        point = {
            "all subsets": fmean(errors),
            "lowest psi": fmean(errors[:decile_size]),
            "highest psi": fmean(errors[-decile_size:]),
        }
        points.append({"members": size, "psi": psi, "errors": point})
    names = list(points[0]["errors"])
    table = Table(
        "Zero-knowledge error by ensemble size and diversity",
        ["members", "mean psi", *names],
        [
            [str(point["members"]), f"{point['psi']:.3f}", *map("{:.1%}".format, point["errors"].values())]
            for point in points
        ],
        f"Majority vote under PGD at {threat}: the mean of {_SUBSET_COUNT} random subsets of each size, and of the "
        "tenth with the lowest and the highest psi. Psi is the lowest member accuracy minus the fraction of images "
        "that all members classify correctly. It is measured on the same images as the error.",
    )
    series = {name: [[point["members"], point["errors"][name]] for point in points] for name in names}
    return ExperimentResult({"subsets": points}, [table], [Chart("members", "error", series)])


def _run_attack(setting: ExperimentSetting, attack: AttackSetting) -> Tensor:
    options = {"seed": setting.seed} | ({} if attack.attack == "FGSM" else {"steps": setting.scale.step_count})
    run_attack = _ATTACKS[attack.attack]
    return run_attack(
        setting.undefended, setting.test.images, setting.test.labels, attack.threat, **options
    ).adversarial


def _measure_errors(setting: ExperimentSetting, images: Tensor) -> dict[str, dict[str, float]]:
    """Return the error on `images` [N,C,H,W] by model name. All strategies share one pass of the members."""
    logits = setting.defense.member_logits(images)
    weights = setting.defense.weights.to(logits.device)
    predictions = {UNDEFENDED: as_classifier(setting.undefended).predict(images)}
    predictions |= {name: strategy.decide(logits, weights) for name, strategy in STRATEGIES.items()}
    predictions |= {name: as_classifier(model).predict(images) for name, model in setting.defense.baselines.items()}
    return {name: estimate_error(labels, setting.test.labels) for name, labels in predictions.items()}
