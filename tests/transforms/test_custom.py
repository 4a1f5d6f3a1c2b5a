"""Users' functions and modules as transformations."""

import random

import kornia
import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import v2

import athena
from athena import AthenaError
from athena.transforms import custom
from tests.simulated_device import DEVICE, simulate_device
from tests.support import generate_images

IMAGES = generate_images(4, 3, 12, 12)
SATURATED_IMAGES = (3 * IMAGES - 1).clamp(0, 1)


def compute_input_gradient(transform, output_gradient, images=IMAGES):
    inputs = images.clone().requires_grad_()
    return torch.autograd.grad(transform(inputs), inputs, output_gradient)[0]


@pytest.mark.parametrize("function", [torch.square, v2.GaussianBlur(3, 1.0).eval(), kornia.filters.BoxBlur((3, 3))])
def test_differentiable_function_keeps_its_gradient_also_at_black_and_white_pixels(function):
    transform = custom(function)
    expected = compute_input_gradient(function, IMAGES, SATURATED_IMAGES)
    assert torch.allclose(compute_input_gradient(transform, IMAGES, SATURATED_IMAGES), expected, atol=1e-5)
    assert transform.gradient == "exact"


@pytest.mark.parametrize(
    "function",
    [
        lambda images: (images * 15).round() / 15,
        lambda images: np.round(images.numpy(), 1),
        lambda images: (images * 255).byte(),
        lambda images: images.detach() * 0.9 + 1e-4 * images,
    ],
)
def test_function_without_usable_gradient_gets_identity_bpda(function):
    transform = custom(function)
    assert compute_input_gradient(transform, IMAGES).equal(IMAGES)
    assert transform.gradient == "identity"


def test_bpda_approximation_moves_pixels_like_the_function():
    transform = custom(lambda images: np.rot90(images.numpy(), 1, (2, 3)))
    assert compute_input_gradient(transform, IMAGES).equal(IMAGES.rot90(-1, (2, 3)))


def test_infinite_gradient_at_black_pixels_is_replaced_by_a_nearby_gradient():
    transform = custom(lambda images: 1 - images.sqrt().flip(3))
    gradient = compute_input_gradient(transform, torch.ones_like(IMAGES), SATURATED_IMAGES)
    is_black = SATURATED_IMAGES == 0
    assert torch.allclose(gradient[~is_black], -0.5 / SATURATED_IMAGES[~is_black].sqrt())
    assert gradient[is_black].min() > -10 and gradient[is_black].max() < -4  # -0.5 / sqrt(1/255 to 3/255)
    assert transform.uses_surrogate_gradient


def test_nan_from_unused_branch_is_replaced_by_the_true_gradient():
    transform = custom(lambda images: torch.where(images > 0.5, (images - 0.5).sqrt(), 0.5 - images))
    gradient = compute_input_gradient(transform, IMAGES)
    assert gradient.isfinite().all()
    assert gradient[IMAGES < 0.49].equal(-IMAGES[IMAGES < 0.49])


def test_nan_gradient_in_a_constant_region_falls_back_to_identity_bpda():
    transform = custom(lambda images: torch.where(images > 0.5, (images - 0.5).sqrt(), 0))
    assert compute_input_gradient(transform, IMAGES)[IMAGES < 0.49].equal(IMAGES[IMAGES < 0.49])


def test_input_is_not_modified_by_an_in_place_function():
    original = IMAGES.clone()
    assert custom(lambda images: images.mul_(0.5))(IMAGES).equal(original / 2)
    assert IMAGES.equal(original)


def test_function_that_mixes_the_batch_is_called_for_each_image():
    transform = custom(lambda images: images / images.max())
    assert transform(IMAGES * torch.tensor([0.2, 1, 1, 1]).view(4, 1, 1, 1))[0].max() == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [(v2.Resize(5), "keep the shape"), (lambda images: images * 255, r"\[0,1\]"), (v2.ToPILImage(), "failed")],
)
def test_function_that_violates_the_contract_raises(function, message):
    with pytest.raises(AthenaError, match=message):
        custom(function)(IMAGES)


@pytest.mark.parametrize(
    "function",
    [
        v2.RandomHorizontalFlip(),
        kornia.augmentation.RandomHorizontalFlip(),
        lambda images: images.flip(3) if np.random.rand() < 0.5 else images,
        lambda images: images.flip(3) if random.random() < 0.5 else images,
    ],
)
def test_randomized_function_draws_for_each_image_and_follows_the_seed(function):
    transform = custom(function)
    images = IMAGES[:1].expand(40, -1, -1, -1)
    global_state = torch.get_rng_state()
    with athena.seeded(1):
        output = transform(images)
    with athena.seeded(1):
        assert transform(images).equal(output)
    assert transform.is_randomized and len(output.unique(dim=0)) == 2
    assert not transform(images).equal(output)
    assert torch.get_rng_state().equal(global_state)


@pytest.mark.parametrize("draw_number", [np.random.rand, random.random])
def test_rare_random_event_is_detected_from_the_generator_state(draw_number):
    assert custom(lambda images: images.flip(3) if draw_number() < 1e-6 else images).fit(IMAGES).is_randomized


def test_module_is_probed_and_run_on_its_own_device():
    with simulate_device():
        module = nn.PReLU().to(DEVICE)
        transform = custom(module).fit(IMAGES)
        assert transform.run(IMAGES).equal(IMAGES)
        assert transform.run(IMAGES.to(DEVICE)).device == module.weight.device == DEVICE
        assert transform.gradient == "exact"


def test_numpy_function_returns_its_output_on_the_device_of_the_images():
    with simulate_device():
        output = custom(lambda images: 1 - images.numpy()).run(IMAGES.to(DEVICE))
        assert output.device == DEVICE
        assert output.cpu().equal(1 - IMAGES)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_function_that_holds_a_cuda_tensor_can_be_fitted_on_cpu_images():
    gains = torch.full((3, 1, 1), 0.5, device="cuda")
    transform = custom(lambda images: images * gains).fit(IMAGES)
    assert transform(IMAGES.cuda()).equal(IMAGES.cuda() * gains)
    assert compute_input_gradient(transform, IMAGES).equal(IMAGES / 2)
