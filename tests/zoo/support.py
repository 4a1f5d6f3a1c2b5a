"""Tiny zoos, and ways to compare and interrupt them."""

import json
from contextlib import contextmanager

import pytest
from click.testing import CliRunner
from torch import nn

import athena
from athena.cli import main
from athena.core.image_io import to_png
from athena.zoo import storage

SMALL_DIGITS = athena.load_data("digits")[:200]


def train_tiny_zoo(out=None, data=SMALL_DIGITS, **options):
    defaults = {"transforms": ["rotate90", "noise_gaussian"], "epochs": 1, "progress": False, "device": "cpu"}
    return athena.train_zoo(data, out=out, **defaults | options)


def snapshot_weight_files(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.glob("*.safetensors")}


def flatten_weights(network):
    return nn.utils.parameters_to_vector(parameter.contiguous() for parameter in network.parameters())


def write_class_directories(root, data):
    for index, (image, label) in enumerate(zip(data.images, data.labels.tolist(), strict=True)):
        (root / data.classes[label]).mkdir(parents=True, exist_ok=True)
        (root / data.classes[label] / f"{index}.png").write_bytes(to_png(image))
    return root


def run_train_command(*arguments, exit_code=0):
    """Return the JSON result of `athena train`, or its output if it is expected to fail."""
    result = CliRunner().invoke(main, ["train", *map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output if exit_code else json.loads(result.stdout)


class Killed(BaseException):
    """Stands for the end of the process."""


@contextmanager
def kill_after_writes(write_count):
    """Stop the block at the first write to a zoo after `write_count` others. Yields the names of the files written."""
    write_atomically = storage.write_atomically
    file_names = []

    def write_or_stop(path, content):
        if len(file_names) == write_count:
            raise Killed
        write_atomically(path, content)
        file_names.append(path.name)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(storage, "write_atomically", write_or_stop)
        yield file_names
