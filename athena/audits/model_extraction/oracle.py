"""The attacker's query interface, the feature space that it samples, and the extracted model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.inputs import as_tensor
from athena.core.queries import QueryCounter
from athena.output_defenses import as_probability_function

Feature = tuple[float, float] | list[Any]
"""The domain of a feature: a tuple (low, high) for a numeric one, or the list of a categorical one's numeric codes."""


@dataclass(frozen=True)
class ExtractedModel:
    """A classifier of feature rows that an extraction attack produced.

    Attributes:
        compute_logits: A function from float64 rows [N,d] to logits [N,K].
        queries: The number of queries that the attack used.
        parameters: The recovered parameters by name.
        classes: The victim's class values, if it is a scikit-learn classifier or a method of one.
    """

    compute_logits: Callable[[Tensor], Tensor] = field(repr=False)
    queries: int
    parameters: dict[str, Any] = field(repr=False)
    classes: Any = field(default=None, repr=False)

    @torch.no_grad()
    def predict_proba(self, rows: object) -> NDArray[np.float64]:
        """Return the probabilities [N,K] for `rows` [N,d]."""
        return self.compute_logits(as_rows(rows)).softmax(1).numpy()

    def predict(self, rows: object) -> Any:
        """Return the predictions [N] for `rows` [N,d]: values of `classes` if it is known, or else class indices."""
        class_indices = self.predict_proba(rows).argmax(1)
        return class_indices if self.classes is None else self.classes[class_indices]


class Oracle:
    """Query access to a victim `model`, which is anything that `as_probability_function` takes."""

    def __init__(self, model: Any) -> None:
        self._compute_probabilities = as_probability_function(model)
        self.counter = QueryCounter()
        self.classes = getattr(getattr(model, "__self__", model), "classes_", None)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Count `inputs` [N,...] as queries, and return their float64 probabilities [N,K]."""
        self.counter.spend(len(inputs))
        return self._compute_probabilities(inputs)

    def build_extracted_model(self, compute_logits: Callable[[Tensor], Tensor], **parameters: Any) -> ExtractedModel:
        """Return the model with `compute_logits` and `parameters`, and this oracle's query count."""
        return ExtractedModel(compute_logits, self.counter.spent, parameters, self.classes)


def as_rows(rows: object) -> Tensor:
    """Return one row or a table of `rows` as float64 [N,d] on the CPU.

    Raises:
        AthenaError: If `rows` has more than two axes, or a value that is not finite.
    """
    values = torch.atleast_2d(as_tensor(rows, "rows")).detach().cpu().double()
    if values.ndim != 2 or not values.isfinite().all():
        raise AthenaError(f"rows must be finite numbers of shape (N, features), got shape {tuple(values.shape)}.")
    return values


def as_features(features: int | Sequence[Feature]) -> list[Feature]:
    """Return the domain of each of `features`. An integer denotes that many numeric features in [-1, 1].

    Raises:
        AthenaError: If there is no feature, or a domain is empty or malformed.
    """
    domains: list[Feature] = list(features) if isinstance(features, Sequence) else [(-1.0, 1.0)] * int(features)
    if not domains or not all(map(_is_valid_domain, domains)):
        raise AthenaError(
            "features must be a positive count, or for each feature a tuple (low, high) or a list of its categories."
        )
    return domains


def _is_valid_domain(domain: object) -> bool:
    if isinstance(domain, tuple):
        return len(domain) == 2 and domain[0] <= domain[1]
    return isinstance(domain, list) and bool(domain)


def sample_uniform_rows(features: Sequence[Feature], row_count: int) -> Tensor:
    """Return float64 rows [row_count, d], drawn uniformly from the domains `features`."""
    columns = []
    for feature in features:
        values = torch.tensor(feature, dtype=torch.float64)
        if isinstance(feature, tuple):
            columns.append(values[0].lerp(values[1], seeds.draw_uniform(values, row_count).double()))
        else:
            columns.append(values[seeds.draw_integers(values, len(values), row_count)])
    return torch.stack(columns, 1)
