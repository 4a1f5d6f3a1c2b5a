"""Image classifiers from Hugging Face's transformers, with the preprocessing of their image processors."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn

from athena.classifiers.adapters import ModelSource
from athena.classifiers.hubs import build_timm_preprocessing, number_duplicate_names, shorten_class_names
from athena.core import seeds
from athena.core.checkpoints import convert_bytes_to_tensor
from athena.core.errors import AthenaError, format_list, import_optional_dependency
from athena.core.image_io import CroppedShape, Preprocessing, Shape, to_pixels

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_IMAGENET_CLASS_COUNT = 1000
_SAMPLE_SIZE = 397, 301
# These settings can name code to download, or a file to read.
_UNSAFE_SETTING = re.compile(r"^_|_implementation$|auto_map|quantization_config|custom_pipelines|backbone|model_args")


def is_hub_name(text: str) -> bool:
    """Whether `text` has the form OWNER/MODEL, and OWNER is not a local directory."""
    return bool(_HUB_NAME.fullmatch(text)) and not Path(text).parent.exists()


def is_model_directory(path: Path) -> bool:
    """Whether `path` is the output of `save_pretrained`, and not a saved zoo."""
    return (path / "config.json").is_file() and not (path / "manifest.json").exists()


def is_huggingface_model(model: object) -> bool:
    """Whether `model` is a `transformers.PreTrainedModel`, without importing that library."""
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


class HuggingFaceModel(nn.Module):
    """A transformers classifier `network`, whose configuration is a buffer, so that it is saved as weights are."""

    def __init__(self, network: Any, config: Tensor) -> None:
        super().__init__()
        self.network = network.eval()
        self.register_buffer("config", config)
        self.training = False

    @classmethod
    def from_config(cls, config: Tensor) -> "HuggingFaceModel":
        """Return a model with placeholder weights from `config`, JSON as uint8. Only transformers' own code is run.

        Raises:
            AthenaError: If `config` is not that of an image classifier which transformers implements.
        """
        transformers = import_optional_dependency("transformers", "huggingface")
        try:
            settings = json.loads(config.numpy().tobytes(), object_hook=_remove_unsafe_settings)
            model_config = transformers.AutoConfig.for_model(**settings)
            network = transformers.AutoModelForImageClassification.from_config(model_config, trust_remote_code=False)
        except Exception as error:  # each architecture validates its settings in its own way
            raise AthenaError(f"The Hugging Face model's configuration can't be used: {error}") from error
        return cls(network, config)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [N,K] of normalized `images` [N,C,H,W]."""
        return self.network(pixel_values=images, return_dict=True).logits


def _remove_unsafe_settings(settings: dict[str, Any]) -> dict[str, Any]:
    if ":" in str(settings.get("architecture")):
        raise ValueError("its timm architecture refers to a repository")
    return {key: value for key, value in settings.items() if not _UNSAFE_SETTING.search(key)}


