"""Save tiny zoos with a released version of Athena, together with their data and outputs.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/zoo/released/create_archive.py tests/zoo/released/VERSION.zip

0.1.0.zip comes from commit ac362e1 and 0.2.0.zip from eb93c63. This script uses the interface of those releases.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import athena
from athena.networks import small_cnn
from athena.networks.layout import Normalise
from athena.zoo import detection

DEFAULTS = {"transforms": ["flip_horizontal", "bit_depth"], "network": "scatter-linear", "epochs": 2, "progress": False}


def build_network():
    return nn.Sequential(Normalise(), nn.Flatten(), nn.Linear(4, 3))


def build_sparse_cnn(shape, class_count):
    """The detector's network with all but three channels of each layer at zero, so that its file compresses."""
    network = small_cnn(shape, class_count)
    for parameter in network.parameters():
        parameter.data[3:] = 0
        if parameter.ndim > 1:
            parameter.data[:, 3:] = 0
    return network


SETTINGS = {
    "standard": {},
    "joint": {"network": build_network, "hardening": {"threats": "linf 0.1", "steps": 1, "joint": True}},
    "specialise": {
        "network": build_network,
        "hardening": {"threats": ["linf 0.1", "l2 0.2"], "steps": 1, "specialise": True},
    },
    "warm_start": {"warm_start": True},
    "detector": {"detector": {"kind": "both", "false_alarms": 0.25}, "validation": 0.3},
    "baselines": {"network": build_network, "baselines": "linf 0.1"},
    "partitions": {"partitions": 3},
    "warm_start_partitions": {"partitions": 3, "warm_start": True},
    "private": {"privacy": 8, "transforms": ["clean"]},
    "factory": {"network": build_network},
}


def compute_outputs(name, zoo, images):
    defense = zoo.ensemble()
    outputs = {"member_logits": defense.member_logits(images), "labels": defense.predict(images)}
    if zoo.undefended is not None:
        outputs["undefended"] = zoo.undefended(images)
    for baseline_name, baseline in zoo.baselines.items():
        outputs[baseline_name] = nn.Sequential(*baseline.children())(images)
    return {f"{name}/{key}": tensor.detach().numpy() for key, tensor in outputs.items()}


def create_archive(archive_path, directory):
    torch.manual_seed(0)
    detection.small_cnn = build_sparse_cnn
    labels = torch.arange(90) % 3
    pixels = (torch.randint(130, (90, 1, 2, 2)) + 120 * torch.eye(4)[labels].view(90, 1, 2, 2)).byte()
    data = athena.Data(pixels, labels, ["a", "b", "c"])
    queries = torch.cat([data.images[:8], torch.rand(8, 1, 2, 2)])
    arrays = {"pixels": pixels.numpy(), "labels": labels.numpy(), "queries": queries.numpy()}
    for name, settings in SETTINGS.items():
        athena.train_zoo(data, out=directory / name, **DEFAULTS | settings)
    model = athena.load_zoo(directory / "factory", network=build_network).undefended
    options = {"transforms": DEFAULTS["transforms"], "heads": True, "max_accuracy_loss": 1.0, "progress": False}
    athena.wrap(model, calibration=data, **options).save(directory / "wrapped_heads")
    for name in [*SETTINGS, "wrapped_heads"]:
        arrays |= compute_outputs(name, athena.load_zoo(directory / name, network=build_network), queries)
    np.savez(directory / "arrays.npz", **arrays)
    for lock_file in directory.glob("*/.lock"):
        lock_file.unlink()
    shutil.make_archive(archive_path.removesuffix(".zip"), "zip", directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        create_archive(sys.argv[1], Path(temporary_directory))
