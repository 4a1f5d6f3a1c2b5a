"""Splitting the images of `harden_model` into a training, a validation and a test set."""

from dataclasses import dataclass

import torch
from torch import nn

from athena.classifiers.matching import load_evaluation_data
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.data import Data
from athena.data.duplicates import group_duplicate_images
from athena.data.loading import load_optionally_labeled_data
from athena.data.provenance import DataProvenance, extend_provenance

_HELD_OUT_FRACTION = 0.2
_MAX_HELD_OUT_IMAGES = 1500
_MAX_TEST_IMAGES = 500
_MIN_IMAGES = 4


@dataclass(frozen=True)
class HardeningData:
    """Three sets that share no image or near-duplicate.

    Attributes:
        training: The images to fine-tune on, with or without labels.
        validation: The images on which `max_accuracy_loss` is checked, labeled by the model's output indices.
        test: The images of the summary, labeled likewise.
        provenance: The record of `training`, `validation`, and the images that the original is known to be fitted on.
    """

    training: Data
    validation: Data
    test: Data
    provenance: DataProvenance


def split_hardening_data(model: nn.Module, data: object, test: object, seed: int) -> HardeningData:
    """Load and split the arguments of `harden_model`.

    Args:
        model: The original classifier, with a `shape` attribute.
        data: The source of the training images.
        test: The source of the validation and test images. If None, up to a fifth of `data` is held out.
        seed: The seed of the split.

    Raises:
        AthenaError: If a source can't be read or doesn't fit the model, or one of the sets would be nearly empty.
    """
    training = load_optionally_labeled_data(data, "train", shape=getattr(model, "shape", None))
    _require_enough_images(training, "training")
    if test is None:
        held_out, training = _split_randomly(training, _HELD_OUT_FRACTION, _MAX_HELD_OUT_IMAGES, seed)
    else:
        held_out = load_optionally_labeled_data(test, "test", shape=training.shape)
    original_provenance = next(filter(None, (getattr(module, "provenance", None) for module in model.modules())), None)
    provenance = extend_provenance(original_provenance, training, "training")
    if test is not None:
        held_out = held_out[~provenance.find_fitted_images(held_out)]
    _require_enough_images(held_out, "held-out")
    held_out = load_evaluation_data(model, held_out, max_images=_MAX_HELD_OUT_IMAGES, seed=seed)
    test_data, validation = _split_randomly(held_out, 0.5, _MAX_TEST_IMAGES, seed)
    return HardeningData(training, validation, test_data, extend_provenance(provenance, validation, "selection"))


def _split_randomly(data: Data, fraction: float, max_count: int, seed: int) -> tuple[Data, Data]:
    """Return `fraction` of the distinct images, up to `max_count`, and the rest. Duplicates stay on the same side."""
    groups, group_indices = group_duplicate_images(data).unique(return_inverse=True)
    with seeds.seeded(seed, "split", len(data)):
        is_first = (torch.randperm(len(groups)) < min(round(fraction * len(groups)), max_count))[group_indices]
    return data[is_first], data[~is_first]


def _require_enough_images(data: Data, purpose: str) -> None:
    distinct_count = len(group_duplicate_images(data).unique()) if len(data) else 0
    if distinct_count < _MIN_IMAGES:
        raise AthenaError(
            f"Hardening needs at least {_MIN_IMAGES} distinct {purpose} images, got {distinct_count}. "
            "Pass more images as data (a few thousand are typical), or other images than those as test."
        )
