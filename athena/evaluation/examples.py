"""Thumbnails of a few attacks, with each member's prediction and saliency map."""

import math
from typing import Any

import torch
from torch import Tensor

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.eot_loss import EOTLoss
from athena.core import seeds
from athena.core.image_io import encode_thumbnail
from athena.core.inputs import to_float
from athena.evaluation.context import EvaluationContext
from athena.evaluation.results import EvaluationResult
from athena.transforms.ops.grids import blur_images, build_gaussian_kernel

_EXAMPLE_COUNT = 4


def build_examples(context: EvaluationContext, result: EvaluationResult) -> list[dict[str, Any]]:
    """Return the JSON of the first perturbed images, successes before failures. Thumbnails are base64 PNG."""
    model = context.model
    classes = context.data.classes
    is_perturbed = context.scorer.is_perturbed(result.adversarial)
    indices = (result.correct + 2 * ~is_perturbed).argsort(stable=True)[:_EXAMPLE_COUNT]
    clean = to_float(context.data.pixels[indices]).to(model.device)
    adversarial = result.adversarial[indices].to(model.device)
    member_models = {"model": model}
    with seeds.seeded(context.seed, "examples"):
        if model.ensemble and len(model.weights) > 1:
            member_models = {
                member.name: AttackedModel(model.ensemble.variant(members=[index], detectors=()), adversarial)
                for index, member in enumerate(model.ensemble.members)
            }
        predictions = model.predict(adversarial)
        member_predictions = {
            name: member.query_logits(adversarial)[0].argmax(1) for name, member in member_models.items()
        }
        saliency = {
            name: _compute_saliency(member, adversarial, member_predictions[name])
            for name, member in member_models.items()
        }
    return [
        {
            "index": int(index),
            "label": classes[int(context.data.labels[index])],
            "answer": classes[int(predictions[row])] if predictions[row] >= 0 else "rejected",
            "clean": encode_thumbnail(clean[row]),
            "perturbation": encode_thumbnail(0.5 + 0.5 * _normalize_peak(adversarial[row] - clean[row])),
            "adversarial": encode_thumbnail(adversarial[row]),
            "members": [
                {
                    "name": name,
                    "answer": classes[int(member_predictions[name][row])],
                    "attention": encode_thumbnail(_normalize_peak(saliency[name][row])),
                }
                for name in member_models
            ],
        }
        for row, index in enumerate(indices)
    ]


def _compute_saliency(model: AttackedModel, images: Tensor, predictions: Tensor) -> Tensor:
    """Return how much each pixel [N,1,H,W] changes the margin of the prediction, lightly blurred."""
    if not model.surrogates:
        return torch.zeros_like(images[:, :1])
    gradient = EOTLoss(model, model.surrogate, Criterion(predictions))(images, 1.0, True).gradient
    sigma = max(images.shape[2:]) / 40
    magnitudes = _normalize_peak(gradient.abs().sum(1, keepdim=True))
    return blur_images(magnitudes, build_gaussian_kernel(sigma, math.ceil(3 * sigma)), "edge")


def _normalize_peak(values: Tensor) -> Tensor:
    return values / values.abs().max().clamp_min(1e-30)
