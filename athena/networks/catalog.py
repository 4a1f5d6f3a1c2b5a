"""Networks by name, and from the user's factory."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import nn

from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.image_io import Shape
from athena.core.models import LogitReader, get_signature, use_eval_mode
from athena.networks.classical import EstimatorNetwork, is_estimator
from athena.networks.convolutional import ShakeBlock, WideBlock, build_resnet, small_cnn
from athena.networks.layout import Normalize
from athena.networks.scattering import ScatterLinear

NetworkFactory = Callable[..., nn.Module]
"""Builds a new network, from the image shape and the number of classes, or from no arguments."""

_FACTORY_USAGE = "network must be a name, or a function that builds a new nn.Module from (shape, classes) or nothing"


def _build_mlp(shape: Shape, class_count: int) -> nn.Module:
    hidden_layer = nn.Linear(math.prod(shape), 256)
    return nn.Sequential(Normalize(), nn.Flatten(), hidden_layer, nn.ReLU(), nn.Linear(256, class_count))


# A smooth activation improves adversarial training (Xie et al. 2020).
_build_silu_resnet = partial(build_resnet, blocks_per_stage=2, block=WideBlock, activation=nn.SiLU)

NETWORKS: dict[str, NetworkFactory] = {
    "small-cnn": small_cnn,
    "mlp": _build_mlp,
    "scatter-linear": ScatterLinear,
    "resnet8": partial(build_resnet, widths=(32, 64, 128), blocks_per_stage=1),
    "resnet20": partial(build_resnet, widths=(16, 32, 64), blocks_per_stage=3),
    "resnet18": partial(build_resnet, widths=(64, 128, 256, 512), blocks_per_stage=2),
    "preact-resnet18": partial(_build_silu_resnet, widths=(64, 128, 256, 512)),
    "wrn-16-8": partial(_build_silu_resnet, widths=(128, 256, 512)),
    "wrn-28-10": partial(build_resnet, widths=(160, 320, 640), blocks_per_stage=4, block=WideBlock),
    "shake-shake-26": partial(build_resnet, widths=(96, 192, 384), blocks_per_stage=4, block=ShakeBlock),
}


def build_network(network: str | NetworkFactory, shape: Shape, classes: int) -> nn.Module:
    """Build a randomly initialized network.

    Args:
        network: A key of `NETWORKS`, or the user's factory.
        shape: The (channels, height, width) of the images.
        classes: The number of classes K.

    Returns:
        A module from images [N,C,H,W] in [0,1] to logits [N,K].

    Raises:
        AthenaError: If the name is unknown, or the factory can't be called or returns no `nn.Module`.
    """
    if isinstance(network, str):
        if network not in NETWORKS:
            raise build_unknown_name_error("network", network, NETWORKS)
        return NETWORKS[network](shape, classes)
    if isinstance(network, nn.Module) or not callable(network):
        raise AthenaError(f"{_FACTORY_USAGE}, got a {type(network).__name__} object.")
    signature = get_signature(network)
    needs_arguments = signature is not None and any(
        parameter.default is parameter.empty and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in signature.parameters.values()
    )
    try:
        module = network(shape, classes) if needs_arguments else network()
    except TypeError as error:
        raise AthenaError(f"{_FACTORY_USAGE}. With shape={shape}, the call failed: {error}") from error
    if not isinstance(module, nn.Module):
        raise AthenaError(f"{_FACTORY_USAGE}, but this one returned a {type(module).__name__}.")
    return module


def create_checked_network(network: str | NetworkFactory, shape: Shape, classes: int) -> nn.Module:
    """Build a network on the CPU, and verify its output shape.

    Args:
        network: As for `build_network`, or a scikit-learn classifier or its name.
        shape: The (channels, height, width) of the images.
        classes: The number of classes K.

    Returns:
        A module that shares no weights with any other, even if the factory always returns the same object.

    Raises:
        AthenaError: If the network can't be built, fails on images of `shape`, or doesn't return K scores.
    """
    if is_estimator(network):
        return EstimatorNetwork(small_cnn(shape, classes), classes)
    module = deepcopy(build_network(network, shape, classes))
    with use_eval_mode(module), torch.no_grad():
        logits = LogitReader()(module.cpu(), torch.zeros(2, *shape))
    if logits.shape[1] != classes:
        raise AthenaError(f"The network returns {logits.shape[1]} scores, but the data has {classes} classes.")
    return module
