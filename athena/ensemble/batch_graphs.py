"""A function of image batches, and its input gradient, replayed as CUDA graphs that are keyed by batch shape."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from athena.core.cuda_graphs import GraphedFunction, create_stream, join_stream, use_stream
from athena.core.errors import AthenaError
from athena.core.hardware import compute_backward_memory_limit

_EAGER_CALL_COUNT = 2
_CALLS_UNTIL_CAPTURED = 3  # see GraphedFunction
_MAX_MEMORY_FRACTION = 0.5
_MAX_RELATIVE_ERROR = 0.1  # a padded batch may use other kernels, which in bfloat16 flips some ReLUs


class BatchGraphs:
    """A cache of graphs. Batches are padded to a power of two, so that few graphs serve every batch size.

    A shape is captured at its third use, and checked against an eager call. The graphs together hold at most half of
    `compute_backward_memory_limit`. Shapes that don't fit or fail the check run eagerly. A copy of the cache is empty.
    """

    def __init__(self) -> None:
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _BatchGraph | None] = {}
        self._held_bytes = 0
        self._inference_pool: Any = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BatchGraphs, ()

    def run(self, name: Hashable, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `function(inputs)`.

        Args:
            name: Identifies `function` in this cache.
            function: A deterministic map from [S,N,...] to [M,N,K] that treats each of the N images independently.
            inputs: Its argument, on a CUDA device. The result is differentiable once with respect to it.
        """
        needs_gradient = inputs.requires_grad and torch.is_grad_enabled()
        shape = (inputs.shape[0], 1 << (inputs.shape[1] - 1).bit_length(), *inputs.shape[2:])
        autocast_dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        key = name, shape, inputs.device, autocast_dtype, needs_gradient
        with self._lock:
            self._call_counts[key] += 1
            if key not in self._graphs and self._call_counts[key] > _EAGER_CALL_COUNT:
                self._graphs[key] = self._capture(function, inputs, shape, needs_gradient)
            graph = self._graphs.get(key)
            if graph is not None and not graph.is_awaiting_backward:
                return _ReplayGraph.apply(graph, inputs) if needs_gradient else graph.run_forward(inputs)
        return function(inputs)

    def _capture(
        self, function: Callable[[Tensor], Tensor], inputs: Tensor, shape: tuple[int, ...], needs_gradient: bool
    ) -> "_BatchGraph | None":
        """Return the graph of `function` for `shape`, or None if it doesn't fit or doesn't reproduce `function`."""
        device = inputs.device
        free_bytes = _MAX_MEMORY_FRACTION * compute_backward_memory_limit(device) - self._held_bytes
        initial_bytes = torch.cuda.memory_allocated(device)
        inputs = inputs.detach().requires_grad_(needs_gradient)
        outputs = function(inputs)
        activation_bytes = (torch.cuda.memory_allocated(device) - initial_bytes) * shape[1] / inputs.shape[1]
        if activation_bytes >= free_bytes or outputs.requires_grad != needs_gradient:
            return None
        gradient = _compute_input_gradient(outputs, inputs, outputs.detach()) if needs_gradient else None
        outputs = outputs.detach()
        # Inference graphs keep nothing between replays, so they can share their memory.
        self._inference_pool = self._inference_pool or torch.cuda.graph_pool_handle()
        try:
            graph = _BatchGraph(
                function, shape, device, needs_gradient, None if needs_gradient else self._inference_pool
            )
        except (RuntimeError, AthenaError):  # an operator doesn't support capture, or memory ran out
            return None
        if not (graph.is_captured and _is_close(graph.run_forward(inputs.detach()), outputs)):
            return None
        if gradient is not None and not _is_close(graph.run_backward(outputs), gradient):
            return None
        self._held_bytes += graph.held_bytes
        return graph


def _compute_input_gradient(
    outputs: Tensor, inputs: Tensor, output_gradient: Tensor, retain_graph: bool = False
) -> Tensor:
    with torch.autocast("cuda", enabled=False):
        return torch.autograd.grad(outputs, inputs, output_gradient, retain_graph=retain_graph)[0]


def _is_close(values: Tensor, expected: Tensor) -> bool:
    return bool((values - expected).norm() <= _MAX_RELATIVE_ERROR * expected.norm())


class _StaticCall:
    """`function` and its input gradient, on tensors that keep their addresses once they are captured.

    It is separate from `_BatchGraph` to avoid a reference cycle, which would hold GPU memory until garbage collection.
    """

    output_gradient: Tensor

    def __init__(self, function: Callable[[Tensor], Tensor], inputs: Tensor, needs_gradient: bool) -> None:
        self.inputs = inputs
        self._function = function
        self._needs_gradient = needs_gradient

    def compute_outputs(self) -> Tensor:
        self._leaf = self.inputs.detach().requires_grad_(self._needs_gradient)
        with torch.set_grad_enabled(self._needs_gradient):
            self._outputs = self._function(self._leaf)
        return self._outputs.detach()

    def compute_gradient(self) -> Tensor:
        return _compute_input_gradient(self._outputs, self._leaf, self.output_gradient, retain_graph=True)


class _BatchGraph:
    """The forward graph of `function` for inputs of `shape`, and its backward graph if `needs_gradient`."""

    @torch.inference_mode(False)
    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        shape: tuple[int, ...],
        device: torch.device,
        needs_gradient: bool,
        pool: Any,
    ) -> None:
        self._call = _StaticCall(function, torch.zeros(shape, device=device), needs_gradient)
        self._forward = GraphedFunction(self._call.compute_outputs, device, pool=pool)
        self._backward = GraphedFunction(self._call.compute_gradient, device)
        self.get_pending_node: Callable[[], object] = lambda: None
        # Autograd runs each backward operator on the stream of its forward operator, so both are captured on one.
        stream = create_stream(device)
        with use_stream(stream):
            for _ in range(_CALLS_UNTIL_CAPTURED):
                initial_bytes = torch.cuda.memory_reserved(device)
                outputs = self._forward()
                if needs_gradient:
                    self._call.output_gradient = torch.zeros_like(outputs)
                    self._backward()
        join_stream(stream)
        self.held_bytes = torch.cuda.memory_reserved(device) - initial_bytes
        self.is_captured = self._forward.is_captured and self._backward.is_captured == needs_gradient

    @property
    def is_awaiting_backward(self) -> bool:
        """Whether a backward pass may still need the activations of the last replay, which the next overwrites."""
        return self.get_pending_node() is not None

    def run_forward(self, inputs: Tensor) -> Tensor:
        self._call.inputs.data[:, : inputs.shape[1]] = inputs  # autograd ignores the version counter of `data`
        return self._forward()[:, : inputs.shape[1]].clone()

    def run_backward(self, output_gradient: Tensor) -> Tensor:
        self._call.output_gradient[:, : output_gradient.shape[1]] = output_gradient
        return self._backward()[:, : output_gradient.shape[1]].clone()


class _ReplayGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _BatchGraph, inputs: Tensor) -> Tensor:
        ctx.graph = graph
        graph.get_pending_node = weakref.ref(ctx)
        return graph.run_forward(inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[None, Tensor]:
        if ctx.graph.get_pending_node() is not ctx:
            raise RuntimeError("A second backward pass through a replayed CUDA graph needs retain_graph=True.")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.graph.get_pending_node = lambda: None
        return None, ctx.graph.run_backward(output_gradient)
