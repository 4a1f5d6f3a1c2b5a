import pytest
import torch
from torch import nn

import athena
from athena import AthenaError, Classifier, Smoothed, Threat
from tests.support import (
    FunctionModule,
    build_constant_model,
    build_linear_problem,
    compute_boundary_distance,
    generate_images,
)


def build_threshold_model(batch_sizes=None):
    """Return a model that predicts class 1 where the first pixel exceeds 0.5, and records its batch sizes."""

    def compute_logits(images):
        if batch_sizes is not None:
            batch_sizes.append(len(images))
        return (images.flatten(1)[:, :1] - 0.5) * torch.tensor([-9.0, 9.0])

    return FunctionModule(compute_logits)


def test_radius_approaches_the_distance_to_a_linear_boundary_from_below():
    model, images, labels = build_linear_problem()
    distances = compute_boundary_distance(model, images, labels, "l2")
    with athena.seeded(0):
        certificate = Smoothed(model, 0.08).certify(images, draws=5000)
    assert certificate.labels[certificate.certified].equal(labels[certificate.certified])
    assert (certificate.radius <= distances + 1e-6).all()
    assert (certificate.radius >= distances.clamp_max(0.18) - 0.025).all()
    assert certificate.certified.float().mean() > 0.8


def test_exhaustive_search_refutes_at_most_the_fraction_alpha_of_the_certificates():
    """One pixel, and class 1 on (0.3, 0.6): the class probability at every point is a difference of normal CDFs."""
    model = FunctionModule(lambda images: torch.cat([0 * images, 0.15 - (images - 0.45).abs()], 1).flatten(1) * 9)
    points = torch.linspace(0, 1, 2001)
    exact_labels = (torch.special.ndtr((0.6 - points) / 0.1) - torch.special.ndtr((0.3 - points) / 0.1) > 0.5).long()
    images = points.view(-1, 1, 1, 1)
    options = {"draws": 200, "alpha": 0.01, "progress": False}
    certificate = athena.certify_robustness(Smoothed(model, 0.1), images, Threat("l2", 0.05), **options)
    is_within_radius = (points - points[:, None]).abs() < certificate.radius[:, None]
    is_refuted = (is_within_radius & (exact_labels != certificate.labels[:, None])).any(1)
    assert is_refuted.float().mean() <= certificate.error_probability == 0.01
    assert 1000 < certificate.certified.sum() < (certificate.labels >= 0).sum()
    assert not certificate.is_deterministic


def test_unanimous_vote_has_the_closed_form_radius():
    certificate = Smoothed(build_constant_model(0, 2), 0.5).certify(generate_images(3, 1, 4, 4), draws=100, alpha=0.01)
    expected_radius = 0.5 * 1.6953  # the normal quantile of 0.01^(1/100)
    assert certificate.radius.tolist() == pytest.approx([expected_radius] * 3, abs=1e-3)
    assert certificate.accuracy([1, 1, 0], 0.8) == pytest.approx(2 / 3)
    assert certificate.accuracy(certificate.labels, 0.9) == 0


def test_other_norms_are_certified_through_the_enclosing_l2_ball():
    smoothed = Smoothed(build_constant_model(0, 2), 0.5)
    images = generate_images(2, 1, 4, 4)
    certificate = athena.certify_robustness(smoothed, images, Threat("linf", 0.3), progress=False)
    assert certificate.required_radius == pytest.approx(1.2)
    assert certificate.certified.all()
    with pytest.raises(AthenaError, match=r"at most 1\.23"):
        athena.certify_robustness(smoothed, images, Threat("linf", 0.31))


def test_tied_vote_abstains_and_sequential_tests_keep_the_error_rate():
    smoothed = Smoothed(build_threshold_model(), 0.2)
    images = torch.full((4000, 1, 1, 1), 0.5)
    with athena.seeded(0):
        assert (smoothed.predict(images[:20]) == -1).all()
        assert not smoothed.certify(images[:20]).certified.any()
        assert 0.01 < (smoothed.predict(images, alpha=0.05) >= 0).float().mean() <= 0.05


def test_clear_vote_stops_after_16_draws_except_in_predict_with_agreement():
    batch_sizes = []
    smoothed = Smoothed(build_threshold_model(batch_sizes), 0.05)
    assert smoothed.predict(torch.ones(10, 1, 1, 1)).tolist() == [1] * 10
    assert 160 <= sum(batch_sizes) < 200
    batch_sizes.clear()
    with athena.seeded(0):
        labels, agreement = smoothed.predict_with_agreement(torch.tensor([1.0, 0.5]).view(2, 1, 1, 1))
    assert labels.tolist() == [1, -1]
    assert agreement[0] == 1 > 0.7 > agreement[1]
    assert sum(batch_sizes) >= 200


@pytest.mark.parametrize(("method_name", "min_draws"), [("predict", 11), ("certify", 10)])
def test_too_few_draws_for_a_significant_vote_raise(method_name, min_draws):
    method = getattr(Smoothed(build_constant_model(0, 2), 0.1), method_name)
    result = method(generate_images(1, 1, 2, 2), draws=min_draws)
    assert getattr(result, "labels", result).tolist() == [1]
    with pytest.raises(AthenaError, match=f"at least {min_draws}"):
        method(generate_images(1, 1, 2, 2), draws=min_draws - 1)


def test_model_that_mostly_rejects_is_not_certified():
    class RejectingClassifier(nn.Module):
        shape = classes = None
        is_randomized = False

        def forward(self, images):
            return torch.zeros(len(images), 2)

        def predict(self, images):
            return (images.flatten(1)[:, 0] > 0.6).long() - 1

    smoothed = Smoothed(RejectingClassifier(), 0.1)
    images = torch.tensor([0.5, 0.9]).view(2, 1, 1, 1)
    with athena.seeded(0):
        assert smoothed.predict(images).tolist() == smoothed.certify(images).labels.tolist() == [-1, 0]


def test_smoothed_ensemble_is_a_classifier_that_can_be_attacked(zoo, digits):
    smoothed = Smoothed(zoo.ensemble(), 0.1, draws=3)
    data = digits[:20]
    assert isinstance(smoothed, Classifier)
    assert smoothed.classes == zoo.classes
    with athena.seeded(0):
        assert smoothed.certify(data.images, draws=100).accuracy(data.labels, 0.05) > 0.7
        assert (smoothed.predict(data.images, draws=30) == data.labels).float().mean() > 0.8
    assert athena.attacks.eot(smoothed, data.images, data.labels, Threat("l2", 2), steps=8, draws=1).accuracy < 0.1
    assert smoothed.predict(data.images[:0]).shape == (0,)
    with pytest.raises(AthenaError, match="sigma"):
        Smoothed(zoo.undefended, 0)
