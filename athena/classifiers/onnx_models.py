"""ONNX graphs: ONNX Runtime gives the scores, and a conversion to torch gives a surrogate's gradient."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from athena.classifiers.quantized import QUANTIZED_TOLERANCE, clamp_inclusively
from athena.classifiers.surrogates import SurrogateProposal
from athena.core.checkpoints import convert_bytes_to_tensor
from athena.core.errors import AthenaError, import_optional_dependency

_INPUT_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
_QUANTIZED_OPERATOR = re.compile("[qQ]uantize|Integer|QLinear")
_FLOAT_TOLERANCE = 0.02


def read_onnx_file(path: Path) -> "OnnxModel":
    """Return the model in the file at `path`, including weights that are stored beside it.

    Raises:
        AthenaError: If the file can't be read, or the graph is not an image classifier's.
    """
    onnx = import_optional_dependency("onnx", "onnx")
    try:
        graph = onnx.load(path, load_external_data=False)
        for tensor in _iterate_external_tensors(graph):
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        content = graph.SerializeToString()
    except Exception as error:  # protobuf and onnx share no narrower base class
        raise AthenaError(f"Can't read {path} as an ONNX model: {error}") from error
    return OnnxModel(convert_bytes_to_tensor(content))


def _iterate_external_tensors(message: Any) -> Iterator[Any]:
    """Yield every tensor under the protobuf `message` that is stored in a file: sparse, in subgraphs or functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in value if field.is_repeated else [value]:
                yield from _iterate_external_tensors(child)


