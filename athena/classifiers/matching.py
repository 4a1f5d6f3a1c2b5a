"""Data as a model must receive it: in its input shape, labeled by its outputs, and not fitted on before."""

import sys
from collections.abc import Mapping
from os import PathLike

import torch
from torch import Tensor, nn

from athena.classifiers.single_model import as_classifier
from athena.core import seeds
from athena.core.errors import AthenaError, format_list
from athena.core.image_io import Shape
from athena.data import Data
from athena.data.class_names import are_numbers, build_numbered_classes, match_class_names
from athena.data.imagenet import build_wordnet_aliases
from athena.data.loading import load_optionally_labeled_data
from athena.data.provenance import DataProvenance, remove_fitted_images

_PREDICTION_BATCH_SIZE = 256


def load_evaluation_data(
    model: nn.Module,
    source: object,
    split: str = "test",
    *,
    max_images: int | None = None,
    seed: int = 0,
    for_fitting: bool = False,
) -> Data:
    """Load the images to measure `model` on. Calling it again on its own result changes nothing.

    Of files and named datasets, the images that the model was fitted on are left out. Images passed in memory are all
    kept, so that results line up with them; `find_fitted_images` flags those. Images without labels get the model's
    predictions. The user is told of both on standard error, and the result's `notes` have the same text.

    Args:
        model: A classifier or any module.
        source: Anything that `load_optionally_labeled_data` accepts.
        split: "train" or "test", where the source has splits.
        max_images: The size of a random sample, drawn after classes are matched. None keeps all images.
        seed: Seeds the sample, and the predictions of a randomized model.
        for_fitting: Leave out only training images, for a selection or a detector that is about to be fitted.

    Returns:
        The images, with labels that index the model's output.

    Raises:
        AthenaError: If the source can't be read, its classes don't match the model's, or no image is left.
    """
    data = _match_classes(model, _load_for_model(model, source, split))
    data = _leave_out_fitted_images(model, data, source, training_only=for_fitting)
    if max_images is not None:
        data = data.sample(max_images, seed=seed)
    return data if data.has_labels else _label_by_predictions(model, data, seed)


def load_unseen_data(model: nn.Module, source: object, split: str = "test") -> Data:
    """Load images for a fit that needs no labels. Of files, those that `model` was trained on are left out."""
    return _leave_out_fitted_images(model, _load_for_model(model, source, split), source, training_only=True)


def find_fitted_images(model: nn.Module, data: Data, *, training_only: bool = False) -> Tensor:
    """Flag the images of `data` that `model` was fitted on.

    Args:
        model: Any module. Its `provenance` attribute is read or, if it has none, those of its submodules.
        data: The images to look up.
        training_only: Ignore the images that only a selection, a calibration or a detector was fitted on.

    Returns:
        bool [N], all False for a model without a record.
    """
    is_fitted = torch.zeros(len(data), dtype=torch.bool)
    for provenance in {id(record): record for record in _collect_provenance(model)}.values():
        is_fitted |= provenance.find_fitted_images(data, training_only=training_only)
    return is_fitted


def require_class_names(model: nn.Module, data: Data) -> None:
    """Check that the class names of `data` can be matched to the outputs of `model` without assuming their order.

    Raises:
        AthenaError: If the model has no class names, and the data's are neither numbers nor ImageNet's WordNet ids.
    """
    if as_classifier(model).classes is not None or not data.has_labels or are_numbers(data.classes):
        return
    if not build_wordnet_aliases(get_class_names(model, data.shape)).keys() >= set(data.classes):
        raise AthenaError(
            f"The model has no class names, so it is unknown which of its outputs are {format_list(data.classes)}. "
            "Give the names in the order of its outputs: --classes FILE, or classes= in Python."
        )


def get_class_names(model: nn.Module, shape: Shape) -> list[str]:
    """Return the class names of `model`, or else numbers, one for each of its outputs on images of `shape`.

    Raises:
        AthenaError: If the model has another number of names than of outputs.
    """
    names = as_classifier(model).classes
    class_count = probe_logits(model, shape).shape[1]
    if names is not None and len(names) != class_count:
        raise AthenaError(f"The model has {class_count} classes, but {len(names)} names are given.")
    return names or build_numbered_classes(class_count)


