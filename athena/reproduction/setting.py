"""What every experiment gets, and what it returns."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from athena.audits.findings import Chart, Table
from athena.core.intervals import ProportionEstimate
from athena.data import Data
from athena.ensemble import Ensemble
from athena.evaluation.tables import NOT_MEASURED
from athena.reproduction.protocols import Protocol, Scale


@dataclass(frozen=True)
class ExperimentSetting:
    """The trained defense and the images of one run.

    Attributes:
        protocol: The budgets and published values.
        scale: The size of the run.
        defense: The ensemble under majority vote, with its baselines.
        undefended: The same network without a transformation.
        test: The images of the zero-knowledge attacks.
        attacked: The subset of `test` for the attacks on the defense itself.
        seed: The seed of all attacks and samples.
        evaluation_options: The `state_directory`, `ray` and `progress` of `evaluate`.
    """

    protocol: Protocol
    scale: Scale
    defense: Ensemble
    undefended: nn.Module
    test: Data
    attacked: Data
    seed: int
    evaluation_options: dict[str, Any]


@dataclass(frozen=True)
class ExperimentResult:
    """One experiment's `figures` as numbers, and its `tables` and `charts` for the report."""

    figures: dict[str, Any]
    tables: Sequence[Table]
    charts: Sequence[Chart] = field(default=())


def estimate_error(predictions: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the JSON estimate of the fraction of `predictions` [N] that differ from `labels` [N]."""
    return asdict(ProportionEstimate.from_outcomes(predictions.cpu() != labels))


def convert_to_error(accuracy: dict[str, float]) -> dict[str, float]:
    """Return the JSON estimate of the error rate for that of an `accuracy`."""
    return {"value": 1 - accuracy["value"], "low": 1 - accuracy["high"], "high": 1 - accuracy["low"]}


def format_error(error: dict[str, float]) -> str:
    """Return the JSON estimate `error` as a percentage with its interval."""
    return str(ProportionEstimate(**error))


def format_published(error: float | None) -> str:
    """Return a published `error` as a percentage, or a dash if there is none."""
    return NOT_MEASURED if error is None else f"{100 * error:.3g}%"
