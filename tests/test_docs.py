"""Runs every example of the manual on a few 8x8 digits, and checks its links."""

import math
import re
import shlex
import shutil
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from sklearn.datasets import load_iris
from torch import nn

import athena
from athena.classifiers.adapters import ModelSource
from athena.cli import main
from athena.cli.commands.evaluate import GATE_FAILED
from athena.core.files import write_atomically
from athena.core.image_io import to_png
from athena.data import loading
from athena.evaluation import plans
from athena.evaluation.plans import EFFORTS
from athena.networks import NETWORKS
from athena.reproduction.protocols import PROTOCOLS, SCALES
from athena.transforms.catalog import SETS
from athena.zoo.recipe import TrainingSettings
from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("zoo/*.md")),
    ROOT / "transforms/README.md",
]
MODELS_SOURCE = """
from sklearn import datasets, linear_model
from athena.networks import build_network

credit = linear_model.LogisticRegression(max_iter=500).fit(*datasets.load_iris(return_X_y=True))

def build():
    return build_network("small-cnn", (1, 8, 8), 10)
"""
REPLACEMENTS = {
    "athena.evaluation.failure_indicators._ESCALATION_FACTORS": (2,),
    "athena.evaluation.failure_indicators._MAX_NOISE_SAMPLES": 2,
    "athena.evaluation.context.EvaluationContext.score.__defaults__": (2,),
    "athena.attacks.scorer.AttackScorer.predict.__defaults__": (2,),
    "athena.attacks.attacked_model._SUCCESS_SAMPLE_COUNT": 2,
    "athena.evaluation.studies._BUDGET_FACTORS": (0.5,),
    "athena.evaluation.experiments._KNOWN_FRACTIONS": (0.5, 1.0),
    "athena.evaluation.experiments._CERTIFICATION_SAMPLE_COUNTS": dict.fromkeys(EFFORTS, 20),
    "athena.evaluation.threat_models._SUBSTITUTE_QUERY_COUNT": 20,
    "athena.audits.sponge_examples.audit._TIMING_REPEAT_COUNT": 3,
    "athena.zoo.jobs._has_fixed_stem": lambda settings, data: False,
    "athena.ensemble.compiling._attach_sessions": lambda networks, images: None,
    "uvicorn.run": lambda *args, **kwargs: None,
}
KEPT_STAGES = {
    "sampled members",
    "untargeted",
    "greedy pixels",
    "patch positions",
    "target classes",
    "shrinking radius",
}
SMALL_AUDIT_DEFAULTS = {
    "extraction": {"queries": (20,)},
    "inversion": {"steps": 3},
    "poisoning": {"collisions": 1},
}
SMALL_OPTION_DEFAULTS = {
    "audit": {
        "membership": {"shadows": 4},
        "inversion": {"queries": 40},
        "poisoning": {"shares": [0.2]},
        "availability": {"images": 12},
    },
}


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def find_commands(page):
    lines = [line for code in find_code_blocks(page, "sh") for line in code.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("athena ")]


def build_tiny_network(shape, class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 32), nn.ReLU(), nn.Linear(32, class_count))


def provide_zoo(path):
    """Copy the saved zoo to `path`, unless an earlier example of the page has written there."""
    if not Path(path).exists():
        shutil.copytree("saved-zoo", path)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.fixture(scope="module")
def small_workloads():
    """Replace every named dataset with a few digits, and shrink networks, attacks and audits."""
    digits_by_split = {split: loading.load_named("digits", split, None) for split in ("train", "test")}
    load_named = loading.load_named
    build_stage_batch = plans.build_stage_batch

    def load_digits(name, split, root):
        if name == "digits":
            return load_named(name, split, root)
        return digits_by_split[split][: 320 if split == "train" else 32]

    def build_short_stage_batch(*arguments):
        return replace(build_stage_batch(*arguments), step_count=2)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(loading, "load_named", load_digits)
        monkeypatch.setattr(plans, "build_stage_batch", build_short_stage_batch)
        monkeypatch.setitem(SETS, "default", ["rotate90", "flip_horizontal"])
        monkeypatch.setitem(NETWORKS, "small-cnn", build_tiny_network)
        for target, value in REPLACEMENTS.items():
            monkeypatch.setattr(target, value)
        for name, defaults in SMALL_AUDIT_DEFAULTS.items():
            audit = getattr(athena.audits, name)
            monkeypatch.setattr(audit, "__kwdefaults__", audit.__kwdefaults__ | defaults)
        for name, effort in EFFORTS.items():
            plan = [replace(stage, copy_count=1, max_rounds=1) for stage in effort.plan if stage.name in KEPT_STAGES]
            monkeypatch.setitem(EFFORTS, name, replace(effort, plan=plan, step_count=2, query_count=40))
        for name in SCALES:
            monkeypatch.setitem(SCALES, name, replace(SCALES["smoke"], test_image_count=8, attacked_image_count=2))
        for name, protocol in PROTOCOLS.items():
            monkeypatch.setitem(PROTOCOLS, name, replace(protocol, class_count=10))
        yield


