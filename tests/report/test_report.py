import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from safetensors.torch import load_file

import athena
from athena import AthenaError, Threat
from athena.core.intervals import ProportionEstimate
from athena.evaluation.plans import EFFORTS
from athena.report import render, save_plot
from athena.report.methods import describe_evaluations
from tests.support import build_linear_problem

OPTIONS = {"effort": "quick", "progress": False}


@pytest.fixture(scope="module")
def state_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def study_json(zoo, digits, state_directory):
    defense = zoo.ensemble()
    defense.classes = [f"<script>{name}" for name in defense.classes]
    data = athena.Data(digits.images[:10], digits.labels[:10])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], query_count=40, step_count=4))
        study = athena.study(
            defense, data, Threat("linf", 0.15), strategies=["random"], state_directory=state_directory, **OPTIONS
        )
    return json.loads(json.dumps(study.to_json()))


def evaluate_linear_model(threat, **options):
    model, images, labels = build_linear_problem(class_count=3, image_count=12)
    return athena.evaluate(model, (images, labels), threat, **OPTIONS, **options)


def test_full_study_has_every_part(study_json):
    assert list(study_json["verdicts"]) == ["undefended", "majority", "random"]
    for part in ("budgets", "greedy"):
        accuracies = [point["accuracy"]["value"] for point in study_json[part]]
        assert accuracies == sorted(accuracies, reverse=True)
        assert accuracies[-1] < 0.2 < accuracies[0]
    assert [point["members"] for point in study_json["members_known"]] == [1, 2, 3]
    assert len(study_json["other_attacks"]) == 7
    assert len(study_json["examples"][0]["members"]) == 3


def test_full_study_stores_few_copies_of_the_images(study_json, state_directory):
    tensors = [tensor for path in state_directory.iterdir() for tensor in load_file(path).values()]
    assert 1 <= sum(len(tensor) for tensor in tensors if tensor.ndim == 4) / 10 <= 5


def test_report_starts_with_robust_accuracy_needs_no_network_and_escapes_names(study_json):
    page = render(study_json)
    assert f"<h1>{study_json['verdicts']['majority']['robust_accuracy']:.1%} robust accuracy" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert all(source.startswith("data:image/png") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert len(re.findall(r'class="(?:passed|escalated|failed)"', page)) == 7


def test_inconclusive_result_claims_no_robust_accuracy(study_json):
    page = render(study_json["verdicts"]["majority"] | {"inconclusive": "The cause.", "robust_accuracy": None})
    assert "<h1>Inconclusive" in page
    assert "The cause." in page
    assert "% robust accuracy" not in page


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_json_of_earlier_releases_renders(version):
    content = json.loads((Path(__file__).parent / "saved" / f"study-{version}.json").read_text())
    result = content["verdicts"]["majority"]
    for page in (render(content), render(result)):
        assert f"<h1>{result['robust_accuracy']:.1%} robust accuracy at L-inf 8/255" in page
        assert "Run record" not in page
    assert "L-inf 16/255" in render(content)


def test_report_shows_certificate_goal_external_attacks_and_the_budget_as_typed():
    result = evaluate_linear_model(Threat("linf", "1/100"), target=0, attacks={"<mine>": athena.attacks.fgsm})
    page = render(replace(result, certified=ProportionEstimate(0.25, 0.1, 0.5), is_masked=True).to_json())
    assert "at L-inf 1/100, targeted, within a mask</h1>" in page
    assert "lower bound: 25.0% (10.0-50.0)" in page
    assert f"<td>&lt;mine&gt;</td><td>{result.external['<mine>']}</td>" in page


@pytest.mark.parametrize(("norm", "expected_text"), [("l0", "any 1 pixels"), ("patch", "square of 1x1 pixels")])
def test_report_explains_discrete_threats(norm, expected_text):
    page = render(evaluate_linear_model(Threat(norm, 1)).to_json())
    assert expected_text in page
    assert "Andriushchenko" not in page


def test_methods_cite_only_the_methods_that_ran(study_json):
    result = evaluate_linear_model(Threat("linf", 0.01), attacks={"DeepFool": athena.attacks.fgsm})
    methods = describe_evaluations([result])
    assert [(paper.authors, paper.year) for paper in methods.papers] == [
        ("Madry et al.", 2018),
        ("Pintor et al.", 2022),
    ]
    assert "at L-inf 0.01 on 12 images" in methods.paragraph
    assert "the supplied attack DeepFool" in methods.paragraph
    page = render(study_json)
    assert all(author in page for author in ("Meng", "Goodfellow", "Andriushchenko", "Papernot", "Chen"))
    assert "Croce" not in page


def test_plot_has_a_panel_for_each_norm_and_literal_names(tmp_path):
    names = ["_first", r"$\alpha$ & <b>"]
    points = [{"eps": eps, "accuracy": {"value": 0.5, "low": 0.4, "high": 0.6}} for eps in (0, 8 / 255)]
    inconclusive_points = [points[0], {"eps": 1, "accuracy": None}]
    content = {"curves": {"linf": dict.fromkeys(names, points), "l0": dict.fromkeys(names, inconclusive_points)}}
    save_plot(content, tmp_path / "curves.svg")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "curves.svg").getroot().itertext()}
    assert texts >= {*names, "8/255", "L-inf budget", "L0 budget (pixels)"}
    with pytest.raises(AthenaError, match="already exists"):
        save_plot(content, tmp_path / "curves.svg")
    with pytest.raises(AthenaError, match=r"\.pdf, \.svg or \.png"):
        save_plot(content, tmp_path / "curves.eps")
