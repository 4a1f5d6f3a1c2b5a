"""One HTML page that needs no network."""

import base64
import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from athena.core.errors import AthenaError
from athena.core.files import write_atomically
from athena.core.intervals import ProportionEstimate
from athena.core.outputs import open_output_directory
from athena.evaluation import tables
from athena.evaluation.comparison import build_difference_table
from athena.evaluation.results import FORMAT, EvaluationResult, read_threat
from athena.report import charts, methods

REPORT_FILE = "report.html"
_STUDY_PARTS = (
    "baselines",
    "certified",
    "budgets",
    "greedy",
    "members_known",
    "other_attacks",
    "examples",
    "png_accuracy",
)


def render(content: Mapping[str, Any]) -> str:
    """Return the HTML report of a result.

    Args:
        content: The `to_json()` of an evaluation, study, curve, comparison or audit, from this or an earlier release.

    Raises:
        AthenaError: If `content` is not such JSON.
    """
    if content.get("format") != FORMAT:
        raise AthenaError(f"A report needs JSON of format {FORMAT}, got the format {content.get('format')}.")
    kind = _get_kind(content)
    variables = {"content": content}
    if kind == "evaluation":
        variables |= _read_study(content)
    elif kind == "comparison":
        variables |= _read_comparison(content)
    elif kind == "reproduction":
        variables |= _read_comparison(content["experiments"]["threat models"]["figures"]["comparison"])
    return _create_environment().get_template(f"{kind}.html").render(variables)


def save(content: Mapping[str, Any], directory: str | PathLike[str]) -> Path:
    """Write a result's report.html, and its JSON as evaluation.json, curve.json, comparison.json or audit.json.

    Args:
        content: As for `render`.
        directory: The output directory. If it has files of those names, the new ones go into run-2, run-3 and so on.

    Returns:
        The path of the report.

    Raises:
        AthenaError: If the directory can't be written.
    """
    with open_output_directory(directory) as output:
        write_report(content, output.staging)
    return output.path / REPORT_FILE


def write_report(content: Mapping[str, Any], directory: Path) -> None:
    """Write the files of `save` for `content` into `directory`, in place of any that have their names."""
    write_atomically(directory / f"{_get_kind(content)}.json", json.dumps(content, indent=1).encode())
    write_atomically(directory / REPORT_FILE, render(content).encode())


def _get_kind(content: Mapping[str, Any]) -> str:
    """Return the name of the template and of the JSON file for `content`."""
    kind_by_key = {"kind": "audit", "distances": "curve", "models": "comparison", "experiments": "reproduction"}
    return next((kind for key, kind in kind_by_key.items() if key in content), "evaluation")


def _read_study(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the template's variables for the JSON `content` of a study, or of a single evaluation."""
    study: Mapping[str, Any] = (
        content if "verdicts" in content else {"headline": "model", "verdicts": {"model": content}}
    )
    results = {name: _read_result(item) for name, item in study["verdicts"].items()}
    parts = {name: study.get(name) for name in _STUDY_PARTS}
    return parts | {"headline": study["headline"], "result": results[study["headline"]], "results": results}


def _read_comparison(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the template's variables for the JSON `content` of a comparison."""
    results = {name: list(map(_read_result, items)) for name, items in content["models"].items()}
    return {
        "results": {name: {result.threat: result for result in items} for name, items in results.items()},
        "all_results": [result for items in results.values() for result in items],
        "model_by_name": {name: items[0]["record"]["model"] for name, items in content["models"].items()},
    }


def _read_result(content: dict[str, Any]) -> EvaluationResult:
    """Return the result for the JSON `content`, with placeholders for the tensors, which a report does not use."""
    return EvaluationResult.from_json(content, torch.empty(0), torch.zeros(content["images"]))


def _create_environment() -> Environment:
    environment = Environment(loader=PackageLoader("athena.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.globals |= {"charts": charts, "methods": methods, "tables": tables}
    environment.globals |= {"read_threat": read_threat, "build_difference_table": build_difference_table}
    environment.filters |= {
        "estimate": lambda fields: ProportionEstimate(**fields),
        "percent": "{:.1%}".format,
        "thousands": "{:,}".format,
        "base64": lambda png: png if isinstance(png, str) else base64.b64encode(png).decode(),
    }
    return environment
