"""Experiments with attacks on the defense itself."""

from dataclasses import asdict

from athena import attacks
from athena.attacks.attacked_model import use_attack_settings
from athena.audits.findings import Chart, Table
from athena.classifiers import as_classifier
from athena.core.geometry import GEOMETRIES
from athena.core.threat import Threat
from athena.evaluation import compare_models
from athena.evaluation.context import build_context
from athena.evaluation.experiments import measure_greedy_attack, measure_partial_knowledge
from athena.evaluation.tables import NOT_MEASURED, collect_notes
from athena.evaluation.threat_models import THREAT_MODELS
from athena.reproduction import protocols
from athena.reproduction.setting import (
    ExperimentResult,
    ExperimentSetting,
    convert_to_error,
    format_error,
    format_published,
)
from athena.zoo.manifest import UNDEFENDED

_ENSEMBLE = "ensemble"
_DISSIMILARITY_LIMITS = (0.05, 0.1, 0.2, 0.275)


def measure_threat_models(setting: ExperimentSetting) -> ExperimentResult:
    """Measure the defense of `setting` under all four threat models, beside the undefended model and the baselines."""
    threat = setting.protocol.threat
    baselines = {name: setting.defense.baselines[name] for name in setting.scale.attacked_baselines}
    comparison = compare_models(
        {_ENSEMBLE: setting.defense, UNDEFENDED: setting.undefended, **baselines},
        setting.attacked,
        threat,
        effort=setting.scale.effort,
        threat_models={_ENSEMBLE: THREAT_MODELS},
        undefended=setting.undefended,
        seed=setting.seed,
        **setting.evaluation_options,
    )
    rows = []
    for name, by_threat in comparison.results.items():
        result = by_threat[threat]
        accuracies = {"clean": result.clean} | result.by_threat_model
        cells = {key: format_error(convert_to_error(asdict(accuracy))) for key, accuracy in accuracies.items()}
        if result.inconclusive:
            cells["white-box"] = f"inconclusive, at least {1 - result.worst_case.value:.1%}"
        rows.append([name, *(cells.get(key, NOT_MEASURED) for key in ("clean", *THREAT_MODELS))])
    published_cells = [format_published(protocols.PUBLISHED_THREAT_MODEL_ERRORS.get(name)) for name in THREAT_MODELS]
    rows.insert(1, ["ensemble, published", NOT_MEASURED, *published_cells])
    note = (
        f"{len(setting.attacked):,} images, the {setting.scale.effort} effort, and the worst case for each image. The "
        "grey-box attacker has half of the members, or all without the strategy. The published row is from the paper's "
        "own dataset, budgets and attacks: its grey-box attacker has a fifth of the members, and the released "
        "white-box attack takes its gradients without the transformations."
    )
    note = " ".join([note, *collect_notes(comparison.results)])
    table = Table(f"Error by threat model at {threat}", ["model", "clean", *THREAT_MODELS], rows, note)
    return ExperimentResult({"comparison": comparison.to_json()}, [table])


def measure_member_attacks(setting: ExperimentSetting) -> ExperimentResult:
    """Measure the paper's two attacks on the members of `setting`: with some members known, and the greedy attack."""
    threat = setting.protocol.threat
    show_progress = setting.evaluation_options["progress"]
    with use_attack_settings():
        context = build_context(setting.defense, setting.attacked, threat, setting.seed)
        partial_points = measure_partial_knowledge(context, setting.scale.effort, lambda *_: None, show_progress)
        greedy_points = measure_greedy_attack(context, show_progress, _DISSIMILARITY_LIMITS)
    partial_errors = {point["members"]: convert_to_error(point["accuracy"]) for point in partial_points}
    greedy_errors = {point["cap"]: convert_to_error(point["accuracy"]) for point in greedy_points}
    published = dict(
        zip((min(partial_errors), max(partial_errors)), protocols.PUBLISHED_PARTIAL_KNOWLEDGE_ERRORS, strict=True)
    )
    tables = []
    charts = []
    for title, x_label, errors, published_errors in (
        (f"Error by members known, at {threat}", "members known", partial_errors, published),
        ("Error under the greedy attack", "dissimilarity limit", greedy_errors, protocols.PUBLISHED_GREEDY_ERRORS),
    ):
        rows = [[str(x), format_published(published_errors.get(x)), format_error(error)] for x, error in errors.items()]
        tables.append(Table(title, [x_label, "published", "measured"], rows))
        series = {
            "measured": [[x, error["value"]] for x, error in errors.items()],
            "published": list(map(list, published_errors.items())),
        }
        charts.append(Chart(x_label, "error", series))
    return ExperimentResult({"members_known": partial_points, "greedy": greedy_points}, tables, charts)


def measure_query_distances(setting: ExperimentSetting) -> ExperimentResult:
    """Measure the L2 distance that HopSkipJump needs from labels alone, with and without the defense of `setting`."""
    unlimited_threat = Threat("l2", GEOMETRIES["l2"].compute_diameter(setting.attacked.shape))
    query_count = setting.scale.query_count
    medians = {}
    rows = []
    for name, model in ((_ENSEMBLE, setting.defense), (UNDEFENDED, setting.undefended)):
        data = setting.attacked[as_classifier(model).predict(setting.attacked.images) == setting.attacked.labels]
        result = attacks.hopskipjump(
            model, data.images, data.labels, unlimited_threat, queries=query_count, seed=setting.seed
        )
        distances = result.distance[result.success]
        medians[name] = float(distances.median()) if len(distances) else None
        measured = f"{medians[name]:.2f}" if len(distances) else NOT_MEASURED
        rows.append(
            [name, str(protocols.PUBLISHED_QUERY_DISTANCES[name]), measured, f"{len(distances)} of {len(data)}"]
        )
    header = ["model", "published, 5,000 queries", f"measured, {query_count:,} queries", "successes"]
    table = Table(
        "L2 distance under HopSkipJump", header, rows, "The median over the successes on correctly classified images."
    )
    return ExperimentResult({"median_distances": medians}, [table])
