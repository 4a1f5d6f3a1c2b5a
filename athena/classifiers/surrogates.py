"""Differentiable approximations of models that have no gradient, checked against the real model's logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from athena.classifiers.quantized import QUANTIZED_TOLERANCE, FloatModel, is_quantized
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.hardware import get_model_device, use_precision
from athena.core.models import LogitReader, enable_gradients

_MIN_RELIABLE_LOGIT = -60.0  # below this, a logit comes from a probability that was clamped


@dataclass(frozen=True)
class SurrogateProposal:
    """A `module` with the input and outputs of the real model, which a model's `propose_surrogates()` returns.

    Attributes:
        tolerance: The largest relative error of its logits that is accepted, or None if it is exact by construction.
    """

    name: str
    module: nn.Module
    tolerance: float | None


class SurrogateCache:
    """The surrogates of one model, which are built at the first request and are not pickled or copied."""

    def __init__(self) -> None:
        self._surrogates: dict[str, nn.Module] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SurrogateCache, ()

    def get_surrogates(
        self, network: nn.Module, model: nn.Module, reader: LogitReader, adapt: Callable[[nn.Module], nn.Module]
    ) -> dict[str, nn.Module]:
        """Return the verified surrogates of `network` by name, on its device.

        Args:
            network: The module from images in [0,1] to the real logits.
            model: The model inside `network`.
            reader: The reader of `model`, which knows the image shape once it has been called.
            adapt: A function that gives a replacement for `model` the interface of `network`.
        """
        if reader.image_shape is None:
            return {}
        device = get_model_device(network, torch.device("cpu"))
        if self._surrogates is None:
            with enable_gradients(), seeds.seeded(0, "surrogate"), use_precision(device, use_bfloat16=False):
                proposals = _propose_surrogates(model)
                images = seeds.draw_uniform(torch.empty(3, *reader.image_shape, device=device))
                with torch.no_grad():
                    logits = network(images) if proposals else images
                surrogates = [(proposal, adapt(proposal.module).to(device)) for proposal in proposals]
                self._surrogates = {
                    proposal.name: surrogate
                    for proposal, surrogate in surrogates
                    if proposal.tolerance is None or _is_faithful(surrogate, images, logits, proposal.tolerance)
                }
        return {name: surrogate.to(device) for name, surrogate in self._surrogates.items()}


def _propose_surrogates(model: Any) -> list[SurrogateProposal]:
    if hasattr(model, "propose_surrogates"):
        return list(model.propose_surrogates())
    if hasattr(model, "get_surrogates"):
        return [SurrogateProposal(name, surrogate, None) for name, surrogate in model.get_surrogates().items()]
    return [SurrogateProposal("float model", FloatModel(model), QUANTIZED_TOLERANCE)] if is_quantized(model) else []


def _is_faithful(surrogate: nn.Module, images: Tensor, logits: Tensor, tolerance: float) -> bool:
    """Whether `surrogate` has a gradient, and gives the real `logits` of `images` within the relative `tolerance`."""
    expected = logits.log_softmax(1)
    inputs = images.clone().requires_grad_()
    try:
        actual = surrogate(inputs).log_softmax(1)
        (gradient,) = torch.autograd.grad(actual.gather(1, expected.topk(2).indices[:, 1:]).sum(), inputs)
    except torch.OutOfMemoryError:
        raise
    except (AthenaError, RuntimeError, TypeError, KeyError, AttributeError):  # an operator was converted incorrectly
        return False
    if actual.shape != expected.shape or not (gradient.isfinite().all() and gradient.any()):
        return False
    is_reliable = expected > _MIN_RELIABLE_LOGIT
    error = (actual.detach() - expected)[is_reliable].norm()
    return bool(error <= tolerance * (expected - expected.amax(1, keepdim=True))[is_reliable].norm())
