"""External models on the command line, described by options."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import athena
from athena.cli.loading import open_model
from tests.classifiers.test_adapter import IMAGES, ForwardWrapper, build_mlp
from tests.classifiers.test_sources import build_onnx_graph, save_huggingface_model
from tests.cli.test_commands import run_command, run_json_command
from tests.support import build_linear_classifier, build_linear_problem, compute_boundary_distance

SHAPE = 3, 4, 5


def build_normalized_model():
    """Return the model of `build_linear_problem` for inputs that were normalized by (x - 0.5) / 0.25."""
    model = build_linear_classifier(4, SHAPE)
    with torch.no_grad():
        model[1].weight /= 4
        model[1].bias.zero_()
    return model


WEIGHT = build_normalized_model()[1].weight.detach().numpy()


def classify_array(images):
    return images.astype("float32").reshape(len(images), -1) @ WEIGHT.T


def build_two_output_model():
    return ForwardWrapper(build_mlp(), lambda network, images: (-network(images), network(images)))


def open_arguments(source, **arguments):
    return open_model({"source": str(source), "network": None, "own": (), "device": "cpu"} | arguments)


@pytest.mark.parametrize("name", ["build_normalized_model", "classify_array"])
def test_budget_is_in_pixel_units_for_module_and_function(tmp_path, name):
    model, images, labels = build_linear_problem(4, 20, SHAPE)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    arguments = "--data", tmp_path / "data.npz", "--eps", 0.012, "--mean", 0.5, "--std", 0.25, "--effort", "quick"
    (result,) = run_json_command("evaluate", f"{__file__}:{name}", *arguments)["verdicts"].values()
    expected = float((compute_boundary_distance(model, images, labels, "linf") > 0.012).float().mean())
    assert result["clean_accuracy"] == 1 and result["robust_accuracy"] == pytest.approx(expected) and 0 < expected < 1


def test_image_files_are_cropped_to_shape_and_classes_are_named(tmp_path):
    framed_image = Image.new("RGB", (50, 40), "black")
    framed_image.paste("orange", (10, 8, 40, 32))
    framed_image.save(tmp_path / "framed.png")
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfant\r\nbee\r\ncat\r\ndog\r\n")
    model = athena.load_model(build_normalized_model, mean=0.5, std=0.25, shape=SHAPE, crop=0.3)
    expected_logits = build_linear_classifier(4, SHAPE)(
        torch.tensor([255, 165, 0]).view(1, 3, 1, 1).expand(1, *SHAPE) / 255
    )
    assert torch.allclose(model(framed_image), expected_logits, atol=1e-4)
    arguments = "--mean", 0.5, "--std", 0.25, "--shape", *SHAPE, "--crop", 0.3, "--classes", tmp_path / "classes.txt"
    (row,) = run_json_command("predict", f"{__file__}:build_normalized_model", tmp_path / "framed.png", *arguments)
    assert row["class"] == ["ant", "bee", "cat", "dog"][expected_logits.argmax()]


def test_logits_output_and_reject_class_options(tmp_path):
    labels = build_mlp()(IMAGES).argmax(1)
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=labels)
    arguments = "--shape", 1, 6, 6, "--logits-output", 1, "--reject-class", 3
    rows = run_json_command("predict", f"{__file__}:build_two_output_model", tmp_path / "data.npz", *arguments)
    assert [row["class"] for row in rows] == ["rejected" if label == 3 else str(label) for label in labels.tolist()]


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2", "timm/resnet18", "owner/model", "a.py:b"])
def test_zoo_directory_opens_whatever_its_name(zoo, tmp_path, monkeypatch, name):
    shutil.copytree(zoo.directory, tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for source in (name, f"~/{name}"):
        assert open_arguments(source).zoo.classes == zoo.classes


def test_undefended_model_shares_preprocessing_unless_it_has_its_own(zoo, tmp_path):
    onnx.save(build_onnx_graph(), tmp_path / "model.onnx")
    save_huggingface_model(tmp_path / "pretrained")
    source = f"{__file__}:build_two_output_model"
    undefended = str(tmp_path / "model.onnx")
    for opened in (
        open_arguments(source, std=[0.5], output=1, undefended=undefended),
        open_arguments(zoo.directory, std=[0.5], undefended=undefended),
    ):
        torch.testing.assert_close(opened.get_variant("undefended")(IMAGES), build_mlp()(IMAGES * 2))
    opened = open_arguments(source, mean=[0.1], undefended=str(tmp_path / "pretrained"))
    assert opened.undefended.model.mean.flatten().tolist() == pytest.approx([0.4, 0.5, 0.6])


def test_chance_accuracy_is_noted_with_normalization_as_likely_cause(digits):
    result = athena.evaluate(
        build_linear_classifier(10, (1, 8, 8)), digits, athena.Threat("linf", 0), effort="quick", progress=False
    )
    assert "normali" in str(result)


def test_invalid_arguments_raise_error_that_names_remedy(zoo, tmp_path):
    (tmp_path / "weights.pt").touch()
    reference = f"{__file__}:build_normalized_model"
    for arguments, cause in [
        ([tmp_path / "weights.pt"], "file.py:name"),
        ([tmp_path / "missing.pt2"], "Can't read"),
        ([zoo.directory, "--reject-class", 1], "--reject-class describes an external model"),
        ([reference], "--shape"),
        ([reference, "--shape", 1, 8, 8], "failed on images of shape"),
    ]:
        assert cause in run_command("predict", arguments[0], "digits", *arguments[1:], exit_code=1).stderr
