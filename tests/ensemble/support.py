"""Members and a reference implementation that the ensemble and export tests share."""

import torch

import athena
from athena.networks import build_network

TRANSFORM_NAMES = ["rotate90", "filter_median", "flip_horizontal", "bit_depth", "shift_left"]


def build_trained_network(network, shape, seed, class_count=4):
    """Return a network in evaluation mode whose batch norms have non-default statistics and mixed-sign scales."""
    with athena.seeded(seed), torch.no_grad():
        module = build_network(network, shape, class_count)
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.normal_(0.5, 0.5)
                layer.bias.normal_(0, 0.3)
        module.train()(torch.rand(16, *shape))
    return module.eval()


def build_members(network, shape, transform_names=TRANSFORM_NAMES):
    return [
        athena.Member(name, build_trained_network(network, shape, seed)) for seed, name in enumerate(transform_names)
    ]


def compute_loop_logits(members, images):
    return torch.stack([member.network(member.transform(images)) for member in members])
