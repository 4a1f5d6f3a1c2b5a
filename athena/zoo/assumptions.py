"""Checks of what differential privacy and poisoning certificates assume: one sample has a bounded influence."""

from collections.abc import Iterable

import torch

from athena.core import seeds
from athena.core.errors import AthenaError, format_list
from athena.core.image_io import Shape
from athena.data import Data
from athena.transforms import Transform, needs_fitting
from athena.transforms.custom import CustomTransform


def require_stable_shape_and_classes(data: Data, changed_sample_count: int) -> None:
    """Check that inserting or removing samples can't give a zoo with another image shape or class list.

    Every member depends on both. So either the user declares them, or all datasets within `changed_sample_count`
    samples of each other that pass this check have the same ones.

    Args:
        data: The training data.
        changed_sample_count: The largest number of inserted or removed samples that the guarantee covers.

    Raises:
        AthenaError: If the shape was inferred from images that differ in shape, or the class list was inferred from
            the labels and a class has `changed_sample_count` samples or fewer.
    """
    if data.is_shape_inferred:
        raise AthenaError(
            "The images differ in size or in color mode, so one image could decide the shape of every network, which "
            "voids the guarantee. Declare the shape: --shape CHANNELS HEIGHT WIDTH, or load_data(..., shape=)."
        )
    sample_counts = data.labels.bincount().tolist()
    small_classes = [data.classes[label] for label, n in enumerate(sample_counts) if 0 < n <= changed_sample_count]
    if data.are_classes_inferred and small_classes:
        raise AthenaError(
            f"The class list is inferred from the samples, and {format_list(map(repr, small_classes))} has fewer than "
            f"{changed_sample_count + 1} of them. So few samples could change the outputs of every network, which "
            "voids the guarantee. Declare the classes: --classes FILE, or load_data(..., classes=)."
        )


def require_small_delta(delta: float, sample_count: int) -> None:
    """Raise `AthenaError` unless `delta` is below 1 / `sample_count`, at which a whole sample may be published."""
    if delta * sample_count >= 1:
        raise AthenaError(
            f"With {sample_count} private images, delta must be below {1 / sample_count:.2g}, got {delta:g}. "
            "A larger delta allows whole images to be published."
        )


def require_unfitted(transforms: Iterable[Transform]) -> None:
    """Raise `AthenaError` if any of `transforms` would compute its parameters from the private data."""
    fitted_names = [transform.name for transform in transforms if needs_fitting(transform)]
    if fitted_names:
        raise AthenaError(
            f"{format_list(fitted_names)} would leak statistics of the private data. Set its parameters to public ones."
        )


@torch.no_grad()
def require_stateless(transforms: Iterable[Transform], shape: Shape) -> None:
    """Raise `AthenaError` if a custom transformation's output for an image of `shape` depends on other images."""
    for transform in transforms:
        if not any(isinstance(step, CustomTransform) for step in transform.modules()):
            continue
        with seeds.seeded(0, "statelessness"):
            images = 0.2 + 0.4 * torch.rand(4, *shape)
        outputs = []
        for other_images in (images[1:], images[1:], (images[1:] > 0.3).float()):
            with seeds.seeded(0, "statelessness"):
                outputs.append(transform.run(torch.cat([other_images, images[:1]]))[-1])
        # The first call may also probe the transformation, which consumes random numbers.
        if not torch.allclose(outputs[1], outputs[2], atol=1e-6):
            raise AthenaError(
                f"The output of the transformation {transform.name} depends on other images, or on a generator that "
                "can't be seeded, which voids the guarantee. Make it a function of one image."
            )
