"""Prometheus metrics."""

import threading
import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from athena.output_defenses.prediction import Predictions

MIN_PUBLISHED_IMAGE_COUNT = 100
MIN_PUBLICATION_INTERVAL_SECONDS = 10


class DisagreementCollector(Collector):
    """A histogram of the members' disagreement that is published only in aggregates.

    A client that read a live histogram before and after its request would learn how close its vote was, which is the
    score that label-only responses withhold. So the published values change only after 100 more images and 10 seconds.
    """

    def __init__(self) -> None:
        self._histogram = Histogram(
            "athena_member_disagreement",
            "The weighted fraction of the members that dissent from the ensemble's class, for each image.",
            buckets=[tenths / 10 for tenths in range(10)],
            registry=None,
        )
        self._lock = threading.Lock()
        self._snapshot = list(self._histogram.collect())
        self._unpublished_count = 0
        self._next_publication_time = 0.0

    def observe_batch(self, disagreements: list[float]) -> None:
        """Record one of `disagreements` in [0,1] for each image."""
        with self._lock:
            for disagreement in disagreements:
                self._histogram.observe(max(0.0, round(disagreement, 5)))  # rounding keeps a unanimous vote at 0
            self._unpublished_count += len(disagreements)

    def collect(self) -> Iterable[Metric]:
        """Return the latest published histogram."""
        with self._lock:
            if self._unpublished_count >= MIN_PUBLISHED_IMAGE_COUNT and time.monotonic() >= self._next_publication_time:
                self._snapshot = list(self._histogram.collect())
                self._unpublished_count = 0
                self._next_publication_time = time.monotonic() + MIN_PUBLICATION_INTERVAL_SECONDS
            return self._snapshot


class Metrics:
    """The metrics of one application, in a registry of their own."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.requests = Counter("athena_requests", "Prediction requests, by status.", ["status"], registry=registry)
        self.latency = Histogram("athena_request_seconds", "Duration of a prediction request.", registry=registry)
        self.waiting_requests = Gauge("athena_waiting_requests", "Requests that wait for the model.", registry=registry)
        self._batch_sizes = Histogram(
            "athena_batch_images", "Images in a batch.", buckets=[2**power for power in range(9)], registry=registry
        )
        self._images = Counter("athena_images", "Classified images.", registry=registry)
        self._rejections = Counter("athena_rejected_images", "Images that got the label -1.", registry=registry)
        self._disagreement = DisagreementCollector()
        registry.register(self._disagreement)

    def record_predictions(self, predictions: Predictions) -> None:
        """Record the size, rejections and disagreement of one batch of `predictions`."""
        self._batch_sizes.observe(len(predictions.labels))
        self._images.inc(len(predictions.labels))
        self._rejections.inc(int((predictions.labels < 0).sum()))
        if predictions.agreement is not None:
            self._disagreement.observe_batch((1 - predictions.agreement).tolist())


class MetricsMiddleware:
    """Records the status and duration of every POST request to `app` in `metrics`, refused ones included."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app = app
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self.app(scope, receive, send)
            return
        start_time = time.perf_counter()
        status = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        finally:
            self.metrics.requests.labels(status).inc()
            self.metrics.latency.observe(time.perf_counter() - start_time)
