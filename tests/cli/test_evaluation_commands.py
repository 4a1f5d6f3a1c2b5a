import csv
import json

import numpy as np
import pytest
import torch

import athena
from athena import AthenaError, Ensemble, Member
from athena.cli.commands import evaluate as evaluate_command
from tests.cli.test_commands import run_command, run_json_command
from tests.support import build_linear_classifier, compute_boundary_distance

SHAPE = (1, 6, 6)


def build_model():
    return build_linear_classifier(3)


def build_private_model():
    return Ensemble([Member("clean", build_linear_classifier(3))], shape=SHAPE, is_private=True)


@pytest.fixture
def data():
    pixels = torch.randint(90, 166, (16, *SHAPE), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return athena.Data(pixels, build_model()(pixels / 255).argmax(1))


@pytest.fixture
def arguments(data, tmp_path):
    """A linear model and its images, as arguments of a command."""
    np.savez(tmp_path / "images.npz", images=data.pixels.numpy(), labels=data.labels.numpy())
    return [f"{__file__}:build_model", "--data", tmp_path / "images.npz", "--effort", "quick"]


def compute_exact_accuracy(data, eps, norm="linf"):
    return float((compute_boundary_distance(build_model(), data.images, data.labels, norm) > eps).float().mean())


def test_evaluate_prints_every_budget_and_gates_on_each(arguments, data):
    expected = {levels: compute_exact_accuracy(data, levels / 255) for levels in (2, 8)}
    result = run_command(
        "evaluate", *arguments, "--eps", "2/255", "--eps", "8/255", "--fail-under", expected[2], exit_code=3
    )
    for levels, accuracy in expected.items():
        assert f"L-inf {levels}/255   {accuracy:.1%}" in result.stdout
    assert f"Robust accuracy at L-inf 8/255 is {expected[8]:.1%}" in result.stderr


def test_evaluate_honors_target_and_mask_and_a_second_run_keeps_the_first(arguments, data, tmp_path):
    mask = np.zeros(SHAPE[1:], dtype=bool)
    mask[:3] = True
    np.save(tmp_path / "mask.npy", mask)
    output_directory = tmp_path / "out"
    options = ["--eps", "12/255", "--target", 2, "--mask", tmp_path / "mask.npy", "--brief", "--png"]
    for directory in (output_directory, output_directory / "run-2"):
        result = run_command("evaluate", *arguments, *options, "--out", output_directory, "--json")
        assert f"The report is {directory / 'report.html'}." in result.stderr
        assert "targeted, within a mask" in (directory / "report.html").read_text()
    content = json.loads(result.stdout)
    assert content == json.loads((directory / "evaluation.json").read_text())
    assert content["verdicts"]["model"]["record"]["model"]["source"] == "test_evaluation_commands.py:build_model"
    saved = athena.load_data(directory / "pictures")
    assert torch.equal(saved.pixels[:, :, 3:], data.pixels[:, :, 3:])
    is_reached = (build_model()(saved.images).argmax(1) == 2) & (data.labels != 2)
    assert 0 < is_reached.sum() < len(data)
    assert content["png_accuracy"]["value"] == 1 - is_reached.float().mean()
    assert not (output_directory / ".progress").exists()


def test_evaluate_warns_before_it_writes_the_images_of_a_private_model(arguments, tmp_path):
    options = ["--eps", 0.01, "--brief", "--out", tmp_path / "out"]
    log = run_command("evaluate", f"{__file__}:build_private_model", *arguments[1:], *options).stderr
    assert log.index("This model is private") < log.index("Attacking")


def test_evaluate_keeps_its_result_on_a_closed_pipe_and_on_a_full_disk(arguments, tmp_path, monkeypatch):
    def raise_broken_pipe(*_):
        raise BrokenPipeError

    def raise_disk_full(*_):
        raise AthenaError("No space left on device.")

    command = ["evaluate", *arguments, "--eps", 0.01, "--brief", "--out"]
    with monkeypatch.context() as patch:
        patch.setattr("athena.report.page.write_atomically", raise_disk_full)
        result = run_command(*command, tmp_path / "full", exit_code=1)
    assert "robust accuracy" in result.stdout
    assert "No space left" in result.stderr
    assert any((tmp_path / "full" / ".progress").iterdir())
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="can't be resumed"):
        patch.setattr("athena.evaluation.state_store.write_atomically", raise_disk_full)
        assert "robust accuracy" in run_command(*command, tmp_path / "no state").stdout
    monkeypatch.setattr(evaluate_command, "print_study", raise_broken_pipe)
    with pytest.raises(BrokenPipeError):
        run_command(*command, tmp_path / "pipe")
    assert {path.name for path in (tmp_path / "pipe").glob("[!.]*")} == {
        "adversarial.npz",
        "evaluation.json",
        "report.html",
    }


def test_curve_prints_and_saves_the_exact_accuracy_of_a_linear_model(arguments, data, tmp_path):
    result = run_command("curve", *arguments, "--norm", "l2", "--eps", "1/10", "--out", tmp_path / "out")
    expected = f"{compute_exact_accuracy(data, 0.1, 'l2'):.1%}"
    assert f"L2 1/10   {expected}" in result.stdout
    assert f"<td>L2 1/10</td><td>{expected}" in (tmp_path / "out" / "report.html").read_text()
    assert len(json.loads((tmp_path / "out" / "curve.json").read_text())["distances"]) == len(data)
    assert (tmp_path / "out" / "curve.pdf").read_bytes().startswith(b"%PDF")


def test_compare_writes_tables_and_plots_for_named_models(arguments, data, tmp_path):
    source, *options = arguments
    options += ["--eps", "4/255", "--threat", "l2 0.1", "--out", tmp_path / "out"]
    result = run_command("compare", f"[b]ours_1={source}", f"copy={source}", *options)
    assert "[b]ours_1 minus copy   +0.0" in result.stdout
    file_names = {path.name for path in (tmp_path / "out").glob("[!.]*")}
    assert file_names == {
        "comparison.json",
        "comparison.tex",
        "comparison.csv",
        "curves.pdf",
        "curves.svg",
        "report.html",
    }
    rows = csv.DictReader((tmp_path / "out" / "comparison.csv").read_text(encoding="utf-8-sig").splitlines())
    accuracies = [float(row["value"]) for row in rows if (row["model"], row["measure"]) == ("copy", "robust")]
    assert accuracies == [compute_exact_accuracy(data, 4 / 255), compute_exact_accuracy(data, 0.1, "l2")]
    assert "NAME=MODEL" in run_command("compare", source, source, *options, exit_code=1).stderr


def test_demo_runs_twice_into_one_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(athena.transforms.catalog.SETS, "default", ["rotate90"])
    monkeypatch.setattr("athena.cli.commands.demo._IMAGE_COUNT", 4)
    for directory in (tmp_path, tmp_path / "run-2"):
        content = run_json_command("demo", "--out", tmp_path)
        assert content["verdicts"]["majority"]["clean_accuracy"] >= 0.75
        assert len(athena.load_zoo(directory / "zoo").members) == 1
        assert (directory / "report.html").exists()
