"""Transformations on accelerators and in exported programs."""

import onnxruntime
import pytest
import torch
from torch import nn

import athena
from athena import transforms
from tests.simulated_device import DEVICE, simulate_device
from tests.support import generate_images

# Few iterations keep the simulated device fast, and run the same operators.
ITERATION_LIMITS = {"passes": 2, "rounds": 3, "distance": 2, "angles": 3}
CAPTURABLE_NAMES = [name for name in transforms.names() if transforms.get(name).is_capturable]
RANDOM_CHOICE = {"name": "random_choice", "steps": ["flip_horizontal", "filter_median"]}


def build_transform(spec, images):
    if isinstance(spec, str):
        defaults = transforms.get(spec).spec
        spec = {"name": spec} | {
            key: min(ITERATION_LIMITS[key], defaults[key]) for key in ITERATION_LIMITS.keys() & defaults
        }
    return transforms.resolve_transform(spec).fit(images)


def compute_output_and_gradient(transform, images):
    inputs = images.detach().requires_grad_()
    output = transform.run(inputs)
    return output.detach(), torch.autograd.grad(output, inputs, images.detach())[0]


def assert_mostly_close(actual, expected):
    """Allow the rare value that round-off moves across a quantization threshold."""
    assert torch.isclose(actual.cpu(), expected.cpu(), atol=1e-3, rtol=1e-3).float().mean() > 0.99


class UnvalidatedTransform(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def forward(self, images):
        return self.transform.run(images)


def export_transform(transform, images):
    return torch.export.export(UnvalidatedTransform(transform), (images,), dynamic_shapes=({0: torch.export.Dim("n")},))


def test_only_webp_poisson_noise_and_custom_functions_are_not_capturable():
    assert set(transforms.names()) - set(CAPTURABLE_NAMES) == {"compress_webp", "noise_poisson"}
    assert not transforms.get("chain", steps=["rotate90", torch.sqrt]).is_capturable


# One name for each operation, and those whose presets select other code.
SIMULATED_NAMES = [
    *{transforms.get(name).entry.operation: name for name in CAPTURABLE_NAMES}.values(),
    *("filter_sobel", "filter_roberts", "cartoon_mean_type1"),
]


@pytest.mark.parametrize("spec", [*SIMULATED_NAMES, RANDOM_CHOICE], ids=str)
def test_no_host_synchronization_after_warm_up(spec):
    images = generate_images(2, 3, 9, 11)
    transform = build_transform(spec, images)
    expected_output, expected_gradient = compute_output_and_gradient(transform, images)
    with simulate_device() as device:
        device_images = images.to(DEVICE)
        compute_output_and_gradient(transform, device_images)
        with device.count_synchronizations() as synchronizations:
            output, gradient = compute_output_and_gradient(transform, device_images)
        assert not synchronizations
        if not transform.is_randomized:
            assert_mostly_close(output, expected_output)
            assert_mostly_close(gradient, expected_gradient)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 45, 70)], ids=str)
@pytest.mark.parametrize("spec", [*CAPTURABLE_NAMES, RANDOM_CHOICE], ids=str)
def test_cuda_graph_replay_matches_cpu(spec, shape):
    images = generate_images(3, *shape)
    transform = build_transform(spec, images)
    static_images = generate_images(3, *shape, seed=1).cuda()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_output_and_gradient(transform, static_images)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output, gradient = compute_output_and_gradient(transform, static_images)
    static_images.copy_(images)
    graph.replay()
    if transform.is_randomized:
        outputs = []
        for _ in range(8):
            graph.replay()
            outputs.append(output.clone())
        assert len(torch.stack(outputs).unique(dim=0)) > 1
    else:
        expected_output, expected_gradient = compute_output_and_gradient(transform, images)
        assert_mostly_close(output, expected_output)
        assert (gradient.cpu() - expected_gradient).norm() <= 0.05 * expected_gradient.norm()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:copyreg")  # in torch's exporter
def test_onnx_export_has_free_batch_size_and_matches_eager_mode():
    images = generate_images(5, 3, 11, 14)
    steps = ["compress_jpeg_quality_30", "filter_median", "morph_erosion", "geo_swirl", "denoise_tv_chambolle"]
    transform = transforms.get("chain", steps=steps)
    program = torch.onnx.export(export_transform(transform, images[:2].clone()), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (images, images[:1]):
        (output,) = session.run(None, {"images": batch.numpy()})
        assert torch.allclose(torch.from_numpy(output), transform(batch), atol=1e-5)


def test_export_before_any_eager_call_leaves_real_constants_in_the_cache():
    images = generate_images(3, 1, 13, 17)
    transform = transforms.get("filter_gaussian", sigma=0.77)
    assert torch.allclose(export_transform(transform, images).module()(images[:1]), transform(images[:1]), atol=1e-6)


def test_exported_noise_is_drawn_at_every_call():
    images = torch.full((2, 1, 20, 20), 0.5)
    module = export_transform(transforms.get("noise_gaussian"), images).module()
    with athena.seeded(0):
        assert float((module(images) - module(images)).std()) == pytest.approx(0.02**0.5, rel=0.1)
