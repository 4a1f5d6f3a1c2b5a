"""From a deployed model to a defended replacement."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal, Unpack

from athena.classifiers.sources import ModelOptions, open_model_source
from athena.core.errors import AthenaError
from athena.core.threat import Threat
from athena.strategies import Strategy, get_strategy
from athena.transforms import resolve_transform_set
from athena.transforms.specs import TransformSet
from athena.wrapping.defense import WrappedDefense
from athena.wrapping.pipeline import WrapPipeline
from athena.wrapping.settings import WrapSettings, parse_detection_settings


def wrap(
    model: object,
    *,
    calibration: object = None,
    test: object = None,
    threat: Threat | None = None,
    transforms: TransformSet | None = None,
    strategy: str | Strategy = "majority",
    max_accuracy_loss: float = 0.03,
    max_latency: float | None = None,
    max_members: int | None = None,
    reuse: WrappedDefense | str | PathLike[str] | None = None,
    detector: Literal["disagreement", "trained", "both"] | None = None,
    false_alarms: float = 0.05,
    effort: str | None = None,
    out: str | PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> WrappedDefense:
    """Put a vote of transformations, or certified patch masks, in front of a model, which is not changed or copied.

    Args:
        model: The model. It and `model_options`, such as `mean` and `std`, are as for `load_model`.
        calibration: Images on which to select the members. Unlabeled ones get the model's predictions as labels.
        test: Images for the result's `summary`. By default a third of `calibration` is held out for it.
        threat: The threat to select and measure against, by default L-inf by image size. "patch" gives patch masks.
        transforms: The members' transformations, which are then not selected.
        strategy: The strategy of the vote.
        max_accuracy_loss: The clean accuracy that the selected members may lose, as a fraction of the images.
        max_latency: The maximum seconds that the server may take for one image on this machine.
        max_members: The maximum number of members. The default is 7 transformations, or 36 patch masks.
        reuse: An earlier result for this model, or its directory, whose `frontier` replaces the selection.
        detector: The kind of detector to add, as for `add_detector`. It takes a part of `calibration`.
        false_alarms: The detector's false positive rate on clean images.
        effort: The effort of the summary. By default it is "quick", and "standard" if that leaves over 10% robust.
        out: A new directory for the defense. It is saved before the summary too, and a killed run can be repeated.
        seed: The seed of the split and the attacks.
        progress: Whether to show progress on standard error.

    Returns:
        The defense, which takes images in [0,1].

    Raises:
        AthenaError: If the model or the images can't be used, or no defense meets the limits.
    """
    source_options: dict[str, Any] = dict(model_options)
    if source_options.pop("heads", False):
        raise AthenaError("heads was removed, as it had no measured gain. Omit it, or fine-tune with harden_model.")
    transform_list = None if transforms is None else resolve_transform_set(transforms)
    limits = max_accuracy_loss, max_latency, max_members
    detection = parse_detection_settings(detector, false_alarms)
    settings = WrapSettings(transform_list, get_strategy(strategy), threat, *limits, detection, seed)
    pipeline = WrapPipeline(open_model_source(model, **source_options), settings, calibration, test, progress=progress)
    return pipeline.run(reuse, effort, None if out is None else Path(out).expanduser())
