"""The extraction audit: the fidelity of an extracted model by query budget and output defense."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from sklearn import base, linear_model, multiclass, neural_network, svm, tree
from torch import Tensor

from athena.audits.datasets import load_query_images
from athena.audits.findings import Audit, Chart, Table, format_percent
from athena.audits.model_extraction.equation_solving import extract_linear, extract_mlp
from athena.audits.model_extraction.label_only import extract_by_retraining
from athena.audits.model_extraction.oracle import (
    ExtractedModel,
    Feature,
    Oracle,
    as_features,
    as_rows,
    sample_uniform_rows,
)
from athena.audits.model_extraction.path_finding import extract_tree
from athena.audits.model_extraction.substitute import train_substitute
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.inputs import to_float
from athena.core.progress import track_progress
from athena.core.queries import QueryRefusedError
from athena.output_defenses import Guarded, Monitor, OutputPostprocessor, QueryAdmission, as_probability_function

DEFAULT_DEFENSES = (
    OutputPostprocessor(),
    OutputPostprocessor(decimals=2),
    OutputPostprocessor(noise=1.0),
    OutputPostprocessor(top_k=1),
    OutputPostprocessor(labels_only=True),
)
_UNIFORM_ROW_COUNT = 10_000
_UNIFORM_IMAGE_COUNT = 500
_MAX_TEST_IMAGE_COUNT = 2000
_MIN_MONITOR_INPUT_COUNT = 200


@dataclass(frozen=True)
class _ExtractionAttack:
    """An attack: the name of its `method`, and `extract(victim, queries=budget)`."""

    method: str
    extract: Callable[..., ExtractedModel]


def extraction(
    model: Any,
    data: object,
    *,
    queries: Sequence[int] = (300, 1000, 3000),
    defenses: Sequence[OutputPostprocessor] = DEFAULT_DEFENSES,
    network: Any = "small-cnn",
    seed: int = 0,
    progress: bool = True,
) -> Audit:
    """Measure how well substitutes trained on an image classifier's responses agree with it.

    Args:
        model: Any image classifier.
        data: Images of the model's distribution, labeled or not. Of files, its training images are left out. The
            attacker has two thirds of them, and agreement is measured on the others, at most 2,000.
        queries: The query budgets to try.
        defenses: The output defenses to try.
        network: The substitutes' architecture: the name of a built-in neural network, or a factory.
        seed: The seed of the split and the attacks.
        progress: Whether to show progress.

    Returns:
        An audit with the figures "method", "runs" and "monitor".

    Raises:
        AthenaError: If `data` has fewer than 30 images, or `queries` or `defenses` is empty.
    """
    images = load_query_images(model, data)
    if len(images) < 30:
        raise AthenaError(f"data must have at least 30 images, and preferably thousands, got {len(images)}.")
    with seeds.seeded(seed, "extraction"):
        order = torch.randperm(len(images))
        uniform_images = torch.rand(_UNIFORM_IMAGE_COUNT, *images.shape)
    pool_size = max(2 * len(images) // 3, len(images) - _MAX_TEST_IMAGE_COUNT)
    pool = images.pixels[order[:pool_size]]

    def extract(victim: Guarded, queries: int) -> ExtractedModel:
        oracle = Oracle(victim)
        compute_probabilities = as_probability_function(train_substitute(oracle, pool, queries, network))
        return oracle.build_extracted_model(lambda batch: compute_probabilities(batch).log())

    attack = _ExtractionAttack("substitute training", extract)
    inputs = {"test": to_float(images.pixels[order[pool_size:]]), "uniform": uniform_images}
    return _run_audit(model, attack, queries, defenses, inputs, seed, progress)


def tabular_extraction(
    model: Any,
    rows: object,
    *,
    features: Sequence[Feature] | None = None,
    queries: Sequence[int] | None = None,
    defenses: Sequence[OutputPostprocessor] = DEFAULT_DEFENSES,
    seed: int = 0,
    progress: bool = True,
) -> Audit:
    """Measure how well a classifier of feature rows can be extracted, by the attack that suits its type.

    The attacker knows the model's type and the features' domains.

    Args:
        model: A fitted scikit-learn classifier, or a function from rows to probabilities.
        rows: Typical inputs [N,d], on which agreement is measured.
        features: The domain of each feature. The default is its range in `rows`.
        queries: The query budgets to try. The default is 1, 5, 25 and 100 times d+1.
        defenses: The output defenses to try.
        seed: The seed of the attacks.
        progress: Whether to show progress.

    Returns:
        An audit with the figures "method", "runs" and "monitor".

    Raises:
        AthenaError: If `features` doesn't match `rows`, or `defenses` is empty.
    """
    test_rows = as_rows(rows)
    if features is None:
        features = list(zip(test_rows.amin(0).tolist(), test_rows.amax(0).tolist(), strict=True))
    domains = as_features(features)
    if len(domains) != test_rows.shape[1]:
        raise AthenaError(f"features has {len(domains)} entries, but rows has {test_rows.shape[1]} columns.")
    is_integer = test_rows.equal(test_rows.round())
    precision = 1 if is_integer else min(max(domain) - min(domain) or 1 for domain in domains) / 4096
    with seeds.seeded(seed, "extraction"):
        uniform_rows = sample_uniform_rows(domains, _UNIFORM_ROW_COUNT)
    budgets = queries or [max(20, factor * (len(domains) + 1)) for factor in (1, 5, 25, 100)]
    inputs = {"test": test_rows, "uniform": uniform_rows.round() if is_integer else uniform_rows}
    return _run_audit(model, _choose_attack(model, domains, precision, seed), budgets, defenses, inputs, seed, progress)


def _choose_attack(model: Any, features: list[Feature], precision: float, seed: int) -> _ExtractionAttack:
    """Return the attack for the type of `model`, which is adaptive retraining of an SVM if the type is unknown."""
    arguments: dict[str, Any] = {"n_features": features, "seed": seed}
    if isinstance(model, linear_model.LogisticRegression):
        return _ExtractionAttack("equation solving", partial(extract_linear, **arguments))
    if isinstance(model, multiclass.OneVsRestClassifier):
        return _ExtractionAttack("equation solving", partial(extract_linear, kind="one-vs-rest", **arguments))
    if isinstance(model, neural_network.MLPClassifier) and model.n_layers_ == 3:
        arguments |= {"hidden": model.coefs_[0].shape[1], "activation": model.activation}
        return _ExtractionAttack("equation solving", partial(extract_mlp, **arguments))
    if isinstance(model, tree.DecisionTreeClassifier):

        def extract(victim: Guarded, queries: int) -> ExtractedModel:
            return extract_tree(victim, features, precision=precision, leaves=max(1, queries // (2 * len(features))))

        return _ExtractionAttack("path-finding", extract)
    if isinstance(model, svm.SVC):
        estimator = base.clone(model).set_params(C=1e4, gamma=model._gamma)
    else:
        estimator = svm.SVC(C=1e3)
    return _ExtractionAttack("adaptive retraining", partial(extract_by_retraining, estimator=estimator, **arguments))


def _run_audit(
    model: Any,
    attack: _ExtractionAttack,
    budgets: Sequence[int],
    defenses: Sequence[OutputPostprocessor],
    inputs: dict[str, Tensor],
    seed: int,
    progress: bool,
) -> Audit:
    """Run `attack` for each defense and budget, and measure agreement on the "test" and "uniform" `inputs`."""
    if not budgets or not defenses:
        raise AthenaError("queries and defenses must each have at least one entry.")
    victim_labels = {name: as_probability_function(model)(batch).argmax(1) for name, batch in inputs.items()}
    runs: list[dict[str, Any]] = []
    with track_progress("Extracting", len(defenses) * len(budgets), show=progress) as update_progress:
        for defense in defenses:
            for budget in sorted(budgets):
                with seeds.seeded(seed, "attack", budget), torch.no_grad():
                    extracted_model = attack.extract(Guarded(model, **asdict(defense)), queries=budget)
                    agreement = {
                        name: float((extracted_model.compute_logits(inputs[name]).argmax(1) == labels).double().mean())
                        for name, labels in victim_labels.items()
                    }
                runs.append({"outputs": str(defense), "queries": extracted_model.queries, **agreement})
                update_progress(1, f"{defense}, {budget} queries")
    detection_delays = _measure_detection_delays(model, attack, max(budgets), inputs["test"], seed)
    headline_run = runs[len(budgets) - 1]
    headline = (
        f"With {headline_run['outputs']}, a model extracted from {headline_run['queries']:,} queries "
        f"agrees on {format_percent(headline_run['test'])} of the test inputs."
    )
    majority_fraction = float(victim_labels["test"].bincount().max() / len(inputs["test"]))
    tables = _build_tables(attack.method, runs, majority_fraction, detection_delays)
    figures = {"method": attack.method, "runs": runs, "monitor": detection_delays}
    return Audit("extraction", headline, figures, tables, [_build_chart(runs, name) for name in inputs])


def _build_tables(
    method: str, runs: list[dict[str, Any]], majority_fraction: float, detection_delays: dict[str, int | None]
) -> list[Table]:
    rows = [
        [run["outputs"], f"{run['queries']:,}", format_percent(run["test"]), format_percent(run["uniform"])]
        for run in runs
    ]
    note = (
        f"Always predicting the most frequent class agrees on {format_percent(majority_fraction)}. A query budget "
        "limits each client to the row of that size, but not an attacker with many accounts."
    )
    header = ["responses", "queries", "test", "uniform"]
    tables = [Table(f"Agreement of a model extracted by {method}", header, rows, note)]
    if detection_delays:
        rows = [
            [client, "never" if detection_delays[key] is None else f"after {detection_delays[key]:,} queries"]
            for client, key in (("attacker", "thief"), ("benign", "honest"))
        ]
        tables.append(Table("Detection by the monitor", ["client", "flagged"], rows))
    return tables


def _build_chart(runs: list[dict[str, Any]], input_name: str) -> Chart:
    series: dict[str, list[list[float]]] = {}
    for run in runs:
        series.setdefault(run["outputs"], []).append([run["queries"], run[input_name]])
    return Chart("queries", f"agreement on {input_name} inputs", series, "x")


def _measure_detection_delays(
    model: Any, attack: _ExtractionAttack, budget: int, test_inputs: Tensor, seed: int
) -> dict[str, int | None]:
    """Return how many queries a monitor admits before it flags the attacker and a benign client, or None for all.

    Half of `test_inputs` calibrate the monitor, and the benign client sends the others.
    """
    if len(test_inputs) < _MIN_MONITOR_INPUT_COUNT:
        return {}
    compute_probabilities = as_probability_function(model)

    def measure_delay(run_client: Callable[[Guarded], object]) -> int | None:
        admission = QueryAdmission(monitor=Monitor(test_inputs[::2]))
        admitted_count = 0

        def answer_queries(inputs: Any) -> Tensor:
            nonlocal admitted_count
            for batch in torch.as_tensor(inputs).split(16):
                admission.admit_queries(batch)
                admitted_count += len(batch)
            return compute_probabilities(torch.as_tensor(inputs))

        try:
            run_client(Guarded(answer_queries))
        except QueryRefusedError:
            return admitted_count
        return None

    with seeds.seeded(seed, "monitor"):
        return {
            "thief": measure_delay(partial(attack.extract, queries=budget)),
            "honest": measure_delay(lambda victim: victim(test_inputs[1::2])),
        }
