"""The data split and the trainers that the poisoning and backdoor audits share."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from athena.audits.data_poisoning.screening import SCREENING_TRANSFORMS
from athena.audits.retraining import Retrainer
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.data import Data, load_data
from athena.data.duplicates import group_duplicate_images
from athena.transforms import resolve_transform_set

_DEFAULT_TRANSFORMS = ["rotate90", "shift_top_left", "filter_median", "filter_gaussian", "compress_jpeg_quality_30"]


@dataclass(frozen=True)
class PoisoningSetup:
    """The inputs of a poisoning experiment.

    Attributes:
        trainers: The trainers of the "undefended" model and of the "ensemble".
        screening_trainer: The trainer of the members that screen the data.
        data: All of the user's training images.
        train: The images that are poisoned, in a copy, and trained on.
        test: The images that accuracy is measured on.
        seed: The seed of the audit.
    """

    trainers: dict[str, Retrainer]
    screening_trainer: Retrainer
    data: Data
    train: Data
    test: Data
    seed: int


def prepare_poisoning(source: object, test_source: object, training: dict[str, Any]) -> PoisoningSetup:
    """Load the data and configure the trainers.

    Args:
        source: The training images.
        test_source: The test images, or None to hold out a fifth of `source`.
        training: The arguments of `Retrainer.from_arguments`.

    Raises:
        AthenaError: If there are fewer than 100 images or two classes, a side is shorter than 4 pixels, or every test
            image is a training image.
    """
    trainer = Retrainer.from_arguments(_DEFAULT_TRANSFORMS, **training)
    data = trainer.load_data(source)
    if len(data) < 100 or len(data.labels.unique()) < 2 or min(data.shape[1:]) < 4:
        raise AthenaError(f"data must have at least 100 images, two classes and 4x4 pixels, got {data}.")
    if test_source is None:
        with seeds.seeded(trainer.seed, "held out"):
            # Duplicates get the same draw, so they are on one side of the split.
            is_test = torch.randperm(len(data))[group_duplicate_images(data)] < len(data) // 5
        train = data[~is_test]
        test = data[is_test]
    else:
        train = data
        test = load_data(test_source, "test", shape=data.shape).with_classes(data.classes).exclude(data)
    if not len(train) or not len(test):
        raise AthenaError("The audit needs test images that are not among the training images. Pass others as test.")
    screening_trainer = replace(trainer, transforms=resolve_transform_set(SCREENING_TRANSFORMS))
    trainers = {"undefended": trainer.undefended, "ensemble": trainer}
    return PoisoningSetup(trainers, screening_trainer, data, train, test, trainer.seed)
