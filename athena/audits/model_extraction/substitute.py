"""Extraction of an image classifier by training a substitute on its responses."""

from typing import Any

import torch
from torch import Tensor, nn

from athena.audits.model_extraction.oracle import Oracle
from athena.core import seeds
from athena.core.errors import require_counts
from athena.core.hardware import choose_device
from athena.core.image_io import to_uint8
from athena.core.inputs import to_float
from athena.zoo.recipe import TrainingSettings
from athena.zoo.training import distill_network


def train_substitute(oracle: Oracle, pool: Tensor, query_count: int, network: Any = "small-cnn") -> nn.Module:
    """Train a network on the victim's responses.

    Args:
        oracle: The victim.
        pool: The attacker's unlabeled images [N,C,H,W]. Queries beyond N are blends of two of them.
        query_count: The number of queries.
        network: The substitute's architecture: the name of a built-in neural network, or a factory.

    Returns:
        The trained network, on the default device.

    Raises:
        AthenaError: If `query_count` is less than 2.
    """
    require_counts(minimum=2, queries=query_count)
    images = to_float(pool[:query_count])
    blend_count = query_count - len(pool)
    if blend_count > 0:
        first_images, second_images = to_float(pool[seeds.draw_integers(pool, len(pool), 2, blend_count)])
        blends = first_images.lerp(second_images, seeds.draw_uniform(first_images, blend_count, 1, 1, 1, high=0.5))
        images = torch.cat([images, to_uint8(blends) / 255])
    probabilities = torch.cat([oracle(batch) for batch in images.split(256)]).float()
    return distill_network(network, images.to(choose_device()), probabilities, TrainingSettings(batch_size=32))
