"""Surrogate gradients for data-dependent masks, whose jumps the true gradient misses (as in k-winners-take-all)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_COMPARISON_SIGNS = {"gt": 1, "ge": 1, "__gt__": 1, "__ge__": 1, "lt": -1, "le": -1, "__lt__": -1, "__le__": -1}
_CAST_FUNCTIONS = {"to", "float", "double", "type", "type_as"}
_PRODUCT_FUNCTIONS = {"mul", "__mul__", "__rmul__"}
_SIGMOID_WIDTH = 0.05


class SoftMasks:
    """Follows the masks of one forward pass, from the comparison or `topk` that makes each to its use."""

    def __init__(self) -> None:
        # Each term is zero, and has the gradient of a sigmoid in place of its mask's step.
        self._terms: dict[Tensor, Tensor] = {}
        self._sources: dict[Tensor, Tensor] = {}

    def run(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return `func(*args, **kwargs)`, with the gradient of any mask that it applies added."""
        output = func(*args, **kwargs)
        first = args[0]
        if isinstance(first, Tensor) and first.requires_grad:
            if name in _COMPARISON_SIGNS and len(args) == 2:
                self._terms[output] = _build_term(_COMPARISON_SIGNS[name] * (first - args[1]))
            elif name == "topk" and kwargs.get("largest", True) and len(args) <= 3:
                dimension = kwargs.get("dim", args[2] if len(args) == 3 else -1)
                self._terms[output.indices] = _build_term(first - output.values.amin(dimension, keepdim=True))
                self._sources[output.indices] = first
        terms = [self._terms.get(value) if isinstance(value, Tensor) else None for value in args]
        index = next((index for index, term in enumerate(terms) if term is not None), None)
        if index is None or not (isinstance(output, Tensor) and output.is_floating_point()):
            return output
        jump = self._compute_jump(name, args, index)
        if jump is None or (name.startswith("scatter") and output.shape != self._terms[args[index]].shape):
            return output
        # An infinite fill value would turn the zero term into NaN.
        term = (self._terms[args[index]] * torch.as_tensor(jump).detach().nan_to_num(0, 0, 0)).to(output.dtype)
        return output.add_(term) if output is first else output + term

    def _compute_jump(self, name: str, args: Sequence[Any], mask_index: int) -> Tensor | float | None:
        """Return how the output changes where the mask turns on, or None if `name` does not apply a mask."""
        if args[mask_index] in self._sources:
            if not name.startswith("scatter") or len(args) != 4:
                return None
            return self._sources[args[mask_index]] if isinstance(args[3], Tensor) and args[3].requires_grad else 1.0
        if name in _CAST_FUNCTIONS and mask_index == 0:
            return 1.0
        if name in _PRODUCT_FUNCTIONS and len(args) == 2:
            return args[1 - mask_index]
        if name == "where" and len(args) == 3:
            return args[1 - mask_index] - args[2]
        if name == "masked_fill" and len(args) == 3:
            return args[2] - args[0]
        return None


def _build_term(difference: Tensor) -> Tensor:
    sigmoid = torch.sigmoid(difference / (_SIGMOID_WIDTH * difference.detach().std(correction=0).clamp_min(1e-12)))
    return sigmoid - sigmoid.detach()
