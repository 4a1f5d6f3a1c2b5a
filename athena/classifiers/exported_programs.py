"""Programs from `torch.export` (.pt2 files), as a list of operator calls that can be saved and loaded without code.

`torch.export.load` unpickles data and executes text from the file, so a saved zoo can't hold the file itself.
"""

import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from athena.core.checkpoints import convert_bytes_to_tensor
from athena.core.errors import AthenaError
from athena.core.model_outputs import get_children

_Graph = Mapping[str, Any]

_NAMESPACES = "aten", "prims", "torchvision", "quantized_decomposed"
_FORBIDDEN_OPERATORS = "from_file", "save", "_print", "set_", "resize_", "resize_as_"
_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_"
_CONSTANT_TYPES = torch.dtype, torch.layout, torch.memory_format


def _run_with_autocast(*args: Any) -> Any:
    with torch.autocast(*args[:4]):
        return args[4](*args[5:])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC.split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{name: getattr(torch, name) for name in ("sym_int", "sym_float", "sym_max", "sym_min", "sym_not", "sym_ite")},
    "cond": lambda condition, if_true, if_false, operands: (if_true if condition else if_false)(*operands),
    "wrap_with_set_grad_enabled": lambda is_enabled, subgraph, *operands: subgraph(*operands),
    "wrap_with_autocast": _run_with_autocast,
}


def read_program_file(path: Path) -> "ExportedModel":
    """Return the model in the .pt2 file at `path`. Reading that file can run code, as `torch.export.load` does.

    Raises:
        AthenaError: If the file can't be read, or the program is not an image classifier.
    """
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # zipfile, pickle and torch share no narrower base class
        raise AthenaError(f"Can't read {path} as a program from torch.export.save: {error}") from error
    return convert_program(program)


def convert_program(program: torch.export.ExportedProgram) -> "ExportedModel":
    """Return `program`, which must have one tensor input [N,C,H,W], as a module.

    Raises:
        AthenaError: If it has other inputs, or an operator from outside torch.
    """
    module: Any = program.module()
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    images = [example for example in examples if isinstance(example, Tensor)]
    if len(images) != 1 or images[0].ndim != 4 or not images[0].is_floating_point():
        actual = [(tuple(example.shape), example.dtype) for example in images]
        raise AthenaError(f"The exported program must have one float input [N,C,H,W], got {actual}.")
    tensors: dict[str, Tensor] = {}
    graph = _encode_graph(module, tensors)
    outputs = program.call_spec.out_spec.unflatten(list(module.graph.output_node().args[0]))
    description = {
        "graph": graph | {"output": _encode_value(outputs)},
        "arguments": [None if isinstance(example, Tensor) else example for example in examples],
        "image_index": [isinstance(example, Tensor) for example in examples].index(True),
        "sizes": [size if isinstance(size, int) else None for size in images[0].shape],
        "dtype": _encode_value(images[0].dtype),
    }
    return ExportedModel(tensors | {"program": convert_bytes_to_tensor(json.dumps(description).encode())})


