"""The contract that every transformation must meet."""

import json

import pytest
import torch

import athena
from athena import transforms
from tests.support import DEVICES, generate_images

STEPS = ["rotate90", {"name": "filter_gaussian", "sigma": 2}, "augment_feature_std_norm"]
SPECS = [*transforms.names(), *({"name": kind, "steps": STEPS} for kind in ("chain", "random_choice", "random_order"))]
DETERMINISTIC_NAMES = [name for name in transforms.names() if not transforms.get(name).is_randomized]


def build_sample_images(shape):
    """Return two textured images, then a gray, a black and a white one."""
    constant_images = torch.tensor([0.4, 0.0, 1.0]).view(3, 1, 1, 1).expand(3, *shape)
    return torch.cat([transforms.get("filter_gaussian", sigma=0.6)(generate_images(2, *shape)), constant_images])


def run_seeded(transform, images, seed=0):
    with athena.seeded(seed):
        return transform(images)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 21, 14), (2, 9, 43)], ids=str)
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec if isinstance(spec, str) else spec["name"])
def test_transform_meets_contract(spec, shape, device):
    images = build_sample_images(shape).to(device)
    transform = transforms.resolve_transform(spec).fit(images)
    original_images = images.clone()
    global_state = torch.get_rng_state()
    with torch.inference_mode():
        output = run_seeded(transform, images)
    assert (output.shape, output.dtype, output.device) == (images.shape, torch.float32, images.device)
    assert output.min() >= 0 and output.max() <= 1
    assert transform(images[:0]).shape == (0, *shape)

    inputs = images.clone().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        differentiable_output = run_seeded(transform, inputs)
    assert differentiable_output.equal(output)
    (gradient,) = torch.autograd.grad(differentiable_output, inputs, generate_images(*images.shape).to(device) - 0.3)
    assert gradient.isfinite().all() and gradient[0].any()
    assert images.equal(original_images) and inputs.equal(original_images)

    if transform.is_randomized:
        assert any(not run_seeded(transform, images, seed).equal(output) for seed in (1, 2))
        assert run_seeded(transform, torch.cat([images[:1], 1 - images[1:]]))[0].equal(output[0])
    else:
        assert torch.allclose(torch.cat([transform(image[None]) for image in images]), output, atol=1e-5)
    assert run_seeded(transforms.resolve_transform(json.loads(json.dumps(transform.spec))), images).equal(output)
    assert torch.get_rng_state().equal(global_state)


@pytest.mark.parametrize("name", transforms.names())
def test_tiny_and_large_images_keep_their_shape_and_range(name):
    for shape in ((1, 1, 1), (3, 2, 3), (1, 70, 130)):
        images = generate_images(1, *shape)
        output = transforms.get(name).fit(images)(images)
        assert output.shape == images.shape and output.min() >= 0 and output.max() <= 1


@pytest.mark.parametrize("name", DETERMINISTIC_NAMES)
def test_signed_gradient_step_increases_the_objective(name):
    images = transforms.get("filter_gaussian", sigma=0.7)(generate_images(6, 1, 44, 44)).requires_grad_()
    transform = transforms.get(name).fit(images)
    weights = transforms.get("filter_gaussian")(generate_images(6, 1, 44, 44, seed=1)) - 0.5
    (gradient,) = torch.autograd.grad(transform(images), images, weights)

    def compute_central_difference(step_size):
        higher, lower = (images.detach().add(gradient.sign(), alpha=sign * step_size).clamp(0, 1) for sign in (1, -1))
        return float(((transform(higher) - transform(lower)) * weights).sum())

    assert compute_central_difference(0.02) > 0
    if transform.gradient == "exact":
        assert compute_central_difference(1e-3) == pytest.approx(2e-3 * float(gradient.abs().sum()), rel=0.03)


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize(
    "spec",
    [
        *("shift_left", "affine_both_stretch", "geo_swirl", "filter_gaussian", "denoise_wavelet", "random_resize_pad"),
        {"name": "rotate90", "degrees": 10},
    ],
    ids=str,
)
def test_clipping_does_not_mask_the_gradient_of_black_or_white_images(spec, value):
    images = torch.full((1, 1, 16, 16), value, requires_grad=True)
    (gradient,) = torch.autograd.grad(run_seeded(transforms.resolve_transform(spec), images).sum(), images)
    assert gradient[..., 6:10, 6:10].min() > 0.3


@pytest.mark.parametrize("shape", [(70, 90), (3, 1100)], ids=str)
@pytest.mark.parametrize("name", ["shift_bottom_left", "shift_up", "affine_both_compress", "filter_gaussian"])
def test_backward_pass_of_linear_transform_on_large_images_is_its_transpose(name, shape):
    images = generate_images(2, 2, *shape).requires_grad_()
    weights = generate_images(*images.shape, seed=1) - 0.5
    output = transforms.get(name)(images)
    (gradient,) = torch.autograd.grad(output, images, weights)
    assert torch.allclose((gradient * images).sum(), (weights * output).sum(), atol=1e-3)


@pytest.mark.parametrize("name", ["noise_salt_pepper", "filter_median"])
def test_chunked_batch_with_replay_has_the_same_value_and_gradient(name, monkeypatch):
    inputs = (0.1 + 0.8 * generate_images(20, 1, 6, 6)).requires_grad_()
    transform = transforms.get(name)
    (unchunked_gradient,) = torch.autograd.grad(run_seeded(transform, inputs).sum(), inputs)
    monkeypatch.setattr("athena.transforms.base.compute_batch_size", lambda *_: 2)
    output = run_seeded(transform, inputs)
    assert output.equal(run_seeded(transform, inputs.detach()))
    expected = (output == inputs).float() if transform.is_randomized else unchunked_gradient
    assert torch.allclose(torch.autograd.grad(output.sum(), inputs)[0], expected, atol=1e-6)