def load_pretrained_model(name: str, with_weights: bool, has_normalization: bool) -> ModelSource:
    """Return the classifier `name`, from the hub or a directory, with its preprocessing and class names.

    Args:
        name: OWNER/MODEL, or a path.
        with_weights: False if a checkpoint will replace the weights, which then need not have a head.
        has_normalization: As for `describe_model`.

    Raises:
        AthenaError: If there is no such image classifier, or its weights have no classification head.
    """
    try:
        transformers = import_optional_dependency("transformers", "huggingface")
        with seeds.seeded(0, "placeholder weights"):
            network, report = transformers.AutoModelForImageClassification.from_pretrained(
                name, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # the hub client, safetensors and transformers share no narrower base class
        raise AthenaError(
            f"{name} is no directory with a zoo, and can't be loaded from Hugging Face: {error}"
        ) from error
    if with_weights and report["missing_keys"]:
        raise AthenaError(
            f"The weights of {name} have no classification head: they lack "
            f"{format_list(sorted(report['missing_keys']), 3)}. Choose fine-tuned ones, or pass checkpoint=."
        )
    model = HuggingFaceModel(network, convert_bytes_to_tensor(network.config.to_json_string(use_diff=False).encode()))
    return describe_model(ModelSource(model, "huggingface", name), network, has_normalization)


def describe_model(source: ModelSource, network: Any, has_normalization: bool) -> ModelSource:
    """Return `source` with the class names and the preprocessing of the transformers model `network`.

    Raises:
        AthenaError: If the preprocessing can't be found or reproduced, unless the user `has_normalization` to give.
    """
    names = [str(name) for _, name in sorted(network.config.id2label.items())]
    if names != [f"LABEL_{label}" for label in range(len(names))] and len(names) > 1:
        rename = shorten_class_names if len(names) >= _IMAGENET_CLASS_COUNT else number_duplicate_names
        source = replace(source, classes=rename(names))
    try:
        name = network.name_or_path
        description = (_read_processor.__wrapped__ if Path(name).is_dir() else _read_processor)(name)
    except (OSError, ValueError, AttributeError) as error:
        if has_normalization:
            return source
        raise AthenaError(
            f"The preprocessing of the Hugging Face model {source.name} is unknown: {error} "
            "Pass its mean, std and shape to load_model (mean=0 and std=1 if it takes images in [0,1])."
        ) from error
    return replace(source, **description._asdict())


class _InputDescription(NamedTuple):
    shape: Shape
    mean: list[float]
    std: list[float]
    is_bgr: bool


@cache
def _read_processor(name: str) -> _InputDescription:
    """Return the preprocessing that gives the pixel values of the image processor of the model `name`.

    Processors interpret their settings in different ways, so the result is determined from what this one outputs.
    """
    if not name:
        raise ValueError("it was not loaded by from_pretrained.")
    transformers = import_optional_dependency("transformers", "huggingface")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    mode = "L" if np.size(getattr(processor, "image_mean", None) or [0] * 3) == 1 else "RGB"
    noise = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    sample = Image.fromarray(noise).resize(_SAMPLE_SIZE, Image.Resampling.NEAREST).convert(mode)
    images = [Image.new(mode, _SAMPLE_SIZE, "black"), Image.new(mode, _SAMPLE_SIZE, "white"), sample]
    black, white, expected = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
    channel_count, height, width = expected.shape
    std = 1 / (white - black)[:, height // 2, width // 2]
    mean = -black[:, height // 2, width // 2] * std
    expected_pixels = 255 * (expected * std[:, None, None] + mean[:, None, None])
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
    for preprocessing in _propose_preprocessing(processor):
        crop = None if preprocessing.mode == "squash" else min(1.0, height / preprocessing.resize[0])
        shape = CroppedShape.with_crop((channel_count, height, width), crop, preprocessing)
        if np.abs(to_pixels(sample, shape)[:: -1 if is_bgr else 1] - expected_pixels).mean() < 0.5:
            return _InputDescription(shape, mean.round(6).tolist(), std.round(6).tolist(), is_bgr)
    raise ValueError(f"{type(processor).__name__} does more than resize, crop and normalize.")


def _propose_preprocessing(processor: Any) -> Iterator[Preprocessing]:
    """Yield the resize and crop steps that the settings of `processor` may mean."""
    if hasattr(processor, "data_config"):
        yield build_timm_preprocessing(processor.data_config)
        return
    size = processor.size
    height = size.get("height") or size.get("shortest_edge")
    width = size.get("width") or height
    interpolation: Any = Image.Resampling(int(processor.resample)).name.lower()
    backend: Any = "pillow" if processor.backend == "pil" else "torch"
    modes: Any = "shortest", "squash"
    for crop in (getattr(processor, "crop_pct", None) or 1, 1, 0.875) if height else ():
        for mode in modes[height != width :]:
            resize = int(height / crop), int(width / crop)
            yield Preprocessing(
                resize=resize, mode=mode, interpolation=interpolation, crop_rounding="floor", backend=backend
            )
