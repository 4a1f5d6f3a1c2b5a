"""The path of a prediction request, from its body to its results."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from starlette.requests import Request
from torch import Tensor, nn

from athena.classifiers import as_classifier
from athena.core.errors import AthenaError
from athena.core.queries import QueryRefusedError
from athena.ensemble import compile_model
from athena.output_defenses import Guarded, OutputPostprocessor, QueryAdmission
from athena.output_defenses.prediction import Predictions, predict_labels, predict_probabilities
from athena.serve.batching import Batcher
from athena.serve.connections import BodyReader, run_until_disconnect
from athena.serve.decoding import RequestDecoder
from athena.serve.limits import HTTPError, Limits, QueueFullError
from athena.serve.metrics import Metrics

_WARMUP_IMAGE_COUNT = 8
_logger = logging.getLogger(__name__)


class PredictionService:
    """Reads, decodes, admits, batches and classifies requests.

    Args:
        model: Any classifier with a shape. The defenses of a `Guarded` apply in addition to those given here.
        limits: The limits on requests and on the queue.
        postprocessor: What a response holds.
        admission: The query budget and the monitor for each client address.
        early_stop: Whether an ensemble may skip members that can't change the vote.

    Raises:
        AthenaError: If the model has no shape, or fails on an image of noise.
    """

    def __init__(
        self,
        model: nn.Module,
        limits: Limits,
        postprocessor: OutputPostprocessor,
        admission: QueryAdmission,
        early_stop: bool,
    ) -> None:
        self._postprocessors = [postprocessor]
        self._admissions = [admission]
        while isinstance(model, Guarded):
            self._postprocessors.insert(0, model.postprocessor)
            self._admissions.append(model.admission)
            model = cast(nn.Module, model.model)
        self.classifier = as_classifier(model)
        shape = self.classifier.shape
        if shape is None:
            raise AthenaError(
                "Serving needs the model's input shape. Pass shape=(channels, height, width) to load_model or Ensemble."
            )
        self.metrics = Metrics()
        self._limits = limits
        self._early_stop = early_stop
        self._is_label_only = any(postprocessor.labels_only for postprocessor in self._postprocessors)
        self._request_count = 0
        self._noise = torch.rand(min(_WARMUP_IMAGE_COUNT, limits.batch_size), *shape, generator=torch.Generator())
        self._compiled_classifier = compile_model(model)
        self._body_reader = BodyReader(limits)
        self._decoder = RequestDecoder(shape, limits)
        has_monitor = any(admission.monitor for admission in self._admissions)
        self._monitor_executor = ThreadPoolExecutor(1, "athena-monitor") if has_monitor else None
        self._batcher = Batcher(
            self._classify_batch, limits.batch_size, limits.wait_seconds * self._measure_throughput()
        )
        self.metrics.waiting_requests.set_function(self._batcher.__len__)

    async def handle_request(self, request: Request) -> list[dict[str, Any]]:
        """Return the JSON-serializable prediction for each image in `request`.

        Raises:
            HTTPError: If the request is refused.
        """
        self._require_queue_slot()  # before the upload too, so that an overloaded server refuses cheaply
        body = await self._body_reader.read_body(request)
        self._require_queue_slot()
        self._request_count += 1
        try:
            return await run_until_disconnect(self._classify_body(body, request), request)
        finally:
            self._request_count -= 1

    def _require_queue_slot(self) -> None:
        if self._request_count >= self._limits.max_queue:
            raise QueueFullError

    async def _classify_body(self, body: bytes, request: Request) -> list[dict[str, Any]]:
        images = await self._decoder.decode_request(body, request.headers.get("content-type", ""))
        self._batcher.require_capacity(len(images))
        client = request.client.host if request.client else None
        if self._monitor_executor is None:
            self._admit_queries(images, client)
        else:
            await asyncio.get_running_loop().run_in_executor(
                self._monitor_executor, self._admit_queries, images, client
            )
        return await self._batcher.submit_images(images)

    def _admit_queries(self, images: Tensor, client: str | None) -> None:
        try:
            for admission in self._admissions:
                admission.admit_queries(images, client)
        except QueryRefusedError as error:
            raise HTTPError(429, str(error)) from error

    def _measure_throughput(self) -> float:
        """Warm the model up, and return the images a second of a full pass."""
        self._predict(self._noise, early_stop=False)
        start_time = time.perf_counter()
        self._predict(self._noise, early_stop=False)
        return len(self._noise) / (time.perf_counter() - start_time)

    def _predict(self, images: Tensor, *, early_stop: bool) -> Predictions:
        if self._is_label_only:
            return predict_labels(self._compiled_classifier, images, early_stop=early_stop)
        return predict_probabilities(self._compiled_classifier, images)

    def _classify_batch(self, images: Tensor) -> list[dict[str, Any]]:
        """Return the response entry for each of `images`, or raise `HTTPError` if they make the model fail."""
        try:
            predictions = self._predict(images, early_stop=self._early_stop)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self._predict(self._noise[:1], early_stop=False)  # if this fails too, the fault is the server's: status 500
            _logger.warning("The model failed on a batch of %d images: %r", len(images), error)
            raise HTTPError(422, "The model failed on an image in this request.") from error
        self.metrics.record_predictions(predictions)
        entries: list[dict[str, Any]] = [
            {"label": label, "class": self._get_class_name(label)} for label in predictions.labels.tolist()
        ]
        probabilities = predictions.probabilities
        if probabilities is not None:
            for postprocessor in self._postprocessors:
                probabilities = postprocessor.apply(probabilities)
            for entry, scores in zip(entries, probabilities.tolist(), strict=True):
                entry["scores"] = None if entry["label"] < 0 else scores
        return entries

    def _get_class_name(self, label: int) -> str:
        if label < 0:
            return "rejected"
        return self.classifier.classes[label] if self.classifier.classes else str(label)
