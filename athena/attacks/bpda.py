"""Backward-pass differentiable approximation (Athalye et al. 2018), applied to a forward pass as it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from athena.attacks.soft_masks import SoftMasks
from athena.core.models import enable_gradients

_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "round_", "floor_", "ceil_", "trunc_"}
_LAYER_FUNCTIONS = {"conv2d", "linear", "matmul", "mm", "__matmul__"}
_GRADIENT_FUNCTIONS = {"grad", "backward"}
_CONVERSION_FUNCTIONS = {"numpy", "__array__", "__float__"}


class InnerGradientCall(BaseException):
    """Ends a forward pass at its first gradient computation. No `except Exception` in a model catches it."""


class BPDAMode(TorchFunctionMode):
    """Restores the gradient of one forward pass, without changing the model or any value that it computes.

    Rounding passes gradients straight through, a mask has the gradient of a sigmoid, `detach` and `no_grad` have no
    effect, and a gradient that is not finite becomes zero at the operation where it arises.

    Args:
        images: The input [N,C,H,W] of the pass.
        class_count: The number of classes K.
        bypass_preprocessing: Whether to link every layer whose input correlates with `images` to them by the identity.
            Otherwise that is done only where the input has no gradient.

    Attributes:
        logits: The outputs [N,K] of the layers that give one score for each class: the logits behind a vote, a softmax
            or any other final step.

    Raises:
        InnerGradientCall: When the model computes a gradient itself, as test-time purification does. `logits` then
            holds those of the inner network on the unpurified input.
    """

    def __init__(self, images: Tensor, class_count: int, *, bypass_preprocessing: bool) -> None:
        super().__init__()
        self.images = images
        self.class_count = class_count
        self.bypass_preprocessing = bypass_preprocessing
        self.logits: list[Tensor] = []
        self._soft_masks = SoftMasks()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _GRADIENT_FUNCTIONS and self.logits:
            raise InnerGradientCall
        if not args or not isinstance(args[0], Tensor | list | tuple):
            return func(*args, **kwargs)
        first, *other_args = args
        with enable_gradients():
            if isinstance(first, Tensor) and first.requires_grad:
                if name == "detach":
                    return first
                if name in _CONVERSION_FUNCTIONS:
                    return func(first.detach(), *other_args, **kwargs)
                if name in _STEP_FUNCTIONS:
                    stepped = func(first.detach().clone(), *other_args, **kwargs) + (first - first.detach())
                    return first.copy_(stepped) if name.endswith("_") else stepped
            is_layer = name in _LAYER_FUNCTIONS and isinstance(first, Tensor)
            args = [self._link_to_images(first) if is_layer else first, *other_args]
            output = self._soft_masks.run(name, func, args, kwargs)
            if is_layer and output.shape == (len(self.images), self.class_count):
                self.logits.append(output.float().clone())
            if isinstance(output, Tensor) and output.grad_fn is not None and not is_layer:
                output.register_hook(_zero_nonfinite_values)
            return output

    def _link_to_images(self, layer_input: Tensor) -> Tensor:
        images = self.images
        has_image_size = layer_input.numel() == images.numel() and len(layer_input) == len(images)
        if not has_image_size or (layer_input.requires_grad and not self.bypass_preprocessing):
            return layer_input
        covariances = torch.stack([layer_input.detach().flatten().float(), images.detach().flatten()]).cov()
        (input_variance, covariance), (_, image_variance) = covariances
        # A hidden layer can have as many values as the image by chance.
        if not covariance.abs() > 0.3 * (input_variance * image_variance).sqrt():
            return layer_input
        link = (images - images.detach()) * covariance / image_variance
        return layer_input.detach() + link.reshape(layer_input.shape).to(layer_input.dtype)


def _zero_nonfinite_values(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, 0, 0)
