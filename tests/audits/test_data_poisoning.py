import numpy as np
import pytest
import torch
from sklearn.cluster import AgglomerativeClustering

import athena
from athena import AthenaError, audits
from athena.audits.data_poisoning.label_flipping import flip_labels
from athena.report import render
from tests.support import generate_images

DIGITS = athena.load_data("digits")
SHORT_TRAINING = {"transforms": ["rotate90"], "epochs": 3, "progress": False}


def test_flip_labels_changes_exact_fraction_of_a_copy(zoo):
    fingerprint = DIGITS.compute_fingerprint()
    for guide in (None, zoo.ensemble()):
        assert (flip_labels(DIGITS[:500], 0.2, guide).labels != DIGITS.labels[:500]).sum() == 100
    assert DIGITS.compute_fingerprint() == fingerprint


def test_poisoning_reduces_accuracy_and_screening_ranks_flipped_labels():
    threat = athena.Threat("linf", 0.6)
    audit = audits.poisoning(DIGITS[:800], shares=[0.4], collisions=3, threat=threat, **SHORT_TRAINING)
    (_, clean_accuracy), (_, poisoned_accuracy) = audit.figures["accuracy"]["ensemble, guided flips"]
    assert clean_accuracy > 0.9 > 0.75 > poisoned_accuracy
    assert audit.figures["ranking_auc"] > 0.95
    assert audit.figures["collisions"]["undefended"] > 0.6
    assert ", predicted " in render(audit.to_json())


def test_screening_removes_backdoor():
    padded_digits = athena.Data(torch.nn.functional.pad(DIGITS.images, (0, 6, 0, 6)), DIGITS.labels)
    figures = audits.backdoor(padded_digits, share=0.02, **SHORT_TRAINING).figures
    assert figures["models"]["undefended, poisoned"]["success"] > 0.9
    assert figures["models"]["undefended, screened"]["success"] < 0.1
    assert figures["removed"]["poison"] >= 0.9
    assert figures["removed"]["clean"] <= 0.05


def test_centroid_displacement_matches_closed_forms():
    points = generate_images(50, 3) - 0.5
    steps = np.arange(1, 201)

    def compute_displacements(rule, seed=0):
        return audits.shift_centroid(points, [9, 9, 9], radius=1, rule=rule, steps=200, seed=seed).numpy()

    assert np.allclose(compute_displacements("running-mean"), np.cumsum(1 / (50 + steps)))
    assert np.allclose(compute_displacements("average-out"), steps / 50)
    random_out = np.mean([compute_displacements("random-out", seed) for seed in range(30)], 0)
    assert np.allclose(random_out, steps / 50, atol=0.12)
    nearest_out = compute_displacements("nearest-out")
    assert (np.diff(nearest_out) >= -1e-9).all()
    assert 0.1 < nearest_out[-1] < 200 / 50
    with pytest.raises(AthenaError, match="nearest-out"):
        compute_displacements("nearest")


def test_bridge_clusters_merges_clusters_with_minimum_point_count():
    points = np.array([[0, 0], [0.5, 0], [3, 0], [3.5, 0], [3.5, 5.5]])
    result = audits.bridge_clusters(points, cutoff=1, budget=6)
    assert result.clusters == [3, 3, 2]
    assert result.agreement[0] == 1 > result.agreement[-1]
    all_points = np.vstack([points, audits.bridge_clusters(points, cutoff=1, budget=7).points])
    assert AgglomerativeClustering(None, linkage="single", distance_threshold=1).fit(all_points).n_clusters_ == 1
