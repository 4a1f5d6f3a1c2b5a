"""Selection, limits, reuse, detectors and patch masks of `wrap`."""

import pytest
import torch
from fastapi.testclient import TestClient

import athena
from athena import AthenaError, Threat
from athena.classifiers.matching import find_fitted_images
from athena.core.files import write_atomically
from athena.core.image_io import to_png
from athena.ensemble.patch_masking import PatchCleanser
from athena.evaluation.plans import EFFORTS
from athena.serve import create_app
from tests.cli.test_commands import run_command, run_json_command
from tests.output_defenses.fixtures import disable_onnx_runtime  # noqa: F401
from tests.support import build_linear_classifier

THREAT = Threat("linf", 0.15)
PATCH = Threat("patch", 1)
SHAPE = (1, 8, 8)


def wrap_quickly(model, **options):
    return athena.wrap(model, **{"progress": False, "effort": "quick", "device": "cpu", **options})


def raise_interrupt(*arguments, **options):
    raise KeyboardInterrupt


def write_images(directory, data, class_names=None):
    for index, (image, label) in enumerate(zip(data.images, data.labels.tolist(), strict=True)):
        write_atomically(directory / (class_names[label] if class_names else "") / f"image{index}.png", to_png(image))
    return directory


def build_linear_model():
    model = build_linear_classifier(10, SHAPE)
    with torch.no_grad():
        model[1].bias[0] += 8  # the predictions then survive every pair of masks
    return model


def test_without_images_the_mild_set_keeps_accuracy_and_nothing_is_claimed(zoo, digits):
    defense = wrap_quickly(zoo.undefended)
    assert defense.summary is None
    assert len(defense.members) == 7
    assert (defense.predict(digits.images) == zoo.undefended(digits.images).argmax(1)).float().mean() > 0.97


def test_limits_are_honored_without_calibration(zoo):
    assert len(wrap_quickly(zoo.undefended, max_members=3).members) == 3
    assert len(wrap_quickly(zoo.undefended, shape=SHAPE, max_latency=4.5).members) == 4
    assert len(wrap_quickly(zoo.undefended, shape=SHAPE, threat=PATCH, max_latency=10).members) == 9


def test_calibration_selects_within_the_accuracy_loss_and_its_frontier_is_reused(zoo, digits, tmp_path, monkeypatch):
    defense = wrap_quickly(zoo.undefended, calibration=digits, threat=THREAT, out=tmp_path)
    summary = defense.summary
    assert summary.clean.value >= summary.undefended.clean_accuracy - 0.03
    zero_knowledge_accuracy = summary.defended.by_threat_model["zero-knowledge"].value
    assert zero_knowledge_accuracy > summary.undefended.robust_accuracy + 0.15
    assert summary.defended.robust_accuracy < zero_knowledge_accuracy
    assert all(text in str(summary) for text in ("zero-knowledge", "white-box", "athena harden"))
    assert (summary.undefended_latency, summary.latency) == (1, len(defense.members))
    loaded = athena.load_zoo(tmp_path, network=zoo.undefended, device="cpu")
    assert loaded.ensemble()(digits.images).equal(defense(digits.images))
    assert loaded.manifest.wrapped.summary["members"] == summary.members
    assert len(summary.defended.correct) == 120
    assert 115 <= len(loaded.unseen(digits)) <= 120
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["undefended.safetensors"]
    with pytest.raises(AthenaError, match="already holds"):
        wrap_quickly(zoo.undefended, calibration=digits, threat=THREAT, out=tmp_path)

    assert [spec["label"] for spec in defense.frontier.points[-1].transforms] == summary.members
    monkeypatch.setattr("athena.wrapping.pipeline.build_frontier", raise_interrupt)
    for source in (defense, tmp_path):
        faster = wrap_quickly(zoo.undefended, shape=SHAPE, reuse=source, max_latency=2.5)
        assert len(faster.members) <= 2 < len(defense.members)
        assert find_fitted_images(faster, digits).equal(find_fitted_images(defense, digits))
    with pytest.raises(AthenaError, match="other outputs"):
        wrap_quickly(build_linear_model(), reuse=tmp_path)
    with pytest.raises(AthenaError, match="strategy='majority'"):
        wrap_quickly(zoo.undefended, reuse=tmp_path, strategy="mean_logit")


