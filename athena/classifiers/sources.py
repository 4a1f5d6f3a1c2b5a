"""From whatever the user has to a module, with its preprocessing and class names."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from torch import nn

from athena.classifiers import huggingface
from athena.classifiers.adapters import EstimatorModel, FunctionModel, ModelSource, get_module_kind
from athena.classifiers.exported_programs import convert_program, read_program_file
from athena.classifiers.hubs import HUB_PREFIXES, load_hub_model
from athena.classifiers.onnx_models import read_onnx_file
from athena.classifiers.protocol import Classifier
from athena.core import seeds
from athena.core.checkpoints import load_checkpoint
from athena.core.errors import AthenaError, require_counts
from athena.core.hardware import choose_device
from athena.core.image_io import CroppedShape, Shape
from athena.core.models import get_signature

_MODEL_SUFFIXES = ".onnx", ".pt2"


class ModelOptions(TypedDict, total=False):
    """The description of an external model, for `load_model`, `wrap` and the commands. None means not given.

    Attributes:
        mean: The mean that the model's input is normalized by: one value, or one for each channel, on the [0,1] scale.
        std: The standard deviation, likewise.
        shape: The input's (channels, height, width), to which image files are converted.
        crop: The fraction of an image file's shorter side to take from its center. By default all of it is used.
        classes: The names of the outputs.
        checkpoint: A weights file for a named model or a factory.
        output: The index or name of the output that holds the class scores, where the model has several.
        reject_class: The index of the class that means "rejected", for which `predict` returns -1.
        device: The device for a model that is built here. The caller's own module is not moved.
    """

    mean: Any
    std: Any
    shape: Shape | None
    crop: float | None
    classes: Sequence[str] | None
    checkpoint: str | PathLike[str] | None
    output: int | str | None
    reject_class: int | None
    device: str | torch.device | None


def open_model_source(model: object, **options: Unpack[ModelOptions]) -> ModelSource:
    """Return `model` as a module with its description. The arguments and errors are those of `load_model`."""
    for name in options.keys() - ModelOptions.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {name!r}. A model has {', '.join(ModelOptions.__annotations__)}.")
    classes = options.get("classes")
    options["classes"] = None if classes is None else list(classes)
    source = _open_model(model, options)
    checkpoint = options.get("checkpoint")
    if checkpoint is not None:
        if source.model is model or source.kind in ("function", "onnx", "pt2"):
            raise AthenaError("A checkpoint goes with a model's name, or with a function that builds an nn.Module.")
        has_normalization = options.get("mean") is not None
        if load_checkpoint(source.model, Path(checkpoint).expanduser(), ignore_normalization=has_normalization):
            source = replace(source, classes=None, class_aliases=None)
    if source.model is not model and source.kind != "function":
        source.model.to(choose_device(options.get("device")))
        if source.model.training:  # it was built here, so it need not be switched at every call
            source.model.eval()
    return _apply_options(source, options)


def _apply_options(source: ModelSource, options: ModelOptions) -> ModelSource:
    values: dict[str, Any] = {**options, "shape": _choose_shape(source.shape, options)}
    names = "mean", "std", "shape", "classes", "output", "reject_class"
    source = replace(source, **{name: values[name] for name in names if values.get(name) is not None})
    if source.reject_class is not None:
        require_counts(minimum=0, reject_class=source.reject_class)
        if source.classes is not None and len(source.classes) == source.reject_class:
            source = replace(source, classes=[*source.classes, "rejected"])
    return source if options.get("classes") is None else replace(source, class_aliases=None)


def _choose_shape(own_shape: Shape | None, options: ModelOptions) -> Shape | None:
    """Return the model's `own_shape`, with its preprocessing, unless the options give another shape or crop."""
    shape = options.get("shape") or own_shape
    crop = options.get("crop")
    if crop is not None and not 0 < crop <= 1:
        raise AthenaError(f"crop must be a fraction of the shorter side in (0, 1], such as 0.875, got {crop}.")
    if shape is None:
        if crop is not None:
            raise AthenaError("crop needs the model's shape: pass shape=(channels, height, width).")
        return None
    if len(shape) != 3:
        raise AthenaError(f"shape must be (channels, height, width), got {shape}.")
    require_counts(channels=shape[0], height=shape[1], width=shape[2])
    if crop is None and isinstance(shape, CroppedShape):
        return shape
    if crop is None and tuple(shape) == own_shape:
        return own_shape
    return CroppedShape.with_crop((shape[0], shape[1], shape[2]), crop or getattr(own_shape, "crop", None))


