import pytest
import torch
from torch import nn

import athena
from athena import AthenaError, Ensemble, Member, Threat
from athena.classifiers.matching import load_evaluation_data
from athena.ensemble.detectors import DisagreementDetector, TrainedDetector
from tests.support import FunctionModule, build_constant_model, generate_images
from tests.zoo.support import SMALL_DIGITS, train_tiny_zoo, write_class_directories

GRAY_LEVELS = torch.linspace(0.2, 0.49, 30)
GRAY_IMAGES = GRAY_LEVELS.view(30, 1, 1, 1).repeat(1, 1, 4, 4)
LABELS = torch.zeros(30)


def evaluate_on_gray_images(defense, eps, effort="quick"):
    return athena.evaluate(defense, (GRAY_IMAGES, LABELS), Threat("linf", eps), effort=effort, progress=False)


def build_threshold_network(level, scale=50, row_count=4):
    """Predicts class 1 if the mean of the first `row_count` rows is above `level`."""
    return FunctionModule(
        lambda x: torch.stack([x.new_zeros(len(x)), scale * (x[:, 0, :row_count].mean((1, 2)) - level)], 1)
    )


def build_threshold_ensemble(levels, detectors):
    return Ensemble([Member("clean", build_threshold_network(level)) for level in levels], detectors=detectors)


def compute_rejection_rate(defense, images):
    return (defense.predict(images) == -1).float().mean()


@pytest.fixture(scope="module")
def detector_zoo():
    options = {"network": "mlp", "detector": {"kind": "disagreement", "false_alarms": 0.2}}
    return train_tiny_zoo(transforms=["clean", "rotate90", "rotate180"], **options)


def test_false_positive_rate_holds_on_new_images():
    with athena.seeded(0):
        ensemble = Ensemble([Member("clean", nn.Sequential(nn.Flatten(), nn.Linear(16, 3))) for _ in range(5)])
    calibration_images, new_images = generate_images(8000, 1, 4, 4).split(4000)
    for rate in (0.05, 0.2):
        data = calibration_images, torch.zeros(4000)
        defense = athena.add_detector(ensemble, data, kind="disagreement", false_alarms=rate)
        assert compute_rejection_rate(defense, calibration_images) <= rate
        assert compute_rejection_rate(defense, new_images) == pytest.approx(rate, abs=0.02)


def test_changing_members_or_weights_never_drops_a_detector_silently(detector_zoo):
    images = generate_images(200, 1, 8, 8)
    expected = detector_zoo.ensemble().predict(images)
    assert (expected == -1).any()
    assert detector_zoo.ensemble(weights=[2, 2, 2]).predict(images).equal(expected)
    assert detector_zoo.ensemble(members=["rotate90", "rotate180", "clean"]).detectors
    for change in ({"weights": [1, 2, 1]}, {"members": ["clean", "rotate90"]}):
        with pytest.raises(AthenaError, match="detectors="):
            detector_zoo.ensemble(**change)
        assert not detector_zoo.ensemble(**change, detectors=()).detectors
        assert detector_zoo.ensemble(**change, detectors=detector_zoo.detectors).detectors


def test_zoo_is_evaluated_on_validation_images_that_its_detector_was_not_fitted_on(detector_zoo):
    assert len(detector_zoo.seen(SMALL_DIGITS)) == 180
    assert len(detector_zoo.unseen(SMALL_DIGITS)) == 10


def test_add_detector_skips_training_images_and_records_its_own(detector_zoo, digits, tmp_path):
    ensemble = detector_zoo.ensemble(detectors=())
    options = {"kind": "disagreement", "false_alarms": 0.2}
    defense = athena.add_detector(ensemble, digits[:30], **options)
    padded_data = digits[:30].concatenate(detector_zoo.seen(SMALL_DIGITS))
    padded_defense = athena.add_detector(ensemble, padded_data, **options)
    assert padded_defense.detectors[0].threshold == defense.detectors[0].threshold
    directory = write_class_directories(tmp_path, digits[:50])
    assert len(load_evaluation_data(defense, directory)) == 20
    assert len(load_evaluation_data(ensemble, directory)) == 50


