"""The deterministic certificates, against exhaustive search and a direct implementation of each algorithm."""

import random
from copy import deepcopy
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import athena
from athena import AthenaError, Ensemble, Member, Threat
from athena.ensemble.certificates import is_certifiable
from athena.ensemble.detectors import DisagreementDetector
from athena.ensemble.patch_masking import PatchCleanser, build_patch_masks
from athena.strategies import get_strategy
from athena.transforms import get
from tests.simulated_device import DEVICE, simulate_device
from tests.support import FunctionModule, build_linear_classifier, generate_images

PATCH_SHAPE = (1, 6, 6)
PATCH = Threat("patch", 2)


def certify(defense, images, threat):
    return athena.certify_robustness(defense, images, threat, progress=False)


def build_patch_cleanser(network=None, grid_size=3):
    network = network or build_linear_classifier(3, PATCH_SHAPE)
    masks = build_patch_masks(PATCH_SHAPE, 2, grid_size)
    return PatchCleanser([Member(mask, network) for mask in masks], shape=PATCH_SHAPE)


def build_pixel_vote(strategy="minimax", member_count=9, network=None):
    """Return an ensemble on 3x3 images whose members each rank 3 classes by the sum of their own pixels."""
    network = network or FunctionModule(lambda images: -((images - 0.5).sum((1, 2, 3))[:, None] - CLASS_CENTERS).abs())
    transforms = [get("pixel_partition", index=index, count=member_count) for index in range(member_count)]
    return Ensemble([Member(transform, network) for transform in transforms], strategy, shape=(1, 3, 3))


CLASS_CENTERS = torch.tensor([-0.45, 0.0, 0.45])
PIXEL_VALUES = (0.0, 0.4, 0.6, 1.0)  # one value for each ranking of the classes


def enumerate_perturbed_images(image, pixel_sets, values):
    """Return `image` [1,H,W] with every assignment of `values` to each of `pixel_sets` of flat indices."""
    batches = []
    for pixel_indices in pixel_sets:
        assignments = torch.tensor(list(product(values, repeat=len(pixel_indices))))
        batch = image.flatten().repeat(len(assignments), 1)
        batch[:, list(pixel_indices)] = assignments
        batches.append(batch)
    return torch.cat(batches).view(-1, *image.shape)


def list_patches(length, side):
    return torch.arange(length**2).view(length, length).unfold(0, side, 1).unfold(1, side, 1).reshape(-1, side**2)


@given(st.integers(2, 40), st.integers(2, 40), st.integers(1, 39), st.integers(1, 7))
def test_every_patch_position_is_inside_a_mask(height, width, side, grid_size):
    side = min(side, height - 1, width - 1)
    rectangles = [mask.spec["rectangles"][0] for mask in build_patch_masks((1, height, width), side, grid_size)]
    assert len(rectangles) <= grid_size**2
    for row, column in product(range(height - side + 1), range(width - side + 1)):
        assert any(
            top <= row <= top + mask_height - side and left <= column <= left + mask_width - side
            for top, left, mask_height, mask_width in rectangles
        )


def test_imagenet_masks_are_no_larger_than_the_papers():
    assert {mask.spec["rectangles"][0][2] for mask in build_patch_masks((3, 224, 224), 32, 6)} == {63, 64}


def test_double_masking_matches_the_algorithm_without_early_stopping():
    defense = build_patch_cleanser()
    images = generate_images(300, *PATCH_SHAPE)
    pair_labels = torch.stack([defense.member_logits(member.transform(images)).argmax(2) for member in defense.members])
    expected_labels = Ensemble(defense.members).predict(images)
    majority_labels = expected_labels.clone()
    for second_round in pair_labels:
        is_unanimous = (second_round == second_round[0]).all(0)
        expected_labels[is_unanimous] = second_round[0, is_unanimous]
    assert (expected_labels != majority_labels).any()
    assert defense.predict(images).equal(expected_labels)
    assert defense.predict_with_scores(images)[0].equal(expected_labels)
    assert defense(images).argmax(1).equal(expected_labels)
    certificate = certify(defense, images, PATCH)
    assert certificate.labels.equal(expected_labels)
    assert certificate.certified.equal((pair_labels == pair_labels[0, 0]).flatten(0, 1).all(0))
    assert certificate.is_deterministic


