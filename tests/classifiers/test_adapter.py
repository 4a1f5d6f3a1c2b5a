"""Every calling convention of a module gives the logits of the plain module, and leaves the module as it was."""

import random
from collections import namedtuple
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from athena import AthenaError
from athena.classifiers import as_classifier
from athena.core import seeds
from athena.core.models import use_eval_mode
from tests.simulated_device import DEVICE, simulate_device


class ForwardWrapper(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, images):
        return self.function(self.network, images)


def build_mlp(class_count=4):
    with seeds.seeded(1):
        network = nn.Sequential(nn.Flatten(), nn.Linear(36, 12), nn.ReLU(), nn.Linear(12, class_count))
    network[3].bias.data -= network(IMAGES).detach().mean(0)
    return network


def compute_gradient(function):
    images = IMAGES.clone().requires_grad_()
    return torch.autograd.grad(function(images).log_softmax(1)[:, 0].sum(), images)[0]


IMAGES = torch.rand(9, 1, 6, 6, generator=torch.Generator().manual_seed(0))
Outputs = namedtuple("Outputs", "hidden logits")
CONVENTIONS = {
    "probabilities": lambda net, x: net(x).softmax(1),
    "squeezed": lambda net, x: net(x).squeeze(),
    "squeezed before softmax": lambda net, x: net(x).squeeze().softmax(1),
    "unflattened": lambda net, x: net(x)[..., None, None],
    "features first": lambda net, x: (net[:3](x), net(x)),
    "features last": lambda net, x: [net(x), net[:3](x)],
    "labels first": lambda net, x: (net(x).argmax(1), net(x)),
    "probabilities first": lambda net, x: (net(x).softmax(1), net(x)),
    "nested": lambda net, x: (None, {"maps": [x, x], "out": net(x)}),
    "named tuple": lambda net, x: Outputs(net[:2](x), net(x)),
    "attribute": lambda net, x: SimpleNamespace(logits=net(x)),
    "batch of five": lambda net, x: net(x.view(5, 36)),
    "batch of one": lambda net, x: net(x.view(1, -1)),
    "writes to its input": lambda net, x: net(x.mul_(2) / 2),
}


@pytest.mark.parametrize("first_batch_size", [1, 5])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_calling_convention_gives_same_probabilities_and_gradient(convention, first_batch_size):
    network = build_mlp()
    classifier = as_classifier(ForwardWrapper(network, CONVENTIONS[convention]))
    for image_count in (first_batch_size, 9, 4, 1, 0):
        images = IMAGES[:image_count]
        torch.testing.assert_close(classifier(images).softmax(1), network(images).softmax(1))
    torch.testing.assert_close(compute_gradient(classifier), compute_gradient(network))


@pytest.mark.parametrize("convert", [torch.sigmoid, torch.squeeze, lambda logit: logit.sigmoid()[:, 0]])
def test_single_output_is_read_as_two_classes(convert):
    network = build_mlp(1)
    classifier = as_classifier(ForwardWrapper(network, lambda net, x: convert(net(x))))
    torch.testing.assert_close(classifier(IMAGES).softmax(1)[:, 1:], network(IMAGES).sigmoid())


def test_single_logit_inside_unit_interval_is_not_read_as_probability():
    model = ForwardWrapper(build_mlp(1), lambda net, x: net(x) + 0.3)
    assert model(IMAGES).min() > 0 and model(IMAGES).max() < 0.5
    assert as_classifier(model).predict(IMAGES).tolist() == [1] * len(IMAGES)


def test_ambiguous_outputs_raise_error_that_lists_them():
    model = ForwardWrapper(build_mlp(), lambda net, x: (net[:2](x), net(x)))
    with pytest.raises(AthenaError, match=r"0 with 12 columns, 1 with 4 columns.*output="):
        as_classifier(model)(IMAGES)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_model_runs_in_its_own_dtype(dtype):
    network = build_mlp().to(dtype)
    assert as_classifier(network)(IMAGES).equal(network(IMAGES.to(dtype)).float())
    assert compute_gradient(as_classifier(network)).any()


def test_keyword_only_argument_receives_images():
    class KeywordModel(ForwardWrapper):
        def forward(self, *, scale=1, pixels):
            return self.network(pixels) * scale

    assert as_classifier(KeywordModel(build_mlp(), None))(IMAGES).equal(build_mlp()(IMAGES))


