"""Frozen copies of networks, prepared once for inference and input gradients."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from athena.core import seeds
from athena.core.hardware import use_precision
from athena.core.model_state import StateGuard
from athena.core.models import LogitReader, use_eval_mode
from athena.ensemble.engine import has_fixed_features
from athena.ensemble.folding import fold_batch_norms
from athena.ensemble.member import Member, compute_network_logits
from athena.ensemble.overrides import is_unmodified

_RELATIVE_TOLERANCE = 2e-4


class FrozenNetwork(nn.Module):
    """A private copy of a network, with constant weights and modes, that returns float32 logits [N,K].

    Args:
        network: The copy, which is already in the mode in which it is evaluated.

    Attributes:
        session: An equivalent function on another runtime, or None. It is used for float32 CPU images of shape
            `session_shape` that need no gradient.
    """

    returns_logits = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.session: Callable[[Tensor], Tensor] | None = None
        self.session_shape = torch.Size()
        self.training = False
        self._read_logits = LogitReader()

    def forward(self, images: Tensor) -> Tensor:
        """Return logits [N,K] for validated `images` [N,C,H,W]."""
        needs_torch = images.requires_grad or torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting()
        if self.session and not needs_torch and images.is_cpu and images.shape[1:] == self.session_shape:
            return self.session(images)
        return compute_network_logits(self.network, self._read_logits, images)

    def get_surrogates(self) -> dict[str, nn.Module]:
        """Return the surrogates that the network offers, so that attacks on the copy are as strong."""
        return getattr(self.network, "get_surrogates", dict)()

    def train(self, mode: bool = True) -> Self:
        """Ignore `mode`: folded weights are valid only in the mode in which they were frozen."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"session": None}  # a session can't be copied or pickled


def freeze_network(network: nn.Module, images: Tensor) -> FrozenNetwork | None:
    """Return a copy of `network` with folded batch norms and channels-last weights.

    Args:
        network: Any network. It is not modified.
        images: Validated inputs [N,C,H,W] on which the copy must reproduce the logits of `network`.

    Returns:
        The copy, or None if `network` has no parameters, draws random numbers, or can't be reproduced.
    """
    if isinstance(network, FrozenNetwork):
        return network
    if next(network.parameters(), None) is None:
        return None
    with torch.inference_mode(False), torch.no_grad(), use_precision(images.device, use_bfloat16=False):
        with use_eval_mode(network), seeds.seeded(0, "freeze"), seeds.detect_random_draws() as draws:
            expected_logits = compute_network_logits(network, LogitReader(), images)
        if draws.has_drawn:
            return None
        for memory_format in (torch.channels_last, torch.contiguous_format):
            guard = StateGuard(network)  # a copy shares closures, through which it may reach the original
            with suppress(Exception):  # user code can fail in any way, as `Tensor.view` does on channels-last features
                with guard.protect_state():
                    frozen_network = _copy_and_fold(network, memory_format)
                    # Separate calls show that images are independent, which padded and regrouped batches rely on.
                    logits = torch.cat([frozen_network(images[:1]), frozen_network(images[1:])])
                if are_logits_close(logits, expected_logits) and not guard.has_side_effects:
                    return frozen_network
    return None


def freeze_members(members: Sequence[Member], images: Tensor) -> list[Member]:
    """Return `members` with frozen networks, checked on validated `images`. One that can't be frozen is unchanged."""
    frozen_by_network: dict[nn.Module, FrozenNetwork | None] = {}
    frozen_members = []
    for member in members:
        frozen_network = None
        if is_unmodified(member, Member) and not has_fixed_features(member):
            if member.network not in frozen_by_network:
                frozen_by_network[member.network] = freeze_network(member.network, images)
            frozen_network = frozen_by_network[member.network]
        if frozen_network is None:
            frozen_members.append(member)
        else:
            frozen_members.append(Member(member.transform, frozen_network, name=member.name))
            frozen_members[-1].part = member.part
    return frozen_members


def are_logits_close(logits: Tensor, expected_logits: Tensor) -> bool:
    """Return whether `logits` equals `expected_logits` up to float32 round-off, at the scale of the median logit."""
    tolerance = _RELATIVE_TOLERANCE * float(expected_logits.abs().nan_to_num(posinf=0).median())
    return logits.shape == expected_logits.shape and torch.allclose(
        logits, expected_logits, rtol=_RELATIVE_TOLERANCE, atol=tolerance
    )


def _copy_and_fold(network: nn.Module, memory_format: torch.memory_format) -> FrozenNetwork:
    with use_eval_mode(network):
        network_copy = copy.deepcopy(network).requires_grad_(False)
    network_copy.zero_grad()
    fold_batch_norms(network_copy)
    for layer in network_copy.modules():
        if type(layer) is nn.Conv2d:
            layer.weight.data = layer.weight.data.to(memory_format=memory_format)
    return FrozenNetwork(network_copy)