@pytest.fixture(scope="module")
def example_directory(digits, small_workloads, tmp_path_factory):
    """The files that the examples name, and in `saved-zoo` the zoo that stands for any that they open."""
    directory = tmp_path_factory.mktemp("examples")
    subsets = {"pictures": digits[:120], "photos": digits[:30], "test": digits[:12], "digits": digits[:12]}
    for name, data in (subsets | {"path/to/cifar10/test": digits[120:160]}).items():
        for index, label in enumerate(data.labels.tolist()):
            write_atomically(directory / name / str(label) / f"{index}.png", to_png(data.images[index]))
    for name in ("unlabeled", "path/to/cifar10/train"):
        shutil.copytree(directory / "pictures", directory / name)
    label_rows = [f"{path.parent.name}/{path.name},{path.parent.name}\n" for path in directory.glob("photos/*/*")]
    (directory / "photos/labels.csv").write_text("".join(sorted(label_rows)))
    (directory / "models.py").write_text(MODELS_SOURCE)
    np.save(directory / "rows.npy", load_iris().data)
    shutil.copytree(ROOT / "zoo", directory / "zoo")
    zoo = athena.train_zoo("fashion-mnist", epochs=4, out=directory / "saved-zoo", progress=False)
    torch.save(zoo.undefended.state_dict(), directory / "weights.pt")
    return directory


@pytest.fixture(scope="module")
def zoo(example_directory):
    return athena.load_zoo(example_directory / "saved-zoo")


@pytest.fixture
def working_directory(example_directory, zoo, tmp_path, monkeypatch):
    """A copy of `example_directory` as the current directory, short training, and a digits network for any name."""
    monkeypatch.setattr(TrainingSettings, "compute_schedule", lambda _, image_count: (math.ceil(image_count / 5), 1))
    shutil.copytree(example_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    source = ModelSource(zoo.undefended, "timm", "timm/resnet18.a1_in1k", (1, 8, 8))
    for module in ("classifiers.sources", "zoo.wrapped"):
        monkeypatch.setattr(f"athena.{module}.load_hub_model", lambda *args, **kwargs: deepcopy(source))


@parametrize_pages(page for page in PAGES if find_code_blocks(page, "python"))
def test_python_examples_run(page, zoo, digits, working_directory):
    test = digits[:6]
    namespace = {"athena": athena, "defense": zoo.ensemble(), "model": zoo.undefended, "MEAN": 0, "STD": 1}
    namespace |= {"x": test.images, "images": test.images, "y": test.labels, "test": test, "held_out": digits[:24]}
    for code in find_code_blocks(page, "python"):
        if "train_zoo" not in code:
            for path in re.findall(r'load_zoo\("(.*?)"', code):
                provide_zoo(path)
        exec(compile(code, str(page), "exec"), namespace)


@parametrize_pages(page for page in PAGES if find_commands(page))
def test_command_examples_run(page, working_directory):
    for arguments in find_commands(page):
        if "--ray" in arguments:  # a cluster has its own test, so the command runs without one
            arguments = arguments[: arguments.index("--ray")]
        if "mnist-partitions" in arguments:  # 1,200 partitions need more images
            arguments = [*arguments, "--partitions", "6"]
        for previous, argument in pairwise(arguments):
            path = argument.rpartition("=")[2]
            if path.startswith("runs/") and previous != "--out":
                provide_zoo(path)
        result = CliRunner().invoke(main, arguments, catch_exceptions=False, default_map=SMALL_OPTION_DEFAULTS)
        expected_exit_codes = (0, GATE_FAILED) if "--fail-under" in arguments else (0,)
        assert result.exit_code in expected_exit_codes, (arguments, result.output)


@parametrize_pages(PAGES)
def test_links_resolve_in_repository(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{path}#{anchor}"
    assert "@@" not in text
