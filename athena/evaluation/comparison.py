"""The result of `compare_models`, with its paired differences and tables."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from scipy.special import ndtri
from torch import Tensor

from athena.core.errors import build_unknown_name_error
from athena.core.intervals import ProportionEstimate
from athena.core.threat import Threat
from athena.data import Data
from athena.evaluation import tables
from athena.evaluation.latex import format_latex_table
from athena.evaluation.results import FORMAT, EvaluationResult
from athena.evaluation.robustness_curve import RobustnessCurve

_CURVE_BUDGET_FACTORS = [step / 32 for step in range(49)]


@dataclass(frozen=True)
class PairedDifference:
    """A difference of two accuracies on the same images, in [-1,1], with its 95% interval from `low` to `high`."""

    value: float
    low: float
    high: float

    @classmethod
    def from_outcomes(cls, first: Tensor, second: Tensor) -> Self:
        """Return the mean of `first` minus `second`, both [N] in [0,1], with the interval of Bonett and Price (2012).

        That is the Wald interval after one image is added in favor of each model. Without those two, it would have no
        width for models that agree on every image.
        """
        differences = first.double() - second.double()
        adjusted = torch.cat([differences, differences.new_tensor([-1, 1])])
        center = float(adjusted.mean())
        half_width = float(ndtri(0.975) * adjusted.std(correction=0)) / math.sqrt(len(adjusted))
        return cls(float(differences.mean()), max(-1.0, center - half_width), min(1.0, center + half_width))

    def __str__(self) -> str:
        return f"{100 * self.value:+.1f} ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


@dataclass(frozen=True)
class Comparison:
    """Several models' results under several threats, on the same N images.

    Attributes:
        results: The results by model name and threat, both in the order in which they were given.
        data: The images, labeled for the first model.
        curves: The robustness curves by model name and norm, where they were requested and are possible.
    """

    results: dict[str, dict[Threat, EvaluationResult]] = field(repr=False)
    data: Data
    curves: dict[str, dict[str, RobustnessCurve]] = field(default_factory=dict, repr=False)

    @property
    def threats(self) -> list[Threat]:
        """The threats, in the order in which they were given."""
        return list(next(iter(self.results.values())))

    def compute_difference(self, first: str, second: str, threat: Threat | None = None) -> PairedDifference | None:
        """Compare two models image by image.

        Args:
            first: A model's name.
            second: Another model's name.
            threat: One of `threats`. The default is the first.

        Returns:
            The robust accuracy of `first` minus that of `second`, or None if either is inconclusive.

        Raises:
            AthenaError: If a name or the threat is not in the comparison.
        """
        for name in {first, second} - self.results.keys():
            raise build_unknown_name_error("model", name, self.results)
        threat = threat or self.threats[0]
        if threat not in self.threats:
            raise build_unknown_name_error("threat", str(threat), map(str, self.threats))
        first_result = self.results[first][threat]
        second_result = self.results[second][threat]
        if first_result.inconclusive or second_result.inconclusive:
            return None
        return PairedDifference.from_outcomes(first_result.correct, second_result.correct)

    def to_json(self) -> dict[str, Any]:
        """Return everything but the tensors, in the format of docs/comparing.md."""
        reference_name = next(iter(self.results))
        differences = [
            {
                "first": reference_name,
                "second": name,
                "threat": str(threat),
                "difference": difference and asdict(difference),
            }
            for name, threat, difference in self._iterate_differences()
        ]
        norms = dict.fromkeys(threat.norm for threat in self.threats)
        curves = {norm: {name: self._describe_curve(name, norm) for name in self.results} for norm in norms}
        models = {name: [result.to_json() for result in results.values()] for name, results in self.results.items()}
        return {"format": FORMAT, "models": models, "differences": differences, "curves": curves}

    def to_latex(self, *, intervals: bool = True) -> str:
        """Return the accuracies in percent as a booktabs `tabular`, with or without their `intervals`."""
        return format_latex_table(self.results, intervals)

    def to_csv(self) -> str:
        """Return one row for each model, threat and measure, with fractions and their intervals.

        An inconclusive value is empty. A name that a spreadsheet would run as a formula starts with an apostrophe.
        """
        rows: list[tuple[str, Threat | None, str, object]] = [
            (name, column.threat, column.label, column.cells[name])
            for name in self.results
            for column in tables.collect_columns(self.results)
            if column.cells[name] != tables.NOT_MEASURED
        ]
        reference_name = next(iter(self.results))
        for name, threat, difference in self._iterate_differences():
            rows.append((reference_name, threat, f"difference from {name}", difference))
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        writer.writerow(["model", "threat", "norm", "eps", "measure", "value", "low", "high", "images"])
        for name, row_threat, measure, cell in rows:
            threat_cells = [row_threat, row_threat.norm, row_threat.eps] if row_threat else [""] * 3
            values = asdict(cell).values() if isinstance(cell, ProportionEstimate | PairedDifference) else [""] * 3
            writer.writerow([_escape_formula(name), *threat_cells, _escape_formula(measure), *values, len(self.data)])
        return buffer.getvalue()

    def __str__(self) -> str:
        sections = [tables.format_plain_table(tables.build_comparison_table(self.results))]
        if len(self.results) > 1:
            sections.append(tables.format_plain_table(build_difference_table(self.to_json())))
        return "\n\n".join([*sections, *tables.collect_notes(self.results)])

    def _describe_curve(self, name: str, norm: str) -> list[dict[str, Any]]:
        """Return the JSON points of the model `name` in `norm`: its curve if that is trusted, or else its results."""
        results = [result for threat, result in self.results[name].items() if threat.norm == norm]
        curve = self.curves.get(name, {}).get(norm)
        if curve is None or curve.inconclusive or any(result.inconclusive for result in results):
            return describe_budgets(results)
        largest = max((result.threat for result in results), key=lambda threat: threat.eps)
        return curve.to_json(dict.fromkeys(largest.scale(factor).eps for factor in _CURVE_BUDGET_FACTORS))["budgets"]

    def _iterate_differences(self) -> Iterator[tuple[str, Threat, PairedDifference | None]]:
        """Yield the first model's difference from each other model under each threat."""
        reference_name, *other_names = self.results
        for name in other_names:
            for threat in self.threats:
                yield name, threat, self.compute_difference(reference_name, name, threat)