def test_probe_sends_no_additional_images_for_logits():
    batch_sizes = []
    classifier = as_classifier(ForwardWrapper(build_mlp(), lambda net, x: batch_sizes.append(len(x)) or net(x)))
    classifier.predict(IMAGES)
    assert batch_sizes == [len(IMAGES)]


def test_model_built_under_inference_mode_has_gradient():
    with torch.inference_mode():
        network = deepcopy(build_mlp())
    assert compute_gradient(as_classifier(network)).equal(compute_gradient(build_mlp()))
    assert network[1].weight.is_inference()


def test_model_with_opacus_hooks_has_gradient_and_keeps_hooks():
    from opacus import GradSampleModule

    network = build_mlp()
    GradSampleModule(network)
    assert compute_gradient(as_classifier(network)).equal(compute_gradient(build_mlp()))
    assert network[1]._backward_hooks


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_test_time_adaptation_works_and_leaves_model_unchanged(context):
    def adapt_and_classify(network, images):
        with torch.enable_grad():
            network(images.requires_grad_()).logsumexp(1).sum().backward()
        optimizer.step()
        return network(images - 0.1 * images.grad.sign())

    network = build_mlp().append(nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    model = ForwardWrapper(network, adapt_and_classify).eval()
    network[4].train()
    initial_state = deepcopy(model.state_dict())
    classifier = as_classifier(model)
    with context():
        first_logits = classifier(IMAGES.clone())
        assert classifier(IMAGES).equal(first_logits)
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters()) and not IMAGES.requires_grad


def test_buffer_that_only_a_later_call_updates_is_restored():
    def track_large_batches(network, images):
        if len(images) > 4:
            model.largest_value.copy_(images.max())
        return network(images)

    model = ForwardWrapper(build_mlp(), track_large_batches)
    model.register_buffer("largest_value", torch.zeros(()))
    classifier = as_classifier(model)
    classifier(IMAGES[:2])
    classifier(IMAGES)
    assert model.largest_value == 0


def test_later_calls_do_not_synchronize_with_device():
    with simulate_device() as device:
        classifier = as_classifier(ForwardWrapper(build_mlp().to(DEVICE), CONVENTIONS["probabilities"]))
        images = IMAGES.to(DEVICE)
        classifier.compute_logits(images)
        with device.count_synchronizations() as synchronizations:
            classifier.compute_labels(classifier.compute_logits(images))
    assert not synchronizations


def test_mode_follows_root_module():
    network = build_mlp().append(nn.Dropout(0.5))
    assert as_classifier(network)(IMAGES).equal(build_mlp()(IMAGES)) and network[4].training
    network.eval()[4].train()
    classifier = as_classifier(network)
    assert (classifier(IMAGES) == 0).any() and classifier.is_randomized


def test_overridden_train_method_is_called_and_reverted():
    class AlwaysActiveDropout(nn.Dropout):
        def train(self, mode=True):
            self.p = 0.1 if mode else 0.9
            return super().train(True)

    network = nn.Sequential(AlwaysActiveDropout(0.1), nn.Dropout(), nn.Dropout().eval())
    with use_eval_mode(nn.ModuleList([network, network])):
        assert [layer.training for layer in network] == [True, False, False] and network[0].p == 0.9
    assert [layer.training for layer in network] == [True, True, False] and network[0].p == 0.1 and network.training


@pytest.mark.parametrize("draw", [random.random, np.random.normal, lambda: torch.rand(()), seeds.draw_seed])
def test_noise_from_any_generator_is_detected_and_seeded(draw):
    classifier = as_classifier(ForwardWrapper(build_mlp(), lambda net, x: net(x) + draw() % 997))
    results = []
    for seed in (0, 0, 1):
        with seeds.seeded(seed):
            results.append(classifier(IMAGES))
    assert classifier.is_randomized and results[0].equal(results[1]) and not results[0].equal(results[2])


def test_seeded_restores_global_generators():
    np.random.normal()  # leaves a second sample cached
    with seeds.detect_random_draws() as draws, seeds.seeded(0):
        random.random(), np.random.normal(), torch.rand(1), seeds.draw_seed()
    assert not draws.has_drawn
