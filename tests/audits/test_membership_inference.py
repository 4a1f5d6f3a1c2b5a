import numpy as np
import pytest
import torch
from scipy.stats import norm

import athena
from athena import audits
from athena.audits.membership_inference.roc import compute_roc_summary
from athena.report import render
from tests.support import generate_images

OVERFITTING = {"network": "mlp", "epochs": 12, "batch_size": 32, "progress": False}


def generate_noise_data(image_count, seed):
    labels = torch.randint(4, (image_count,), generator=torch.Generator().manual_seed(seed))
    return athena.Data(generate_images(image_count, 1, 6, 6, seed=seed), labels)


def train_overfitted_model(data):
    return athena.train_zoo(data, transforms=["clean"], validation=0, **OVERFITTING).ensemble()


def test_true_positive_rates_match_manual_count():
    is_member = np.arange(1100) < 100
    scores = np.concatenate([np.full(7, 5000.0), np.full(13, 1095.5), np.zeros(80), np.arange(100, 1100)])
    assert [tpr.value for tpr in compute_roc_summary(is_member, scores).tpr.values()] == pytest.approx([0.07, 0.2])
    tied = compute_roc_summary(is_member, np.zeros(1100))
    assert [tpr.value for tpr in tied.tpr.values()] == pytest.approx([0.001, 0.01])
    assert tied.auc == 0.5


@pytest.mark.parametrize(
    ("member_count", "non_member_count", "separation", "max_width"),
    [(5000, 10_000, 2, 0.12), (1000, 500, 2, 0.5), (100, 5000, 3, 0.6), (2000, 2000, 0, 0.01)],
)
def test_true_positive_rate_interval_covers_true_value(member_count, non_member_count, separation, max_width):
    """Scores are unit Gaussians whose means differ by `separation`, so the true rates are known."""
    rng = np.random.default_rng(0)
    is_member = np.arange(member_count + non_member_count) < member_count
    summaries = [
        compute_roc_summary(is_member, rng.normal(size=len(is_member)) + separation * is_member) for _ in range(100)
    ]
    for rate in (0.001, 0.01):
        true_rate = norm.sf(norm.isf(rate) - separation)
        assert np.mean([summary.tpr[rate].low <= true_rate <= summary.tpr[rate].high for summary in summaries]) >= 0.95
    assert np.median([summary.tpr[0.001].high - summary.tpr[0.001].low for summary in summaries]) < max_width


def test_true_positive_rate_interval_covers_true_value_with_tied_scores():
    """A label-only score is 1 for every member and for half of the non-members, so the true rate is twice the FPR."""
    rng = np.random.default_rng(0)
    is_member = np.arange(4000) < 2000
    estimates = [compute_roc_summary(is_member, 1.0 * (is_member | (rng.random(4000) < 0.5))).tpr for _ in range(20)]
    assert all(tpr[rate].low <= 2 * rate <= tpr[rate].high < 0.1 for tpr in estimates for rate in tpr)


def test_membership_detects_overfitted_model_but_not_independent_one():
    members = generate_noise_data(300, 1)
    non_members = generate_noise_data(600, 2)
    audit = audits.membership(train_overfitted_model(members), members, non_members, shadows=6, **OVERFITTING)
    assert all(figures["auc"] > 0.8 for figures in audit.figures.values())
    lira = audit.figures["LiRA"]
    assert lira["tpr"]["0.01"] > max(0.15, audit.figures["loss threshold"]["tpr"]["0.01"])
    assert lira["tpr_interval"]["0.01"][0] < lira["tpr"]["0.01"] < lira["tpr_interval"]["0.01"][1]
    assert "false positives" in render(audit.to_json())
    independent_model = train_overfitted_model(generate_noise_data(300, 3))
    control = audits.membership(independent_model, members, non_members, shadows=6, **OVERFITTING)
    assert all(abs(figures["auc"] - 0.5) < 0.06 for figures in control.figures.values())
    assert all(figures["tpr"]["0.01"] < 0.05 for figures in control.figures.values())


def test_membership_excludes_members_from_non_members():
    members = generate_noise_data(150, 1)
    non_members = generate_noise_data(100, 2).concatenate(members)
    audit = audits.membership(train_overfitted_model(members), members, non_members, shadows=4, **OVERFITTING)
    assert audit.figures["loss threshold"]["auc"] > 0.8
    assert "100 non-members" in audit.tables[0].note


def test_membership_is_corrected_by_provenance_record():
    data = generate_noise_data(200, 1)
    zoo = athena.train_zoo(data, transforms=["clean"], validation=0.25, **OVERFITTING | {"epochs": 1})
    # Of the claimed members, 25% were only validated on. Of the claimed non-members, half were trained on.
    members = data[:120]
    unused_training_images = zoo.seen(data[120:])
    non_members = generate_noise_data(len(unused_training_images), 2).concatenate(unused_training_images)
    audit = audits.membership(athena.Guarded(zoo.ensemble(), top_k=1), members, non_members, shadows=4, like=zoo)
    assert len(zoo.seen(members)) < len(members)
    assert f"{len(zoo.seen(members))} members, {len(unused_training_images)} non-members" in audit.tables[0].note


def test_exposure_increases_with_repeats():
    figures = audits.exposure(athena.load_data("digits")[:600], repeats=[1, 16], epochs=6, progress=False).figures
    assert figures["0"]["mean"] < 3
    assert figures["0"]["mean"] < figures["1"]["mean"] < figures["16"]["mean"]
    assert figures["16"]["mean"] > 8
