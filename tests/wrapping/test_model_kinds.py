"""Every kind of model can be wrapped, saved and opened."""

import json
from copy import deepcopy

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from torch import nn

import athena
from athena import AthenaError, Threat
from athena.cli import main
from athena.core.inputs import as_images
from tests.support import build_linear_classifier, generate_images, get_test_data_path

IMAGES = generate_images(7, 3, 4, 5)


def wrap_quickly(model, **options):
    return athena.wrap(model, **{"progress": False, "effort": "quick", "device": "cpu", **options})


def predict_undefended(defense, images=IMAGES):
    return defense.undefended(images).argmax(1)


def build_color_model(seed=0):
    return build_linear_classifier(4, (3, 4, 5), seed)


def save_onnx(path, layer, sizes):
    """Save the linear `layer` as a graph with the input shape `sizes`, and its weights in a file beside it."""
    helper = onnx.helper
    nodes = [helper.make_node("Transpose", ["x"], ["t"], perm=[0, 3, 1, 2] if sizes[3] == 3 else [0, 1, 2, 3])]
    nodes += [helper.make_node("Flatten", ["t"], ["f"]), helper.make_node("Gemm", ["f", "w", "b"], ["y"], transB=1)]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, sizes)]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [sizes[0], 4])]
    weights = [
        onnx.numpy_helper.from_array(values.detach().numpy(), name)
        for values, name in zip(layer.parameters(), "wb", strict=True)
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "g", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=9,
    )
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    return path


def test_model_is_shared_normalized_and_unchanged():
    model = nn.Sequential(build_color_model(), nn.BatchNorm1d(4))
    original = deepcopy(model)
    mean = torch.tensor([0.4, 0.5, 0.6])
    std = [0.2, 0.3, 0.4]
    defense = wrap_quickly(
        model, mean=mean, std=std, transforms=["clean", "flip_horizontal"], calibration=(IMAGES, [0] * 7)
    )
    assert {id(parameter) for parameter in defense.parameters()} == {id(parameter) for parameter in model.parameters()}
    assert model.training and all(map(torch.equal, model.state_dict().values(), original.state_dict().values()))
    expected = original.eval()((IMAGES - mean.view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1))
    assert torch.allclose(defense.member_logits(IMAGES)[0], expected, atol=1e-5)


@pytest.mark.parametrize("sizes", [["n", 3, 4, 5], [2, 4, 5, 3]])
def test_onnx_file_is_saved_with_its_external_weights(tmp_path, sizes):
    wrap_quickly(save_onnx(tmp_path / "model.onnx", build_color_model()[1], sizes), out=tmp_path / "saved")
    assert torch.allclose(
        athena.load_zoo(tmp_path / "saved").undefended(IMAGES), build_color_model()(IMAGES), atol=1e-4
    )


def test_factory_with_a_checkpoint_must_be_supplied_again(tmp_path):
    torch.save(
        {f"module.{key}": value for key, value in build_color_model(3).state_dict().items()}, tmp_path / "weights.pt"
    )
    wrap_quickly(build_color_model, checkpoint=tmp_path / "weights.pt", shape=(3, 4, 5), out=tmp_path / "saved")
    assert (
        athena.load_zoo(tmp_path / "saved", network=build_color_model, device="cpu")
        .undefended(IMAGES)
        .equal(build_color_model(3)(IMAGES))
    )
    with pytest.raises(AthenaError, match="Supply it again"):
        athena.load_zoo(tmp_path / "saved")


