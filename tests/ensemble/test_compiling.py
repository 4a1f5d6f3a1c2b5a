import pickle
import sys
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import athena
from athena import AthenaError, Ensemble, Member, compile_model
from athena.classifiers import SingleModelClassifier
from athena.core.hardware import use_precision
from athena.ensemble import build_logit_function, compiling
from athena.ensemble.detectors import DisagreementDetector
from athena.ensemble.early_stopping import Approximation, VotePlan
from athena.ensemble.frozen import FrozenNetwork, freeze_network
from athena.strategies import STRATEGIES
from tests.ensemble.support import build_members, build_trained_network, compute_loop_logits
from tests.simulated_device import DEVICE, simulate_device
from tests.support import DEVICES, FunctionModule, build_linear_classifier, generate_images

SHAPE = (3, 8, 8)
IMAGES = generate_images(60, *SHAPE)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(scope="module")
def defense():
    return Ensemble(build_members("small-cnn", SHAPE), weights=[1, 2, 1, 3, 1], shape=SHAPE, classes="abcd")


@pytest.fixture(scope="module")
def compiled(defense):
    return compile_model(defense)


@pytest.fixture
def without_onnx_runtime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


class BranchingNetwork(nn.Module):
    """Has data-dependent control flow, a convolution with two consumers, and a `view` that needs contiguous input."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        self.convolution = nn.Conv2d(4, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(64, 4)

    def forward(self, images):
        features = self.convolution(self.stem(images if images.min() >= 0 else -images))
        return self.head((features + self.norm(features)).view(len(images), -1))


def count_batch_norms(network):
    return sum(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in network.modules())


def compute_gradient(function, images):
    images = images.detach().requires_grad_()
    return torch.autograd.grad(function(images).log_softmax(-1)[..., 0].sum(), images)[0]


def is_close_in_norm(values, expected, tolerance=1e-2):
    return (values - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(("architecture", "unfolded_count"), [("resnet8", 0), (BranchingNetwork, 1)])
def test_frozen_network_folds_batch_norms_and_keeps_logits_and_gradients(architecture, unfolded_count):
    network = build_trained_network(architecture, SHAPE, 0)
    state = deepcopy(network.state_dict())
    frozen_network = freeze_network(network, IMAGES[:2])
    assert count_batch_norms(frozen_network) == unfolded_count
    assert torch.allclose(frozen_network(IMAGES), network(IMAGES), atol=1e-4)
    assert is_close_in_norm(compute_gradient(frozen_network, IMAGES), compute_gradient(network, IMAGES))
    assert all(tensor.equal(state[name]) for name, tensor in network.state_dict().items())
    assert all(parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize(("scale", "unfolded_count"), [(2.0, 0), (-2.0, 1)])
def test_batch_norm_folds_through_max_pooling_only_with_positive_scales(scale, unfolded_count):
    network = nn.Sequential(nn.Conv2d(3, 2, 3), nn.MaxPool2d(2), nn.BatchNorm2d(2), nn.Flatten()).eval()
    network[2].weight.data[0] = scale
    frozen_network = freeze_network(network, IMAGES[:2])
    assert count_batch_norms(frozen_network) == unfolded_count
    assert torch.allclose(frozen_network(IMAGES), network(IMAGES), atol=1e-5)


def test_randomized_or_batch_dependent_network_is_not_frozen():
    active_dropout = nn.Sequential(build_linear_classifier(4, SHAPE), nn.Dropout()).eval()
    active_dropout[1].train()
    assert freeze_network(active_dropout, IMAGES[:4]) is None
    assert (
        freeze_network(
            FunctionModule(lambda inner, x: inner(x - x.mean(0)), build_linear_classifier(4, SHAPE)), IMAGES[:4]
        )
        is None
    )


def test_network_whose_copy_would_update_the_original_is_not_frozen():
    network = build_linear_classifier(4, SHAPE).eval()
    network.register_buffer("call_count", torch.zeros(()))
    network.register_forward_hook(lambda _, inputs, output: output + 0 * network.call_count.add_(1))
    assert freeze_network(network, IMAGES[:4]) is None
    assert network.call_count == 0


def test_compiled_ensemble_runs_in_onnx_runtime_with_the_same_predictions(defense, compiled):
    assert all(member.network.session is not None for member in compiled.members)
    for images in (IMAGES, IMAGES[:1], IMAGES[:0]):
        assert compiled.predict(images).equal(defense.predict(images))
        for name, expected in vars(defense.predict_with_details(images)).items():
            assert torch.allclose(getattr(compiled.predict_with_details(images), name), expected, atol=1e-4)
    assert is_close_in_norm(compute_gradient(compiled, IMAGES), compute_gradient(defense, IMAGES))
    assert (compiled.shape, compiled.classes, compiled.strategy) == (SHAPE, list("abcd"), "majority")


def test_compiled_ensemble_survives_pickling_and_training_mode(defense, compiled):
    assert pickle.loads(pickle.dumps(compiled)).train().predict(IMAGES).equal(defense.predict(IMAGES))


@pytest.mark.parametrize("device", DEVICES)
def test_snapshot_keeps_its_detector_and_ignores_later_changes(defense, device, without_onnx_runtime):
    original = deepcopy(defense.variant(detectors=[DisagreementDetector(0.45)])).to(device)
    expected = original.predict(IMAGES)
    snapshot = compile_model(original, IMAGES)
    original.detectors[0].threshold = 0
    for parameter in original.parameters():
        parameter.data.zero_()
    assert -1 in expected
    assert all(snapshot.predict(IMAGES).equal(expected) for _ in range(5))


def test_networks_that_differ_in_an_attribute_do_not_share_a_graph():
    networks = [nn.Sequential(build_linear_classifier(4, SHAPE), nn.Hardtanh(-limit, limit)) for limit in (50.0, 60.0)]
    assert len(set(map(compiling.onnx_runtime.describe_architecture, networks))) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_single_model_keeps_its_reject_class(device, without_onnx_runtime):
    model = athena.load_model(build_trained_network("small-cnn", SHAPE, 0).to(device), shape=SHAPE)
    model.reject_class = int(model.predict(IMAGES[0]))
    snapshot = compile_model(model)
    assert count_batch_norms(snapshot) < count_batch_norms(model)
    assert all(snapshot.predict(IMAGES).equal(model.predict(IMAGES)) for _ in range(5))


def test_subclass_keeps_its_methods_around_frozen_members(defense, without_onnx_runtime):
    class ShiftedEnsemble(Ensemble):
        def predict(self, images):
            return (super().predict(images) + 1) % 4

    model = ShiftedEnsemble(defense.members, shape=SHAPE)
    snapshot = compile_model(model)
    assert isinstance(snapshot.members[0].network, FrozenNetwork)
    assert snapshot.predict(IMAGES).equal(model.predict(IMAGES))


def test_classifier_that_fails_on_frozen_members_is_returned_as_it_is(defense, without_onnx_runtime):
    class IndexingEnsemble(Ensemble):
        def forward(self, images):
            return super().forward(images) + self.members[0].network[-1].bias

    model = IndexingEnsemble(defense.members, shape=SHAPE)
    assert compile_model(model) is model


def test_original_and_snapshot_offer_the_surrogates_of_their_networks(without_onnx_runtime):
    class NetworkWithSurrogate(nn.Sequential):
        def get_surrogates(self):
            return {"linear": build_linear_classifier(4, SHAPE, seed=1)}

    network = NetworkWithSurrogate(build_linear_classifier(4, SHAPE))
    expected = build_linear_classifier(4, SHAPE, seed=1)(IMAGES).argmax(1)
    for model in (Ensemble([Member("clean", network)], shape=SHAPE), SingleModelClassifier(network, shape=SHAPE)):
        for classifier in (model, compile_model(model)):
            assert classifier.get_surrogates()["linear"](IMAGES).argmax(1).equal(expected)


def test_compile_model_needs_a_shape_or_images():
    with pytest.raises(AthenaError, match="sample_images"):
        compile_model(build_linear_classifier())


@given(st.sampled_from(["majority", "top2"]), st.integers(1, 9), st.integers(0, 999), st.sampled_from([None, [5]]))
def test_low_precision_pass_within_its_error_bound_changes_no_label(name, member_count, seed, round_ends):
    strategy = STRATEGIES[name]
    with athena.seeded(seed):
        logits = torch.randn(member_count, 200, 4) + torch.randn(200, 4)
        noisy_logits = logits + 0.045 * logits.abs().amax(2, keepdim=True) * torch.randn_like(logits).sign()
        order = torch.randperm(member_count).tolist()
    weights = torch.full((member_count,), 1 / member_count)
    approximation = Approximation(0.1, lambda _, image_indices: logits[:, image_indices])
    plan = VotePlan(strategy, weights, order, round_ends, approximation)
    labels = plan.decide(lambda indices, image_indices: noisy_logits[indices][:, image_indices], torch.arange(200))
    assert labels.equal(strategy.decide(logits, weights))


def test_bfloat16_first_pass_gives_the_float32_labels(defense, monkeypatch, without_onnx_runtime):
    monkeypatch.setattr(compiling, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(compiling, "_MIN_LOW_PRECISION_SPEEDUP", 0)
    monkeypatch.setattr(compiling, "_MAX_LOW_PRECISION_ERROR", 1)
    snapshot = compile_model(defense, IMAGES)
    assert snapshot.low_precision_error > 0
    assert snapshot.predict(IMAGES).equal(defense.predict(IMAGES))


def test_logit_function_has_every_member_of_a_subclass_and_the_forward_of_a_single_model(defense):
    class RejectingEnsemble(Ensemble):
        def predict(self, images):
            return super().predict(images) * 0 - 1

    class NegatedClassifier(SingleModelClassifier):
        def forward(self, images):
            return -super().forward(images)

    logits = build_logit_function(RejectingEnsemble(defense.members), IMAGES)(IMAGES)
    assert torch.allclose(logits, defense.member_logits(IMAGES), atol=1e-4)
    network = build_linear_classifier(4, SHAPE)
    assert torch.allclose(build_logit_function(NegatedClassifier(network), IMAGES)(IMAGES), -network(IMAGES)[None])


def test_logit_function_on_accelerator_is_frozen_and_never_synchronizes(defense):
    model = defense.variant(members=[0, 2])
    with simulate_device() as device:
        images = IMAGES[:4].to(DEVICE)
        compute_logits = build_logit_function(deepcopy(model).to(DEVICE), images)
        compute_gradient(compute_logits, images)
        with device.count_synchronizations() as synchronizations:
            gradient = compute_gradient(compute_logits, images)
        assert not compute_logits(images).requires_grad
        assert is_close_in_norm(gradient.cpu(), compute_gradient(model.member_logits, IMAGES[:4]))
    assert synchronizations == []


@requires_gpu
@pytest.mark.parametrize("transform_name", ["clean", "compress_webp"])
def test_cuda_graphs_give_eager_logits_and_gradients_in_any_call_order(defense, transform_name):
    model = deepcopy(Ensemble([*defense.members, Member(transform_name, defense.members[0].network)])).cuda()
    compute_logits = build_logit_function(model, IMAGES.cuda())

    def compute_expected(images):
        return compute_loop_logits(model.members, images)

    with use_precision(torch.device("cuda"), use_bfloat16=False):
        for seed, image_count in enumerate([7, 8, 5, 6, 3, 8, 4, 3, 7, 4]):
            images = generate_images(image_count, *SHAPE, seed=seed).cuda()
            assert torch.allclose(compute_logits(images), compute_expected(images), atol=1e-4)
            assert is_close_in_norm(
                compute_gradient(compute_logits, images), compute_gradient(compute_expected, images)
            )
        gradients = []
        for function in (compute_logits, compute_expected):  # two forward passes, then two backward passes
            batches = IMAGES[:16].cuda().requires_grad_()
            logits = torch.cat([function(batch) for batch in batches.split(8)], 1)
            gradients.append([torch.autograd.grad(logits[..., k].sum(), batches, retain_graph=True)[0] for k in (0, 1)])
    assert all(map(is_close_in_norm, *gradients))


@requires_gpu
def test_cuda_graphs_are_captured_and_follow_the_seed(defense):
    model = deepcopy(Ensemble([*defense.members, Member("noise_gaussian", defense.members[0].network)])).cuda()
    snapshot = compile_model(model, IMAGES)
    samples = []
    for seed in (0, 0, 0, 1, 0):
        with athena.seeded(seed), torch.no_grad():
            samples.append(snapshot.member_logits(IMAGES))
    assert any(snapshot._runner._graphs._graphs.values())
    assert torch.allclose(samples[0], samples[4], atol=1e-4)
    assert not torch.allclose(samples[3], samples[4], atol=1e-4)


@requires_gpu
def test_cuda_rounds_in_low_precision_give_the_float32_labels(defense):
    model = deepcopy(defense).cuda()
    snapshot = compile_model(model, IMAGES)
    images = generate_images(2000, *SHAPE).cuda()
    assert snapshot.low_precision_error is not None
    assert all((snapshot.predict(images) != model.predict(images)).sum() <= 1 for _ in range(5))
