"""A member's training loss, with its images kept on the device and transformed only once where possible."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from athena.core import seeds
from athena.core.hardware import compute_batch_size
from athena.core.inputs import to_float
from athena.data import Data
from athena.ensemble import Member
from athena.networks.scattering import ScatterLinear
from athena.zoo.augmentation import apply_cutout, flip_randomly, shift_randomly
from athena.zoo.hardening import AdversarialTrainingLoss
from athena.zoo.recipe import TrainingSettings
from athena.zoo.training import BatchLoss

_MAX_CACHE_BYTES = 2**30
_MAX_UPLOADED_BYTES = 2**31


def build_member_loss(
    member: Member, data: Data, indices: Tensor, settings: TrainingSettings, device: torch.device
) -> BatchLoss:
    """Return the training loss of `member`.

    Args:
        member: The member, on `device`.
        data: Labeled images.
        indices: The indices [N] of the training images in `data`. The loss takes positions in this tensor.
        settings: The augmentation and adversarial training to apply.
        device: The device to train on.
    """
    labels = data.labels[indices].to(device)
    cache_bytes = 2 * len(indices) * math.prod(data.shape) * (2 if settings.augment else 1)
    if cache_bytes <= _MAX_CACHE_BYTES and not (settings.hardening or member.transform.is_randomized):
        compute_logits = _build_cached_forward(member, data, indices, settings, device)
        return lambda batch_indices: functional.cross_entropy(compute_logits(batch_indices), labels[batch_indices])
    load_images = build_image_loader(data.pixels, indices, device)
    adversarial_loss = None
    if settings.hardening:
        sample_images = to_float(data.pixels[indices[:8]].to(device))
        adversarial_loss = AdversarialTrainingLoss(
            settings.hardening, member, sample_images, len(indices), is_augmented=settings.augment
        )

    def compute_loss(batch_indices: Tensor) -> Tensor:
        images = load_images(batch_indices)
        images = apply_cutout(shift_randomly(flip_randomly(images)) if settings.augment else images, settings.cutout)
        if adversarial_loss:
            return adversarial_loss(images, labels[batch_indices], batch_indices)
        return functional.cross_entropy(member(images), labels[batch_indices])

    return compute_loss


def build_image_loader(pixels: Tensor, indices: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from positions [B] in `indices` to float32 images [B,C,H,W] on `device`.

    Up to 2 GiB of `pixels[indices]` are uploaded once. More are uploaded batch by batch, which synchronizes.
    """
    if device.type == "cpu" or len(indices) * pixels[:1].nbytes > _MAX_UPLOADED_BYTES:
        return lambda positions: to_float(pixels[indices[positions.cpu()]].to(device))
    device_pixels = pixels[indices].to(device)
    return lambda positions: to_float(device_pixels[positions])


@torch.no_grad()
def transform_images(
    transform: Callable[[Tensor], Tensor], data: Data, indices: Tensor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Return `transform` of the images of `data` at `indices`, computed in batches, as `dtype` on `device`."""
    batch_size = 2 * compute_batch_size("network", data.pixels[:1].to(device))
    result = torch.empty(0)
    for start in range(0, len(indices), batch_size):
        values = transform(to_float(data.pixels.index_select(0, indices[start : start + batch_size]).to(device)))
        if not start:
            result = values.new_empty(len(indices), *values.shape[1:], dtype=dtype)
        result[start : start + batch_size] = values
    return result


def _build_cached_forward(
    member: Member, data: Data, indices: Tensor, settings: TrainingSettings, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return a function from positions in `indices` to logits, which reads transformed images from a float16 cache."""
    network = member.network
    transform = member.transform.run
    if type(network) is ScatterLinear and not (settings.augment or settings.cutout):
        features = transform_images(
            lambda images: network.front(transform(images)), data, indices, device, torch.float16
        )
        return lambda positions: network.head(features[positions].float())
    cache = transform_images(transform, data, indices, device, torch.float16)
    if settings.augment:
        # A mirror image doesn't commute with a rotation, so it is applied first. Small shifts nearly commute.
        flipped = transform_images(lambda images: transform(images.flip(3)), data, indices, device, torch.float16)
        cache = torch.cat([cache, flipped])

    def compute_logits(positions: Tensor) -> Tensor:
        if settings.augment:
            images = shift_randomly(cache[positions + len(indices) * seeds.draw_integers(cache, 2, len(positions))])
        else:
            images = cache[positions]
        return member.classify(apply_cutout(images.float(), settings.cutout))

    return compute_logits
