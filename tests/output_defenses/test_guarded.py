from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit

import athena
from athena import AthenaError, Guarded, OutputPostprocessor
from athena.classifiers import SingleModelClassifier
from athena.ensemble.detectors import DisagreementDetector
from athena.output_defenses import as_probability_function, measure_served_latency
from tests.simulated_device import DEVICE, simulate_device
from tests.support import (
    FunctionModule,
    build_linear_classifier,
    build_linear_problem,
    compute_boundary_distance,
    generate_images,
)

ROWS = np.linspace(-1, 1, 200)[:, None]


def predict_sigmoid(rows):
    return expit(rows[:, 0])


def build_counting_ensemble(calls, **options):
    """Return three unanimous members, each of which appends its batch size to `calls`."""

    def compute_logits(images):
        calls.append(len(images))
        return torch.tensor([9.0, 0]).expand(len(images), 2)

    return athena.Ensemble([athena.Member("clean", FunctionModule(compute_logits)) for _ in range(3)], **options)


def test_noise_changes_probabilities_but_not_labels():
    probabilities = Guarded(predict_sigmoid, noise=2.0)(ROWS).numpy()
    assert (probabilities.argmax(1) == (ROWS[:, 0] > 0)).all()
    assert np.abs(probabilities[:, 1] - predict_sigmoid(ROWS)).mean() > 0.1


def test_top_k_and_decimals_withhold_probabilities():
    postprocessed = OutputPostprocessor(top_k=2, decimals=1).apply(torch.tensor([[0.123, 0.5, 0.377]]))
    assert postprocessed[0].tolist() == pytest.approx([0, 0.5, 0.4])


def test_query_budget_applies_to_each_client_and_to_predict():
    guarded = Guarded(predict_sigmoid, query_budget=5)
    assert len(guarded(ROWS[:3], "first")) == 3
    assert guarded.predict(ROWS[-5:], "second").tolist() == [1] * 5
    with pytest.raises(AthenaError, match="2 remain"):
        guarded.predict(ROWS[:3], "first")


def test_single_image_without_batch_axis_counts_as_one_query(zoo, digits):
    guarded = Guarded(zoo.ensemble(), query_budget=1)
    assert guarded(digits.images[0, 0]).shape == (1, 10)


def test_monitor_flags_search_but_not_repeats_or_other_clients(zoo, digits):
    with athena.seeded(0):
        guarded = Guarded(zoo.ensemble(), monitor=athena.Monitor(athena.load_data("digits")))
    assert len(guarded(digits.images[:1].expand(100, -1, -1, -1), "repeats")) == 100
    with pytest.raises(AthenaError, match="monitor flagged"):
        guarded(digits.images[:1] * torch.linspace(0.9, 1, 40).view(-1, 1, 1, 1), "search")
    with pytest.raises(AthenaError, match="monitor flagged"):
        guarded(digits.images[:1], "search")
    assert len(guarded(digits.images, "benign")) == len(digits)


def test_guarded_image_model_is_classifier_with_same_labels(zoo, digits):
    ensemble = zoo.ensemble()
    guarded = Guarded(ensemble, decimals=0, noise=3.0)
    assert isinstance(guarded, athena.Classifier)
    assert (guarded.shape, guarded.classes) == (ensemble.shape, ensemble.classes)
    assert guarded.predict(digits.images).equal(ensemble.predict(digits.images))


def test_evaluate_reports_exact_robust_accuracy_behind_output_defenses():
    model, images, labels = build_linear_problem()
    distances = compute_boundary_distance(model, images, labels, "linf")
    eps = distances.sort().values[19:21].mean().item()
    guarded = Guarded(model, labels_only=True, query_budget=10)
    result = athena.evaluate(guarded, (images, labels), athena.Threat("linf", eps), effort="quick", progress=False)
    assert result.to_json()["worst_case"]["value"] == 0.5


@pytest.mark.parametrize("options", [{}, {"labels_only": True}, {"noise": 1.0}])
def test_rejected_images_get_zero_probabilities_from_one_pass(options):
    calls = []
    guarded = Guarded(build_counting_ensemble(calls, detectors=[DisagreementDetector(-1)]), **options)
    images = generate_images(5, 1, 2, 2)
    assert guarded.predict(images).tolist() == [-1] * 5
    calls.clear()
    assert not guarded(images).any()
    assert calls == [5] * 3


def test_probabilities_follow_overridden_predict():
    class AlwaysLastClass(SingleModelClassifier):
        def predict(self, images):
            return torch.full((len(images),), 2)

    probabilities = as_probability_function(AlwaysLastClass(build_linear_classifier(3)))(generate_images(20, 1, 6, 6))
    assert probabilities.argmax(1).tolist() == [2] * 20


def test_guarded_uses_no_float64_on_model_device(zoo, digits):
    images = digits.images[:4]
    with simulate_device():
        guarded = Guarded(deepcopy(zoo.ensemble()).to(DEVICE), monitor=athena.Monitor(digits.images.to(DEVICE)))
        probabilities = guarded(images.to(DEVICE))
    assert torch.allclose(probabilities.float(), zoo.ensemble()(images).exp(), atol=1e-4)


def test_served_latency_includes_every_member(monkeypatch):
    calls = []
    monkeypatch.setattr("athena.output_defenses.prediction.time", SimpleNamespace(perf_counter=lambda: len(calls)))
    assert measure_served_latency(build_counting_ensemble(calls), generate_images(1, 1, 2, 2)) == 3
