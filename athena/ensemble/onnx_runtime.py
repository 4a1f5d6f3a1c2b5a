"""Conversion of modules to ONNX, and ONNX Runtime sessions for frozen networks on the CPU."""

import builtins
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from athena.core.errors import import_optional_dependency
from athena.ensemble.frozen import FrozenNetwork

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}
_MAX_BATCH_PIXELS = 2**15  # for each thread; a larger batch's activations leave the L2 cache


def require_runtime() -> None:
    """Raise `AthenaError` unless the packages that write and run ONNX are installed."""
    for package in ("onnxruntime", "onnxscript"):
        import_optional_dependency(package, "onnx")


@contextmanager
def silence_exporter() -> Iterator[None]:
    """Hide the warnings and log records about torch's own internals that its exporters emit in the block."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)


def export_program(module: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    """Return the graph of `module` for any number of images shaped like `images` [N,C,H,W], where N is at least 2."""
    with silence_exporter(), torch.inference_mode(False):
        dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
        return torch.export.export(_SymbolicLengths(module), (images.clone(),), dynamic_shapes=dynamic_shapes)


class _SymbolicLengths(nn.Module):
    """Runs `model` with `len(tensor)` replaced by `tensor.shape[0]`, since `len` would fix the traced batch size."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        builtin_len = len

        def get_length(value: Any) -> Any:
            return value.shape[0] if isinstance(value, Tensor) and value.ndim else builtin_len(value)

        builtins.len = get_length
        try:
            return self.model(images)
        finally:
            builtins.len = builtin_len


def convert_to_onnx(program: torch.export.ExportedProgram, output_names: Sequence[str], **options: Any) -> Any:
    """Return the `onnx.ModelProto` of `program`, with the input "images". `options` go to `torch.onnx.export`."""
    with silence_exporter():
        onnx_program = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=list(output_names),
            dynamic_shapes=({0: "batch"},),
            verbose=False,
            **options,
        )
    assert onnx_program is not None
    return onnx_program.model_proto


def create_session(serialized_model: bytes) -> Any:
    """Return an ONNX Runtime session for `serialized_model` on the CPU, with as many threads as torch has."""
    runtime = import_optional_dependency("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # An ensemble has a session for each member. Idle ones must hold neither their activations' memory nor a core.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(serialized_model, options, providers=["CPUExecutionProvider"])


def describe_architecture(network: nn.Module) -> Hashable:
    """Return a key that is equal for networks that differ at most in the values of their parameters and buffers."""
    description: list[Any] = []
    for name, module in network.named_modules(remove_duplicate=False):
        description.append((name, type(module), *module._forward_hooks, *module._forward_pre_hooks))
        for attribute in sorted(vars(module).keys() - _MODULE_ATTRIBUTES):
            value = vars(module)[attribute]
            description.append((attribute, _describe_value(value)))
    description += [(name, tensor.shape, tensor.dtype) for name, tensor in _get_tensors(network).items()]
    return tuple(description)


def build_session_function(graph: Any, network: FrozenNetwork) -> Callable[[Tensor], Tensor]:
    """Return a function from images to logits that runs the ONNX `graph` with the weights of `network`.

    Args:
        graph: An unoptimized `onnx.ModelProto` of a network with the same architecture. Its weights are overwritten.
        network: The source of the weights.
    """
    onnx = import_optional_dependency("onnx", "onnx")
    tensors = _get_tensors(_SymbolicLengths(network))
    for initializer in graph.graph.initializer:
        if initializer.name in tensors:
            initializer.CopyFrom(onnx.numpy_helper.from_array(tensors[initializer.name].numpy(), initializer.name))
    session = create_session(graph.SerializeToString())
    max_pixel_count = _MAX_BATCH_PIXELS * torch.get_num_threads()

    def run_session(images: Tensor) -> Tensor:
        batch_size = max(1, max_pixel_count // images.shape[2:].numel())
        if len(images) > batch_size:
            return torch.cat([run_session(batch) for batch in images.split(batch_size)])
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])

    return run_session


def _describe_value(value: object) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_describe_value, value))
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def _get_tensors(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.named_parameters()) | dict(network.named_buffers())
