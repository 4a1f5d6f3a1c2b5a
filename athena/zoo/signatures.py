"""Recognizing the user's network factory, which is supplied again at loading and may have been edited since."""

import hashlib
import math

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.hardware import use_precision
from athena.core.image_io import Shape
from athena.ensemble import Member
from athena.networks import NetworkFactory
from athena.networks.classical import describe_estimator, is_estimator
from athena.zoo.manifest import NetworkRecord
from athena.zoo.migration import get_saved_layer_name
from athena.zoo.pretrained import create_member_network

_PROJECTION_COUNT = 4
_RELATIVE_TOLERANCE = 1e-3


def describe_network(network: str | NetworkFactory, shape: Shape, class_count: int) -> NetworkRecord:
    """Return the record of `network`, for images of `shape` and `class_count` classes.

    Raises:
        AthenaError: If `network` is unknown, or does not build a classifier for that shape and class count.
    """
    if is_estimator(network):
        return NetworkRecord(name=describe_estimator(network))
    with seeds.seeded(0, "placeholder weights"):
        module = create_member_network(network, shape, class_count)
    if isinstance(network, str):
        return NetworkRecord(name=network)
    layer_names = [get_saved_layer_name(layer) for layer in module.modules()]
    tensor_shapes = [tuple(tensor.shape) for tensor in module.state_dict().values()]
    layout = hashlib.sha256(repr((layer_names, tensor_shapes)).encode()).hexdigest()
    return NetworkRecord(name=getattr(network, "__name__", type(network).__name__), layout=layout)


def compute_member_signature(member: Member, shape: Shape) -> list[float] | None:
    """Summarize the function that a trained network computes, which its layer types and tensor shapes don't fix.

    Args:
        member: A member on the CPU, in evaluation mode.
        shape: The images' (channels, height, width).

    Returns:
        Projections of the network's logits on fixed images, or None if it draws from a generator that has no seed.
    """
    signature = _project_logits(member, shape)
    return signature.tolist() if _is_close(_project_logits(member, shape), signature) else None


def require_member_signature(member: Member, shape: Shape, signature: list[float]) -> None:
    """Raise `AthenaError` unless `compute_member_signature(member, shape)` equals `signature`, up to round-off."""
    if not _is_close(_project_logits(member, shape), torch.tensor(signature)):
        raise AthenaError(
            f"With the saved weights of {member.name}, the supplied network computes other outputs than it did after "
            "training. Its code or arguments have changed: supply the version that the zoo was trained with."
        )


@torch.no_grad()
def _project_logits(member: Member, shape: Shape) -> Tensor:
    noise = _create_fixed_values(3, *shape)
    ramp = torch.linspace(0, 1, shape[1] * shape[2], dtype=torch.float32).view(shape[1:])
    images = torch.stack([noise[0], noise[1].pow(4), 0.8 * ramp + 0.2 * noise[2]])
    with seeds.seeded(0, "signature"), use_precision(images.device, use_bfloat16=False):
        logits = member.classify(images).nan_to_num(0, 0, 0)
        return (logits @ (_create_fixed_values(logits.shape[1], _PROJECTION_COUNT) - 0.5)).flatten()


def _create_fixed_values(*shape: int) -> Tensor:
    """Return pseudorandom values in [0,1]. They come from a hash, as torch's streams may change between releases."""
    content = bytearray(hashlib.shake_128(b"signature").digest(math.prod(shape)))
    return torch.frombuffer(content, dtype=torch.uint8).view(shape).float() / 255


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm())
