import random

import pytest
import torch

from athena.core import seeds
from athena.core.cuda_graphs import GraphedFunction
from tests.support import DEVICES

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("device", DEVICES)
def test_every_call_runs_the_function_once_with_fresh_random_numbers(device):
    counter = torch.zeros(1, device=device)

    def count_and_draw():
        counter.add_(1)
        return seeds.draw_uniform(counter) + torch.rand(1, device=device)

    function = GraphedFunction(count_and_draw, counter.device)
    assert len({float(function()) for _ in range(6)}) == 6
    assert float(counter) == 6 and function.is_captured == (device == "cuda")


@requires_cuda
@pytest.mark.parametrize(
    "read_from_host",
    [torch.Tensor.item, lambda value: value.new_tensor([1.0]), lambda _: torch.rand(()), lambda _: random.random()],
)
def test_a_function_that_synchronizes_or_draws_on_the_host_stays_eager(read_from_host):
    value = torch.zeros(1, device="cuda")
    function = GraphedFunction(lambda: value + read_from_host(value), value.device)
    for _ in range(4):
        function()
    assert not function.is_captured
