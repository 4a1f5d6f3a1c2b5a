import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import athena
from athena import Ensemble, Member
from athena.strategies import STRATEGIES
from tests.ensemble.support import TRANSFORM_NAMES, build_members, build_trained_network, compute_loop_logits
from tests.support import DEVICES, FunctionModule, generate_images


def build_lookup_member(logits, batch_sizes):
    """Return a member that indexes `logits` by each image's first pixel, and appends to `batch_sizes`."""

    def look_up_logits(images):
        batch_sizes.append(len(images))
        return logits[(images[:, 0, 0, 0] * 255).round().long().clamp_max(len(logits) - 1)]

    return Member("clean", FunctionModule(look_up_logits))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("image_count", [1, 250])
def test_member_logits_and_gradients_equal_plain_loop(image_count, device):
    networks = [build_trained_network("small-cnn", (3, 17, 18), seed).to(device) for seed in range(4)]
    members = [Member(name, networks[min(index, 3)]) for index, name in enumerate(TRANSFORM_NAMES)]  # two share one
    images = generate_images(image_count, 3, 17, 18).to(device).requires_grad_()
    output_gradient = generate_images(5, image_count, 4).to(device)
    with torch.backends.cudnn.flags(enabled=False):
        expected_logits = compute_loop_logits(members, images)
    logits = Ensemble(members).member_logits(images)
    assert torch.allclose(logits, expected_logits, atol=1e-5)
    inputs = images, next(networks[0].parameters())
    expected_gradients = torch.autograd.grad(expected_logits, inputs, output_gradient)
    for gradient, expected in zip(
        torch.autograd.grad(logits, inputs, output_gradient), expected_gradients, strict=True
    ):
        assert (gradient - expected).norm() <= 1e-2 * expected.norm()


def test_shared_network_runs_once_for_all_its_members():
    batch_sizes = []
    network = FunctionModule(lambda images: batch_sizes.append(len(images)) or images.flatten(1)[:, :4] - 2)
    Ensemble([Member(name, network) for name in TRANSFORM_NAMES]).member_logits(generate_images(2, 1, 8, 8))
    assert batch_sizes == [10]


def test_network_that_writes_to_its_input_does_not_affect_other_members():
    images = generate_images(3, 1, 2, 2)
    members = [Member("clean", FunctionModule(lambda inputs: inputs.sub_(2).flatten(1))) for _ in range(2)]
    assert torch.allclose(Ensemble(members).member_logits(images), (images - 2).flatten(1).expand(2, -1, -1))


def test_changed_weights_layers_and_hooks_take_effect_at_once():
    members = build_members("small-cnn", (1, 8, 8))
    defense = Ensemble(members)
    images = generate_images(5, 1, 8, 8)
    defense.predict(images)
    next(members[0].network.parameters()).data.mul_(-2)
    members[1].network[4] = nn.Tanh()
    members[2].network[2].register_forward_hook(lambda module, inputs, output: output + 1)
    members[3].network.register_forward_hook(lambda module, inputs, output: -output)
    members[4].register_forward_hook(lambda module, inputs, output: 3 * output)
    expected = torch.stack([member(images) for member in members])
    assert torch.allclose(defense.member_logits(images), expected, atol=1e-5)


@given(st.sampled_from(list(STRATEGIES)), st.integers(1, 12), st.integers(2, 5), st.integers(0, 999), st.booleans())
def test_early_stopping_changes_no_label(strategy, member_count, class_count, seed, is_weighted):
    with athena.seeded(seed):
        shared_logits = torch.randn(60, class_count) * torch.linspace(0, 4, 60)[:, None]
        logits = (torch.randn(member_count, 60, class_count) + shared_logits) * 2 - 9
        weights = torch.randint(0, 4, (member_count,)) + (torch.arange(member_count) == 0) if is_weighted else None
    defense = Ensemble([build_lookup_member(member_logits, []) for member_logits in logits], strategy, weights=weights)
    images = torch.arange(60).view(60, 1, 1, 1).byte()
    defense.member_logits(images)  # probes each member's output format, so that later calls draw no seed for it
    with athena.seeded(1):
        labels = defense.predict(images)
    with athena.seeded(1):
        assert labels.equal(STRATEGIES[strategy].decide(logits, defense.weights))


@pytest.mark.parametrize(
    ("strategy", "expected_count"), [("majority", 6), ("mean_probability", 6), ("random", 1), ("mean_logit", 11)]
)
def test_unanimous_vote_runs_just_over_half_of_the_members(strategy, expected_count):
    batch_sizes = []
    defense = Ensemble([build_lookup_member(torch.tensor([[20.0, -1, -1]]), batch_sizes) for _ in range(11)], strategy)
    assert (defense.predict(torch.zeros(30, 1, 1, 1)) == 0).all()
    assert sum(batch_sizes) == 30 * expected_count


def test_images_of_the_wrong_size_raise_a_clear_error():
    with pytest.raises(athena.AthenaError, match="failed on images of shape"):
        Ensemble(build_members("small-cnn", (1, 8, 8))).predict(torch.zeros(1, 1, 20, 20))


def test_network_with_a_reference_cycle_predicts():
    network = FunctionModule(lambda _, images: images.flatten(1) - 2, nn.Identity())
    network.networks[0].owner = network
    assert Ensemble([Member("clean", network)]).predict(torch.tensor([[0.0, 1.0]])).tolist() == [1]
    assert network.training
