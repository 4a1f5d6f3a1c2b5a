"""Modules that put a model behind its normalization, or around a function or an estimator."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from athena.classifiers.quantized import is_quantized
from athena.classifiers.surrogates import SurrogateCache, SurrogateProposal
from athena.core.errors import AthenaError
from athena.core.hardware import choose_device, get_model_device
from athena.core.image_io import Shape
from athena.core.inputs import as_tensor
from athena.core.model_outputs import OutputKey
from athena.core.models import LogitReader, find_image_keyword, use_eval_mode
from athena.networks.classical import compute_estimator_logits, scatter_class_scores
from athena.networks.formulas import build_score_function

ModelKind = Literal["module", "timm", "torchvision", "huggingface", "onnx", "pt2", "function"]

_MAX_ESTIMATOR_LABEL = 1000


@dataclass(frozen=True)
class ModelSource:
    """A model with what is known about its input and its outputs. The fields are those of `load_model`.

    Attributes:
        class_aliases: Other names of the classes, such as WordNet ids, with their labels.
        is_bgr: Whether the model takes the channels in reverse order.
    """

    model: nn.Module
    kind: ModelKind
    name: str
    shape: Shape | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] | None = None
    output: OutputKey | None = None
    reject_class: int | None = None
    class_aliases: Mapping[str, int] | None = None
    is_bgr: bool = False

    @property
    def stored_module(self) -> nn.Module:
        """The module whose `state_dict` a saved zoo holds. Packed quantized weights can't be stored."""
        return nn.Module() if self.kind == "function" else self.model

    def build_network(self, *, default_output: int | None = None) -> "NormalizedModel":
        """Return the model as a module from images in [0,1] to logits. `default_output` is as for `LogitReader`."""
        class_count = len(self.classes) if self.classes else None
        reader = LogitReader(output=self.output, class_count=class_count, default_output=default_output)
        reader.image_shape = self.shape
        return NormalizedModel(self.model, self.mean, self.std, reader, is_bgr=self.is_bgr)


def get_module_kind(model: nn.Module) -> ModelKind:
    """Return "module", or "function" if the weights of `model` can't be stored and only its outputs identify it."""
    return "function" if is_quantized(model) else "module"


class NormalizedModel(nn.Module):
    """A model behind its normalization, so that perturbation budgets are in pixel units. It returns logits [N,K].

    The model runs in its evaluation mode (see `use_eval_mode`) unless `train()` was called on this module.

    Args:
        model: A module from normalized images to class scores in any form.
        mean: One value, or one for each channel, on the [0,1] scale. None means 0.
        std: Likewise. None means 1.
        reader: The reader of the model's outputs, if it needs options.
        is_bgr: Whether to reverse the order of the channels before normalizing.

    Raises:
        AthenaError: If `mean` or `std` is not on the [0,1] scale.
    """

    returns_logits = True
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: nn.Module,
        mean: object = None,
        std: object = None,
        reader: LogitReader | None = None,
        *,
        is_bgr: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.is_bgr = is_bgr
        self.training = False
        self._read_logits = reader or LogitReader()
        self._surrogates = SurrogateCache()
        device = get_model_device(model, torch.device("cpu"))
        with torch.inference_mode(False):
            for name, values, default in (("mean", mean, 0.0), ("std", std, 1.0)):
                column = as_tensor(default if values is None else values, name).float().reshape(-1, 1, 1)
                self.register_buffer(name, column.to(device, copy=True), persistent=False)
        if not ((self.mean.abs() <= 1).all() and (self.std > 0).all() and (self.std <= 10).all()):
            raise AthenaError(
                f"mean and std must be on the [0,1] scale with std > 0, got mean={mean} and std={std}. "
                "Divide values on the 0-255 scale by 255."
            )

    def forward(self, images: Tensor) -> Tensor:
        """Return float32 logits [N,K] for `images` [N,C,H,W] in [0,1]."""
        mean = self.mean
        std = self.std
        if {mean.shape[0], std.shape[0]} - {1, int(images.shape[1])}:
            raise AthenaError(f"mean and std need one value, or one for each of the {images.shape[1]} channels.")
        inputs = ((images.flip(1) if self.is_bgr else images) - mean) / std
        model = self.model
        with nullcontext() if self.training else use_eval_mode(model):
            return self._read_logits(model, inputs)

    def get_surrogates(self) -> dict[str, nn.Module]:
        """Return, by name, differentiable modules that approximate a model which has no gradient of its own."""
        return self._surrogates.get_surrogates(self, self.model, self._read_logits, self._replace_model)

    def _replace_model(self, model: nn.Module) -> nn.Module:
        return NormalizedModel(model, self.mean, self.std, self._read_logits.copy_output_format(), is_bgr=self.is_bgr)