def build_difference_table(content: dict[str, Any]) -> tables.TextTable:
    """Return the paired differences in the JSON `content` of a comparison, in percentage points."""
    rows: dict[str, list[str]] = {}
    for item in content["differences"]:
        cell = str(PairedDifference(**item["difference"])) if item["difference"] else tables.INCONCLUSIVE
        rows.setdefault(item["second"], [f"{item['first']} minus {item['second']}"]).append(cell)
    threats = [item["threat"] for item in content["differences"][: len(content["differences"]) // max(1, len(rows))]]
    return tables.TextTable(["percentage points", *threats], list(rows.values()))


def describe_budgets(results: Iterable[EvaluationResult]) -> list[dict[str, Any]]:
    """Return the JSON points of one model's `results` in one norm, in ascending order from the clean accuracy."""
    sorted_results = sorted(results, key=lambda result: result.threat.eps)
    accuracy = sorted_results[0].clean
    points: list[dict[str, Any]] = [{"eps": 0.0, "accuracy": asdict(accuracy)}]
    for result in sorted_results:
        # An attack within one budget is within every larger one, so the accuracy never rises.
        accuracy = min(accuracy, result.worst_case, key=lambda estimate: estimate.value)
        point = {"eps": result.threat.eps, "eps_text": result.threat.eps_text, "effort": result.effort}
        points.append(point | {"accuracy": None if result.inconclusive else asdict(accuracy)})
    return points


def _escape_formula(text: str) -> str:
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text