class OnnxModel(nn.Module):
    """An ONNX graph with one image input: channels first, channels last or flattened.

    Args:
        graph: The serialized graph as uint8. It is a buffer, so that it is saved as weights are.

    Attributes:
        shape: The input's (channels, height, width), if the graph fixes it.
        fixed_batch_size: The batch size, if the graph fixes it.

    Raises:
        AthenaError: If the graph is invalid, refers to other files, or has another kind of input.
    """

    graph: Tensor

    def __init__(self, graph: Tensor) -> None:
        super().__init__()
        self.register_buffer("graph", graph)
        self.training = False
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) not in (2, 4) or inputs[0].type not in _INPUT_DTYPES:
            actual = ", ".join(f"{item.name}: {item.type} {item.shape}" for item in inputs)
            raise AthenaError(f"The ONNX model must have one float or uint8 input, a batch of images, got {actual}.")
        sizes = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        self.fixed_batch_size = sizes[0]
        self._input_name = inputs[0].name
        self._input_dtype = _INPUT_DTYPES[inputs[0].type]
        self._output_names = [item.name for item in self._session.get_outputs()]
        self._is_flat = len(sizes) == 2
        self._is_channels_last = not self._is_flat and sizes[3] in (1, 3) and sizes[1] not in (1, 3)
        shape = (sizes[3], *sizes[1:3]) if self._is_channels_last else tuple(sizes[1:])
        self.shape: Any = None if self._is_flat or None in shape else shape

    def _parse_graph(self) -> Any:
        return import_optional_dependency("onnx", "onnx").load_from_string(self.graph.cpu().numpy().tobytes())

    @cached_property
    def _session(self) -> Any:
        runtime = import_optional_dependency("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # errors are raised, and need not be printed too
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        try:
            graph = self._parse_graph()
            if any(True for _ in _iterate_external_tensors(graph)):
                raise ValueError("it refers to other files")
            return runtime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # protobuf and ONNX Runtime share no narrower base class
            raise AthenaError(f"The ONNX model can't be loaded: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    @property
    def feature_outputs(self) -> set[str]:
        """The names of the outputs that are also the input of a linear layer, and therefore not logits."""
        names: set[str] = set()
        nodes = self._parse_graph().graph.node
        for node in reversed(nodes):
            if node.op_type in ("Gemm", "MatMul") or (node.op_type == "Identity" and node.output[0] in names):
                names.add(node.input[0])
        return names | {node.output[0] for node in nodes if node.op_type == "Identity" and node.input[0] in names}

    def arrange_input(self, images: Tensor) -> Tensor:
        """Return `images` [N,C,H,W] in the layout and scale of the graph's input, as floats."""
        if self._is_flat:
            images = images.flatten(1)
        elif self._is_channels_last:
            images = images.permute(0, 2, 3, 1)
        return images * 255 if self._input_dtype == torch.uint8 else images.to(self._input_dtype)

    def name_outputs(self, outputs: Sequence[Any]) -> dict[str, Any]:
        """Return the graph's `outputs` by name."""
        return dict(zip(self._output_names, outputs, strict=True))

    def forward(self, images: Tensor) -> dict[str, Any]:
        """Return the graph's outputs for `images` [N,C,H,W] by name, as arrays."""
        inputs = self.arrange_input(images.detach().cpu())
        if self._input_dtype == torch.uint8:
            inputs = inputs.round().clamp(0, 255).to(torch.uint8)
        try:
            outputs = self._session.run(None, {self._input_name: inputs.contiguous().numpy()})
        except Exception as error:  # ONNX Runtime's errors derive from Exception directly
            raise RuntimeError(str(error)) from error
        return self.name_outputs([_convert_class_maps(output) for output in outputs])

    def propose_surrogates(self) -> list[SurrogateProposal]:
        """Return the graph converted to torch, without the rounding of quantization, if it can be converted."""
        converter = import_optional_dependency("onnx2pytorch", "onnx")
        graph = self._parse_graph()
        is_quantized = any(_QUANTIZED_OPERATOR.search(node.op_type) for node in graph.graph.node)
        try:
            with warnings.catch_warnings(action="ignore"):
                network = converter.ConvertModel(_fold_constants(graph)).eval().requires_grad_(False)
        except Exception:  # an unsupported operator or attribute raises one of many types
            return []
        for layer in network.modules():
            if _QUANTIZED_OPERATOR.search(type(layer).__name__):
                layer.forward = _FloatArithmetic.apply_to(layer.forward)
        tolerance = QUANTIZED_TOLERANCE if is_quantized else _FLOAT_TOLERANCE
        return [SurrogateProposal("converted ONNX graph", _ConvertedGraph(network, self), tolerance)]


def _fold_constants(graph: Any) -> Any:
    """Return `graph` with its functions inlined and its weights precomputed, which the converter needs."""
    runtime = import_optional_dependency("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard operators only
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        runtime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return import_optional_dependency("onnx", "onnx").load(options.optimized_model_filepath)


def _convert_class_maps(output: Any) -> Any:
    """Return an array [N,K] for the output of ZipMap, which is one mapping from class to score for each image."""
    is_class_maps = isinstance(output, list) and output and isinstance(output[0], dict)
    return np.array([list(scores.values()) for scores in output]) if is_class_maps else output


class _ConvertedGraph(nn.Module):
    """The converted `network`, with the input and outputs of the `original`."""

    def __init__(self, network: nn.Module, original: OnnxModel) -> None:
        super().__init__()
        self.network = network
        self.training = False
        self.fixed_batch_size = original.fixed_batch_size
        self._arrange_input = original.arrange_input
        self._name_outputs = original.name_outputs

    def forward(self, images: Tensor) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):  # the converter's operators use deprecated indexing
            outputs = self.network(self._arrange_input(images))
        return self._name_outputs([outputs] if isinstance(outputs, Tensor) else outputs)


class _FloatArithmetic(TorchFunctionMode):
    """Skips rounding, and turns casts to integers into casts to float32."""

    @classmethod
    def apply_to(cls, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_in_mode(*args: Any) -> Any:
            with cls():
                return function(*args)

        return call_in_mode

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.round, Tensor.round):
            return args[0]
        if func in (torch.clamp, Tensor.clamp) and len(args) == 3:
            return clamp_inclusively(*args)
        if func is Tensor.to and isinstance(args[-1], torch.dtype):
            return args[0].float()
        return func(*args, **(kwargs or {}))
