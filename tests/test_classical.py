import numpy as np
import pytest
import skops.io
import torch
from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing, svm

import athena
from athena import AthenaError, Threat
from athena.networks import create_checked_network
from tests.zoo.support import SMALL_DIGITS, train_tiny_zoo

ESTIMATORS = [
    ("svm", False),
    ("logistic", False),
    (svm.SVC(kernel="poly"), False),
    (svm.SVC(kernel="sigmoid"), True),
    (linear_model.RidgeClassifier(), False),
    ("random-forest", True),
    (ensemble.HistGradientBoostingClassifier(max_iter=3), True),
    (neighbors.KNeighborsClassifier(3), True),
    (pipeline.make_pipeline(preprocessing.StandardScaler(), svm.LinearSVC()), True),
]


@pytest.mark.parametrize(("kind", "uses_surrogate_gradient"), ESTIMATORS, ids=lambda value: str(value)[:20])
def test_saved_member_matches_estimator_predictions_and_has_gradient(kind, uses_surrogate_gradient, tmp_path, digits):
    train_tiny_zoo(tmp_path, transforms=["rotate90"], network=kind, epochs=9)
    defense = athena.load_zoo(tmp_path).ensemble()
    test = digits[:60]
    attack = athena.attacks.pgd(defense, test.images, test.labels, Threat("linf", 0.35), steps=10)
    for images in (digits.images, attack.adversarial):
        expected = defense.members[0].network.estimator.predict(images.rot90(1, (2, 3)).flatten(1).numpy())
        assert (defense.predict(images).numpy() == expected).mean() >= 0.98
    assert attack.accuracy < 0.2 and bool(attack.notes) == uses_surrogate_gradient


@pytest.mark.parametrize("kind", ["svm", "logistic", "random-forest"])
def test_estimator_fitted_on_two_of_ten_classes_predicts_their_labels(kind):
    binary_data = SMALL_DIGITS[((SMALL_DIGITS.labels == 3) | (SMALL_DIGITS.labels == 7)).nonzero().flatten()]
    assert (
        train_tiny_zoo(data=binary_data, transforms=["rotate90"], network=kind)
        .ensemble()
        .predict(binary_data.images)
        .equal(binary_data.labels)
    )


def load_stored_estimator(estimator):
    network = create_checked_network("svm", (1, 8, 8), 10)
    stored = torch.frombuffer(bytearray(skops.io.dumps(estimator)), dtype=torch.uint8)
    network.load_state_dict(network.state_dict() | {"stored": stored})


def test_loading_untrusted_type_or_damaged_tree_raises_error():
    with pytest.raises(AthenaError, match=r"can't be stored safely.*print"):
        load_stored_estimator(preprocessing.FunctionTransformer(print))
    forest = ensemble.RandomForestClassifier(2).fit(SMALL_DIGITS.images.flatten(1).numpy(), SMALL_DIGITS.labels.numpy())
    load_stored_estimator(forest)
    state = forest.estimators_[1].tree_.__getstate__()
    state["nodes"]["left_child"][0] = np.int64(10**6)
    forest.estimators_[1].tree_.__setstate__(state)
    with pytest.raises(AthenaError, match="damaged tree"):
        load_stored_estimator(forest)


def test_random_forest_evaluation_is_inconclusive_with_upper_bound(digits):
    defense = train_tiny_zoo(transforms=["rotate90"], network=ensemble.RandomForestClassifier(10)).ensemble()
    result = athena.evaluate(
        defense, digits[:12], Threat("linf", 0.02), effort="quick", threat_models=(), progress=False
    )
    assert result.robust_accuracy is None and "distilled network" in result.inconclusive and result.worst_case.value > 0