_INPUT_CONVERSIONS: dict[str, Callable[[Tensor], Any]] = {
    "tensor": lambda images: images,
    "accelerator tensor": lambda images: images.to(choose_device()),
    "CPU tensor": lambda images: images.cpu(),
    "detached tensor": lambda images: images.detach().cpu(),
    "array": lambda images: images.detach().cpu().numpy(),
}


class FunctionModel(nn.Module):
    """A `function` of a float32 batch [N,C,H,W], which gets the first of `_INPUT_CONVERSIONS` that it accepts."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.training = False
        self._keyword = find_image_keyword(function)
        self._input_type = "tensor"

    def forward(self, images: Tensor) -> Any:
        """Return the function's own output for `images`."""
        errors: dict[str, Exception] = {}
        for input_type in dict.fromkeys([self._input_type, *_INPUT_CONVERSIONS]):
            inputs = _INPUT_CONVERSIONS[input_type](images)
            if inputs is images and "tensor" in errors:
                continue
            try:
                output = self.function(inputs) if self._keyword is None else self.function(**{self._keyword: inputs})
            except torch.OutOfMemoryError:
                raise
            except (TypeError, AttributeError, RuntimeError, ValueError, AssertionError) as error:
                errors[input_type] = error
            else:
                self._input_type = input_type
                return output
        raise RuntimeError(f"given a tensor: {errors['tensor']}; given an array: {errors['array']}") from errors[
            "tensor"
        ]


class EstimatorModel(nn.Module):
    """A fitted scikit-learn classifier of flattened images. Its argmax is the estimator's own prediction.

    Args:
        estimator: Any object with `classes_` and `predict`.
        class_count: The number of class names that the user gave, or 0.

    Attributes:
        classes: The name of each output. Where `classes_` are small integers, each is the index of its output, and an
            integer that is missing among them is a class that is never predicted.
        class_aliases: Otherwise, the index of each of `classes_`.
    """

    def __init__(self, estimator: Any, class_count: int) -> None:
        super().__init__()
        self.estimator = estimator
        self.training = False
        labels = np.asarray(estimator.classes_)
        are_indices = labels.dtype.kind in "biuf" and bool(np.isin(labels, range(_MAX_ESTIMATOR_LABEL)).all())
        if are_indices and class_count != len(labels):
            self._class_indices = labels.astype(int).tolist()
            self.classes = list(map(str, range(max(class_count, max(self._class_indices) + 1))))
        else:
            self._class_indices = list(range(len(labels)))
            self.classes = list(map(str, labels))
            self.class_aliases = {name: index for index, name in enumerate(self.classes)}
        self._score_function: Callable[[Tensor], Tensor] | None = None

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [N,K] of `images`."""
        if self._score_function is None:
            logits = compute_estimator_logits(self.estimator, images, probability_offset=1e-30, use_predict=True)
        else:
            logits = self._score_function(images.flatten(1))
        return scatter_class_scores(logits, self._class_indices, len(self.classes))

    def propose_surrogates(self) -> list[SurrogateProposal]:
        """Return the closed form of a linear model or a kernel SVM, which needs no verification."""
        surrogate = copy(self)
        surrogate._score_function = build_score_function(self.estimator)
        return [SurrogateProposal("closed form", surrogate, None)] if surrogate._score_function else []
