import pytest
import torch
from pyautoattack.square import SquareAttack

from athena import AthenaError, Ensemble, Member, Threat, attacks
from athena.attacks.greedy_members import _choose_members
from tests.support import FunctionModule, build_linear_classifier, build_linear_problem, compute_boundary_distance


@pytest.mark.parametrize("order", ["random", "most_effective", "least_effective"])
def test_greedy_keeps_its_limit_and_gains_from_a_larger_one(zoo, digits, order):
    data = digits[:30]
    defense = zoo.ensemble()
    accuracies = []
    for limit in (0.05, 1.0):
        result = attacks.greedy(defense, data.images, data.labels, max_dissimilarity=limit, order=order)
        ratios = (result.adversarial - data.images).flatten(1).norm(dim=1) / data.images.flatten(1).norm(dim=1)
        assert torch.allclose(ratios, result.distance, atol=1e-6) and ratios.max() <= limit
        assert result.success.equal(defense.predict(result.adversarial) != data.labels)
        accuracies.append(result.accuracy)
    assert accuracies[0] > 0.7 and accuracies[1] == 0


def test_greedy_stops_near_a_linear_boundary_and_returns_untransformed_images():
    model, images, _ = build_linear_problem()
    labels = model(images.flip(3)).argmax(1)
    result = attacks.greedy(Ensemble([Member("flip_horizontal", model)]), images, labels)
    min_dissimilarity = compute_boundary_distance(model, images.flip(3), labels, "l2") / images.flatten(1).norm(dim=1)
    assert result.success.all() and (result.distance <= min_dissimilarity * 1.06 + 0.006).all()


def test_greedy_stops_at_the_given_number_of_wrong_members(zoo, digits):
    data = digits[:30]
    one_member, all_members = (
        attacks.greedy(zoo.ensemble(), data.images, data.labels, max_dissimilarity=1, members=member_count)
        for member_count in (1, None)
    )
    assert (zoo.ensemble().member_logits(one_member.adversarial).argmax(2) != data.labels).any(0).all()
    assert one_member.distance.mean() < all_members.distance.mean()


def test_greedy_orders_choose_among_correct_members():
    margins = torch.tensor([[-1.0], [-5.0], [2.0], [-0.5]])
    is_attackable = torch.ones(4, dtype=torch.bool)
    assert int(_choose_members(margins, is_attackable, "most_effective")) == 1
    assert int(_choose_members(margins, is_attackable, "least_effective")) == 3
    assert set(_choose_members(margins.expand(4, 200), is_attackable, "random").tolist()) == {0, 1, 3}


@pytest.mark.parametrize(
    ("attack", "norm", "max_ratio"),
    [
        (attacks.deepfool, "l2", 1.05),
        (attacks.deepfool, "linf", 1.05),
        (attacks.carlini_wagner, "l2", 1.1),
        (attacks.carlini_wagner, "linf", 1.02),
        (attacks.fmn, "linf", 1.02),
        (attacks.fmn, "l2", 1.02),
        (attacks.fmn, "l1", 1.05),
        (attacks.hopskipjump, "l2", 1.15),
        (attacks.hopskipjump, "linf", 1.25),
    ],
)
def test_minimum_norm_attack_finds_the_nearest_boundary_of_a_linear_model(attack, norm, max_ratio):
    model, images, labels = build_linear_problem(class_count=3, image_count=20)
    result = attack(model, images, labels, Threat(norm, 9 if norm == "l1" else 1))
    ratios = result.distance / compute_boundary_distance(model, images, labels, norm)
    assert result.success.all() and ratios.min() > 0.999 and ratios.median() < max_ratio


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_carlini_wagner_is_invariant_to_the_logit_scale(scale):
    model, images, labels = build_linear_problem(class_count=3, image_count=10)
    scaled = FunctionModule(lambda network, batch: network(batch) * scale, model)
    expected, actual = (
        attacks.carlini_wagner(network, images, labels, Threat("l2", 1), steps=40, searches=3).distance
        for network in (model, scaled)
    )
    assert torch.allclose(actual, expected, rtol=0.02)