@pytest.mark.parametrize("kind", [LogisticRegression, LinearSVC])
def test_estimator_gets_its_exact_robust_accuracy(digits, kind):
    binary_data = digits[(digits.labels < 2).nonzero().flatten()]
    estimator = kind().fit(binary_data.images.flatten(1), np.array(["zero", "one"])[binary_data.labels])
    named_data = athena.Data(binary_data.images, binary_data.labels, ["zero", "one"])[:20]
    summary = wrap_quickly(estimator, transforms=["clean"], test=named_data, threat=Threat("linf", 0.15)).summary
    assert summary.undefended.clean_accuracy == 1
    weight = torch.tensor(estimator.coef_[0]).float()
    sign = 1 - 2 * named_data.labels
    worst_case_images = (named_data.images.flatten(1) - 0.15 * sign[:, None] * weight.sign()).clamp(0, 1)
    assert summary.defended.robust_accuracy == pytest.approx(
        estimator.score(worst_case_images, np.array(["zero", "one"])[named_data.labels])
    )


def test_functions_of_tensors_or_arrays_are_wrapped_and_verified_on_loading(tmp_path):
    model = build_color_model()
    expected = model(IMAGES).argmax(1)
    functions = [lambda x: model(x), lambda x: model(torch.from_numpy(x.astype("float32"))).argmax(1).numpy()]
    for function in functions:
        assert wrap_quickly(function, classes="abcd", transforms=["clean"]).predict(IMAGES).equal(expected)
    wrap_quickly(functions[0], shape=(3, 4, 5), out=tmp_path)
    assert predict_undefended(athena.load_zoo(tmp_path, network=functions[0], device="cpu")).equal(expected)
    with pytest.raises(AthenaError, match="outputs differ"):
        athena.load_zoo(tmp_path, network=lambda x: -model(x))


def test_torchvision_model_brings_its_own_preprocessing(tmp_path):
    from torchvision import models

    name = "torchvision/squeezenet1_1"
    model = models.squeezenet1_1()
    preprocess = models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    wrap_quickly(name, checkpoint=tmp_path / "weights.pt", out=tmp_path / "saved")
    zoo = athena.load_zoo(tmp_path / "saved", device="cpu")
    photo = Image.open(sorted(get_test_data_path("imagenet-sample").glob("*.jpg"))[0])
    normalized = (as_images(photo, shape=zoo.shape) - zoo.undefended.mean) / zoo.undefended.std
    assert (normalized - preprocess(photo)).abs().mean() < 0.12 and zoo.classes[0] == "tench"
    assert torch.allclose(zoo.undefended.model(normalized), model.eval()(normalized), atol=1e-5)


def test_predict_command_opens_the_result_of_the_wrap_command(tmp_path):
    path = save_onnx(tmp_path / "model.onnx", build_color_model()[1], ["n", 3, 4, 5])
    runner = CliRunner()
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=build_color_model()(IMAGES).argmax(1))
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfant\r\nbee\r\ncat\r\ndog\r\n")
    arguments = [
        "wrap",
        path,
        "--out",
        tmp_path / "saved",
        "--test",
        tmp_path / "data.npz",
        "--classes",
        tmp_path / "classes.txt",
    ]
    output = runner.invoke(
        main, [*map(str, arguments), "--transforms", "clean", "--effort", "quick"], catch_exceptions=False
    ).stdout
    assert "white-box attacker" in output and "zero-knowledge attacker" in output
    rows = json.loads(
        runner.invoke(main, ["predict", str(tmp_path / "saved"), str(tmp_path / "data.npz"), "--json"]).stdout
    )
    assert [row["class"] for row in rows] == [
        ["ant", "bee", "cat", "dog"][label] for label in build_color_model()(IMAGES).argmax(1)
    ]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet18", {}, "timm/resnet18"),
        ("timm/hf-hub:someone/model", {}, "Unknown timm model"),
        ("missing.onnx", {}, "Can't read"),
        (3, {}, "Can't use"),
        (build_color_model(), {"mean": [124, 116, 104]}, "Divide"),
        (build_color_model(), {"classes": ["a"], "shape": (3, 4, 5)}, "4 classes"),
    ],
)
def test_unusable_model_raises(model, options, message):
    with pytest.raises(AthenaError, match=message):
        wrap_quickly(model, **options)
