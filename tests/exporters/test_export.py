import json

import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import athena
from athena import AthenaError, Ensemble, Member, export_model
from athena.cli import main
from athena.ensemble.detectors import DisagreementDetector, TrainedDetector
from tests.support import FunctionModule, build_linear_classifier, generate_images

SHAPE = (1, 6, 6)
IMAGES = generate_images(200, *SHAPE)


def build_defense(transforms=("rotate90", "bit_depth", "clean"), strategy="majority", **options):
    members = [Member(transform, build_linear_classifier(4, seed=seed)) for seed, transform in enumerate(transforms)]
    return Ensemble(members, strategy, shape=SHAPE, **options)


def run_onnx(path, images):
    outputs = onnxruntime.InferenceSession(path).run(["labels", "scores"], {"images": images.numpy()})
    return [torch.from_numpy(output) for output in outputs]


def test_command_exports_a_zoo_that_onnx_runtime_runs_alone(zoo, digits, tmp_path):
    path = tmp_path / "defense.onnx"
    result = CliRunner().invoke(main, ["export", str(zoo.directory), "--out", str(path), "--data", "digits"])
    assert result.exit_code == 0, result.output
    labels, scores = run_onnx(path, digits.images)
    expected_labels, expected_scores = zoo.ensemble().predict_with_scores(digits.images)
    assert labels.equal(expected_labels)
    assert torch.allclose(scores, expected_scores, atol=1e-3)
    assert json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["classes"]) == zoo.classes
    assert b"athena/" not in path.read_bytes()


def test_onnx_file_has_the_weights_tie_rules_and_detectors(tmp_path):
    detectors = [DisagreementDetector(0.55), TrainedDetector(build_linear_classifier(seed=9), threshold=2)]
    defense = build_defense(strategy="top2", weights=[1, 1, 2], detectors=detectors)
    labels, _ = run_onnx(export_model(defense, tmp_path / "defense.onnx"), IMAGES)
    assert labels.equal(defense.predict(IMAGES))
    assert set(labels.tolist()) == {-1, 0, 1, 2, 3}


def test_wrapped_model_as_pt2_has_only_torch_operators_and_omits_the_sample_images(tmp_path):
    transforms = ["flip_horizontal", "bit_depth"]
    defense = athena.wrap(
        build_linear_classifier(4), shape=SHAPE, transforms=transforms, strategy="mean_logit", progress=False
    )
    path = export_model(defense, tmp_path / "defense.pt2", IMAGES[:8])
    program = torch.export.load(path)
    assert program.module()(IMAGES)[0].equal(defense.predict(IMAGES))
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} <= {"aten", "higher_order"}
    assert IMAGES[0].numpy().tobytes() not in path.read_bytes()


def test_single_model_in_training_mode_exports_with_its_reject_class(tmp_path):
    network = FunctionModule(
        lambda inner, images: inner(images.view(len(images), -1)),
        nn.Sequential(build_linear_classifier(4), nn.Dropout()),
    )
    model = athena.load_model(network, shape=SHAPE)
    model.reject_class = 2
    labels, _ = torch.export.load(export_model(model, tmp_path / "model.pt2")).module()(IMAGES)
    assert labels.equal(model.predict(IMAGES))
    assert -1 in labels
    assert network.training


def test_randomized_defense_resamples_in_the_file(tmp_path):
    defense = build_defense(("noise_gaussian", "clean"), "random", weights=[1, 3])
    session = onnxruntime.InferenceSession(export_model(defense, tmp_path / "defense.onnx"))
    images = IMAGES[:1].repeat(4000, 1, 1, 1)
    first_labels, second_labels = (session.run(["labels"], {"images": images.numpy()})[0] for _ in range(2))
    assert (first_labels != second_labels).any()
    expected_fractions = defense.predict(images).bincount(minlength=4) / 4000
    assert np.bincount(first_labels, minlength=4) / 4000 == pytest.approx(expected_fractions.tolist(), abs=0.06)


def test_error_names_each_member_that_cannot_be_exported_exactly(tmp_path):
    def shift_when_exported(images):
        return 1 - images if torch.compiler.is_exporting() else images

    def invert_in_numpy(images):
        return torch.from_numpy(1 - images.detach().numpy())

    defense = build_defense(("rotate90", shift_when_exported, invert_in_numpy))
    with pytest.raises(AthenaError, match=r"shift_when_exported \(its outputs differ.*invert_in_numpy") as raised:
        export_model(defense, tmp_path / "defense.pt2")
    assert "rotate90" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_invalid_path_or_model_raises_before_any_work(tmp_path):
    class RejectingEnsemble(Ensemble):
        def predict(self, images):
            return super().predict(images) * 0 - 1

    (tmp_path / "old.onnx").write_text("old")
    for model, name, cause in [
        (build_defense(), "old.onnx", "already exists"),
        (build_defense(), "defense.pt", r"\.onnx or \.pt2"),
        (build_linear_classifier(), "defense.pt2", "sample_images"),
        (RejectingEnsemble(build_defense().members), "defense.pt2", "RejectingEnsemble has prediction methods"),
    ]:
        with pytest.raises(AthenaError, match=cause):
            export_model(model, tmp_path / name)
    assert (tmp_path / "old.onnx").read_text() == "old"
