from copy import deepcopy

import pytest
import torch

from athena.core import seeds
from athena.networks import build_network
from tests.simulated_device import DEVICE, simulate_device
from tests.support import generate_images


def test_training_step_on_simulated_device_equals_cpu():
    def train_one_step(network, images):
        optimizer = torch.optim.AdamW(network.parameters())
        network(images).square().sum().backward()
        optimizer.step()
        return deepcopy(network).eval()(images).detach().cpu()

    network = build_network("small-cnn", (1, 8, 8), 3)
    images = generate_images(4, 1, 8, 8)
    with simulate_device():
        logits = train_one_step(deepcopy(network).to(DEVICE), images.to(DEVICE))
    assert torch.allclose(logits, train_one_step(network, images), atol=1e-3)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda values: values + torch.ones(3), "same device"),
        (lambda values: torch.ones(3)[values.long()], "same device"),
        (lambda values: values.double(), "float64"),
        (lambda values: values.numpy(), "numpy"),
    ],
)
def test_simulated_device_refuses_what_an_accelerator_refuses(operation, message):
    with simulate_device(), pytest.raises((RuntimeError, TypeError), match=message):
        operation(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize(
    ("operation", "expected_count"),
    [
        (lambda values: (values * 2).softmax(0)[values.long()].unsqueeze_(0), 0),
        (lambda values: values.__setitem__(values > 0, 2), 0),
        (lambda values: values.__setitem__(0, 2), 0),
        (lambda values: seeds.draw_normal(values), 0),
        (lambda values: float(values.sum()), 1),
        (lambda values: values.tolist(), 1),
        (lambda values: values[values > 0], 1),
        (lambda values: values[[0, 1]], 1),
        (lambda values: values.nonzero(), 1),
        (lambda values: values.new_tensor([1.0, 2.0]), 1),
        (lambda values: torch.tensor([1.0, 2.0], device=DEVICE).cpu(), 2),
    ],
)
def test_simulated_device_counts_synchronizations(operation, expected_count):
    with simulate_device() as device:
        values = torch.ones(3, device=DEVICE)
        with device.count_synchronizations() as synchronizations:
            operation(values)
    assert len(synchronizations) == expected_count


def test_simulated_device_draws_from_its_own_generator():
    state = torch.get_rng_state()
    with simulate_device():
        assert not torch.rand(4, device=DEVICE).equal(torch.rand(4, device=DEVICE))
    assert state.equal(torch.get_rng_state())
