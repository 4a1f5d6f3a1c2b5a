"""Loading the images for an audit of a model, which may also be an estimator or a function."""

from typing import Any

import torch
from torch import Tensor, nn

from athena.classifiers.matching import find_fitted_images, load_evaluation_data, load_unseen_data
from athena.core.image_io import Shape
from athena.data import Data, load_data
from athena.data.loading import load_optionally_labeled_data
from athena.output_defenses import remove_output_defenses


def load_labeled_images(model: Any, source: object, split: str, *, shape: Shape | None = None) -> Data:
    """Return all of `split` of `source`, in the shape of `model` or else `shape`, and by its class names if any."""
    model = remove_output_defenses(model)
    data = load_data(source, split, shape=getattr(model, "shape", None) or shape)
    return (
        load_evaluation_data(model, data) if isinstance(model, nn.Module) and getattr(model, "classes", None) else data
    )


def load_query_images(model: Any, source: object) -> Data:
    """Return the test images of `source`, labeled or not. Of files, those that `model` was trained on are left out."""
    model = remove_output_defenses(model)
    return (
        load_unseen_data(model, source)
        if isinstance(model, nn.Module)
        else load_optionally_labeled_data(source, "test")
    )


def find_training_images(model: Any, data: Data) -> Tensor:
    """Return [N] flags of the images in `data` that the provenance record of `model` lists as training images."""
    if isinstance(model, nn.Module):
        return find_fitted_images(model, data, training_only=True)
    return torch.zeros(len(data), dtype=torch.bool)
