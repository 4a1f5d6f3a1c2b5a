"""The bookkeeping around CUDA graphs, on the CPU, where a "replay" is an eager call on the same static tensors."""

from copy import deepcopy
from unittest.mock import MagicMock, Mock

import pytest
import torch

from athena.core.cuda_graphs import GraphedFunction
from athena.ensemble import batch_graphs, runner
from athena.ensemble.frozen import freeze_members
from tests.ensemble.support import build_members, compute_loop_logits
from tests.support import generate_images


@pytest.fixture
def graphs(monkeypatch):
    for name in ("memory_allocated", "memory_reserved", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    monkeypatch.setattr(GraphedFunction, "is_captured", property(lambda self: self._call_count >= 3))
    return batch_graphs.BatchGraphs()


@pytest.fixture
def batch_sizes():
    return []


@pytest.fixture
def run_square(graphs, batch_sizes):
    def square(inputs):
        batch_sizes.append(inputs.shape[1])
        return inputs.square()

    return lambda inputs: graphs.run("square", square, inputs)


def create_inputs(image_count, seed=0):
    return generate_images(1, image_count, 3, seed=seed).requires_grad_()


def warm_up(function):
    for _ in range(3):
        function(create_inputs(8)).sum().backward()


def test_batches_are_padded_to_a_power_of_two_and_results_are_not_overwritten(run_square, batch_sizes):
    warm_up(run_square)
    results = []
    for image_count in (7, 5, 8):
        inputs = create_inputs(image_count, seed=image_count)
        outputs = run_square(inputs)
        results.append((inputs, outputs, torch.autograd.grad(outputs.sum(), inputs)[0]))
    assert batch_sizes[-3:] == [8, 8, 8]
    assert all(outputs.equal(inputs.square()) and gradient.equal(2 * inputs) for inputs, outputs, gradient in results)


def test_forward_pass_is_eager_while_an_earlier_one_awaits_its_backward_pass(run_square, batch_sizes):
    warm_up(run_square)
    first_inputs = create_inputs(6)
    first_outputs = run_square(first_inputs)
    torch.autograd.grad(first_outputs.sum(), first_inputs, retain_graph=True)
    run_square(create_inputs(5, seed=1))
    assert torch.autograd.grad(first_outputs.sum(), first_inputs)[0].equal(2 * first_inputs)
    run_square(create_inputs(5))  # its output is discarded, which releases the graph
    run_square(create_inputs(5))
    assert batch_sizes[-4:] == [8, 5, 8, 8]
    with pytest.raises(RuntimeError, match="retain_graph"):
        first_outputs.sum().backward()


@pytest.mark.parametrize("fault", ["forward", "backward", "memory"])
def test_graph_that_differs_or_does_not_fit_is_not_used(run_square, batch_sizes, monkeypatch, fault):
    if fault == "memory":
        monkeypatch.setattr(batch_graphs, "compute_backward_memory_limit", lambda _: 0)
    else:
        monkeypatch.setattr(batch_graphs._BatchGraph, f"run_{fault}", lambda _, values: torch.zeros_like(values))
    warm_up(run_square)
    run_square(create_inputs(5))
    assert batch_sizes[-1] == 5


def test_graphed_members_give_the_plain_loops_logits(graphs, monkeypatch):
    monkeypatch.setattr(runner.MemberRunner, "uses_graphs", lambda *_: True)
    monkeypatch.setattr(runner, "_get_streams", lambda _: [Mock(), Mock()])
    for name in ("current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    members = build_members("mlp", (3, 8, 8), ["rotate90", lambda images: 1 - images, "bit_depth"])
    members[2].network = members[0].network
    images = generate_images(3, 3, 8, 8)
    run_members = deepcopy(runner.MemberRunner(freeze_members(members, images)))
    for _ in range(4):
        assert torch.allclose(run_members(images), compute_loop_logits(members, images), atol=1e-5)
    assert any(run_members._graphs._graphs.values())