def probe_logits(model: nn.Module, shape: Shape) -> Tensor:
    """Return the [2,K] logits of `model` for two fixed noise images of `shape`."""
    with seeds.seeded(0, "signature"), torch.no_grad():
        return as_classifier(model)(torch.rand(2, *shape))


def _collect_provenance(module: nn.Module) -> list[DataProvenance]:
    provenance = getattr(module, "provenance", None)
    if isinstance(provenance, DataProvenance):
        return [provenance]
    return [record for child in module.children() for record in _collect_provenance(child)]


def _load_for_model(model: nn.Module, source: object, split: str) -> Data:
    data = load_optionally_labeled_data(source, split, shape=as_classifier(model).shape)
    if not len(data):
        raise AthenaError("There are no images to measure on.")
    return data


def _leave_out_fitted_images(model: nn.Module, data: Data, source: object, *, training_only: bool) -> Data:
    """Remove the fitted images from `data`, unless its `source` was in memory."""
    if not isinstance(source, str | PathLike):
        return data
    remaining = remove_fitted_images(data, find_fitted_images(model, data, training_only=training_only))
    if len(remaining) == len(data):
        return data
    return _add_note(
        remaining,
        f"The defense was built on {len(data) - len(remaining):,} of the {len(data):,} images, or on near-duplicates "
        f"of them, so only the other {len(remaining):,} held-out images are used.",
    )


def _match_classes(model: nn.Module, data: Data) -> Data:
    """Return `data` with labels that index the outputs of `model`, or without labels if it has none for it."""
    classes = get_class_names(model, data.shape)
    aliases: Mapping[str, int] = next(
        filter(None, (getattr(part, "class_aliases", {}) for part in model.modules())), {}
    )
    if data.are_labels_from_file_names:
        known_names = {*classes, *aliases, *build_wordnet_aliases(classes)}
        data = data.replace(has_labels=known_names >= set(data.classes), are_labels_from_file_names=False)
    if not data.has_labels:
        return data.relabel(torch.zeros_like(data.labels), classes)
    if not data.has_class_names:
        # An estimator's `classes_` are the values of its training labels, and need not be its output indices.
        are_label_values = bool(aliases) and are_numbers(aliases) and not data.labels_are_output_indices
        if not are_label_values:
            return data.with_classes(classes)
    elif as_classifier(model).classes is None and _is_in_output_order(data.classes, len(classes)):
        return data.relabel(data.labels, data.classes if len(data.classes) == len(classes) else classes)
    indices = match_class_names(data.classes, data.labels.unique().tolist(), classes, aliases)
    return data.relabel(torch.tensor(indices)[data.labels], classes)


def _is_in_output_order(data_classes: list[str], class_count: int) -> bool:
    """Whether a model without class names takes the labels as they are, such as those of an `ImageFolder`."""
    has_all_indices = set(data_classes) == set(build_numbered_classes(len(data_classes)))
    return len(data_classes) == class_count or (has_all_indices and len(data_classes) < class_count)


def _label_by_predictions(model: nn.Module, data: Data, seed: int) -> Data:
    """Label `data` by the predictions of `model`. A rejected image gets its highest-scoring real class."""
    classifier = as_classifier(model)
    reject_class = getattr(classifier, "reject_class", None)
    batch_labels = []
    with seeds.seeded(seed, "predicted labels"), torch.no_grad():
        for images in data.iterate_batches(_PREDICTION_BATCH_SIZE):
            labels = classifier.predict(images).cpu()
            if (labels < 0).any():
                scores = classifier(images).cpu().clone()
                if reject_class is not None:
                    scores[:, reject_class] = -torch.inf
                labels = torch.where(labels < 0, scores.argmax(1), labels)
            batch_labels.append(labels)
    return _add_note(
        data.replace(labels=torch.cat(batch_labels), has_labels=True, labels_are_predictions=True),
        "The images have no labels, so the model's own predictions are used: accuracy means agreement with those.",
    )


def _add_note(data: Data, note: str) -> Data:
    print(note, file=sys.stderr)
    return data.replace(notes=(*data.notes, note))
