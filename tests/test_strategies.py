from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import athena
from athena import AthenaError, Ensemble, Member, Strategy
from athena.strategies import STRATEGIES, compute_minimax_scores, get_strategy
from tests.support import build_constant_model, generate_images

IMAGE = torch.zeros(1, 1, 2, 2)
# Class 0 is ranked first most often and class 1 second; class 2 has two confident members; class 3 is never far behind.
MEMBER_LOGITS = [
    (1, 0.9, -9, 0.8, -9),
    (1, 0.9, -9, 0.8, -9),
    (1, 0.9, -9, 0.8, -9),
    (-9, 0.1, 9, 0, -9),
    (-9, -1, 9, 0, 1),
    (-9, 1, -9, 0.9, 1.1),
]


def build_constant_ensemble(member_logits, strategy, **options):
    return Ensemble([Member("clean", build_constant_model(*logits)) for logits in member_logits], strategy, **options)


def predict_label(member_logits, strategy, **options):
    return int(build_constant_ensemble(member_logits, strategy, **options).predict(IMAGE))


def build_min_logit_strategy(name="min_logit", **options):
    return Strategy(name, lambda logits, _: logits.amin(0).argmax(1), lambda logits, _: logits.amin(0), **options)


@pytest.mark.parametrize(
    ("strategy", "abbreviation", "expected"),
    [("majority", "MV", 0), ("top2", "T2MV", 1), ("mean_probability", "AVEP", 2), ("mean_logit", "AVEL", 3)],
)
def test_each_strategy_gives_its_known_label(strategy, abbreviation, expected):
    for name in (strategy, abbreviation):
        assert predict_label(MEMBER_LOGITS, name) == expected
        assert build_constant_ensemble(MEMBER_LOGITS, name)(IMAGE).argmax(1).tolist() == [expected]


@pytest.mark.parametrize("is_randomized", [False, True])
def test_user_defined_strategy_decides_and_survives_variant(is_randomized):
    strategy = build_min_logit_strategy(is_randomized=is_randomized)
    defense = build_constant_ensemble(MEMBER_LOGITS, strategy).variant(weights=[1, 2, 3, 4, 5, 6])
    assert defense.strategy == "min_logit"
    assert defense.get_strategy() is strategy
    assert defense.predict(IMAGE).tolist() == defense(IMAGE).argmax(1).tolist() == [3]


def test_random_strategy_draws_a_member_for_each_image_by_weight():
    defense = build_constant_ensemble(MEMBER_LOGITS, "RD", weights=[1, 1, 1, 0, 1, 4])
    with athena.seeded(0):
        labels = defense.predict(IMAGE.expand(4000, -1, -1, -1))
    assert (labels.bincount() / 4000).tolist() == pytest.approx([3 / 8, 0, 1 / 8, 0, 4 / 8], abs=0.025)


def test_ties_go_to_first_choices_then_probability_then_lower_index():
    assert predict_label([(0, 0.1, -9), (0, 0.1, -9), (9, 0, -9)], "top2") == 1
    assert predict_label([(2, 0, -1), (0, 5, -1)], "majority") == 1
    assert predict_label([(0, 2, -1), (2, 0, -1)], "majority") == 0
    assert predict_label([(2, 0), (2, 0), (0, 9)], "majority", weights=[0.1, 0.2, 0.3]) == 1
    assert predict_label([(2, 0, -1), (0, 5, -1)], "partition_vote") == 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_weights_change_the_label(strategy):
    assert predict_label([(3, 0, 2), (3, 0, 2), (0, 3, -2)], strategy, weights=[0, 0, 1]) == 1


@given(st.integers(1, 7), st.sampled_from([2, 3, 5, 1000]), st.integers(0, 999))
def test_votes_equal_plain_counting_in_any_member_order(member_count, class_count, seed):
    logits = (generate_images(member_count, 9, class_count, seed=seed) * 6).round()
    weights = torch.full((member_count,), 1 / member_count)
    for name in ("majority", "top2", "mean_probability", "mean_logit"):
        strategy = get_strategy(name)
        assert strategy.decide(logits, weights).equal(strategy.decide(logits.flip(0).roll(1, 0), weights))
        assert strategy.soften(logits * 1e4, weights).isfinite().all()
    for name, vote_count in (("majority", 1), ("top2", 2)):
        voted_classes = logits.argsort(dim=2, descending=True, stable=True)[..., :vote_count]
        for image_index, label in enumerate(get_strategy(name).decide(logits, weights).tolist()):
            counts = Counter(voted_classes[:, image_index].flatten().tolist())
            assert counts[label] == max(counts.values())


@given(st.integers(1, 7), st.integers(2, 5), st.integers(0, 999))
def test_minimax_equals_the_pairwise_definition(member_count, class_count, seed):
    logits = (generate_images(member_count, 9, class_count, seed=seed) * 4).round()
    weights = torch.full((member_count,), 1 / member_count)
    win_counts = (logits[..., None] > logits[..., None, :]).sum(0) + 99 * torch.eye(class_count)
    assert torch.allclose(compute_minimax_scores(logits, weights), win_counts.amin(2) / member_count)
    assert get_strategy("minimax").decide(logits, weights).equal(win_counts.amin(2).argmax(1))


def test_invalid_strategy_or_weights_raise():
    for options, cause in [
        ({"strategy": "majorty"}, "'majority'"),
        ({"strategy": build_min_logit_strategy("majority")}, "built-in"),
        ({"weights": [1]}, "2 members"),
        ({"weights": [1, -1]}, "negative"),
    ]:
        with pytest.raises(AthenaError, match=cause):
            build_constant_ensemble([(0, 2), (2, 0)], **{"strategy": "MV", **options})
    with pytest.raises(AthenaError, match="attack_loss"):
        build_min_logit_strategy(attack_loss="margin")
