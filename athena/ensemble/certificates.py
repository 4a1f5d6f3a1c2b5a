"""Certified robustness: one entry point for smoothing, patch masks and votes of pixel subsets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from athena.classifiers import as_classifier
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.hardware import compute_batch_size, get_model_device, use_precision
from athena.core.image_io import Shape
from athena.core.inputs import as_pixels, to_float
from athena.core.models import use_eval_mode
from athena.core.progress import track_progress
from athena.core.threat import Threat
from athena.data import Data
from athena.ensemble.ensemble import Ensemble
from athena.ensemble.guarantees import Certificate, forbid_random_draws
from athena.ensemble.overrides import is_overridden
from athena.ensemble.patch_masking import PatchCleanser
from athena.ensemble.pixel_votes import PixelVoteCertifier
from athena.ensemble.smoothing import DEFAULT_ALPHA, DEFAULT_CERTIFICATE_DRAWS, Smoothed

_DECISION_METHODS = ("forward", "predict", "member_logits", "compute_member_logits")


def certify_robustness(
    defense: nn.Module,
    images: object,
    threat: Threat,
    *,
    draws: int = DEFAULT_CERTIFICATE_DRAWS,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
    progress: bool = True,
) -> Certificate:
    """Predict, and prove for each image where possible that no perturbation within `threat` changes the prediction.

    Args:
        defense: A `Smoothed` model (any threat, through the L2 ball that contains it), a model wrapped for a patch
            threat ("patch"), or an ensemble whose members each see a subset of the pixels ("l0" or "patch").
        images: The images [N,C,H,W] in [0,1], in any form that `predict` takes, or a `Data`.
        threat: The perturbations to certify against.
        draws: For smoothing, the number of noise samples for each image.
        alpha: For smoothing, the maximum probability that one image's certificate is wrong.
        seed: The seed of the smoothing noise.
        progress: Whether to show progress on standard error.

    Returns:
        The certificate, on the device of `images`, with `.labels` [N] and `.certified` [N].

    Raises:
        AthenaError: If `defense` has no certificate for `threat`, or violates one of the certificate's assumptions.
    """
    pixels = as_pixels(images.pixels if isinstance(images, Data) else images, shape=as_classifier(defense).shape)
    _, channel_count, height, width = pixels.shape
    certify_batch = _build_certifier(defense, threat, (channel_count, height, width), draws, alpha)
    batch_size = compute_batch_size("network", pixels[:1].to(get_model_device(defense, pixels.device)))
    certificates = []
    with seeds.seeded(seed, "certificate"), track_progress("Certifying", len(pixels), show=progress) as update_progress:
        for batch in pixels.split(batch_size):
            certificates.append(certify_batch(to_float(batch)))
            update_progress(len(batch), str(threat))
    return Certificate.concatenate(certificates)


def is_certifiable(defense: nn.Module, threat: Threat, shape: Shape | None = None) -> bool:
    """Return whether `certify_robustness` accepts `defense` and `threat`. It costs at most 4 images for each network.

    Args:
        defense: Any model.
        threat: The perturbations to certify against.
        shape: The images' (channels, height, width). It is needed only if `defense` has no shape of its own.
    """
    shape = shape or as_classifier(defense).shape
    if shape is None:
        return False
    try:
        _build_certifier(defense, threat, shape, DEFAULT_CERTIFICATE_DRAWS, DEFAULT_ALPHA)
    except AthenaError:
        return False
    return True


def _build_certifier(
    defense: nn.Module, threat: Threat, shape: Shape, draws: int, alpha: float
) -> Callable[[Tensor], Certificate]:
    """Check the assumptions of the certificate that fits, and return the function that certifies one batch."""
    if isinstance(defense, Smoothed) and _decides_as(defense, Smoothed):
        return _build_smoothing_certifier(defense, threat, shape, draws, alpha)
    certify_batch: Callable[[Tensor], Certificate]
    if isinstance(defense, PatchCleanser) and _decides_as(defense, PatchCleanser) and threat.norm == "patch":
        defense.require_mask_members()
        defense.require_coverage(shape, int(threat.eps))
        certify_batch = partial(defense.certify_batch, side=int(threat.eps))
    elif isinstance(defense, Ensemble) and _decides_as(defense, Ensemble) and threat.norm in ("l0", "patch"):
        certify_batch = PixelVoteCertifier(defense, threat, shape)
    else:
        raise AthenaError(
            f"This {type(defense).__name__} has no certificate against {threat}. Use athena.Smoothed for a norm, "
            'athena.wrap with a "patch" threat for patches, or a zoo of "pixel_partition" members for "l0".'
        )
    if defense.detectors:
        raise AthenaError("A perturbation may cause a rejection, so the certificate holds only with no detector.")
    if defense.is_randomized:
        raise AthenaError("A random decision can't be certified, and the strategy or a transformation is randomized.")
    _require_independent_predictions(defense, shape)
    return forbid_random_draws()(certify_batch)


def _build_smoothing_certifier(
    defense: Smoothed, threat: Threat, shape: Shape, draws: int, alpha: float
) -> Callable[[Tensor], Certificate]:
    required_radius = threat.compute_l2_radius(shape)
    max_radius = defense.compute_max_radius(draws, alpha)
    if required_radius > max_radius:
        raise AthenaError(
            f"{threat} needs a certified L2 radius of {required_radius:.3g}, but sigma={defense.sigma:g} with "
            f"draws={draws} certifies at most {max_radius:.3g}. Increase sigma or draws."
        )
    return lambda images: replace(defense.certify(images, draws=draws, alpha=alpha), required_radius=required_radius)


def _decides_as(defense: nn.Module, certified_class: type) -> bool:
    """Return whether `defense` has the decision methods of `certified_class`, about which the proof is."""
    return not is_overridden(defense, certified_class, *filter(partial(hasattr, certified_class), _DECISION_METHODS))


@torch.no_grad()
def _require_independent_predictions(defense: Ensemble, shape: Shape) -> None:
    """Raise `AthenaError` if a network's output for one image depends on chance or on the rest of the batch.

    Masked copies of an image share a batch, so such a network would let a perturbation reach every member.
    """
    device = defense.weights.device
    with seeds.seeded(0, "certificate probe"):
        probe_image = seeds.draw_uniform(defense.weights, 1, *shape)
    batches = [torch.cat([probe_image, torch.full_like(probe_image, value)]) for value in (0, 1)]
    with use_eval_mode(defense), use_precision(device, use_bfloat16=False), forbid_random_draws():
        for member in {id(member.network): member for member in defense.members}.values():
            first_logits, second_logits = (member.classify(batch.clone())[0] for batch in batches)
            if not torch.allclose(first_logits, second_logits, rtol=1e-5, atol=1e-6):
                raise AthenaError(
                    f"The network of {member.name} can't be certified: its output for one image is random, or depends "
                    "on the other images in the batch."
                )
