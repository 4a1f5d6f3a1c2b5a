"""Each kind of external model gives its own logits, has a gradient where one can be had, and survives saving."""

import argparse
import json
from copy import deepcopy

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sklearn import linear_model, neighbors, svm
from torch import nn

import athena
from athena import AthenaError
from athena.classifiers import as_classifier
from athena.classifiers.exported_programs import ExportedModel
from athena.classifiers.onnx_models import OnnxModel
from athena.core import seeds
from athena.core.checkpoints import convert_bytes_to_tensor
from athena.core.inputs import as_images
from tests.classifiers.test_adapter import IMAGES, ForwardWrapper, build_mlp, compute_gradient

SHAPE = 1, 6, 6
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 131, 3), dtype=np.uint8))


def reopen_wrapped(model, directory, network=None, **options):
    """Wrap `model`, save it, and return the network of the reopened zoo."""
    athena.wrap(model, transforms=["clean"], out=directory / "zoo", device="cpu", progress=False, **options)
    return athena.load_zoo(directory / "zoo", network=network, device="cpu")


def compute_gradient_similarity(first, second):
    return torch.cosine_similarity(compute_gradient(first).flatten(), compute_gradient(second).flatten(), 0)


def build_onnx_graph(outputs=("logits",), batch_size="n"):
    """Return `build_mlp()` as an ONNX graph with any of the outputs hidden, logits, scores and label."""
    helper = onnx.helper
    nodes = [
        helper.make_node("Flatten", ["images"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w1", "b1"], ["sums"], transB=1),
        helper.make_node("Relu", ["sums"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "w2", "b2"], ["y"], transB=1),
        helper.make_node("Identity", ["y"], ["logits"]),
        helper.make_node("Softmax", ["y"], ["scores"]),
        helper.make_node("ArgMax", ["y"], ["label"], axis=1, keepdims=0),
    ]
    parameters = zip(build_mlp().parameters(), ["w1", "b1", "w2", "b2"], strict=True)
    weights = [onnx.numpy_helper.from_array(value.detach().numpy(), name) for value, name in parameters]
    types = {name: onnx.TensorProto.INT64 if name == "label" else onnx.TensorProto.FLOAT for name in outputs}
    graph = helper.make_graph(
        nodes,
        "mlp",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [batch_size, *SHAPE])],
        [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


@pytest.mark.parametrize(
    ("outputs", "batch_size"), [(["logits"], 1), (["hidden", "y"], "n"), (["label", "scores"], 4)], ids=str
)
def test_onnx_file_has_scores_and_surrogate_of_torch_model(tmp_path, outputs, batch_size):
    onnx.save(build_onnx_graph(outputs, batch_size), tmp_path / "model.onnx", save_as_external_data=True)
    for model in (
        athena.load_model(tmp_path / "model.onnx"),
        reopen_wrapped(tmp_path / "model.onnx", tmp_path).undefended,
    ):
        (surrogate,) = model.get_surrogates().values()
        torch.testing.assert_close(deepcopy(model)(IMAGES).softmax(1), build_mlp()(IMAGES).softmax(1))
        torch.testing.assert_close(compute_gradient(surrogate), compute_gradient(build_mlp()))


def test_incorrect_conversion_is_not_offered_as_surrogate(tmp_path, monkeypatch):
    onnx.save(build_onnx_graph(), tmp_path / "model.onnx")
    monkeypatch.setattr("onnx2pytorch.ConvertModel", lambda graph: build_mlp().insert(2, nn.Tanhshrink()))
    assert athena.load_model(tmp_path / "model.onnx").get_surrogates() == {}


@pytest.mark.parametrize("method", ["dynamic", "static"])
def test_quantized_onnx_file_has_float_surrogate(tmp_path, method):
    from onnxruntime import quantization

    class CalibrationImages(quantization.CalibrationDataReader):
        batches = iter([{"images": torch.cat([IMAGES, 1 - IMAGES]).numpy()}])

        def get_next(self):
            return next(self.batches, None)

    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(build_onnx_graph(), paths[0])
    if method == "dynamic":
        quantization.quantize_dynamic(*paths)
    else:
        quantization.quantize_static(*paths, CalibrationImages())
    (surrogate,) = athena.load_model(paths[1]).get_surrogates().values()
    assert compute_gradient_similarity(surrogate, build_mlp()) > 0.9


@pytest.mark.parametrize("location", ["initializer", "sparse initializer", "subgraph", "function"])
def test_stored_onnx_graph_with_external_tensor_raises_error(location):
    model = build_onnx_graph()
    nodes = model.functions.add().node if location == "function" else model.graph.node
    tensor = {
        "initializer": lambda: model.graph.initializer[0],
        "sparse initializer": lambda: model.graph.sparse_initializer.add().values,
        "subgraph": lambda: nodes.add().attribute.add().g.sparse_initializer.add().indices,
        "function": lambda: nodes.add().attribute.add().sparse_tensor.values,
    }[location]()
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    with pytest.raises(AthenaError, match="refers to other files"):
        OnnxModel(convert_bytes_to_tensor(model.SerializeToString()))


def classify_with_features(network, images):
    with torch.no_grad():
        offset = torch.ones(images.shape[0], 1, device=images.device)
    features = network[:3](images)
    return {"features": features, "out": network[3](features) * offset}


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_exported_program_has_same_logits_and_gradient_after_saving(tmp_path, is_dynamic):
    dynamic_shapes = ({0: torch.export.Dim("batch")},) if is_dynamic else None
    model = ForwardWrapper(build_mlp(), classify_with_features)
    program = torch.export.export(model, (IMAGES[:4],), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, path := tmp_path / "model.pt2")
    for loaded in (athena.load_model(path), reopen_wrapped(path, tmp_path).undefended, as_classifier(program.module())):
        torch.testing.assert_close(loaded(IMAGES[:1]), build_mlp()(IMAGES[:1]))
        torch.testing.assert_close(compute_gradient(loaded), compute_gradient(build_mlp()))


@pytest.mark.parametrize("target", ["print", "aten.from_file.default", "image.read_file.default", "aten.relu.__init__"])
def test_stored_program_can_call_only_tensor_operators(target):
    description = {"graph": {"steps": [{"graph": {"steps": [{"target": target}]}}]}, "sizes": [1, *SHAPE]}
    with pytest.raises(AthenaError, match="not supported"):
        ExportedModel({"program": convert_bytes_to_tensor(json.dumps(description).encode())})


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore::UserWarning:torch.ao")
@pytest.mark.parametrize("method", ["dynamic", "static"])
def test_quantized_module_is_scored_in_int8_and_has_float_surrogate(tmp_path, method):
    quantization = torch.ao.quantization
    with seeds.seeded(0):
        layers = nn.Conv2d(1, 1, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(1), nn.Hardswish(), *build_mlp()
        network = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    if method == "dynamic":
        model = quantization.quantize_dynamic(network)
    else:
        model = quantization.fuse_modules(network, ["1", "2"])
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        model = quantization.quantize(model, lambda calibrated: calibrated(IMAGES), [])
    for loaded in (as_classifier(model), reopen_wrapped(model, tmp_path, model, shape=SHAPE).undefended):
        assert loaded(IMAGES).equal(model(IMAGES))
        assert compute_gradient_similarity(loaded.get_surrogates()["float model"], network) > 0.9


@pytest.mark.parametrize("labels", [[0, 1, 3], [1, 2, 3], [7, 52002, 52003]], ids=str)
@pytest.mark.parametrize(
    "estimator",
    [linear_model.LogisticRegression(), svm.SVC(decision_function_shape="ovo"), neighbors.KNeighborsClassifier(2)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimator_accuracy_is_its_own_for_any_label_values(estimator, labels):
    from athena.classifiers.matching import load_evaluation_data

    labels = np.tile(labels, 3)
    features = IMAGES.flatten(1).numpy()
    model = athena.load_model(estimator.fit(features, labels))
    data = load_evaluation_data(model, (IMAGES, labels))
    assert (model.predict(data.images) == data.labels).tolist() == (estimator.predict(features) == labels).tolist()
    surrogates = list(model.get_surrogates().values())
    assert len(surrogates) == (not isinstance(estimator, neighbors.KNeighborsClassifier))
    assert all(surrogate(IMAGES).argmax(1).equal(model.predict(IMAGES)) for surrogate in surrogates)


class ForeignArray:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize("convert", [ForeignArray, np.ndarray.tolist, list, lambda scores: scores.astype(np.float64)])
@pytest.mark.parametrize("read", [lambda images: images.numpy(), lambda images: images.astype(np.float32)])
def test_function_may_take_and_return_arrays(read, convert):
    network = build_mlp().requires_grad_(False)
    model = athena.load_model(lambda images: convert(network(torch.from_numpy(read(images))).numpy()))
    torch.testing.assert_close(model(IMAGES.clone().requires_grad_()), network(IMAGES))


def test_label_outside_classes_raises_error():
    with pytest.raises(AthenaError, match="out of range"):
        athena.load_model(lambda images: np.full(len(images), 2), classes=["cat", "dog"]).predict(IMAGES)


def test_reject_class_and_output_options():
    network = build_mlp()
    model = ForwardWrapper(network, lambda net, images: (-net(images), net(images)))
    classifier = athena.load_model(model, output=1, reject_class=3, classes="abc", shape=SHAPE)
    labels = network(IMAGES).argmax(1)
    assert 3 in labels and classifier.predict(IMAGES).equal(labels.where(labels != 3, -1))
    assert classifier.classes == ["a", "b", "c", "rejected"] and athena.load_model(classifier) is classifier
    for options, cause in [({"output": "scores"}, "which are 0, 1"), ({"output": 1, "reject_class": 4}, "below the 4")]:
        with pytest.raises(AthenaError, match=cause):
            athena.load_model(model, shape=SHAPE, **options)


def test_factory_annotations_are_not_evaluated():
    namespace = {"build_mlp": build_mlp}
    exec("def build(config: Undefined = None) -> Undefined: return build_mlp()", namespace)
    assert athena.load_model(namespace["build"])(IMAGES).equal(build_mlp()(IMAGES))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_checkpoint_with_other_classes_uses_configured_preprocessing(tmp_path, monkeypatch, crop_mode):
    import timm

    config = timm.models._registry._model_pretrained_cfgs["test_resnet"]
    for name, value in {"crop_mode": crop_mode, "interpolation": "bilinear", "input_size": (3, 32, 32)}.items():
        monkeypatch.setattr(config, name, value)
    network = timm.create_model("test_resnet", num_classes=3).eval()
    state = {"state_dict": network.state_dict(), "args": argparse.Namespace(lr=0.1), "metric": np.float64(0.5)}
    torch.save(state, tmp_path / "last.pth.tar")
    zoo = reopen_wrapped("timm/test_resnet", tmp_path, checkpoint=tmp_path / "last.pth.tar")
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(PHOTO)[None]
    images = as_images(PHOTO, shape=zoo.shape)
    torch.testing.assert_close((images - zoo.undefended.mean) / zoo.undefended.std, expected)
    torch.testing.assert_close(zoo.undefended(images), network(expected))
    assert zoo.classes == ["0", "1", "2"]


@pytest.mark.parametrize("name", ["timm/vit_small_patch16_224.dino", "timm/vit_base_patch32_clip_224.openai"])
def test_timm_weights_without_head_raise_error(name):
    with pytest.raises(AthenaError, match="no classification head"):
        athena.load_model(name)


def save_huggingface_model(directory, model_class="ResNetForImageClassification", is_bgr=False):
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label=dict(enumerate(["ant", "bee", "cat"]))
    )
    network = getattr(transformers, model_class)(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 24}, image_mean=[0.4, 0.5, 0.6])
    if is_bgr:
        processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 30}, crop_size=24)
    network.save_pretrained(directory)
    processor.save_pretrained(directory)
    return network, processor


@pytest.mark.parametrize("is_bgr", [False, True])
def test_huggingface_model_has_its_own_preprocessing_by_name_and_from_factory(tmp_path, is_bgr):
    network, processor = save_huggingface_model(tmp_path / "model", is_bgr=is_bgr)
    expected = network(**processor(PHOTO, return_tensors="pt")).logits

    def build_model():
        return type(network).from_pretrained(tmp_path / "model")

    models = [athena.load_model(tmp_path / "model"), athena.load_model(build_model), as_classifier(build_model())]
    models.append(reopen_wrapped(tmp_path / "model", tmp_path / "by_name").ensemble(strategy="mean_logit"))
    models.append(reopen_wrapped(build_model, tmp_path / "by_factory", build_model).ensemble(strategy="mean_logit"))
    for model in models:
        torch.testing.assert_close(model(PHOTO).softmax(1), expected.softmax(1))
        assert model.classes == ["ant", "bee", "cat"]


def test_huggingface_model_without_head_or_processor_raises_error(tmp_path):
    backbone, _ = save_huggingface_model(tmp_path, "ResNetModel")
    with pytest.raises(AthenaError, match="no classification head"):
        athena.load_model(tmp_path)
    with pytest.raises(AthenaError, match=r"preprocessing .* is unknown"):
        athena.load_model(backbone)


def test_onnx_file_alone_and_wrapped_has_robust_accuracy_of_torch_model(tmp_path):
    onnx.save(build_onnx_graph(), path := tmp_path / "model.onnx")
    data = IMAGES, build_mlp()(IMAGES).argmax(1)
    expected, *results = [
        athena.evaluate(model, data, athena.Threat("linf", 0.02), effort="quick", threat_models=(), progress=False)
        for model in (build_mlp(), athena.load_model(path), reopen_wrapped(path, tmp_path).ensemble())
    ]
    assert 0 < expected.robust_accuracy < 1
    assert [result.robust_accuracy for result in results] == [expected.robust_accuracy] * 2
