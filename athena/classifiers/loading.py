"""An external model, ready to be evaluated."""

from typing import Unpack, cast

from athena.classifiers.adapters import ModelSource
from athena.classifiers.matching import get_class_names
from athena.classifiers.protocol import Classifier
from athena.classifiers.single_model import SingleModelClassifier
from athena.classifiers.sources import ModelOptions, open_model_source


def load_model(model: object, **options: Unpack[ModelOptions]) -> SingleModelClassifier:
    """Return a model with no defense added, as a module that takes images [N,C,H,W] in [0,1] and has `predict`.

    Args:
        model: An `nn.Module`; a factory that builds one; "timm/NAME", "torchvision/NAME" or a Hugging Face name or
            directory; an .onnx or .pt2 file; an exported program; a fitted scikit-learn classifier; or a function.
            Without options, a classifier of Athena's own is returned as it is.
        **options: The fields of `ModelOptions`: `mean`, `std`, `shape`, `crop`, `classes`, `checkpoint`, `output`,
            `reject_class` and `device`. They take precedence over what the model says about itself.

    Returns:
        The classifier. The model is neither copied nor changed.

    Raises:
        AthenaError: If the model can't be loaded, or doesn't fit an option.
    """
    if isinstance(model, Classifier) and all(value is None for value in options.values()):
        return cast(SingleModelClassifier, model)
    return build_classifier(open_model_source(model, **options))


def build_classifier(source: ModelSource) -> SingleModelClassifier:
    """Return the classifier of `source`. With a known shape, a model that doesn't fit it or its classes fails here."""
    classifier = SingleModelClassifier.from_source(source)
    if source.shape:
        get_class_names(classifier, source.shape)
    return classifier
