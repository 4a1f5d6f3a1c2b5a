"""Zoos that the releases really saved: see released/create_archive.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import athena
from athena import AthenaError
from athena.networks.layout import Normalize
from athena.zoo.subsets import save_subset
from tests.zoo.support import snapshot_weight_files, train_tiny_zoo

DIRECTORY = Path(__file__).parent
REMOVED_OPTIONS = ["joint", "specialise", "warm_start"]
ZOO_NAMES = [*REMOVED_OPTIONS, "standard", "detector", "baselines", "partitions", "warm_start_partitions", "private"]
ZOO_NAMES += ["factory", "wrapped_heads"]


def build_network():
    return nn.Sequential(Normalize(), nn.Flatten(), nn.Linear(4, 3))


class Release:
    """The unpacked zoos of one release, with their data and outputs."""

    def __init__(self, version, directory):
        shutil.unpack_archive(DIRECTORY / "released" / f"{version}.zip", directory)
        with np.load(directory / "arrays.npz") as arrays:
            self.arrays = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self.directory = directory
        self.data = athena.Data(self.arrays["pixels"], self.arrays["labels"], ["a", "b", "c"])
        self.queries = self.arrays["queries"]

    def load_zoo(self, name):
        return athena.load_zoo(self.directory / name, network=build_network, device="cpu")

    def train_zoo(self, name, **options):
        defaults = {"transforms": None, "network": "scatter-linear", "epochs": 2}
        return train_tiny_zoo(self.directory / name, self.data, **defaults | options)


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request, tmp_path):
    return Release(request.param, tmp_path)


@pytest.mark.parametrize("name", ZOO_NAMES)
def test_released_zoo_gives_the_outputs_that_it_gave_then(release, name):
    zoo = release.load_zoo(name)
    defense = zoo.ensemble()
    outputs = {"member_logits": defense.member_logits(release.queries), "labels": defense.predict(release.queries)}
    if zoo.undefended is not None:
        outputs["undefended"] = zoo.undefended(release.queries)
    for baseline_name, baseline in zoo.baselines.items():
        outputs[baseline_name] = nn.Sequential(*baseline.children())(release.queries)
    expected = {key.partition("/")[2]: array for key, array in release.arrays.items() if key.startswith(f"{name}/")}
    if "smoothed" in expected:  # the releases normalized the logits of its base network
        outputs["smoothed"] = outputs["smoothed"].log_softmax(1)
    torch.testing.assert_close(outputs, expected, atol=1e-5, rtol=1e-4)
    assert defense.is_private == (name == "private")
    assert len(zoo.detectors) == (2 if name == "detector" else 0)


def test_format_1_zoo_with_a_cnn_and_a_fitted_chain_gives_the_same_logits():
    saved = json.loads((DIRECTORY / "format1" / "expected.json").read_text())
    images = torch.tensor(saved["images"], dtype=torch.uint8)
    logits = athena.load_zoo(DIRECTORY / "format1").ensemble().member_logits(images)
    assert torch.allclose(logits, torch.tensor(saved["logits"]), atol=1e-3)


def test_warm_started_partitions_get_no_poisoning_certificate(release):
    assert release.load_zoo("partitions").ensemble().certify_poisoning(release.queries).radius.max() == 1
    with pytest.raises(AthenaError, match="trained base"):
        release.load_zoo("warm_start_partitions").ensemble().certify_poisoning(release.queries)


def test_saved_subset_of_warm_started_partitions_gets_no_certificate_either(release):
    zoo = release.load_zoo("warm_start_partitions")
    save_subset(zoo, zoo.ensemble(), release.directory / "subset")
    with pytest.raises(AthenaError, match="trained base"):
        release.load_zoo("subset").ensemble().certify_poisoning(release.queries)


@pytest.mark.parametrize("option", REMOVED_OPTIONS)
def test_zoo_with_a_removed_option_is_neither_extended_nor_repaired(release, option):
    (release.directory / option / "bit_depth.safetensors").unlink()
    original_files = snapshot_weight_files(release.directory / option)
    for transforms in (None, ["rotate90"]):
        with pytest.raises(AthenaError, match=f"trained with {option}, which this release has removed"):
            release.train_zoo(option, transforms=transforms)
    assert snapshot_weight_files(release.directory / option) == original_files


def test_released_zoo_is_extended_with_its_own_optimizer_and_split(release):
    original_zoo = release.load_zoo("factory")
    original_files = snapshot_weight_files(original_zoo.directory)
    release.train_zoo("factory", network=build_network, transforms=["rotate180"])
    zoo = release.load_zoo("factory")
    assert json.loads((zoo.directory / "manifest.json").read_text())["format"] == 3
    assert (zoo.manifest.training.optimizer, zoo.manifest.training.learning_rate) == ("adamw", 0.004)
    assert zoo.manifest.data.validation == original_zoo.manifest.data.validation
    assert [member.name for member in zoo.members] == ["flip_horizontal", "bit_depth", "rotate180"]
    assert original_files.items() < snapshot_weight_files(zoo.directory).items()
    assert len(zoo.seen(release.data[:10])) == sum(index not in zoo.manifest.data.validation for index in range(10))


def test_released_partition_is_repaired_and_certified(release):
    (release.directory / "partitions" / "bit_depth-part-1.safetensors").unlink()
    zoo = release.train_zoo("partitions", partitions=3)
    assert zoo.ensemble().certify_poisoning(release.queries[:8]).labels.equal(release.data.labels[:8])


def test_resumed_zoo_records_the_images_of_its_released_detector(release):
    zoo = release.train_zoo("detector", validation=0.3)
    with pytest.raises(AthenaError, match="all of these"):
        zoo.unseen(release.data)
