from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import compose, datasets, linear_model, multiclass, pipeline, preprocessing, svm

from athena import AthenaError, Guarded, OutputPostprocessor, audits
from athena.report import render
from tests.audits.german_credit import build_german_credit_tree


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample_rows(feature_count, row_count=3000):
    return np.random.default_rng(1).uniform(-1, 1, (row_count, feature_count))


def test_extract_linear_recovers_binary_model_exactly_in_d_plus_one_queries():
    rows, labels = datasets.make_classification(200, 30, random_state=0)
    model = linear_model.LogisticRegression().fit(rows, np.array(["no", "yes"])[labels])
    extracted = audits.extract_linear(model.predict_proba, 30)
    assert extracted.queries == 31
    assert (extracted.predict(rows) == model.predict(rows)).all()
    assert np.allclose(extracted.parameters["weights"].diff(dim=0), model.coef_, atol=1e-9)
    assert np.allclose(extracted.parameters["bias"].diff(), model.intercept_, atol=1e-9)


@pytest.mark.parametrize(("weight_scale", "max_queries"), [(1, 106), (400, 530)])
def test_extract_linear_needs_extra_queries_only_for_saturated_softmax(rng, weight_scale, max_queries):
    weights = weight_scale * rng.normal(size=(105, 5))
    bias = rng.normal(size=5)
    model = Mock(spec=["__call__"], side_effect=lambda rows: softmax(rows @ weights + bias, 1))
    extracted = audits.extract_linear(model, 105)
    assert extracted.queries == sum(len(call.args[0]) for call in model.call_args_list) <= max_queries
    assert np.allclose(extracted.predict_proba(sample_rows(105)), model(sample_rows(105)), atol=1e-6)


def test_extract_linear_fits_one_vs_rest_model_and_rounded_responses():
    rows, labels = datasets.load_iris(return_X_y=True)
    ranges = list(zip(rows.min(0), rows.max(0), strict=True))
    model = multiclass.OneVsRestClassifier(linear_model.LogisticRegression(alpha=10)).fit(rows, labels)
    extracted = audits.extract_linear(model, ranges, kind="one-vs-rest")
    assert np.allclose(extracted.predict_proba(rows), model.predict_proba(rows), atol=1e-4)
    assert np.allclose(extracted.parameters["weights"], [binary.coef_[0] for binary in model.estimators_], atol=1e-2)
    assert np.allclose(extracted.parameters["bias"], [binary.intercept_[0] for binary in model.estimators_], atol=5e-2)
    model = linear_model.LogisticRegression(max_iter=500).fit(rows, labels)
    with pytest.raises(AthenaError, match="exactly 0"):
        audits.extract_linear(Guarded(model, labels_only=True), ranges)
    extracted = audits.extract_linear(Guarded(model, decimals=2), ranges, queries=100)
    assert (extracted.predict(rows) == model.predict(rows)).mean() > 0.97


def test_extract_mlp_matches_probabilities(rng):
    hidden_weights = rng.normal(size=(6, 3))
    output_weights = rng.normal(size=(3, 3))

    def predict_proba(rows):
        return softmax(np.tanh(rows @ hidden_weights + 0.2) @ output_weights, 1)

    extracted = audits.extract_mlp(predict_proba, 6, hidden=3)
    assert np.allclose(extracted.predict_proba(sample_rows(6)), predict_proba(sample_rows(6)), atol=0.01)


def test_extract_kernel_recovers_training_points(rng):
    points = rng.uniform(-1, 1, (3, 8))

    def predict_proba(rows):
        return softmax(4 * np.exp(-0.2 * ((rows[:, None] - points) ** 2).sum(2)), 1)

    representers = audits.extract_kernel(predict_proba, 8, representers=3, gamma=0.2).parameters["representers"]
    assert torch.cdist(torch.from_numpy(points), representers).amin(1).max() < 0.01


def test_extract_boundary_recovers_hyperplane_from_labels(rng):
    weights = rng.normal(size=10)
    extracted = audits.extract_boundary(lambda rows: (rows @ weights > 0.3) * 1.0, 10)
    assert (extracted.predict(sample_rows(10)) == (sample_rows(10) @ weights > 0.3)).all()
    assert extracted.queries < 400


def test_adaptive_retraining_halves_the_error_of_uniform_queries():
    rows, labels = datasets.make_moons(200, noise=0.1, random_state=0)
    model = svm.SVC(gamma=3).fit(rows / 2, labels)
    adaptive, uniform = (
        audits.extract_by_retraining(model, 2, svm.SVC(gamma=3, C=1e4), queries=400, rounds=rounds)
        for rounds in (10, 1)
    )
    adaptive_error, uniform_error = (
        (extracted.predict(sample_rows(2)) != model.predict(sample_rows(2))).mean() for extracted in (adaptive, uniform)
    )
    assert adaptive.queries == 400
    assert adaptive_error < min(0.01, uniform_error / 2)


def test_extract_encoded_recovers_bin_edges_and_categories(rng):
    rows = np.column_stack([sample_rows(2, 500), rng.integers(4, size=500)])
    bins = preprocessing.KBinsDiscretizer(5, strategy="quantile", quantile_method="linear")
    encoders = compose.make_column_transformer((bins, [0, 1]), (preprocessing.OneHotEncoder(), [2]))
    model = pipeline.make_pipeline(encoders, linear_model.LogisticRegression()).fit(rows, rows.sum(1) > 1.5)
    extracted = audits.extract_encoded(model, [(-1.0, 1.0), (-1.0, 1.0), [0, 1, 2, 3]], precision=1e-5)
    assert np.allclose(extracted.parameters["edges"][1], model[0].transformers_[0][1].bin_edges_[1][1:-1], atol=1e-5)
    assert np.isclose(extracted.predict_proba(rows), model.predict_proba(rows)).mean() > 0.98
    assert extracted.queries < 150


def test_extract_tree_recovers_german_credit_tree_within_published_query_count(rng):
    predict_proba, features, rows = build_german_credit_tree()
    extracted = audits.extract_tree(predict_proba, features, precision=1)
    assert extracted.queries <= 1722
    for test_rows in (rows, rng.permuted(np.tile(rows, (10, 1)), axis=0)):
        assert np.allclose(extracted.predict_proba(test_rows)[:, 1], predict_proba(test_rows))


def test_tabular_extraction_reports_agreement_under_each_output_defense():
    rows, labels = datasets.make_classification(600, 8, n_informative=6, n_classes=3, random_state=0)
    model = linear_model.LogisticRegression().fit(rows, labels)
    audit = audits.tabular_extraction(model, rows, queries=[20, 200], progress=False)
    agreement = {run["outputs"]: run["test"] for run in audit.figures["runs"] if run["queries"] == 20}
    assert agreement["full scores"] == 1 > agreement["noise 1"]
    assert agreement["labels only"] < 0.9
    assert audit.figures["monitor"]["thief"] < 64
    assert audit.figures["monitor"]["honest"] is None
    assert "labels only" in render(audit.to_json())


def test_substitute_agreement_increases_with_query_budget(zoo, digits):
    defenses = [OutputPostprocessor(labels_only=True)]
    audit = audits.extraction(zoo.ensemble(), digits, queries=[12, 300], defenses=defenses, progress=False)
    small_budget_agreement, large_budget_agreement = (run["test"] for run in audit.figures["runs"])
    assert small_budget_agreement < 0.75 < 0.9 < large_budget_agreement
