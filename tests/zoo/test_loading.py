import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import athena
from athena import AthenaError
from tests.support import FunctionModule
from tests.zoo.support import SMALL_DIGITS, snapshot_weight_files, train_tiny_zoo


def build_lazy_network(shape, class_count):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.LazyLinear(class_count))


def invert(images):
    return 1 - images


def create_factory(dilation=1, slope=0.01, padding_mode="zeros", mean=0.5, residual_scale=1.0):
    """Every factory from here builds the same layer types and tensor shapes."""

    def forward(convolution, activation, linear, images):
        return linear((activation(convolution(images - mean)) + residual_scale * images).flatten(1))

    def build_network():
        convolution = nn.Conv2d(1, 4, 3, padding=dilation, dilation=dilation, padding_mode=padding_mode)
        return FunctionModule(forward, convolution, nn.LeakyReLU(slope), nn.Linear(256, 10))

    return build_network


@pytest.fixture(scope="module")
def factory_zoo(tmp_path_factory):
    return train_tiny_zoo(tmp_path_factory.mktemp("zoo"), transforms=["clean"], network=create_factory())


def test_custom_network_and_transformations_must_be_supplied_again(tmp_path):
    transforms = [invert, {"name": "chain", "steps": ["rotate90", invert]}]
    zoo = train_tiny_zoo(tmp_path, network=build_lazy_network, transforms=transforms)
    for arguments, message in [
        ({}, "own network, build_lazy_network"),
        ({"network": build_lazy_network}, "'invert'"),
        ({"network": build_lazy_network, "transforms": {"invert": torch.sqrt}}, "not the one that it was trained with"),
        ({"network": create_factory(), "transforms": [invert]}, "other layers"),
    ]:
        with pytest.raises(AthenaError, match=message):
            athena.load_zoo(tmp_path, **arguments)
    loaded = athena.load_zoo(tmp_path, network=build_lazy_network, transforms=[invert], device="cpu")
    assert loaded.ensemble().member_logits(SMALL_DIGITS.images).equal(zoo.ensemble().member_logits(SMALL_DIGITS.images))


@pytest.mark.parametrize(
    "edit",
    [{"dilation": 2}, {"slope": 0.1}, {"padding_mode": "reflect"}, {"mean": 0.48}, {"residual_scale": 0.9}],
    ids=str,
)
def test_edited_factory_is_rejected_by_loading_and_by_resuming(factory_zoo, edit):
    original_files = snapshot_weight_files(factory_zoo.directory)
    with pytest.raises(AthenaError, match="computes other outputs"):
        athena.load_zoo(factory_zoo.directory, network=create_factory(**edit))
    with pytest.raises(AthenaError, match="computes other outputs"):
        train_tiny_zoo(factory_zoo.directory, network=create_factory(**edit))
    assert snapshot_weight_files(factory_zoo.directory) == original_files


def test_factory_that_differs_by_round_off_is_accepted_under_autocast(factory_zoo):
    with torch.autocast("cpu", torch.bfloat16):
        assert len(athena.load_zoo(factory_zoo.directory, network=create_factory(mean=0.500001)).members) == 1


@pytest.mark.parametrize("draw_noise", [torch.rand, lambda count: torch.tensor(np.random.default_rng().random(count))])
def test_randomized_network_loads(tmp_path, draw_noise):
    def build_network():
        return FunctionModule(
            lambda linear, images: linear(images.flatten(1) + draw_noise(64).float()), nn.Linear(64, 10)
        )

    train_tiny_zoo(tmp_path, transforms=["clean"], network=build_network)
    assert len(athena.load_zoo(tmp_path, network=build_network).members) == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format=4), "Upgrade"),
        (lambda manifest: manifest.pop("format"), r"manifest\.json is damaged"),
        (lambda manifest: manifest.update(format=2, training=[]), r"manifest\.json is damaged"),
        (lambda manifest: manifest.pop("classes"), r"manifest\.json is damaged"),
        (lambda manifest: manifest["members"][0].update(file="../x.safetensors"), r"manifest\.json is damaged"),
        (lambda manifest: manifest["network"].update(name="os:system"), "Unknown network"),
    ],
)
def test_edited_manifest_raises_a_clear_error(zoo, tmp_path, edit, message):
    path = shutil.copytree(zoo.directory, tmp_path / "copy") / "manifest.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(AthenaError, match=message):
        athena.load_zoo(path.parent)
