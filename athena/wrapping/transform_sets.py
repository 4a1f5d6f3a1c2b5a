"""Transformations that a model tolerates without retraining, at strengths that suit the image size."""

from typing import Any

from athena.core.image_io import Shape
from athena.core.threat import Threat
from athena.transforms import Transform, get

_MIN_LARGE_SIDE = 96
StepsByLabel = dict[str, list[dict[str, Any]]]

_FLIP: dict[str, Any] = {"name": "flip_horizontal"}
_ZOOM = {"name": "affine_both_stretch", "across": [0.22, 0.5], "down": [0.22, 0.5]}
_STRONG_ZOOM = _ZOOM | {"across": [0.19, 0.5], "down": [0.19, 0.5]}
# A geometric transformation misaligns a perturbation with the model's filters, and costs little accuracy.
_GEOMETRIC_STEPS: StepsByLabel = {
    "": [],
    "flip": [_FLIP],
    "zoom": [_ZOOM],
    "left": [{"name": "rotate90", "degrees": 6}],
    "right": [{"name": "rotate90", "degrees": -6}],
    "flip+zoom": [_FLIP, _ZOOM],
    "flip+left": [_FLIP, {"name": "rotate90", "degrees": 6}, _ZOOM],
    "close": [_STRONG_ZOOM],
    "flip+close": [_FLIP, _STRONG_ZOOM],
    "flip+heighten": [_FLIP, _ZOOM | {"across": [0.235, 0.5], "down": [0.2, 0.5]}],
    "widen": [_ZOOM | {"across": [0.2, 0.5], "down": [0.25, 0.5]}],
}
_DENOISING_STEPS: StepsByLabel = {
    "": [],
    **{f"jpeg{quality}": [{"name": "compress_jpeg_quality_50", "quality": quality}] for quality in (85, 60, 40, 25)},
    **{f"webp{quality}": [{"name": "compress_webp", "quality": quality}] for quality in (80, 60, 30)},
    **{f"bits{bits}": [{"name": "bit_depth", "bits": bits}] for bits in (4, 3, 2, 1)},
    **{f"blur{sigma}": [{"name": "filter_gaussian", "sigma": sigma}] for sigma in (0.5, 1)},
    **{f"tv{weight}": [{"name": "denoise_tv_chambolle", "weight": weight}] for weight in (0.03, 0.1)},
    "median": [{"name": "filter_median"}],
}

# Each entry is "GEOMETRIC/DENOISING", with labels from the two tables.
_MILD_SMALL = ["/jpeg85", "/bits4", "/blur0.5", "/tv0.03", "zoom/", "left/bits4", "right/jpeg85"]
_MILD_LARGE = ["zoom/webp80", "zoom/jpeg60", "close/bits4", "right/jpeg60"]
_MILD_LARGE += ["flip+zoom/webp80", "flip+left/bits4", "flip+heighten/jpeg60"]
_STRONG_SMALL = ["/", "/jpeg60", "/jpeg25", "/bits3", "/bits2", "/bits1", "/median", "/tv0.1", "/webp60", "/blur1"]
_STRONG_SMALL += ["flip/", "flip/jpeg60", "flip/tv0.03", "flip+zoom/bits3", "zoom/jpeg60", "zoom/bits2", "left/bits2"]
_STRONG_SMALL += ["right/bits1", "left/tv0.1", "right/median", "widen/bits3"]
_STRONG_LARGE = [
    "/",
    "flip+zoom/",
    "/jpeg25",
    "flip/jpeg40",
    "flip/median",
    "flip/tv0.1",
    "zoom/webp60",
    "right/webp30",
]
_STRONG_LARGE += ["flip+zoom/jpeg60", "flip+zoom/webp60", "flip+zoom/webp30", "flip+zoom/blur1", "flip+left/jpeg40"]
_STRONG_LARGE += ["flip+close/bits4", "flip+close/webp80", "flip+heighten/webp80", "right/tv0.03"]


def build_mild_transforms(shape: Shape | None) -> list[Transform]:
    """Return seven transformations for images of `shape` that need no calibration.

    Mirrored ones are a minority of every prefix of the list, because the label may depend on left and right.
    """
    return [_build_transform(entry) for entry in (_MILD_LARGE if shape and _is_large(shape) else _MILD_SMALL)]


def build_candidate_transforms(shape: Shape) -> list[Transform]:
    """Return the mild transformations for images of `shape`, the identity, and stronger ones to select from."""
    strong_entries = _STRONG_LARGE if _is_large(shape) else _STRONG_SMALL
    return build_mild_transforms(shape) + [_build_transform(entry) for entry in strong_entries]


def get_default_threat(shape: Shape) -> Threat:
    """Return the L-inf threat at which undefended models for images of `shape` usually have zero robust accuracy."""
    if _is_large(shape):
        return Threat("linf", 2 / 255)
    return Threat("linf", 0.1 if shape[0] == 1 else 4 / 255)


def _is_large(shape: Shape) -> bool:
    return min(shape[1:]) >= _MIN_LARGE_SIDE


def _build_transform(entry: str) -> Transform:
    geometric_label, denoising_label = entry.split("/")
    steps = _DENOISING_STEPS[denoising_label] + _GEOMETRIC_STEPS[geometric_label]
    if not steps:
        return get("clean")
    return get("chain", steps=steps, label="+".join(filter(None, (denoising_label, geometric_label))))
