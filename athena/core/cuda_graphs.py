"""CUDA graphs and streams. Every function here has an eager path for other devices."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from athena.core import seeds

_SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"


class GraphedFunction[Result]:
    """A function that is replayed as a CUDA graph where that gives the same result, and is called eagerly elsewhere.

    Every call runs the function exactly once. On CUDA, the first call fills lazy caches, the second is checked, the
    third is captured, and later calls are replayed on the current stream. The function stays eager if the checked
    call synchronizes with the host or draws random numbers there. Random numbers on the device are fresh in every
    replay, from a generator that no other graph shares, so graphs can run on concurrent streams.

    Args:
        function: Takes no arguments, reads its inputs from tensors that are updated in place, and depends on no
            Python state that changes between calls. Once captured, the next call overwrites the tensors it returns.
        device: The device that `function` computes on.
        pool: A `torch.cuda.graph_pool_handle()` to share with graphs that never run concurrently with this one.
    """

    def __init__(self, function: Callable[[], Result], device: torch.device, *, pool: Any = None) -> None:
        self._pool = pool
        self._function = function
        self._device = device
        self._is_capturable = device.type == "cuda"
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def is_captured(self) -> bool:
        """Whether calls are now graph replays."""
        return self._graph is not None

    def __call__(self) -> Result:
        """Run the function once, and return its result."""
        self._call_count += 1
        if not self._is_capturable or self._call_count == 1:
            return self._function()
        with torch.cuda.device(self._device):
            if self._call_count == 2:
                return self._run_and_check()
            if self._graph is None:
                self._graph = self._capture()
            self._graph.replay()
        return self._result

    def _run_and_check(self) -> Result:
        seed = seeds.draw_seed()
        with seeds.seeded(seed):
            expected_draws = _draw_from_host_generators()
        generator = seeds.create_generator(self._device)
        with seeds.seeded(seed):
            with seeds.use_generator(generator), _record_synchronizations() as records:
                result = self._function()
            uses_host_generator = _draw_from_host_generators() != expected_draws
        synchronizes = any(_SYNCHRONIZATION_WARNING in str(record.message) for record in records)
        self._is_capturable = not (synchronizes or uses_host_generator)
        return result

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # A graph keeps the cuBLAS workspace of its capture stream, so it is captured on the stream that replays it.
        # The default stream cannot capture.
        stream = torch.cuda.current_stream()
        if stream == torch.cuda.default_stream():
            stream = torch.cuda.Stream()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        shared_state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(seeds.create_generator(self._device))
        try:
            with torch.cuda.stream(stream), seeds.use_generator(generator):
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    self._result = self._function()
                finally:
                    graph.capture_end()
        finally:
            generator.graphsafe_set_state(shared_state)
        return graph


def create_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return a stream that starts after the work queued so far on `device`, or None if that is not a CUDA device."""
    if device.type != "cuda":
        return None
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


def use_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    """Return a context that queues work on `stream`. It has no effect for None."""
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def join_stream(stream: torch.cuda.Stream | None) -> None:
    """Make later work on the current stream wait for `stream`. It has no effect for None."""
    if stream is not None:
        torch.cuda.current_stream(stream.device).wait_stream(stream)


@contextmanager
def _record_synchronizations() -> Iterator[list[warnings.WarningMessage]]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield records
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


def _draw_from_host_generators() -> tuple[float, ...]:
    return seeds.draw_seed(), float(torch.rand((), device="cpu")), random.random(), np.random.random()