def test_no_patch_changes_a_certified_prediction():
    """The network obeys any patch of black or white pixels that it can see, so a vote of the masks is defeated."""
    clean_network = build_linear_classifier(3, PATCH_SHAPE)

    def compute_logits(images):
        extreme_counts = torch.stack([(images == value).sum((1, 2, 3)) for value in (0, -1, 1)], 1)
        return clean_network(images) + 100 * extreme_counts

    defense = build_patch_cleanser(FunctionModule(compute_logits))
    images = 0.1 + 0.8 * generate_images(60, *PATCH_SHAPE)
    certificate = certify(defense, images, PATCH)
    assert 5 <= certificate.certified.sum() < len(images)
    is_broken = []
    for image, label in zip(images, certificate.labels, strict=True):
        patched_images = enumerate_perturbed_images(image, list_patches(6, 2).tolist(), (0.0, 1.0))
        is_broken.append((defense.predict(patched_images) != label).any())
    assert not (torch.stack(is_broken) & certificate.certified).any()
    assert any(is_broken)
    assert (Ensemble(defense.members).predict(patched_images) != label).any()


def test_patch_cleanser_has_a_gradient_and_takes_an_empty_batch():
    defense = build_patch_cleanser()
    images = generate_images(2, *PATCH_SHAPE).requires_grad_()
    assert torch.autograd.grad(defense(images)[:, 0].sum(), images)[0].all()
    assert defense.predict(images[:0]).shape == certify(defense, images[:0], PATCH).certified.shape == (0,)


@pytest.mark.parametrize("strategy", ["minimax", "majority", "partition_vote"])
@pytest.mark.parametrize("norm", ["l0", "patch"])
def test_no_perturbation_within_the_radius_changes_a_pixel_vote(strategy, norm):
    defense = build_pixel_vote(strategy)
    images = (torch.linspace(-0.3, 0.9, 14).view(-1, 1, 1, 1) + 0.6 * generate_images(14, 1, 3, 3)).clamp(0, 1)
    certificate = certify(defense, images, Threat(norm, 2))
    assert certificate.labels.equal(defense.predict(images))
    assert certificate.certified.equal(certificate.radius >= 2)
    assert 0 < certificate.certified.sum() < len(images)
    for image, label, radius in zip(images, certificate.labels, certificate.radius.tolist(), strict=True):
        if radius:
            pixel_sets = combinations(range(9), radius) if norm == "l0" else list_patches(3, radius).tolist()
            values = PIXEL_VALUES if radius < 4 else (0.0, 0.4, 1.0)
            assert (defense.predict(enumerate_perturbed_images(image, pixel_sets, values)) == label).all()


def test_minimax_radius_holds_for_every_ranking_of_five_members():
    """Every profile of rankings of 3 classes is an image of 5 pixels, and its neighbors are all other profiles."""
    rankings = torch.tensor(list(permutations([0.0, 1.0, 2.0])))
    network = FunctionModule(lambda images: rankings[(images.sum((1, 2, 3)) * 5).round().long().clamp_max(5)])
    transforms = [get("pixel_partition", index=index, count=5, fill=0) for index in range(5)]
    defense = Ensemble([Member(transform, network) for transform in transforms], "minimax")
    profiles = torch.tensor(list(product(range(6), repeat=5)))
    certificate = certify(defense, profiles.view(-1, 1, 1, 5) / 5, Threat("l0", 1))
    assert certificate.labels.equal(get_strategy("minimax").decide(rankings[profiles.T], defense.weights))
    is_sorted = (profiles.diff() >= 0).all(1)  # the vote does not depend on the order of the members
    distances = (profiles[is_sorted, None] != profiles).sum(2)
    flip_distances = distances.masked_fill(certificate.labels[is_sorted, None] == certificate.labels, 9).amin(1)
    assert (certificate.radius[is_sorted] < flip_distances).all()
    assert (certificate.radius[is_sorted] == flip_distances - 1).float().mean() > 0.9


