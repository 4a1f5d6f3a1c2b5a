"""The tables of results that both the terminal and the HTML report show."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from athena.core.intervals import ProportionEstimate
from athena.core.threat import Threat
from athena.evaluation.results import EvaluationResult, read_threat

INCONCLUSIVE = "inconclusive"
NOT_MEASURED = "-"

ComparedResults = Mapping[str, Mapping[Threat, EvaluationResult]]


class TextTable(NamedTuple):
    """The column names in `header`, and `rows` of formatted cells."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Column(NamedTuple):
    """The measure `label` under `threat`, or without an attack if that is None. `cells` are by model name."""

    threat: Threat | None
    label: str
    cells: Mapping[str, ProportionEstimate | str]


def format_robust_accuracy(result: EvaluationResult) -> str:
    """Return the white-box accuracy of `result` with its interval, or "inconclusive"."""
    return INCONCLUSIVE if result.inconclusive else str(result.worst_case)


def build_model_table(results: Mapping[str, EvaluationResult]) -> TextTable:
    """Return a row for each of `results` by model name, with a column for each threat model that any was run under."""
    threat_models = _list_distinct(name for result in results.values() for name in result.by_threat_model)
    threat_models = [name for name in threat_models if name != "white-box"]
    has_certificate = any(result.certified for result in results.values())
    rows = []
    for name, result in results.items():
        white_box = format_robust_accuracy(result)
        # An attacker who has the undefended model has white-box access to it.
        accuracies: Mapping[str, object] = (
            {"zero-knowledge": white_box} if name == "undefended" else result.by_threat_model
        )
        cells = [name, result.clean, *(accuracies.get(key, NOT_MEASURED) for key in threat_models), white_box]
        rows.append(list(map(str, cells + [result.certified or NOT_MEASURED] * has_certificate)))
    return TextTable(["model", "clean", *threat_models, "white-box", *["certified"] * has_certificate], rows)


def build_budget_table(norm: str, points: Iterable[Mapping[str, Any]]) -> TextTable:
    """Return a row for each of the JSON `points` of a study or curve in `norm`, with its effort where it has one."""
    points = list(points)
    has_effort = any("effort" in point for point in points)
    rows = [
        [
            str(read_threat(norm, point)),
            str(ProportionEstimate(**point["accuracy"])) if point["accuracy"] else INCONCLUSIVE,
            *[point.get("effort", NOT_MEASURED)] * has_effort,
        ]
        for point in points
    ]
    return TextTable(["threat", "robust accuracy", *["effort"] * has_effort], rows)


def build_curve_table(curve: Mapping[str, Any]) -> TextTable:
    """Return the accuracy of the JSON `curve` at the budgets that the user requested, or else at about ten."""
    grid_points = curve["budgets"][:: max(1, len(curve["budgets"]) // 10)]
    return build_budget_table(curve["norm"], curve.get("requested_budgets", grid_points))


def collect_columns(results: ComparedResults) -> list[Column]:
    """Return the clean accuracy of `results`, and under each threat the robust, external and certified accuracies."""
    threats = list(next(iter(results.values())))
    columns = [Column(None, "clean", {name: by_threat[threats[0]].clean for name, by_threat in results.items()})]
    for threat in threats:
        by_name = {name: by_threat[threat] for name, by_threat in results.items()}
        robust_cells: dict[str, ProportionEstimate | str] = {
            name: INCONCLUSIVE if result.inconclusive else result.worst_case for name, result in by_name.items()
        }
        columns.append(Column(threat, "robust", robust_cells))
        for label in _list_distinct(label for result in by_name.values() for label in result.external):
            columns.append(
                Column(
                    threat, label, {name: result.external.get(label, NOT_MEASURED) for name, result in by_name.items()}
                )
            )
        if any(result.certified for result in by_name.values()):
            columns.append(
                Column(
                    threat, "certified", {name: result.certified or NOT_MEASURED for name, result in by_name.items()}
                )
            )
    return columns


def build_comparison_table(results: ComparedResults) -> TextTable:
    """Return a row for each model of `results`, with the columns of `collect_columns`."""
    columns = collect_columns(results)
    header = [f"{column.threat}, {column.label}" if column.threat else column.label for column in columns]
    return TextTable(["model", *header], [[name, *(str(column.cells[name]) for column in columns)] for name in results])


def collect_notes(results: ComparedResults) -> list[str]:
    """Return the notes and the causes of inconclusive `results`, each once, with its models unless it holds for all."""
    names_by_note: dict[str, list[str]] = {}
    for name, by_threat in results.items():
        notes = [
            f"Inconclusive at {threat}. {result.inconclusive}"
            for threat, result in by_threat.items()
            if result.inconclusive
        ]
        for note in _list_distinct(notes + [note for result in by_threat.values() for note in result.notes]):
            names_by_note.setdefault(note, []).append(name)
    return [
        note if len(names) == len(results) else f"{', '.join(names)}: {note}" for note, names in names_by_note.items()
    ]


def format_plain_table(table: TextTable) -> str:
    """Return `table` as aligned lines of text."""
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _list_distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