@pytest.mark.parametrize(("norm", "eps", "fraction"), [("linf", 0.02, 0.99), ("l2", 0.1, 0.85), ("l1", 0.25, 0.8)])
def test_square_succeeds_where_the_boundary_is_within_the_budget(norm, eps, fraction):
    model, images, labels = build_linear_problem()
    distances = compute_boundary_distance(model, images, labels, norm)
    result = attacks.square(model, images, labels, Threat(norm, eps))
    assert result.success[distances < fraction * eps].all() and result.success.any()
    assert not result.success[distances > eps].any()


def test_square_in_l1_is_as_strong_as_the_reference():
    model, images, labels = build_linear_problem(class_count=5, image_count=50, shape=(1, 20, 20))
    threat = Threat("l1", 0.6)
    reference = SquareAttack(model, norm="L1", eps=threat.eps, n_queries=300, seed=0, device="cpu")
    expected = attacks.judge(model, images, labels, reference.perturb(images, labels), threat).accuracy
    assert attacks.square(model, images, labels, threat, queries=300).accuracy <= expected + 0.01 < 0.9


@pytest.mark.parametrize("image_count", [1, 40])
@pytest.mark.parametrize("attack", [attacks.square, attacks.hopskipjump])
def test_black_box_attack_reports_its_true_query_count_within_the_budget(attack, image_count):
    model, images, labels = build_linear_problem(image_count=image_count)
    batch_sizes = []

    def count_queries(network, batch):
        assert not batch.requires_grad
        batch_sizes.append(len(batch))
        return network(batch)

    result = attack(FunctionModule(count_queries, model), images, labels, Threat("linf", 0.001), queries=100)
    assert 50 * image_count < result.queries <= 100 * image_count and result.gradients == 0
    assert sum(batch_sizes) == result.queries + image_count  # the scorer's one query for each image


def test_sparse_attacks_succeed_wherever_one_pixel_suffices():
    model, images, labels = build_linear_problem()
    gradients = (model[1].weight[1 - labels] - model[1].weight[labels]).detach()
    max_gains = torch.maximum(gradients * (1 - images.flatten(1)), -gradients * images.flatten(1)).amax(1)
    is_breakable = max_gains > model(images).detach().diff().abs()[:, 0]
    assert attacks.jsma(model, images, labels, pixels=1).success.equal(is_breakable)
    assert attacks.square(model, images, labels, Threat("l0", 1), queries=500).success.equal(is_breakable)
    evolved = attacks.one_pixel(model, images, labels)
    assert evolved.success.equal(is_breakable) and evolved.distance.max() == 1
    assert attacks.jsma(model, images, labels, pixels=5).success.all()


def test_patch_changes_one_square(zoo, digits):
    data = digits[:30]
    result = attacks.patch(zoo.undefended, data.images, data.labels, side=3)
    is_changed = (result.adversarial != data.images)[:, 0]
    assert is_changed.any(1).sum(1).max() <= 3 and is_changed.any(2).sum(1).max() <= 3 and result.accuracy < 0.8


def test_spatial_attack_finds_the_adversarial_translation():
    images = torch.zeros(1, 1, 6, 6)
    images[0, 0, 2, 2] = 1
    model = FunctionModule(lambda batch: torch.stack([batch[:, 0, 0, 0] + 0.9, batch[:, 0, 2, 4]], 1))
    assert not attacks.spatial(model, images, [0], degrees=0, pixels=1).success
    assert attacks.spatial(model, images, [0], degrees=0, pixels=2).adversarial[0, 0, 2, 4] > 0.999


def test_universal_perturbation_is_shared_and_optimal_for_a_linear_target():
    model, images, labels = build_linear_problem()
    perturbation = attacks.universal(model, images, labels, Threat("linf", 0.05), target=1).adversarial - images
    assert torch.allclose(perturbation.flatten(1), 0.05 * model[1].weight.diff(dim=0).sign(), atol=1e-5)


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        (attacks.pgd, {"threat": Threat("l2", 1), "steps": 0}, "steps"),
        (attacks.pgd, {"threat": 0.1}, "athena.Threat"),
        (attacks.greedy, {"order": "best"}, "Unknown order"),
        (attacks.patch, {"side": 9}, "does not fit"),
    ],
)
def test_invalid_argument_raises(attack, options, message):
    with pytest.raises(AthenaError, match=message):
        attack(build_linear_classifier(), torch.zeros(1, 1, 6, 6), [0], **options)