def test_pixel_seen_by_two_members_counts_twice():
    disjoint = build_pixel_vote()
    doubled = disjoint.variant(members=[*range(9), *range(9)])
    images = torch.zeros(1, 1, 3, 3)
    assert certify(doubled, images, Threat("l0", 1)).radius == certify(disjoint, images, Threat("l0", 1)).radius == 4


@pytest.mark.parametrize("kind", ["masks", "pixels", "smoothing"])
def test_model_on_an_accelerator_certifies_images_on_the_cpu(kind):
    network = build_linear_classifier(3, PATCH_SHAPE)
    pixel_members = [Member(get("pixel_partition", index=index, count=4), network) for index in range(4)]
    defense, threat = {
        "masks": (build_patch_cleanser(network), PATCH),
        "pixels": (Ensemble(pixel_members, "minimax"), Threat("l0", 1)),
        "smoothing": (athena.Smoothed(network, 1e-4), Threat("l2", 1e-5)),
    }[kind]
    images = generate_images(12, *PATCH_SHAPE)
    expected = certify(defense, images, threat)
    with simulate_device():
        moved_defense = deepcopy(defense).to(DEVICE)
        certificate = certify(moved_defense, images, threat)
        assert moved_defense.predict(images).equal(expected.labels)
    assert certificate.labels.equal(expected.labels)
    assert certificate.certified.equal(expected.certified)


class InvertingEnsemble(Ensemble):
    def predict(self, images):
        return 2 - super().predict(images)


def add_draw(draw):
    return FunctionModule(lambda images: images.flatten(1)[:, :3] + 1e-9 * draw())


@pytest.mark.parametrize(
    ("build_defense", "threat", "message"),
    [
        (lambda: build_linear_classifier(3, PATCH_SHAPE), PATCH, "no certificate"),
        (build_patch_cleanser, Threat("patch", 3), "No mask covers"),
        (build_patch_cleanser, Threat("l0", 1), "no certificate"),
        (lambda: build_patch_cleanser().variant(members=range(8)), PATCH, "No mask covers"),
        (lambda: build_patch_cleanser(add_draw(lambda: torch.rand(()))), PATCH, "random numbers"),
        (lambda: build_patch_cleanser(add_draw(random.random)), PATCH, "random numbers"),
        (lambda: build_patch_cleanser(add_draw(np.random.rand)), PATCH, "random numbers"),
        (lambda: build_patch_cleanser(FunctionModule(lambda x: (x - x.mean(0)).flatten(1))), PATCH, "other images"),
        (lambda: build_patch_cleanser().variant(strategy="random"), PATCH, "randomized"),
        (build_pixel_vote, Threat("linf", 0.1), "no certificate"),
        (build_pixel_vote, Threat("l0", 5), "more than half"),
        (build_pixel_vote, Threat("patch", 30), "more than half"),
        (lambda: Ensemble([Member("rotate90", nn.Flatten())] * 5, shape=(1, 3, 3)), Threat("l0", 1), "more than half"),
        (lambda: build_pixel_vote("mean_logit"), PATCH, "mean_logit"),
        (lambda: build_pixel_vote().variant(weights=range(1, 10)), PATCH, "equal weights"),
        (lambda: build_pixel_vote().variant(detectors=[DisagreementDetector()]), PATCH, "no detector"),
        (lambda: InvertingEnsemble(build_pixel_vote().members, shape=(1, 3, 3)), PATCH, "no certificate"),
    ],
)
def test_violated_assumption_raises(build_defense, threat, message):
    defense = build_defense()
    shape = getattr(defense, "shape", PATCH_SHAPE)
    assert not is_certifiable(defense, threat, shape)
    with pytest.raises(AthenaError, match=message):
        certify(defense, generate_images(2, *shape), threat)


def test_double_masking_requires_masks_in_front_of_one_network():
    defense = build_patch_cleanser()
    assert is_certifiable(defense, PATCH)
    assert is_certifiable(defense, Threat("patch", 1))
    with pytest.raises(AthenaError, match="one network"):
        PatchCleanser([*defense.members, *build_patch_cleanser().members])
    with pytest.raises(AthenaError, match="mask_rectangles"):
        PatchCleanser([Member("rotate90", nn.Flatten())])
