import importlib
from pathlib import Path

import pytest
from hypothesis import settings

import athena

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    # ART writes a settings file at its first import, and a worker that reads it half written fails.
    if not hasattr(config, "workerinput") and not (Path.home() / ".art" / "config.json").exists():
        importlib.import_module("art")


@pytest.fixture(scope="session")
def digits():
    return athena.load_data("digits", split="test")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    transforms = ["rotate90", "filter_median", "compress_jpeg_quality_50"]
    output_directory = tmp_path_factory.mktemp("zoo")
    return athena.train_zoo(
        "digits", transforms=transforms, epochs=3, out=output_directory, device="cpu", progress=False
    )
