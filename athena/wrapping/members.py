"""The member sets that `wrap` can use, and the first of them that meets the latency limit."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from athena.classifiers.single_model import SingleModelClassifier
from athena.core.errors import AthenaError
from athena.ensemble.patch_masking import build_patch_masks
from athena.output_defenses import measure_served_latency
from athena.transforms import Transform, resolve_transform
from athena.wrapping.defense import WrappedDefense
from athena.wrapping.frontier import Frontier
from athena.wrapping.settings import WrapSettings
from athena.wrapping.transform_sets import build_mild_transforms

DEFAULT_MAX_MEMBERS = 7
_DEFAULT_MASK_COUNT = 36


def iterate_member_sets(
    settings: WrapSettings, classifier: SingleModelClassifier, frontier: Frontier | None
) -> Iterator[list[Transform]]:
    """Yield the member sets within `settings.max_members` and `settings.max_accuracy_loss`, the best first.

    Args:
        settings: The options of the run.
        classifier: The undefended model.
        frontier: The sets that calibration images selected, if there were any.

    Raises:
        AthenaError: If there is no such set, or patch masks are requested without an image shape.
    """
    if settings.transforms is not None:
        yield settings.transforms
    elif settings.threat and settings.uses_patch_masks:
        if classifier.shape is None:
            raise AthenaError("Patch masks need the image shape. Pass shape=(channels, height, width), or some images.")
        for grid_size in range(math.isqrt(settings.max_members or _DEFAULT_MASK_COUNT), 1, -1):
            yield build_patch_masks(classifier.shape, int(settings.threat.eps), grid_size, _get_mask_fill(classifier))
    elif frontier is None:
        mild_transforms = build_mild_transforms(classifier.shape)[: settings.max_members]
        yield from (mild_transforms[:size] for size in range(len(mild_transforms), 0, -1))
    else:
        points = [
            point
            for point in reversed(frontier.points)
            if len(point.transforms) <= (settings.max_members or DEFAULT_MAX_MEMBERS)
            and point.accuracy_loss <= settings.max_accuracy_loss + 1e-6
        ]
        if not points:
            raise AthenaError(f"No set is within both max_members and max_accuracy_loss.\n{frontier}")
        yield from ([resolve_transform(spec) for spec in point.transforms] for point in points)


def find_defense_within_latency(
    defenses: Iterable[WrappedDefense], image: Tensor, max_latency: float
) -> WrappedDefense:
    """Return the first of `defenses` that the server runs on `image` [1,C,H,W] within `max_latency` seconds.

    Raises:
        AthenaError: If none is fast enough.
    """
    latencies = []
    for defense in defenses:
        latencies.append(measure_served_latency(defense, image))
        if latencies[-1] <= max_latency:
            return defense
    raise AthenaError(f"No defense fits max_latency={max_latency:g}: the fastest takes {min(latencies):.3g} seconds.")


def _get_mask_fill(classifier: SingleModelClassifier) -> float | list[float]:
    """Return the color that the model's normalization maps to zero, or mid-gray if it has no normalization."""
    mean: Tensor = torch.as_tensor(classifier.model.mean).flatten()
    if not mean.any():
        return 0.5
    return mean.tolist() if len(mean) > 1 else float(mean)
