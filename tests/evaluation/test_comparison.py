import csv
import io
import json
import shutil
import subprocess
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import athena
from athena import AthenaError, Data, Threat, compare_models
from athena.classifiers import SingleModelClassifier
from athena.data.provenance import DataProvenance
from athena.evaluation import comparing
from athena.evaluation.comparison import Comparison, PairedDifference
from tests.support import FunctionModule, build_linear_classifier, build_linear_problem, compute_boundary_distance

OPTIONS = {"effort": "quick", "progress": False}
THREAT = Threat("linf", "3/255")
NAMES = ["our_model & co", "[top] 5% #1 <b>{x}~^\\$", "=baseline"]


def build_nearby_model(seed):
    model = build_linear_classifier()
    with torch.no_grad():
        for parameter, noise in zip(model.parameters(), build_linear_classifier(seed=seed).parameters(), strict=True):
            parameter += 0.4 * noise
    return model


def add_hidden_weakness(network, triggers):
    """Return `network`, but wrong on exactly the images `triggers`, which no attack on it can find."""

    def negate_on_trigger(layers, batch):
        is_trigger = torch.cdist(batch.flatten(1), triggers.flatten(1), p=torch.inf).amin(1) == 0
        return layers(batch) * torch.where(is_trigger, -1, 1)[:, None]

    return FunctionModule(negate_on_trigger, network)


@pytest.fixture(scope="module")
def models():
    return dict(zip(NAMES, [build_linear_classifier(), build_nearby_model(1), build_nearby_model(2)], strict=True))


@pytest.fixture(scope="module")
def data():
    return Data(*build_linear_problem()[1:])


@pytest.fixture(scope="module")
def comparison(models, data):
    threats = [THREAT, Threat("l2", 0.1), Threat("linf", "1/255")]
    return compare_models(models, data, threats, attacks={"my_fgsm": athena.attacks.fgsm}, **OPTIONS)


def test_results_and_differences_equal_the_exact_values_of_linear_models(comparison, models, data):
    for threat in comparison.threats:
        is_robust = {
            name: (compute_boundary_distance(model, data.images, data.labels, threat.norm) > threat.eps)
            & (model(data.images).argmax(1) == data.labels)
            for name, model in models.items()
        }
        for name in NAMES:
            assert comparison.results[name][threat].correct.tolist() == is_robust[name].tolist()
        expected = float(is_robust[NAMES[1]].float().mean() - is_robust[NAMES[2]].float().mean())
        assert comparison.compute_difference(*NAMES[1:], threat).value == pytest.approx(expected, abs=1e-6)


def test_curves_equal_the_exact_accuracy_and_a_randomized_model_keeps_its_points(data):
    noisy_model = FunctionModule(
        lambda layers, batch: layers(batch + 0.001 * torch.randn_like(batch)), build_linear_classifier()
    )
    comparison = compare_models(
        {"linear": build_linear_classifier(), "noisy": noisy_model}, data, THREAT, curves=True, **OPTIONS
    )
    curves = comparison.to_json()["curves"]["linf"]
    distances = compute_boundary_distance(build_linear_classifier(), data.images, data.labels, "linf")
    assert [point["eps"] for point in curves["noisy"]] == [0, THREAT.eps]
    assert curves["linear"][-1]["eps"] == pytest.approx(1.5 * THREAT.eps)
    for point in curves["linear"]:
        assert point["accuracy"]["value"] == pytest.approx(float((distances > point["eps"]).float().mean()), abs=0.03)
    assert "Comparison of linear, noisy" in athena.report.render(comparison.to_json())


def test_paired_interval_follows_the_formula_and_covers_the_true_difference():
    first = torch.tensor([1.0] * 12 + [0.0] * 3 + [1.0] * 85)
    second = torch.tensor([0.0] * 12 + [1.0] * 3 + [1.0] * 85)
    half_width = 1.959964 * ((17 / 102 - (9 / 102) ** 2) / 102) ** 0.5
    difference = PairedDifference.from_outcomes(first, second)
    assert (difference.value, difference.low, difference.high) == pytest.approx(
        (0.09, 9 / 102 - half_width, 9 / 102 + half_width)
    )
    uniform = torch.rand(1000, 50, generator=torch.Generator().manual_seed(0))
    intervals = [PairedDifference.from_outcomes(row < 0.6, (row > 0.08) & (row < 0.62)) for row in uniform]
    assert sum(interval.low <= 0.06 <= interval.high for interval in intervals) >= 940


@pytest.mark.parametrize("keep_images", [True, False])
@pytest.mark.parametrize("order", [("weak", "source", "other"), ("other", "source", "weak")])
def test_each_model_meets_the_images_of_the_others(data, order, keep_images):
    source = build_nearby_model(1)
    triggers = athena.evaluate(source, data, THREAT, **OPTIONS).adversarial
    triggers = triggers[(triggers != data.images).flatten(1).any(1)]
    models = {
        "weak": add_hidden_weakness(build_linear_classifier(), triggers),
        "source": source,
        "other": build_nearby_model(2),
    }
    alone = athena.evaluate(models["weak"], data, THREAT, **OPTIONS).worst_case.value
    comparison = compare_models(
        {name: models[name] for name in order}, data, THREAT, keep_images=keep_images, **OPTIONS
    )
    assert comparison.results["weak"][THREAT].worst_case.value < alone - 0.3
    image_counts = [len(comparison.results[name][THREAT].adversarial) for name in order]
    assert image_counts == ([40] * 3 if keep_images else [40, 0, 0])


