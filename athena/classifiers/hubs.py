"""Pretrained classifiers by name, from timm and torchvision."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from athena.classifiers.adapters import ModelSource
from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error, import_optional_dependency
from athena.core.image_io import CroppedShape, Preprocessing

HUB_PREFIXES = "timm/", "torchvision/"

_PLACEHOLDER_CLASS_COUNT = 2


def load_hub_model(name: str, *, pretrained: bool, require_head: bool = True) -> ModelSource:
    """Return a timm or torchvision classifier, with the preprocessing and class names that it was trained for.

    Args:
        name: "timm/NAME" or "torchvision/NAME".
        pretrained: Whether to load the published weights, which may download them.
        require_head: False if the caller replaces the classification head, so that the weights need none.

    Raises:
        AthenaError: If the model is unknown or unavailable, or its published weights have no classification head.
    """
    library, _, model_name = name.partition("/")
    try:
        with seeds.seeded(0, "placeholder weights"):
            if library == "timm":
                source = _load_timm_model(model_name, pretrained, require_head)
            else:
                source = _load_torchvision_model(model_name, pretrained)
    except (OSError, RuntimeError) as error:
        raise AthenaError(f"Can't get {name}: {error}") from error
    source.model.to(memory_format=torch.channels_last)
    return source


def _load_timm_model(name: str, pretrained: bool, require_head: bool) -> ModelSource:
    timm = import_optional_dependency("timm", "timm")
    if ":" in name or not timm.is_model(name):
        raise build_unknown_name_error("timm model", name, timm.list_models())
    config = timm.models.get_pretrained_cfg(name)
    subset = config and timm.data.infer_imagenet_subset(config.to_dict())
    # The "head" of a contrastive image encoder projects to an embedding, not to classes.
    has_head = not config or (config.num_classes > 0 and (subset or "clip" not in name))
    if pretrained and require_head and not has_head:
        raise AthenaError(
            f"The weights of timm/{name} have no classification head. Choose fine-tuned ones, or pass checkpoint=."
        )
    head_options = {} if has_head else {"num_classes": _PLACEHOLDER_CLASS_COUNT}
    model = timm.create_model(name, pretrained=pretrained, **head_options).eval()
    settings = timm.data.resolve_model_data_config(model)
    classes = None
    aliases = None
    if subset:
        index = timm.data.ImageNetInfo(subset)
        classes = shorten_class_names(index.label_descriptions())
        aliases = {wordnet_id: label for label, wordnet_id in enumerate(index.label_names())}
    crop = min(1.0, settings["crop_pct"])
    shape = CroppedShape.with_crop(settings["input_size"], crop, build_timm_preprocessing(settings))
    mean = settings["mean"]
    return ModelSource(model, "timm", f"timm/{name}", shape, mean, settings["std"], classes, class_aliases=aliases)


def build_timm_preprocessing(settings: dict[str, Any]) -> Preprocessing:
    """Return the resize and crop of timm's evaluation transform for its data config `settings`."""
    _, height, width = settings["input_size"]
    crop = settings["crop_pct"]
    center_mode: Any = "shortest" if height == width else "cover"
    return Preprocessing(
        resize=(math.floor(height / crop), math.floor(width / crop)),
        mode=settings["crop_mode"] if settings["crop_mode"] in ("squash", "border") else center_mode,
        interpolation=settings["interpolation"],
        fill=tuple(round(255 * value) for value in (*settings["mean"] * 3,)[:3]),
    )


def _load_torchvision_model(name: str, pretrained: bool) -> ModelSource:
    from torchvision import models

    known_names = models.list_models(models)
    if name not in known_names:
        raise build_unknown_name_error("torchvision model", name, known_names)
    weights = models.get_model_weights(name).DEFAULT
    model = models.get_model(name, weights=weights if pretrained else None).eval()
    if name in ("googlenet", "inception_v3"):  # torchvision sets these up one way with weights and another without
        model.transform_input = True
        if name == "googlenet":
            model.aux_logits = False
            model.aux1 = model.aux2 = None
    transform = weights.transforms()
    (side,) = transform.crop_size
    (resized_side,) = transform.resize_size
    preprocessing = Preprocessing(
        resize=(resized_side, resized_side), mode="shortest", interpolation=transform.interpolation.value
    )
    shape = CroppedShape.with_crop((3, side, side), min(1.0, side / resized_side), preprocessing)
    classes = shorten_class_names(weights.meta["categories"])
    return ModelSource(model, "torchvision", f"torchvision/{name}", shape, transform.mean, transform.std, classes)


def shorten_class_names(descriptions: Sequence[str]) -> list[str]:
    """Return the first synonym of each of ImageNet's `descriptions`, numbered where two are equal, as "crane" is."""
    return number_duplicate_names([description.split(",")[0] for description in descriptions])


def number_duplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names`, with its index appended to each one that occurs more than once."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
