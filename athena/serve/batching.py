"""Dynamic batching of concurrent requests."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from athena.serve.limits import QueueFullError


@dataclass(frozen=True)
class _QueuedRequest[T]:
    images: Tensor
    future: asyncio.Future[list[T]]


class Batcher[T]:
    """Runs a model in one thread. Requests that arrive during one batch form the next, so none waits for a timer.

    Args:
        predict: A function from images [N,C,H,W] to N results.
        batch_size: The number of images to which requests are combined. A larger request is not split.
        max_waiting_images: The capacity of the queue. A request is always accepted into an empty queue.
    """

    def __init__(self, predict: Callable[[Tensor], list[T]], batch_size: int, max_waiting_images: float) -> None:
        self._predict = predict
        self._batch_size = batch_size
        self._max_waiting_images = max_waiting_images
        self._queue: deque[_QueuedRequest[T]] = deque()
        self._waiting_image_count = 0
        self._executor = ThreadPoolExecutor(1, "athena-model")
        self._worker: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._queue)

    def require_capacity(self, image_count: int) -> None:
        """Raise `QueueFullError` if `image_count` more images don't fit in the queue."""
        if self._queue and self._waiting_image_count + image_count > self._max_waiting_images:
            raise QueueFullError

    async def submit_images(self, images: Tensor) -> list[T]:
        """Return the result for each of `images` [N,C,H,W], or raise what `predict` raises for them alone."""
        request: _QueuedRequest[T] = _QueuedRequest(images, asyncio.get_running_loop().create_future())
        self._queue.append(request)
        self._waiting_image_count += len(images)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        return await request.future

    async def _process_queue(self) -> None:
        while requests := self._take_batch():
            batches = [request.images for request in requests]
            outcomes = await asyncio.get_running_loop().run_in_executor(self._executor, self._run_requests, batches)
            for request, outcome in zip(requests, outcomes, strict=True):
                if request.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.future.set_exception(outcome)
                else:
                    request.future.set_result(outcome)

    def _take_batch(self) -> list[_QueuedRequest[T]]:
        """Remove the next batch of requests from the queue, discarding cancelled ones."""
        requests: list[_QueuedRequest[T]] = []
        image_count = 0
        while self._queue and (not requests or image_count + len(self._queue[0].images) <= self._batch_size):
            request = self._queue.popleft()
            self._waiting_image_count -= len(request.images)
            if not request.future.cancelled():
                requests.append(request)
                image_count += len(request.images)
        return requests

    def _run_requests(self, batches: list[Tensor]) -> list[list[T] | Exception]:
        """Return the results or the error of each request's images. A failing batch is bisected to isolate errors."""
        try:
            results = iter(self._predict(torch.cat(batches)))
        except Exception as error:
            if len(batches) == 1:
                return [error]
        else:
            return [list(islice(results, len(images))) for images in batches]
        middle = len(batches) // 2
        return self._run_requests(batches[:middle]) + self._run_requests(batches[middle:])
