"""Penultimate-layer features: the input of a network's last linear layer."""

import torch
from torch import Tensor, nn

from athena.core.errors import AthenaError
from athena.core.hardware import compute_batch_size, get_model_device
from athena.core.models import use_eval_mode
from athena.data import Data
from athena.ensemble import Member


def compute_features(member: Member, images: Tensor) -> Tensor:
    """Return the differentiable features [N,F] of `member` for `images` [N,C,H,W] on its device.

    Raises:
        AthenaError: If the member's network has no `nn.Linear` layer.
    """
    linear_layers = [layer for layer in member.network.modules() if isinstance(layer, nn.Linear)]
    if not linear_layers or hasattr(member.network, "estimator"):
        raise AthenaError("This audit needs a network that ends in an nn.Linear layer.")
    layer_inputs: list[Tensor] = []
    hook = linear_layers[-1].register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0]))
    with hook, use_eval_mode(member):
        member(images)
    return layer_inputs[-1].float()


@torch.no_grad()
def compute_dataset_features(member: Member, data: Data) -> Tensor:
    """Return the features [N,F] of `member` for all of `data`, on the CPU."""
    device = get_model_device(member, torch.device("cpu"))
    batches = data.iterate_batches(compute_batch_size("network", data.pixels))
    return torch.cat([compute_features(member, images.to(device)).cpu() for images in batches])
