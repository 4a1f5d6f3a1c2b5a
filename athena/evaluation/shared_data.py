"""The same images for several models, labeled by each one's own outputs."""

import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from athena.classifiers import as_classifier
from athena.classifiers.matching import find_fitted_images, load_evaluation_data
from athena.core.errors import AthenaError, format_list
from athena.core.image_io import Shape
from athena.data import Data
from athena.data.arrays import is_array_source
from athena.data.loading import load_optionally_labeled_data
from athena.data.named import NAMES
from athena.data.provenance import remove_fitted_images


def load_shared_data(
    models: Mapping[str, nn.Module], source: object, split: str, max_images: int | None, seed: int
) -> dict[str, Data]:
    """Load one sample of images on which all `models` can be compared.

    Args:
        models: The models by name.
        source: Anything that `load_data` takes. Of files, the images that any model was fitted on are left out.
        split: "train" or "test", where the source has splits.
        max_images: The size of a random sample, or None for all images.
        seed: The seed of the sample.

    Returns:
        The data by model name. All share one tensor of pixels, and classes are matched to each model by name.

    Raises:
        AthenaError: If the models need different inputs, or the labels are missing or can't be matched to each model.
    """
    is_stored = isinstance(source, str | PathLike)
    is_resized = is_stored and source not in NAMES and not is_array_source(Path(str(source)).expanduser())
    data = load_optionally_labeled_data(source, split, shape=_find_common_shape(models, is_resized))
    class_lists = {tuple(classes) for model in models.values() if (classes := as_classifier(model).classes)}
    if len(class_lists) > 1 and not (data.has_class_names or data.labels_are_output_indices):
        raise AthenaError(
            "The models have different class names or orders, so labels that are only numbers are ambiguous. "
            "Name them: athena.Data(images, labels, classes), or class directories."
        )
    data_by_name = {name: _match_labels(name, model, data) for name, model in models.items()}
    is_fitted = torch.zeros(len(data), dtype=torch.bool)
    if is_stored:
        is_fitted = torch.stack([find_fitted_images(model, data) for model in models.values()]).any(0)
    kept = remove_fitted_images(data, is_fitted)
    notes = data.notes
    if len(kept) < len(data):
        notes += (
            f"{len(data) - len(kept):,} of the {len(data):,} images are left out for all models, since one "
            "was built on them or on near-duplicates.",
        )
        print(notes[-1], file=sys.stderr)
    if max_images is None and len(kept) == len(data):
        return data_by_name
    indices = (~is_fitted).nonzero().flatten()[kept.sample_indices(max_images or len(kept), seed)]
    pixels = data.pixels[indices]
    return {name: matched[indices].replace(pixels=pixels, notes=notes) for name, matched in data_by_name.items()}


def _find_common_shape(models: Mapping[str, nn.Module], is_resized: bool) -> Shape | None:
    """Return the input shape of `models`, or None if none has one. `is_resized` tells whether files are decoded."""
    shapes = {name: shape for name, model in models.items() if (shape := as_classifier(model).shape)}
    if len(set(map(tuple, shapes.values()))) > 1:
        descriptions = (f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise AthenaError(
            f"The models take different image shapes: {format_list(descriptions)}. "
            "A budget then means different things. Put the resizing inside one model, or evaluate each alone."
        )
    resizings = {(getattr(shape, "crop", None), getattr(shape, "preprocessing", None)) for shape in shapes.values()}
    if is_resized and len(resizings) > 1:
        raise AthenaError(
            "The models resize or crop image files differently, so they would not see the same images. Choose one way, "
            "and pass the loaded images: athena.load_data(source, 'test', shape=model.shape), or a .npz file."
        )
    return next(iter(shapes.values()), None)


def _match_labels(name: str, model: nn.Module, data: Data) -> Data:
    if data.has_labels:
        try:
            matched = load_evaluation_data(model, data)
        except AthenaError as error:
            raise AthenaError(f"The data does not fit the model {name}. {error}") from error
        if matched.labels_are_predictions == data.labels_are_predictions:
            return matched
    raise AthenaError("A comparison needs labeled images, since one model's predictions as labels would favor it.")
