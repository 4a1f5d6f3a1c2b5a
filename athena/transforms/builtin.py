"""Catalog entries, and the transformations that are built from them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_type_hints

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.files import format_validation_errors
from athena.transforms.base import BatchSource, GradientKind, Transform


@dataclass(frozen=True)
class CatalogEntry:
    """An operation with preset parameters.

    Attributes:
        operation: A function of [N,C,H,W] images and keyword parameters, whose annotations give their bounds.
        preset: Parameter values that replace the defaults of `operation`.
        gradient: The kind of gradient that `operation` attaches.
        is_randomized: Whether `operation` draws random numbers.
        is_capturable: Whether `operation` meets the conditions of `Transform.is_capturable`.
        is_mask: Whether `operation` keeps some pixels, sets the others to its `fill` parameter, and does nothing else.
        compute_statistics: Computes parameter values from training data.
        alias_of: The name of another entry that has the same operation.
        revision: Must be incremented whenever the output changes, because saved weights depend on the output.
    """

    operation: Callable[..., Tensor]
    preset: Mapping[str, Any] = field(default_factory=dict)
    gradient: GradientKind = "exact"
    is_randomized: bool = False
    is_capturable: bool = True
    is_mask: bool = False
    compute_statistics: Callable[[BatchSource], dict[str, Any]] | None = None
    alias_of: str | None = None
    revision: int = 1

    @property
    def defaults(self) -> dict[str, Any]:
        """The value of each parameter when the user sets none."""
        _, *parameters = inspect.signature(self.operation).parameters.values()
        return {parameter.name: self.preset.get(parameter.name, parameter.default) for parameter in parameters}


class BuiltinTransform(Transform):
    """A transformation from the catalog.

    Args:
        key: The name of `entry` in the catalog.
        entry: The operation and its preset.
        parameters: Values that replace those of the preset.
        label: The name of the transformation. The default is `key` with the parameters that differ from the preset.

    Raises:
        AthenaError: If a parameter is unknown or out of bounds.
    """

    def __init__(self, key: str, entry: CatalogEntry, parameters: Mapping[str, Any], label: str | None = None) -> None:
        defaults = entry.defaults
        settings = defaults | _validate_parameters(key, entry, parameters)
        overrides = ",".join(f"{name}={value}" for name, value in settings.items() if value != defaults[name])
        super().__init__(label or (f"{key}({overrides})" if overrides else key))
        self.key = key
        self.entry = entry
        self.settings = settings
        self._explicit_parameters = {name for name, value in parameters.items() if value is not None}

    @property
    def spec(self) -> dict[str, Any]:
        return {"name": self.key, "label": self.name, "revision": self.entry.revision, **self.settings}

    @property
    def is_randomized(self) -> bool:
        return self.entry.is_randomized

    @property
    def is_capturable(self) -> bool:
        return self.entry.is_capturable

    @property
    def gradient(self) -> GradientKind:
        return self.entry.gradient

    @property
    def has_fitted_parameters(self) -> bool:
        """Whether `fit` computes any parameter from the data."""
        return self.entry.compute_statistics is not None and any(
            value is None and name not in self._explicit_parameters for name, value in self.entry.defaults.items()
        )

    def compute_dependency_mask(self, height: int, width: int) -> Tensor:
        if not self.entry.is_mask:
            return super().compute_dependency_mask(height, width)
        # Running the operation itself means that the mask, which certificates rely on, can't disagree with it.
        white_image = torch.ones(1, 1, height, width, device="cpu")
        return self.entry.operation(white_image, **self.settings | {"fill": 0.0})[0, 0].bool()

    def fit_batches(self, batches: BatchSource) -> None:
        if self.entry.compute_statistics is not None:
            statistics = self.entry.compute_statistics(batches)
            self.settings |= {name: statistics[name] for name in statistics.keys() - self._explicit_parameters}

    def _transform_batch(self, images: Tensor) -> Tensor:
        return self.entry.operation(images, **self.settings)


def _validate_parameters(key: str, entry: CatalogEntry, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return `parameters`, converted to the types and checked against the bounds that `entry.operation` annotates."""
    annotations = get_type_hints(entry.operation, include_extras=True)
    validated_parameters = {}
    for name, value in parameters.items():
        if name not in entry.defaults:
            raise build_unknown_name_error(f"{key} parameter", name, entry.defaults)
        try:
            validated_parameters[name] = TypeAdapter(annotations[name]).validate_python(value)
        except ValidationError as error:
            raise AthenaError(f"Invalid {name}={value!r} for {key}: {format_validation_errors(error)}.") from error
    return validated_parameters
