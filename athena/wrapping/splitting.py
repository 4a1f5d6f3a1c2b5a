"""The images of one `wrap` run, split by purpose."""

from dataclasses import dataclass

import torch

from athena.classifiers.matching import load_evaluation_data, load_unseen_data, require_class_names
from athena.classifiers.single_model import SingleModelClassifier
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.data import Data
from athena.data.provenance import extend_provenance
from athena.selection.subsets import draw_test_mask
from athena.wrapping.settings import WrapSettings
from athena.zoo.detection import require_detector_image_count, sample_detector_images

_MIN_IMAGE_COUNT = 6
_MAX_SELECTION_IMAGES = 500
_MAX_TEST_IMAGES = 200


@dataclass(frozen=True)
class WrapData:
    """Disjoint images for each purpose, or None where there are none.

    Attributes:
        selection: The images that select the members or fit their statistics, in random order.
        detector: The images that train and calibrate the detectors.
        test: The images of the summary.
    """

    selection: Data | None = None
    detector: Data | None = None
    test: Data | None = None


def load_images(classifier: SingleModelClassifier, source: object, split: str) -> Data | None:
    """Return the `split` of `source` labeled for `classifier`, by its predictions if there are no labels.

    A `classifier` without a shape or class names takes those of the images.

    Raises:
        AthenaError: If the classes have names that `classifier` lacks, since their order would be a guess.
    """
    if source is None:
        return None
    data = load_unseen_data(classifier, source, split)
    classifier.shape = classifier.shape or data.shape
    require_class_names(classifier, data)
    data = load_evaluation_data(classifier, data)
    classifier.classes = data.classes
    return data


def split_images(calibration: Data | None, test: Data | None, settings: WrapSettings) -> WrapData:
    """Assign the `calibration` and `test` images to their purposes.

    Test images that are also calibration images are dropped. Without any others, the summary gets a third of the
    calibration images, or all of them for patch masks, which fit nothing.

    Raises:
        AthenaError: If there are too few calibration images.
    """
    if calibration is None:
        if settings.detection:
            raise AthenaError("detector needs calibration images.")
        return WrapData(test=test)
    if settings.uses_patch_masks:
        return WrapData(test=test or calibration.sample(_MAX_TEST_IMAGES, seed=settings.seed))
    if len(calibration) < _MIN_IMAGE_COUNT:
        raise AthenaError(
            f"calibration must have at least {_MIN_IMAGE_COUNT} images, ideally hundreds, got {len(calibration)}."
        )
    if test is not None:
        test = test[~extend_provenance(None, calibration, "calibration").find_fitted_images(test)]
    if not test:
        is_test = draw_test_mask(calibration, min(len(calibration) // 3, _MAX_TEST_IMAGES), settings.seed)
        test = calibration[is_test]
        calibration = calibration[~is_test]
    with seeds.seeded(settings.seed, "calibration"):
        calibration = calibration[torch.randperm(len(calibration))]
    detector_count = 0
    if settings.detection:  # its false positive rate holds only on images that did not select the members
        require_detector_image_count(len(calibration) - _MIN_IMAGE_COUNT, settings.detection)
        detector_images = sample_detector_images(calibration, settings.detection, settings.seed)
        detector_count = min(len(detector_images), len(calibration) - _MIN_IMAGE_COUNT)
    selection = calibration[detector_count:][:_MAX_SELECTION_IMAGES]
    return WrapData(selection, calibration[:detector_count] or None, test)
