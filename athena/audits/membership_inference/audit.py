"""The membership inference audit: whether an attacker can tell which images a model was trained on."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from athena.attacks.criterion import Criterion
from athena.audits.datasets import find_training_images, load_labeled_images
from athena.audits.findings import Audit, Chart, Table, format_percent
from athena.audits.membership_inference.attacks import ATTACKS, AttackInputs
from athena.audits.membership_inference.roc import FALSE_POSITIVE_RATES, RocSummary, compute_roc_summary
from athena.audits.retraining import Retrainer
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.data import Data
from athena.output_defenses import Guarded, as_probability_function

_MIN_IMAGE_COUNT = 20


def membership(
    model: Any,
    members: object,
    non_members: object,
    *,
    shadows: int = 16,
    max_images: int | None = None,
    **training: Any,
) -> Audit:
    """Measure the true positive rate of four membership inference attacks at 0.1% and 1% false positives.

    Args:
        model: Any image classifier. With a `Guarded`, the attacker sees only the postprocessed probabilities.
        members: Labeled images that the model was trained on. If its provenance record lists some of them, only
            those are used.
        non_members: Other labeled images of the same distribution, less any that the model was trained on. A narrow
            interval at 0.1% needs 10,000 or more.
        shadows: The number of shadow models, each trained on a random subset of both sets.
        max_images: The size of a random sample of each set, or None for all images.
        **training: `like=zoo`, or the arguments of `train_zoo`. The closer the shadow models' training is to the
            model's own, the stronger the attacks are.

    Returns:
        An audit with "auc", "tpr" and "tpr_interval" in the figures of each attack.

    Raises:
        AthenaError: If either set has fewer than 20 images, or `shadows` is less than 4.
    """
    require_counts(minimum=4, shadows=shadows)
    trainer = Retrainer.from_arguments(["clean"], **training)
    member_data, non_member_data = _load_membership_data(model, members, non_members, max_images, trainer.seed)
    pool = member_data.concatenate(non_member_data)
    with seeds.seeded(trainer.seed, "shadows"):
        # Every image is in equally many shadow training sets, each of which is about as large as the member set.
        shadows_per_image = min(max(round(shadows * len(member_data) / len(pool)), 2), shadows - 2)
        is_shadow_member = torch.rand(shadows, len(pool)).argsort(0) < shadows_per_image
        target_signals = _compute_signals(model, pool)
        shadow_signals = target_signals.new_empty(shadows, *target_signals.shape)
        subsets = [mask.nonzero()[:, 0] for mask in is_shadow_member]
        for index, shadow in trainer.train_ensembles("Training shadow models", pool, subsets):
            is_guarded = isinstance(model, Guarded)
            shadow_model = Guarded(shadow, **asdict(model.postprocessor)) if is_guarded else shadow
            shadow_signals[index] = _compute_signals(shadow_model, pool)
        inputs = AttackInputs(target_signals, shadow_signals, is_shadow_member, pool.labels)
        is_member = np.arange(len(pool)) < len(member_data)
        summaries = {name: compute_roc_summary(is_member, attack(inputs).numpy()) for name, attack in ATTACKS.items()}
    return _build_audit(summaries, len(member_data), len(non_member_data), shadows)


def _load_membership_data(
    model: Any, members: object, non_members: object, max_images: int | None, seed: int
) -> tuple[Data, Data]:
    """Return samples of the members and the non-members, corrected by the provenance record of `model`.

    Either kind of mislabeled image would understate the leakage: a validation image among the members as a false
    negative, and a training image among the non-members as a false positive.
    """
    member_data = load_labeled_images(model, members, "train")
    non_member_data = load_labeled_images(model, non_members, "test", shape=member_data.shape)
    non_member_data = non_member_data.with_classes(member_data.classes)
    is_recorded = find_training_images(model, member_data)
    if is_recorded.any():
        member_data = member_data[is_recorded]
    non_member_data = non_member_data[~find_training_images(model, non_member_data)].exclude(member_data)
    if max_images is not None:
        member_data = member_data.sample(max_images, seed=seed)
        non_member_data = non_member_data.sample(max_images, seed=seed)
    if min(len(member_data), len(non_member_data)) < _MIN_IMAGE_COUNT:
        raise AthenaError(
            f"The audit needs at least {_MIN_IMAGE_COUNT} members and as many non-members, and preferably thousands, "
            f"got {len(member_data)} and {len(non_member_data)}. Training images don't count as non-members."
        )
    return member_data, non_member_data


def _compute_signals(model: Any, data: Data) -> Tensor:
    """Return [N,4] for `data`: the log-odds of the label, and the three highest log-probabilities of `model`."""
    probabilities = torch.cat(list(map(as_probability_function(model), data.iterate_batches(1024))))
    class_count = probabilities.shape[1]
    if class_count < len(data.classes):
        raise AthenaError(f"The model has {class_count} classes, but the data has {len(data.classes)}.")
    log_probabilities = probabilities.clamp_min(1e-45).log()
    log_odds = -Criterion(data.labels).compute_margin(log_probabilities, soft=True)
    return torch.cat([log_odds[:, None], log_probabilities.topk(min(3, class_count)).values[:, [0, 1, -1]]], 1)


def _build_audit(
    summaries: dict[str, RocSummary], member_count: int, non_member_count: int, shadow_count: int
) -> Audit:
    best_rates = [max(summary.tpr[rate].value for summary in summaries.values()) for rate in FALSE_POSITIVE_RATES]
    headline = (
        f"The best attack identifies {format_percent(best_rates[0])} of the members at 0.1% false positives, "
        f"and {format_percent(best_rates[1])} at 1%. Random guessing identifies 0.1% and 1%."
    )
    rows = [[name, *map(str, summary.tpr.values()), f"{summary.auc:.3f}"] for name, summary in summaries.items()]
    note = (
        f"{member_count:,} members, {non_member_count:,} non-members, {shadow_count} shadow models. "
        "The 95% intervals include the uncertainty of the threshold. An attack that fails does not prove privacy."
    )
    table = Table("True positive rate", ["attack", "at 0.1% false positives", "at 1%", "AUC"], rows, note)
    series = {
        name: [[fpr, max(tpr, 0.1 / member_count)] for fpr, tpr in summary.curve]  # the axis is logarithmic
        for name, summary in summaries.items()
    }
    series["random guessing"] = [[1 / non_member_count] * 2, [1, 1]]
    figures = {
        name: {
            "auc": summary.auc,
            "tpr": {str(rate): tpr.value for rate, tpr in summary.tpr.items()},
            "tpr_interval": {str(rate): [tpr.low, tpr.high] for rate, tpr in summary.tpr.items()},
        }
        for name, summary in summaries.items()
    }
    chart = Chart("false positive rate", "true positive rate", series, "xy")
    return Audit("membership", headline, figures, [table], [chart])
