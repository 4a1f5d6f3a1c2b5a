import json
import sys
from dataclasses import replace

import pytest
import torch

import athena
from athena import AthenaError
from athena.evaluation.plans import EFFORTS
from athena.reproduction import pipeline, reproduce_experiments
from athena.reproduction.protocols import PROTOCOLS, SCALES
from tests.cli.test_commands import run_command


def test_reproduce_resumes_and_reports_measured_beside_published_errors(tmp_path, monkeypatch, digits):
    def interrupt(setting):
        raise KeyboardInterrupt

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], query_count=40, step_count=4))
    command = ["reproduce", "mnist", "--data", "digits", "--scale", "smoke", "--out", tmp_path]
    with monkeypatch.context() as patch:
        patch.setitem(pipeline.EXPERIMENTS, "size and diversity", interrupt)
        log = run_command(*command, exit_code=1).stderr
    assert log.index("Estimated time") < log.index("Training 6 networks")
    monkeypatch.setitem(pipeline.EXPERIMENTS, "attack strengths", interrupt)
    result = run_command(*command)
    assert "Training" not in result.stderr

    content = json.loads((tmp_path / "reproduction.json").read_text())
    figures = {name: experiment["figures"] for name, experiment in content["experiments"].items()}
    zoo = athena.load_zoo(tmp_path / "zoo-mnist-smoke")
    test = digits[torch.tensor(content["record"]["data"]["indices"])]
    attack = athena.attacks.fgsm(zoo.undefended, test.images, test.labels, athena.Threat("linf", 0.3))
    expected_error = float((zoo.ensemble().predict(attack.adversarial) != test.labels).float().mean())
    errors = figures["attack strengths"]["errors"]
    assert errors["FGSM, L-inf 0.3"]["majority"]["value"] == pytest.approx(expected_error)
    assert errors["FGSM, L-inf 0.3"]["undefended"]["value"] == pytest.approx(1 - attack.accuracy)
    assert (
        figures["size and diversity"]["subsets"][-1]["errors"]["all subsets"]
        == errors["PGD, L-inf 0.11"]["majority"]["value"]
    )
    accuracies = figures["threat models"]["comparison"]["models"]["ensemble"][0]["by_threat_model"]
    assert list(accuracies) == ["zero-knowledge", "black-box", "grey-box", "white-box"]
    costs = figures["overhead"]["costs"]
    assert costs["3 members"]["megabytes"] == pytest.approx(3 * costs["undefended"]["megabytes"], rel=0.01)
    assert f"<td>majority</td><td>30%</td><td>{expected_error:.1%}" in (tmp_path / "report.html").read_text()


def test_full_scale_has_the_72_transformations_with_milder_settings_for_color():
    color_data = athena.Data(torch.rand(2, 3, 32, 32), [0, 1])
    transforms = {transform.name: transform for transform in pipeline._choose_transforms(color_data, SCALES["full"])}
    assert list(transforms) == athena.transforms.names("athena72")
    default_swirl = athena.transforms.get("geo_swirl")
    assert not torch.equal(transforms["geo_swirl"](color_data.images), default_swirl(color_data.images))
    assert all(set(protocol.published_errors) <= set(protocol.attack_settings) for protocol in PROTOCOLS.values())


def test_local_copy_of_another_dataset_is_refused(tmp_path):
    with pytest.raises(AthenaError, match="cifar100 has 100 classes, but digits has 10"):
        reproduce_experiments("cifar100", tmp_path, data="digits")
