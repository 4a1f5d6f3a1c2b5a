"""Query budgets, and stateful detection of model extraction and black-box attacks."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.inputs import as_tensor, to_float
from athena.core.queries import QueryCounter, QueryRefusedError

_PROJECTION_DIMENSIONS = 64
_MIN_REFERENCE_COUNT = 100
_MAX_REFERENCE_COUNT = 2000
_HISTORY_LENGTH = 256
_WINDOW_LENGTH = 64
_ANOMALY_THRESHOLD = 16
_MAX_CLIENT_COUNT = 1024


@dataclass
class _ClientHistory:
    """The projections [N,D] of one client's recent queries, and whether each query in the window was anomalous."""

    projections: Tensor
    anomaly_flags: deque[bool] = field(default_factory=lambda: deque(maxlen=_WINDOW_LENGTH))


class Monitor:
    """A stateful detector that flags a client when 16 of its last 64 queries are anomalous (after Chen et al. 2020).

    A query is anomalous if it is farther from every typical input than 99% of those are from their nearest neighbor,
    as synthetic inputs are; or nearer to one of the client's recent queries than 99% are, as in a black-box search.
    An exact repeat is not anomalous. An attacker with enough natural inputs is not detected.

    Args:
        typical: A `Data`, or a batch [N,...] of at least 100 inputs from the expected distribution.

    Raises:
        AthenaError: If `typical` has fewer than 100 inputs.
    """

    def __init__(self, typical: object) -> None:
        inputs = as_tensor(getattr(typical, "pixels", typical), "typical inputs")
        if inputs.ndim < 2 or len(inputs) < _MIN_REFERENCE_COUNT:
            raise AthenaError(
                f"typical must be a batch of at least {_MIN_REFERENCE_COUNT} inputs, got shape {tuple(inputs.shape)}."
            )
        rows = _flatten_inputs(inputs[:: math.ceil(len(inputs) / _MAX_REFERENCE_COUNT)])
        # The projection is secret, and bounds the memory for each client.
        self._projection = seeds.draw_normal(rows, rows.shape[1], _PROJECTION_DIMENSIONS).double()
        self._references = rows @ self._projection
        neighbor_distances = _compute_neighbor_distances(self._references, self._references)
        self._min_distance = neighbor_distances.quantile(0.01)
        self._max_distance = neighbor_distances.quantile(0.99)
        self._get_history = lru_cache(_MAX_CLIENT_COUNT)(lambda client: _ClientHistory(self._references[:0]))

    def observe_queries(self, inputs: Tensor, client: Hashable = None) -> bool:
        """Add `inputs` [N,...] to the history of `client`, and return whether the client is now flagged."""
        history = self._get_history(client)
        is_flagged = False
        for projections in (_flatten_inputs(inputs) @ self._projection).split(_ANOMALY_THRESHOLD):
            history.projections = torch.cat([history.projections[-_HISTORY_LENGTH:], projections])
            is_outlier = torch.cdist(projections, self._references).amin(1) > self._max_distance
            is_near_duplicate = _compute_neighbor_distances(projections, history.projections) < self._min_distance
            history.anomaly_flags.extend((is_outlier | is_near_duplicate).tolist())
            is_flagged |= sum(history.anomaly_flags) >= _ANOMALY_THRESHOLD
        return is_flagged


def _flatten_inputs(inputs: Tensor) -> Tensor:
    """Return `inputs` [N,...] as float64 rows on the CPU."""
    return to_float(inputs.detach().cpu()).flatten(1).double()


def _compute_neighbor_distances(rows: Tensor, neighbors: Tensor) -> Tensor:
    """Return the distance [N] from each of `rows` to the nearest of `neighbors` that is not a copy of it."""
    distances = torch.cdist(rows, neighbors)
    return distances.masked_fill(distances <= 1e-6 * rows.norm(dim=1, keepdim=True), torch.inf).amin(1)


class QueryAdmission:
    """Admission control for each client.

    Args:
        query_budget: The total number of inputs that one client may send, or None for no limit.
        monitor: A client that it flags is refused from then on.

    Raises:
        AthenaError: If `query_budget` is not a positive integer.
    """

    def __init__(self, query_budget: int | None = None, monitor: Monitor | None = None) -> None:
        require_counts(query_budget=1 if query_budget is None else query_budget)
        self.query_budget = query_budget
        self.monitor = monitor
        self._flagged_clients: set[Hashable] = set()
        self._counters: dict[Hashable, QueryCounter] = defaultdict(lambda: QueryCounter(query_budget))

    def admit_queries(self, inputs: Tensor, client: Hashable = None) -> None:
        """Count `inputs` [N,...] as queries of `client`.

        Raises:
            QueryRefusedError: If the client is flagged, or would exceed its budget.
        """
        if client in self._flagged_clients or (self.monitor and self.monitor.observe_queries(inputs, client)):
            self._flagged_clients.add(client)
            raise QueryRefusedError("The monitor flagged these queries as model extraction or a black-box attack.")
        if self.query_budget is not None:
            self._counters[client].spend(len(inputs))
