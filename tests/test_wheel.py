"""Builds the wheel, and runs it outside the checkout with the packages of the extras hidden."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

# One process runs all commands, since importing torch takes seconds.
COMMAND_RUNNER = """
import json, sys

extra_modules = "art cv2 fastapi foolbox onnx onnx2pytorch onnxruntime onnxscript opacus prometheus_client psutil pywt"
extra_modules += " ray skimage skops timm transformers uvicorn"
sys.modules.update(dict.fromkeys(extra_modules.split()))

from click.testing import CliRunner
import athena.cli
from athena.transforms.catalog import SETS

del SETS["default"][5:]  # the demo's time is proportional to the number of members
assert athena.__file__.startswith(sys.argv[1])
results = [CliRunner().invoke(athena.cli.main, command, catch_exceptions=False) for command in sys.argv[2:]]
print(json.dumps([{"exit_code": result.exit_code, "output": result.output} for result in results]))
"""
COMMANDS = [
    "demo --out demo",
    "train digits --recipe fashion-hardened --transforms tone_curve --network mlp --epochs 1 --out trained",
    "serve demo/zoo",
]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    source_directory = tmp_path_factory.mktemp("source")
    for name in ("athena", "transforms", "zoo"):
        shutil.copytree(ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source_directory)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source_directory]
    subprocess.run(command, check=True, capture_output=True)
    directory = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(next(source_directory.glob("dist/*.whl"))) as wheel:
        wheel.extractall(directory)
    return directory


def test_wheel_contains_package_and_shipped_files_and_runs_without_extras(site_directory, tmp_path):
    assert [path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"] == ["athena"]
    for pattern in ("athena/**/*.py", "athena/**/*.html", "athena/py.typed", "zoo/*.toml", "transforms/*.toml"):
        directory = site_directory if pattern.startswith("athena/") else site_directory / "athena/shipped"
        assert {path.relative_to(directory) for path in directory.glob(pattern)} == {
            path.relative_to(ROOT) for path in ROOT.glob(pattern)
        }

    process = subprocess.run(
        [sys.executable, "-c", COMMAND_RUNNER, site_directory, *COMMANDS],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site_directory)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    demo, train, serve = json.loads(process.stdout)

    assert demo["exit_code"] == 0, demo["output"]
    results = json.loads((tmp_path / "demo/evaluation.json").read_text())["verdicts"]
    assert len(results) == 6
    assert all(name in demo["output"] for name in (*results, "dissimilarity"))
    majority = results["majority"]
    assert majority["clean_accuracy"] > 0.95
    zero_knowledge_accuracy = majority["by_threat_model"]["zero-knowledge"]["value"]
    assert zero_knowledge_accuracy > majority["robust_accuracy"] > results["undefended"]["robust_accuracy"]
    assert (tmp_path / "demo/report.html").exists()

    assert train["exit_code"] == 0, train["output"]
    assert "mean_logit" in (tmp_path / "trained/manifest.json").read_text()  # the recipe's strategy

    assert serve["exit_code"] == 1
    assert 'pip install "athena-defense[serve]"' in serve["output"]