def _open_model(model: Any, options: ModelOptions) -> ModelSource:
    name = getattr(model, "__name__", type(model).__name__)
    if not isinstance(model, nn.Module | torch.export.ExportedProgram) and _is_factory(model):
        with seeds.seeded(0, "placeholder weights"):
            model = model()
    if isinstance(model, str | PathLike):
        return _open_named_model(model, options)
    if isinstance(model, torch.export.ExportedProgram):
        program = convert_program(model)
        return ModelSource(program, "pt2", name, program.shape)
    if isinstance(model, nn.Module):
        source = ModelSource(model, get_module_kind(model), name)
        if isinstance(model, Classifier):
            reject_class = getattr(model, "reject_class", None)
            return replace(source, shape=model.shape, classes=model.classes, reject_class=reject_class)
        is_described = huggingface.is_huggingface_model(model)
        return huggingface.describe_model(source, model, _has_normalization(options)) if is_described else source
    if hasattr(model, "classes_") and hasattr(model, "predict"):
        estimator = EstimatorModel(model, len(options.get("classes") or ()))
        return ModelSource(estimator, "function", name, classes=estimator.classes)
    if inspect.isclass(model):
        raise AthenaError(f"{name} needs arguments. Write a function that builds it from none.")
    if callable(model):
        return ModelSource(FunctionModel(model), "function", name)
    raise AthenaError(
        f"Can't use a {name}. Pass a module, a function, a fitted estimator, a name, or an .onnx or .pt2 file."
    )


def _has_normalization(options: ModelOptions) -> bool:
    return options.get("mean") is not None and options.get("std") is not None


def _is_factory(model: Any) -> bool:
    """Whether `model` can be called without arguments, and has no parameter that might take images."""
    signature = get_signature(model) if callable(model) else None
    if signature is None:
        return False
    try:
        signature.bind()
    except TypeError:
        return False
    parameters = signature.parameters.values()
    return inspect.isclass(model) or not any(item.kind == item.VAR_POSITIONAL for item in parameters)


def is_model_name(text: str) -> bool:
    """Whether `text` is something that `load_model` opens, as opposed to the directory of a saved zoo."""
    path = Path(text).expanduser()
    if path.is_dir():
        return huggingface.is_model_directory(path)
    has_model_suffix = path.suffix.lower() in _MODEL_SUFFIXES
    return path.is_file() or has_model_suffix or text.startswith(HUB_PREFIXES) or huggingface.is_hub_name(text)


def _open_named_model(name: str | PathLike[str], options: ModelOptions) -> ModelSource:
    path = Path(name).expanduser()
    is_pretrained = options.get("checkpoint") is None
    if path.suffix.lower() in _MODEL_SUFFIXES and not path.is_dir():
        if path.suffix.lower() == ".onnx":
            graph = read_onnx_file(path)
            return ModelSource(graph, "onnx", path.name, graph.shape)
        program = read_program_file(path)
        return ModelSource(program, "pt2", path.name, program.shape)
    if huggingface.is_model_directory(path):
        return huggingface.load_pretrained_model(str(path), is_pretrained, _has_normalization(options))
    if isinstance(name, str) and name.startswith(HUB_PREFIXES):
        return load_hub_model(name, pretrained=is_pretrained)
    if isinstance(name, str) and huggingface.is_hub_name(name):
        return huggingface.load_pretrained_model(name, is_pretrained, _has_normalization(options))
    raise AthenaError(
        f"{path} is neither an .onnx or .pt2 file nor a name such as timm/resnet18, torchvision/resnet18 or "
        "microsoft/resnet-50. Any other model needs the code that builds it: a function, or file.py:name on the "
        "command line."
    )