def test_comparison_without_images_stores_few_copies_and_resumes(data, tmp_path, monkeypatch):
    models = {f"model {seed}": build_nearby_model(seed) for seed in range(6)}
    options = OPTIONS | {"keep_images": False, "state_directory": tmp_path}
    expected = compare_models(models, data, THREAT, **options)
    stored = [load_file(path) for path in tmp_path.glob("*.step")]
    assert sum(len(tensor) for tensors in stored for tensor in tensors.values() if tensor.ndim == 4) < 2 * len(data)
    evaluated_models = []

    def record_call(model, *arguments, **keywords):
        evaluated_models.append(model)
        return athena.evaluate(model, *arguments, **keywords)

    monkeypatch.setattr(comparing, "evaluate", record_call)
    assert compare_models(models, data, THREAT, **options).to_csv() == expected.to_csv()
    assert evaluated_models == [models["model 0"]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_special_characters_in_names(comparison, tmp_path):
    tables = comparison.to_latex() + "\n" + comparison.to_latex(intervals=False)
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "table.tex").write_text(document)
    run = subprocess.run(
        ["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, input="", capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert r"our\_model \& co & 100.0 " in tables
    assert r"$\ell_\infty$ 3/255" in tables


def test_csv_json_text_and_report_keep_names_and_budgets_as_text(comparison):
    rows = list(csv.DictReader(io.StringIO(comparison.to_csv())))
    assert {row["model"] for row in rows} == {*NAMES[:2], "'=baseline"}
    row = next(row for row in rows if (row["threat"], row["measure"]) == ("L-inf 3/255", "my_fgsm"))
    assert float(row["value"]) == comparison.results[NAMES[0]][THREAT].external["my_fgsm"].value
    content = json.loads(json.dumps(comparison.to_json()))
    assert [point.get("eps_text") for point in content["curves"]["linf"][NAMES[2]]] == [None, "1/255", "3/255"]
    assert "L-inf 3/255, my_fgsm" in str(comparison)
    assert f"{NAMES[0]} minus =baseline" in str(comparison)
    page = athena.report.render(content)
    assert "our_model &amp; co" in page
    assert "<b>" not in page


def test_inconclusive_result_has_no_value_in_any_table(comparison):
    results = {name: {THREAT: replace(comparison.results[name][THREAT], external={})} for name in NAMES[:2]}
    results[NAMES[1]][THREAT] = replace(results[NAMES[1]][THREAT], inconclusive="The cause.")
    doubtful = Comparison(results, comparison.data)
    assert doubtful.compute_difference(*NAMES[:2]) is None
    assert r"& inconclusive \\" in doubtful.to_latex()
    assert "The cause." in str(doubtful)
    assert [bool(row["value"]) for row in csv.DictReader(io.StringIO(doubtful.to_csv()))] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(("class_count", "label"), [(2, "AutoAttack (without DLR)"), (4, "AutoAttack")])
def test_autoattack_gets_a_labeled_column_where_it_applies(class_count, label):
    model, images, labels = build_linear_problem(class_count, image_count=6)
    threats = [Threat("linf", 0.2), Threat("l0", 9)]
    comparison = compare_models({"linear": model}, (images, labels), threats, autoattack=True, **OPTIONS)
    results = comparison.results["linear"]
    assert {name: estimate.value for name, estimate in results[threats[0]].external.items()} == {label: 0}
    assert "AutoAttack was not run at L0 9" in str(comparison)
    assert "Croce and Hein" in athena.report.render(comparison.to_json())


def test_class_orders_are_matched_by_name_or_refused(data):
    network = build_linear_classifier()
    flipped = FunctionModule(lambda layers, batch: layers(batch).flip(1), network)
    models = {
        "a": SingleModelClassifier(network, classes=["cat", "dog"]),
        "b": SingleModelClassifier(flipped, classes=["dog", "cat"]),
    }
    named_data = Data(data.images, data.labels, ["cat", "dog"])
    results = compare_models(models, named_data, THREAT, max_images=20, **OPTIONS).results
    assert results["b"][THREAT].clean_accuracy == 1
    assert results["a"][THREAT].correct.tolist() == results["b"][THREAT].correct.tolist()
    with pytest.raises(AthenaError, match="only numbers are ambiguous"):
        compare_models(models, data, THREAT)
    with pytest.raises(AthenaError, match="same order of classes"):
        compare_models(models, named_data, THREAT, target=0)


def test_images_that_any_model_was_fitted_on_are_left_out_for_all(mlp, digits):
    fitted_model = deepcopy(mlp)
    fitted_model.provenance = DataProvenance.from_split(digits[:300], torch.arange(0))
    comparison = compare_models({"new": mlp, "fitted": fitted_model}, "digits", THREAT, max_images=5, **OPTIONS)
    record = comparison.results["new"][THREAT].record
    assert min(record["data"]["indices"]) >= 300
    assert record["data"]["source"] == "digits (test)"
    assert torch.equal(digits.pixels[record["data"]["indices"]], comparison.data.pixels)


def test_invalid_arguments_name_their_cause(data):
    models = {"a": SingleModelClassifier(build_linear_classifier(), shape=(1, 6, 6))}
    larger = SingleModelClassifier(build_linear_classifier(shape=(1, 8, 8)), shape=(1, 8, 8))
    bound_attack = type("Attack", (), {"generate": None})()
    for arguments, options, message in (
        ((models | {"b": larger}, data, THREAT), {}, r"a \(1, 6, 6\), b \(1, 8, 8\)"),
        (([build_linear_classifier()], data, THREAT), {}, "models must be a dict"),
        ((models, data, []), {}, "threats must be"),
        ((models, data.images, THREAT), {}, "needs labeled images"),
        ((models, data, THREAT), {"attacks": [bound_attack]}, "bound to one model"),
        ((models, data, THREAT), {"autoattack": True, "target": 0}, "no target"),
    ):
        with pytest.raises(AthenaError, match=message):
            compare_models(*arguments, **options)