def test_attack_must_win_the_vote_fraction_that_the_detector_requires():
    for detectors, level in (([], 0.54), ([DisagreementDetector(0.3)], 0.6), ([DisagreementDetector(0.1)], 0.7)):
        result = evaluate_on_gray_images(build_threshold_ensemble((0.5, 0.52, 0.54, 0.6, 0.7), detectors), 0.205)
        assert result.robust_accuracy == pytest.approx(float((level > GRAY_LEVELS + 0.205).float().mean()))


def test_evaluation_evades_a_trained_detector():
    # The detector sees only the top half, which can therefore rise only to 0.5.
    detector = TrainedDetector(build_threshold_network(0.5, scale=40, row_count=2), 0.0)
    result = evaluate_on_gray_images(build_threshold_ensemble([0.5], [detector]), 0.105, effort="standard")
    assert result.robust_accuracy == pytest.approx(float((GRAY_LEVELS + 0.105 < 0.5).float().mean()), abs=0.04)


def test_evaluate_reports_zero_accuracy_when_detector_rejects_all_inputs():
    defense = build_threshold_ensemble([0.5], [TrainedDetector(build_constant_model(0, 9), 0.0)])
    result = evaluate_on_gray_images(defense, 0.01)
    assert compute_rejection_rate(defense, GRAY_IMAGES) == 1
    assert result.clean_accuracy == result.robust_accuracy == 0


def test_saved_detectors_reject_a_non_adaptive_attack_and_are_refitted_for_new_members(tmp_path, digits):
    options = {"data": athena.load_data("digits"), "epochs": 2, "validation": 0.4}
    zoo = train_tiny_zoo(tmp_path, transforms=["rotate90", "filter_median", "flip_both"], detector="both", **options)
    defense = athena.load_zoo(tmp_path).ensemble()
    test = digits[:120]
    attack = athena.attacks.greedy(defense.variant(detectors=()), test.images, test.labels)
    assert defense.predict(attack.adversarial).equal(zoo.ensemble().predict(attack.adversarial))
    assert attack.success.float().mean() > 0.8
    rescored = athena.attacks.judge(defense, test.images, test.labels, attack.adversarial, Threat("linf", 1))
    assert rescored.success.float().mean() < 0.2
    assert compute_rejection_rate(defense, digits.images) < 0.12
    assert defense.get_class_name(-1) == "rejected"
    extended_zoo = train_tiny_zoo(tmp_path, transforms=["rotate180"], **options)
    assert len(extended_zoo.detectors) == 2
    assert extended_zoo.detectors[0].threshold != zoo.detectors[0].threshold


def test_greedy_attack_evades_a_trained_detector():
    detector = TrainedDetector(build_threshold_network(0.42, scale=80, row_count=2), 0.0)
    defense = build_threshold_ensemble((0.5, 0.52), [detector])
    assert athena.attacks.greedy(defense, GRAY_IMAGES[10:20], LABELS[10:20], max_dissimilarity=1).success.all()


def test_attacks_and_evaluations_score_a_rejection_alike():
    defense = build_threshold_ensemble([0.5], [TrainedDetector(build_threshold_network(0.405, scale=1), 0.0)])
    is_accepted = GRAY_LEVELS < 0.405
    result = athena.attacks.judge(defense, GRAY_IMAGES, LABELS, GRAY_IMAGES + 0.3, Threat("linf", 0.3))
    assert (result.predictions == -1).all()
    assert result.correct.bool().equal(is_accepted)
    assert evaluate_on_gray_images(defense, 0.3).correct.bool().equal(is_accepted)


def test_black_box_attack_handles_rejections_and_scores_take_one_forward_pass():
    batch_sizes = []
    network = FunctionModule(lambda inner, x: batch_sizes.append(len(x)) or inner(x), build_threshold_network(0.5))
    members = [Member("clean", network), Member("clean", build_threshold_network(0.4))]
    defense = Ensemble(members, detectors=[DisagreementDetector(0.1)])
    options = {"threat_models": ["black-box"], "effort": "quick", "progress": False}
    result = athena.evaluate(defense, (GRAY_IMAGES[::5], LABELS[::5]), Threat("linf", 0.1), **options)
    assert result.by_threat_model["black-box"].value == result.clean_accuracy == pytest.approx(4 / 6)
    guarded = athena.Guarded(defense)
    batch_sizes.clear()
    assert guarded(GRAY_IMAGES[::5]).any(1).tolist() == [True] * 4 + [False] * 2
    assert batch_sizes == [6]
