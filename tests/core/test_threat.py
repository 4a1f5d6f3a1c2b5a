from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import binomtest

import athena
from athena import AthenaError, Threat
from athena.core.intervals import ProportionEstimate
from tests.support import generate_images

THREATS = st.builds(Threat, st.sampled_from(["linf", "l2", "l1"]), st.floats(0, 1)) | st.builds(
    Threat, st.sampled_from(["l0", "patch"]), st.integers(0, 6)
)


@given(THREATS, st.integers(0, 999), st.floats(0, 5), st.booleans())
def test_starts_and_projections_are_feasible_and_projection_is_idempotent(threat, seed, spread, is_masked):
    clean = (generate_images(4, 2, 5, 3, seed=seed) * 1.4 - 0.2).clamp(0, 1)
    mask = generate_images(4, 1, 5, 3, seed=seed + 2) > 0.5 if is_masked else None
    feasible_set = threat.build_feasible_set(clean, mask)
    projected = feasible_set.project(clean + spread * (generate_images(4, 2, 5, 3, seed=seed + 1) - 0.5))
    assert feasible_set.is_feasible(projected).all()
    assert torch.allclose(feasible_set.project(projected), projected, atol=1e-5)
    assert mask is None or not ((projected - clean) * ~mask).any()
    with athena.seeded(seed):
        assert feasible_set.is_feasible(feasible_set.get_random_start()).all()


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_projection_matches_a_constrained_solver(norm):
    clean = generate_images(1, 1, 3, 4)
    outside = generate_images(1, 1, 3, 4, seed=1) * 4 - 1.5
    origin = clean.double().numpy().ravel()
    goal = outside.double().numpy().ravel()
    signs = np.sign(goal - origin)
    power = int(norm[1])
    solution = minimize(
        lambda magnitudes: np.sum((origin + signs * magnitudes - goal) ** 2),
        np.zeros(12),
        bounds=[(0, limit) for limit in np.where(signs > 0, 1 - origin, origin)],
        constraints={"type": "ineq", "fun": lambda magnitudes: 1.1**power - np.sum(magnitudes**power)},
        tol=1e-10,
    )
    assert np.allclose(
        Threat(norm, 1.1).project(outside, clean).numpy().ravel(), origin + signs * solution.x, atol=1e-3
    )


@pytest.mark.parametrize("norm", ["l0", "patch"])
def test_discrete_projection_matches_exhaustive_search(norm):
    clean = generate_images(5, 2, 3, 4)
    outside = generate_images(5, 2, 3, 4, seed=1) * 3 - 1
    supports = list(combinations(range(12), 2))
    if norm == "patch":
        supports = [[4 * row + column + step for step in (0, 1, 4, 5)] for row, column in product(range(2), range(3))]
    masks = torch.stack([torch.zeros(12).index_fill(0, torch.tensor(support), 1) for support in supports])
    candidates = torch.where(masks.view(-1, 1, 1, 3, 4).bool(), outside.clamp(0, 1), clean)
    best_indices = (candidates - outside).square().sum((2, 3, 4)).argmin(0)
    assert Threat(norm, 2).project(outside, clean).equal(candidates[best_indices, torch.arange(5)])


def test_discrete_distances_count_pixels_and_the_enclosing_square():
    clean = torch.zeros(2, 3, 6, 6)
    images = clean.clone()
    images[0, :, 1, 1] = 1
    images[0, 2, 2, 4] = 1e-6
    assert Threat("l0", 1).compute_distance(images, clean).tolist() == [2, 0]
    assert Threat("patch", 1).compute_distance(images, clean).tolist() == [4, 0]


def test_is_feasible_rejects_the_smallest_excess_and_nan():
    clean = torch.full((3, 1, 2, 2), 0.5)
    images = clean + torch.tensor([0.1, 0.1001, torch.nan]).view(3, 1, 1, 1)
    for threat in (Threat("linf", 0.1), Threat("l2", 0.2), Threat("l1", 0.4)):
        assert threat.is_feasible(images, clean).tolist() == [True, False, False]
    assert not Threat("linf", 1).is_feasible(clean + 0.6, clean).any()


@given(THREATS, st.integers(0, 999))
def test_rounding_to_8_bits_stays_within_the_budget(threat, seed):
    feasible_set = threat.build_feasible_set((generate_images(3, 1, 6, 6, seed=seed) * 255).round() / 255)
    rounded = feasible_set.round_to_uint8_grid(feasible_set.project(generate_images(3, 1, 6, 6, seed=seed + 1)))
    assert feasible_set.is_feasible(rounded).all()
    assert rounded.equal((rounded * 255).round() / 255)


def test_rounding_to_8_bits_keeps_a_whole_number_of_levels():
    feasible_set = Threat("linf", 8 / 255).build_feasible_set((generate_images(3, 1, 6, 6) * 200).round() / 255)
    rounded = feasible_set.round_to_uint8_grid(feasible_set.project(torch.ones(3, 1, 6, 6)))
    assert ((rounded - feasible_set.clean) * 255).round().eq(8).all()


def test_budgets_are_parsed_and_printed_as_typed():
    assert Threat("L-inf", "8/255") == Threat("linf", 8 / 255)
    threats = [Threat("linf", "8 / 255"), Threat("linf", 8 / 255), Threat("l2", 0.2), Threat("l0", 12)]
    assert list(map(str, threats)) == ["L-inf 8/255", "L-inf 8/255", "L2 0.2", "L0 12"]


@pytest.mark.parametrize(
    ("norm", "eps", "message"),
    [
        ("linf", 8, "8/255"),
        ("l3", 1, "Unknown norm"),
        ("l2", -1, "negative"),
        ("l2", "x", "number"),
        ("l0", 0.5, "whole"),
    ],
)
def test_invalid_budget_raises(norm, eps, message):
    with pytest.raises(AthenaError, match=message):
        Threat(norm, eps)


@pytest.mark.parametrize("success_count", [0, 7, 20])
def test_proportion_interval_matches_scipy(success_count):
    estimate = ProportionEstimate.from_outcomes(torch.arange(20) < success_count)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(binomtest(success_count, 20).proportion_ci()))
