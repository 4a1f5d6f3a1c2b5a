"""Models and data that several test modules share."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import athena
from athena.data.named import DEBIAN_FASHION

ROOT = Path(__file__).parent.parent
TEST_DATA_DIRECTORY = Path(os.environ.get("ATHENA_TEST_DATA", ROOT.parent / "shared" / "data"))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def get_test_data_path(name):
    if not (TEST_DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is not in the test data directory; see docs/development.md")
    return TEST_DATA_DIRECTORY / name


def load_fashion_mnist(split="test"):
    if not DEBIAN_FASHION.exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    return athena.load_data("fashion-mnist", split)


def generate_images(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def build_linear_classifier(class_count=2, shape=(1, 6, 6), seed=0):
    """Return a linear classifier whose boundaries pass through mid-gray."""
    layer = nn.Linear(torch.Size(shape).numel(), class_count)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(seed)))
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
    return nn.Sequential(nn.Flatten(), layer)


def build_linear_problem(class_count=2, image_count=40, shape=(1, 6, 6)):
    """Return a linear model, `image_count` images with values in [0.3, 0.7], and the model's predictions for them."""
    model = build_linear_classifier(class_count, shape)
    images = 0.3 + 0.4 * generate_images(image_count, *shape)
    return model, images, model(images).argmax(1)


def compute_boundary_distance(model, images, labels, norm):
    """Return the exact distance [N] in `norm` from `images` to the nearest decision boundary of a linear `model`."""
    weight = model[1].weight.detach()
    logits = model(images).detach()
    dual_order = {"linf": 1, "l2": 2, "l1": torch.inf}[norm]
    gradient_norms = (weight[labels][:, None] - weight).norm(p=dual_order, dim=2)
    return ((logits.gather(1, labels[:, None]) - logits) / gradient_norms).nan_to_num(torch.inf).amin(1)


class FunctionModule(nn.Module):
    """A module whose output is `function(*networks, images)`."""

    def __init__(self, function, *networks):
        super().__init__()
        self.function = function
        self.networks = nn.ModuleList(networks)

    def forward(self, images):
        return self.function(*self.networks, images)


def build_constant_model(*logits):
    return FunctionModule(lambda images: torch.tensor(logits, dtype=torch.float32).expand(len(images), -1))
