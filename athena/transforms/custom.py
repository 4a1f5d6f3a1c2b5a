"""A user's function or module as a transformation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.hardware import choose_device, get_model_device
from athena.core.inputs import as_tensor, to_float
from athena.core.models import enable_gradients, use_eval_mode
from athena.transforms.base import BatchSource, GradientKind, Transform
from athena.transforms.gradient_repair import call_with_gradient_repair, compute_movement_gradient
from athena.transforms.ops.gradients import attach_custom_gradient, clip_to_unit_range
from athena.transforms.probing import TransformProperties, build_probe_images, probe_function


class CustomTransform(Transform):
    """Makes a function of [N,C,H,W] images meet the contract of `Transform`. It is probed once for each image shape.

    A function that is randomized, or whose output depends on the rest of the batch, is called once for each image. One
    without a usable gradient gets a BPDA approximation: the identity, or the same movement if it moves pixels.

    A module runs on the device of its parameters or buffers. Any other function runs on the device of the images, or
    else on the first of the CPU and the default accelerator that it accepts. The output is on the device of the images.

    Args:
        function: Returns a tensor or array of the shape of its input, as floats in [0,1] or as uint8.
        name: The default is the name of `function`.
    """

    def __init__(self, function: Callable[[Tensor], Any], name: str | None = None) -> None:
        super().__init__(name or getattr(function, "__name__", type(function).__name__).strip("<>"))
        self.function = function
        self._properties: dict[tuple[torch.Size, torch.device], TransformProperties] = {}

    @property
    def spec(self) -> dict[str, Any]:
        signature = next((properties.signature for properties in self._properties.values()), [])
        return {"name": "custom", "label": self.name, "signature": signature}

    @property
    def is_randomized(self) -> bool:
        return any(properties.is_randomized for properties in self._properties.values())

    @property
    def gradient(self) -> GradientKind:
        for properties in self._properties.values():
            if properties.has_nonfinite_gradient or properties.source_indices is not None:
                return "smooth"
            if not properties.is_differentiable:
                return "identity"
        return "exact"

    @property
    def uses_surrogate_gradient(self) -> bool:
        """Whether the gradient is a BPDA approximation, which an evaluation result reports."""
        return self.gradient != "exact"

    def fit_batches(self, batches: BatchSource) -> None:
        self._properties.clear()
        self.run(next(iter(batches()))[:1])

    def _transform_batch(self, images: Tensor) -> Tensor:
        key = images.shape[1:], get_model_device(self, images.device)
        if key not in self._properties:
            self._properties[key] = self._probe_devices(*key)
        properties = self._properties[key]
        inputs = images.to(properties.device)
        seed = seeds.draw_seed() if properties.is_randomized else 0
        fallback = partial(compute_movement_gradient, source_indices=properties.source_indices)

        def call_on_batch(batch: Tensor) -> Tensor:
            chunks = batch.split(1 if properties.needs_single_images else len(batch))
            return torch.cat([self._call_function(chunk) for chunk in chunks])

        if properties.is_differentiable:
            output = clip_to_unit_range(call_with_gradient_repair(call_on_batch, inputs, seed=seed, fallback=fallback))
        else:
            with seeds.seeded(seed):
                exact = call_on_batch(inputs.detach()).detach().clamp(0, 1)
            output = attach_custom_gradient(fallback, inputs, exact=exact)
        return output.to(images.device)

    def _call_function(self, images: Tensor) -> Tensor:
        """Call the function in evaluation mode on a copy of `images`, and convert its output to their type."""
        with use_eval_mode(self.function if isinstance(self.function, nn.Module) else self):
            output = as_tensor(self.function(images.clone()), f"output of the transformation {self.name}")
        if output.shape != images.shape:
            raise AthenaError(
                f"The transformation {self.name} must keep the shape {tuple(images.shape)}, "
                f"but it returned {tuple(output.shape)}."
            )
        return to_float(output).to(images)

    def _probe_devices(self, image_shape: torch.Size, preferred_device: torch.device) -> TransformProperties:
        """Probe the function on the first device that it accepts: it may use NumPy, or hold tensors on a GPU."""
        errors = []
        for device in dict.fromkeys([preferred_device, torch.device("cpu"), choose_device()]):
            try:
                with seeds.seeded(0, "properties"), enable_gradients():
                    return probe_function(self._call_function, build_probe_images(image_shape).to(device), self.name)
            except torch.OutOfMemoryError:
                raise
            except (TypeError, ValueError, RuntimeError, AttributeError) as error:
                errors.append(error)
        raise AthenaError(
            f"The transformation {self.name} failed on a float32 [N,C,H,W] tensor on {preferred_device}: {errors[0]}"
        ) from errors[0]


def custom(function: Callable[[Tensor], Any], *, name: str | None = None) -> Transform:
    """Build a transformation from a function or a module.

    Args:
        function: Maps a float32 [N,C,H,W] tensor in [0,1] to a tensor or array of the same shape.
        name: Identifies the transformation in a zoo. The default is the name of `function`.

    Returns:
        A transformation, which probes `function` on first use.

    Raises:
        AthenaError: If `function` is not callable.
    """
    if not callable(function):
        raise AthenaError(f"A transformation must be a name, a function or a module, not {type(function).__name__}.")
    return CustomTransform(function, name)
