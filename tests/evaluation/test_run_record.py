import configparser
import json
from importlib import metadata

import torch

import athena
from athena import Data, Ensemble, Member, Threat
from athena.core import versions
from tests.support import ROOT, build_linear_classifier, build_linear_problem

OPTIONS = {"effort": "quick", "progress": False}
THREAT = Threat("linf", 0.01)


def test_record_identifies_the_sample_model_seed_and_plan(mlp, digits):
    sample = digits[100:].sample(6, seed=3)
    record = athena.evaluate(mlp, sample, THREAT, seed=7, **OPTIONS).to_json()["record"]
    assert digits[torch.tensor(record["data"]["indices"])].compute_fingerprint() == record["data"]["sha256"]
    assert record["data"]["sha256"] == sample.compute_fingerprint()
    assert record["seed"] == 7
    assert record["versions"]["torch"] == metadata.version("torch")
    assert record["model"]["parameters"] == 65 * 48 + 49 * 32 + 33 * 10
    stage_names = [stage["name"] for stage in record["plan"]["stages"]]
    assert stage_names == ["untargeted", "target classes", "shrinking radius", "refinement"]
    curve_record = athena.compute_robustness_curve(
        build_linear_classifier(10, (1, 8, 8)), sample, "l2", **OPTIONS
    ).to_json()["record"]
    assert curve_record["data"] == record["data"]
    assert curve_record["model"]["sha256"] != record["model"]["sha256"]


def test_no_record_identifies_the_images_if_any_model_is_private():
    network, images, labels = build_linear_problem(image_count=8)
    data = Data(images, labels).replace(source="patients (test)")[2:]
    private_model = Ensemble([Member("clean", network)], is_private=True)
    for content in (
        athena.evaluate(private_model, data, THREAT, **OPTIONS).to_json(),
        athena.compare_models({"public": network, "private": private_model}, data, THREAT, **OPTIONS).to_json(),
    ):
        text = json.dumps(content) + athena.report.render(content)
        assert not any(secret in text for secret in ("patients", data.compute_fingerprint()[:16], '"indices": ['))


def test_version_of_an_uninstalled_checkout_comes_from_its_setup_file(monkeypatch):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", raise_not_found)
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert versions.get_athena_version.__wrapped__() == setup["metadata"]["version"]