def _encode_graph(module: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the graph of `module` as JSON values, and add the tensors that it reads to `tensors`."""
    steps: list[dict[str, Any]] = []
    for node in module.graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(module)
            if isinstance(value, Tensor):
                steps.append({"name": node.name, "tensor": f"tensor_{len(tensors)}"})
                tensors[f"tensor_{len(tensors)}"] = value.detach()
            else:
                steps.append({"name": node.name, "graph": _encode_graph(value, tensors)})
        elif node.op == "call_function" and "_assert_tensor_metadata" not in str(node.target):  # it pins the device
            target = str(node.target) if isinstance(node.target, torch._ops.OpOverload) else node.target.__name__
            arguments = {"args": _encode_value(list(node.args)), "kwargs": _encode_value(dict(node.kwargs))}
            steps.append({"name": node.name, "target": target, **arguments})
    steps_by_name = {step["name"]: step for step in steps}
    for node in module.graph.nodes:
        if node.users and max(node.users).name in steps_by_name:
            steps_by_name[max(node.users).name].setdefault("releases", []).append(node.name)
    inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
    return {"inputs": inputs, "steps": steps, "output": _encode_value(module.graph.output_node().args[0])}


def _encode_value(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, _CONSTANT_TYPES):
        return {"constant": str(value).removeprefix("torch.")}
    if isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
        return [_encode_value(item) for item in value]
    children = get_children(value)
    if children is None:
        raise AthenaError(f"The exported program has an argument of the unsupported type {type(value).__name__}.")
    return {"items": {str(key): _encode_value(item) for key, item in children.items()}}


def _decode_value(value: Any, results: Mapping[str, Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decode_value(item, results, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "node" in value:
        return results[value["node"]]
    if "items" in value:
        return {key: _decode_value(item, results, device) for key, item in value["items"].items()}
    if "device" in value:
        return device
    constant = vars(torch).get(value["constant"])
    if not isinstance(constant, _CONSTANT_TYPES):
        raise AthenaError(f"The exported program has the unknown constant {value['constant']!r}.")
    return constant


@cache
def _resolve_target(name: str) -> Callable[..., Any]:
    """Return the function or the tensor operator `name`. Nothing else can be called, and none of these opens a file."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    parts = name.split(".")
    if len(parts) == 3 and parts[0] in _NAMESPACES and parts[1] not in _FORBIDDEN_OPERATORS:
        if parts[0] == "torchvision":
            import torchvision  # noqa: F401  registers its operators
        target = getattr(getattr(getattr(torch.ops, parts[0]), parts[1], None), parts[2], None)
        if isinstance(target, torch._ops.OpOverload):
            return target
    raise AthenaError(
        f"The exported program calls {name}, which is not supported. Pass torch.export.load(path).module() instead."
    )


def _iterate_targets(graph: _Graph) -> Iterator[str]:
    for step in graph["steps"]:
        if "graph" in step:
            yield from _iterate_targets(step["graph"])
        elif "target" in step:
            yield step["target"]


class ExportedModel(nn.Module):
    """An exported program, which runs on the device of its tensors.

    Args:
        tensors: The `state_dict` of such a module: the program's tensors, and its description as JSON under "program".

    Attributes:
        shape: The input's (channels, height, width), if the program fixes it.
        fixed_batch_size: The batch size, if the program fixes it.

    Raises:
        AthenaError: If the description is damaged, or calls anything but tensor operators.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.training = False
        try:
            for name, tensor in tensors.items():
                self.register_buffer(name, tensor)
            self.code = tensors["program"].numpy().tobytes().decode()
            self._description = json.loads(self.code)
            for target in _iterate_targets(self._description["graph"]):
                _resolve_target(target)
            self.fixed_batch_size, *sizes = self._description["sizes"]
        except (KeyError, TypeError, ValueError) as error:
            raise AthenaError(f"The exported program is damaged: {error!r}.") from error
        self.shape: Any = None if None in sizes else tuple(sizes)

    def forward(self, images: Tensor) -> Any:
        """Return the program's output for `images` [N,C,H,W]."""
        description = self._description
        if any(size not in (None, actual) for size, actual in zip(description["sizes"], images.shape, strict=True)):
            raise ValueError(f"the program was exported for the shape {description['sizes']}")
        arguments = list(description["arguments"])
        arguments[description["image_index"]] = images.to(_decode_value(description["dtype"], {}, images.device))
        return self._run_graph(description["graph"], images.device, *arguments)

    def _run_graph(self, graph: _Graph, device: torch.device, *arguments: Any) -> Any:
        results = dict(zip(graph["inputs"], arguments, strict=True))
        for step in graph["steps"]:
            if "tensor" in step:
                results[step["name"]] = self._buffers[step["tensor"]]
            elif "graph" in step:
                results[step["name"]] = partial(self._run_graph, step["graph"], device)
            else:
                args, kwargs = _decode_value([step["args"], step["kwargs"]], results, device)
                results[step["name"]] = _resolve_target(step["target"])(*args, **kwargs)
            for name in step.get("releases", ()):
                results.pop(name, None)
        return _decode_value(graph["output"], results, device)
