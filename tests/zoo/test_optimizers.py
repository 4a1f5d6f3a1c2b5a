from copy import deepcopy

import pytest
import torch
from torch import nn

import athena
from athena.zoo.optimizers import Optimizer, orthogonalize_matrix
from tests.support import generate_images


def build_network():
    with athena.seeded(0):
        return nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(64, 3))


def compute_gradients(network):
    network(generate_images(8, 1, 6, 6)).square().sum().backward()


@pytest.mark.parametrize("shape", [(16, 300), (300, 16), (32, 32)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    left, _, right = torch.linalg.svd(generate_images(*shape).double(), full_matrices=False)
    singular_values = torch.logspace(0, -1.7, min(shape), dtype=torch.float64)
    result = orthogonalize_matrix((1e-4 * left * singular_values @ right).float()).double()
    projected = left.T @ result @ right.T
    assert torch.allclose(projected, projected.diag().diag(), atol=1e-2)
    assert projected.diag().min() > 0.6 and projected.diag().max() < 1.25


@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e6])
def test_orthogonalization_of_a_rank_one_matrix_is_bounded(scale):
    result = orthogonalize_matrix(scale * generate_images(128, 1) * generate_images(1, 3000))
    assert torch.linalg.matrix_norm(result, 2) < 1.25


@pytest.mark.parametrize(
    ("name", "build_reference"),
    [
        ("adamw", lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.1)),
        ("sgd", lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9, weight_decay=0.1, nesterov=True)),
    ],
)
def test_steps_match_torch_optimizers(name, build_reference):
    network = build_network()
    expected_network = deepcopy(network)
    optimizer = Optimizer(name, network, 0.1)
    reference = build_reference(expected_network.parameters())
    for _ in range(3):
        compute_gradients(network)
        compute_gradients(expected_network)
        optimizer.step(torch.tensor(0.01))
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(network.state_dict(), expected_network.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_muon_orthogonalizes_hidden_layers_and_leaves_the_others_to_adamw(memory_format):
    network = build_network().to(memory_format=memory_format)
    original = deepcopy(network)
    compute_gradients(network)
    gradients = [layer.weight.grad.clone() for layer in (network[1], network[3])]
    Optimizer("muon", network, 0).step(torch.tensor(0.01))
    hidden_step = (original[1].weight - network[1].weight).flatten(1)
    expected_direction = orthogonalize_matrix(gradients[0].flatten(1))
    assert torch.cosine_similarity(hidden_step.flatten(), expected_direction.flatten(), 0) > 0.999
    assert torch.allclose(original[3].weight - network[3].weight, 0.01 * gradients[1].sign(), atol=1e-4)
