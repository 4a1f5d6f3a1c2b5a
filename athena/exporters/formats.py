"""The file formats of an export. Each serializes a module, and loads the bytes again as a function."""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from athena.ensemble import onnx_runtime

OUTPUT_NAMES = ("labels", "scores")


@dataclass(frozen=True)
class SerializedModel:
    """A module with the outputs `OUTPUT_NAMES`, in a file format.

    Attributes:
        content: The bytes of the file.
        run: Maps images [N,C,H,W] to the module's outputs, computed from the serialized graph.
    """

    content: bytes
    run: Callable[[Tensor], Sequence[Tensor]]


def serialize_onnx(module: nn.Module, images: Tensor, classes: list[str] | None) -> SerializedModel:
    """Return `module` as ONNX for any number of `images`, with `classes` as JSON in the metadata."""
    graph = onnx_runtime.convert_to_onnx(onnx_runtime.export_program(module, images), OUTPUT_NAMES)
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the exporting machine
    graph.metadata_props.add(key="classes", value=json.dumps(classes))
    content = graph.SerializeToString()
    session = onnx_runtime.create_session(content)

    def run_session(batch: Tensor) -> list[Tensor]:
        return [torch.from_numpy(output) for output in session.run(None, {"images": batch.numpy()})]

    return SerializedModel(content, run_session)


def serialize_pt2(module: nn.Module, images: Tensor, classes: list[str] | None) -> SerializedModel:
    """Return `module` as a `torch.export` archive for any number of `images`, with `classes` as an extra JSON file."""
    program = onnx_runtime.export_program(module, images)
    program.example_inputs = None  # the sample images may be private
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    with onnx_runtime.silence_exporter():
        torch.export.save(program, buffer, extra_files={"classes": json.dumps(classes)})
        content = buffer.getvalue()
        return SerializedModel(content, torch.export.load(io.BytesIO(content)).module())


SERIALIZER_BY_SUFFIX = {".onnx": serialize_onnx, ".pt2": serialize_pt2}