def test_impossible_latency_fails_before_the_images_are_read(zoo):
    with pytest.raises(AthenaError, match="undefended model alone takes 1 seconds"):
        wrap_quickly(zoo.undefended, shape=SHAPE, calibration="missing", max_latency=0.5)


def test_interrupted_run_leaves_a_defense_and_only_the_same_run_can_finish_it(zoo, digits, tmp_path, monkeypatch):
    options = {"calibration": digits[:30], "threat": Threat("linf", 0), "out": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr("athena.wrapping.pipeline.evaluate", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            wrap_quickly(zoo.undefended, **options)
    assert len(athena.load_zoo(tmp_path, network=zoo.undefended).unseen(digits[:30])) == 10
    with pytest.raises(AthenaError, match="already holds"):
        wrap_quickly(zoo.undefended, max_members=2, **options)
    monkeypatch.setattr("athena.wrapping.pipeline.build_frontier", raise_interrupt)
    wrap_quickly(zoo.undefended, **options)
    assert athena.load_zoo(tmp_path, network=zoo.undefended).manifest.wrapped.summary["defended"]["images"] == 10


@pytest.mark.parametrize(("eps", "expected_effort"), [(0.5, "quick"), (0.001, "standard")])
def test_summary_uses_the_standard_effort_where_quick_attacks_leave_robust_images(
    digits, eps, expected_effort, monkeypatch
):
    monkeypatch.setitem(EFFORTS, "standard", EFFORTS["quick"])
    model = build_linear_classifier(10, SHAPE)
    summary = wrap_quickly(
        model, transforms=["clean"], test=digits.images[:4], threat=Threat("linf", eps), effort=None
    ).summary
    assert summary.defended.effort == expected_effort
    assert ("quick attacks" in str(summary)) == (expected_effort == "quick")


def test_test_images_that_are_also_calibration_images_are_left_out(zoo, digits):
    options = {"transforms": ["clean"], "threat": Threat("linf", 0)}
    summary = wrap_quickly(zoo.undefended, calibration=digits[:40], test=digits[30:45], **options).summary
    assert summary.defended.adversarial.equal(digits[40:45].images)


def test_unlabeled_photos_are_labeled_by_the_model_and_the_summary_says_so(zoo, digits, tmp_path):
    summary = wrap_quickly(zoo.undefended, shape=SHAPE, calibration=write_images(tmp_path, digits[:45])).summary
    assert summary.undefended.clean_accuracy == 1
    assert summary.clean.value > 0.85
    assert "unlabeled" in str(summary)
    assert summary.to_json()["labels_are_predictions"]


def test_model_without_class_names_raises_on_named_directories(digits, tmp_path):
    write_images(tmp_path, digits[:30], "abcdefghij")
    with pytest.raises(AthenaError, match="--classes"):
        wrap_quickly(build_linear_model(), calibration=tmp_path)


def test_detector_is_calibrated_on_other_images_saved_and_served(zoo, digits, tmp_path):
    options = {"transforms": ["clean", "filter_median", "bit_depth"], "detector": "disagreement", "false_alarms": 0.1}
    defense = wrap_quickly(zoo.undefended, calibration=digits[:200], test=digits[200:205], out=tmp_path, **options)
    labels = defense.predict(digits.images[200:])
    assert 0.02 < (labels == -1).float().mean() < 0.2
    assert 100 <= find_fitted_images(defense, digits).sum() < 110
    loaded = athena.load_zoo(tmp_path, network=zoo.undefended, device="cpu").ensemble()
    assert request_labels(loaded, digits.images[200:][labels == -1][:3]) == [-1] * 3


def request_labels(defense, images):
    with TestClient(create_app(defense)) as client:
        response = client.post("/predict", files=[("images", ("image.png", to_png(image))) for image in images])
    return [prediction["label"] for prediction in response.json()["predictions"]]


def test_patch_masks_are_certified_saved_and_served(zoo, digits, tmp_path):
    data = digits[:30]
    defense = wrap_quickly(zoo.undefended, threat=PATCH, calibration=data, max_members=16, out=tmp_path)
    certificate = athena.certify_robustness(defense, data, PATCH, progress=False)
    assert defense.summary.certified.value == certificate.accuracy(data.labels) > 0.2
    assert "certified" in str(defense.summary)
    loaded = athena.load_zoo(tmp_path, network=zoo.undefended, device="cpu").ensemble()
    assert isinstance(loaded, PatchCleanser)
    assert athena.certify_robustness(loaded, data, PATCH, progress=False).certified.equal(certificate.certified)
    assert request_labels(loaded, data.images[:8]) == certificate.labels[:8].tolist()
    result = athena.evaluate(loaded, data[:4], PATCH, effort="quick", progress=False)
    assert (result.correct >= (certificate.certified & (certificate.labels == data.labels))[:4]).all()


def test_masks_have_the_color_that_the_normalization_maps_to_zero():
    defense = wrap_quickly(
        build_linear_classifier(2, (3, 8, 8)), shape=(3, 8, 8), mean=[0.25, 0.5, 0.75], std=0.2, threat=PATCH
    )
    assert len(defense.members) == 36
    assert defense.members[0].transform(torch.zeros(1, 3, 8, 8))[0, :, 0, 0].tolist() == [0.25, 0.5, 0.75]


def test_certify_command_opens_patch_masks_and_smooths_any_model(zoo, tmp_path):
    model = "tests.wrapping.test_wrap:build_linear_model"
    output = run_command("wrap", model, "--shape", *SHAPE, "--norm", "patch", "--eps", 1, "--out", tmp_path).stdout
    assert "36 patch masks" in output
    data_options = "--data", "digits", "--images", 10
    result = run_json_command("certify", tmp_path, "--network", model, *data_options, "--norm", "patch", "--eps", 1)
    assert result["error_probability"] == 0
    assert result["radius"] == [1] * 10
    arguments = "certify", zoo.directory, *data_options, "--norm", "l2", "--eps", 0.05
    assert "no certificate" in run_command(*arguments, exit_code=1).output
    result = run_json_command(*arguments, "--strategy", "undefended", "--sigma", 0.1, "--draws", 100)
    assert result["clean"]["value"] >= result["certified"]["value"] > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": True}, "heads was removed"),
        ({"max_accuracy_loss": 3}, "max_accuracy_loss must be in"),
        ({"effort": "fast"}, "Unknown effort"),
        ({"threat": PATCH, "shape": SHAPE, "strategy": "random"}, "can't be certified"),
        ({"max_latency": 0}, "max_latency must be"),
        ({"max_latency": 9}, "needs the image shape"),
        ({"max_latency": 1.5, "shape": SHAPE, "transforms": ["clean", "bit_depth"]}, "fastest takes 2"),
        ({"max_members": 1, "transforms": ["clean", "bit_depth"]}, "more than max_members=1"),
        ({"detector": "disagreement"}, "needs calibration"),
        ({"threat": PATCH}, "need the image shape"),
        ({"threat": PATCH, "max_members": 3}, "at least 2x2"),
        ({"threat": PATCH, "detector": "both"}, "void the certificate"),
        ({"threat": Threat("patch", 8), "shape": SHAPE}, "from 1 to 7"),
        ({"shape": SHAPE, "reject_class": 9}, "reject_class"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(AthenaError, match=message):
        wrap_quickly(build_linear_model(), **options)
