"""From command-line arguments to models and data."""

import pkgutil
import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from athena.classifiers import Classifier
from athena.classifiers.loading import build_classifier
from athena.classifiers.matching import load_evaluation_data
from athena.classifiers.sources import ModelOptions, is_model_name, open_model_source
from athena.core.errors import AthenaError
from athena.core.files import read_toml
from athena.core.image_io import Shape
from athena.data import Data
from athena.ensemble import Ensemble, SingleMemberEnsemble, as_ensemble
from athena.transforms import Transform, custom
from athena.transforms.specs import TransformSet
from athena.zoo import Zoo, load_zoo
from athena.zoo.planning import load_for_training

_INPUT_OPTIONS = "mean", "std", "shape", "crop", "classes"


@dataclass(frozen=True)
class OpenedModel:
    """The model that a command was given.

    Attributes:
        model: A `Classifier`.
        zoo: The zoo that it came from, if any.
        undefended: The model of --undefended, or else the defense's own undefended model, if it has one.
    """

    model: nn.Module
    zoo: Zoo | None = None
    undefended: nn.Module | None = None

    def get_variant(self, strategy: str | None) -> nn.Module:
        """Return the model under another `strategy`, or the baseline or "undefended" model of that name."""
        if strategy is None:
            return self.model
        if strategy == "undefended" and self.undefended is not None:
            return self.undefended
        if not isinstance(self.model, Ensemble) or isinstance(self.model, SingleMemberEnsemble):
            raise AthenaError("--strategy applies only to an ensemble.")
        if strategy in self.model.baselines:
            return self.model.baselines[strategy]
        return self.model.variant(strategy=strategy)

    def get_deployable(self, strategy: str | None) -> tuple[Ensemble, Shape]:
        """Return `get_variant(strategy)` as an ensemble, and the shape to which image files are converted for it."""
        variant = self.get_variant(strategy)
        defense = variant if isinstance(variant, Ensemble) else as_ensemble(variant)
        if defense is not variant:
            defaults = as_ensemble(self.model)
            defense.shape = defense.shape or defaults.shape
            defense.classes = defense.classes or defaults.classes
        if defense.shape is None:
            raise AthenaError("This command needs the model's input size: give --shape CHANNELS HEIGHT WIDTH.")
        return defense, defense.shape

    def load_test_data(self, source: str, split: str, max_images: int, seed: int) -> Data:
        """Return a sample of the images in `source` that the model was not fitted on, labeled by its outputs."""
        return load_evaluation_data(self.model, source, split, max_images=max_images, seed=seed)


def open_model(arguments: Mapping[str, Any]) -> OpenedModel:
    """Open a saved zoo, or anything that `load_model` takes.

    Args:
        arguments: The values of `add_model_options`, and optionally that of `add_undefended_option`. The options that
            describe an external model apply to MODEL, or to --undefended if MODEL is a zoo. An --undefended model
            that is the user's own code or file shares MODEL's preprocessing and class names.

    Raises:
        AthenaError: If a model can't be loaded, or an option doesn't apply to it.
    """
    options = {name: arguments[name] for name in ModelOptions.__annotations__ if arguments.get(name) is not None}
    options.pop("device", None)
    source = arguments["source"]
    undefended_source = arguments.get("undefended")
    if undefended_source is None:
        return _open_source(source, options, arguments)
    if _is_external(source):
        opened = _open_source(source, options, arguments)
        is_described = not (is_reference(undefended_source) or Path(undefended_source).expanduser().is_file())
        options = {name: options[name] for name in _INPUT_OPTIONS if name in options and not is_described}
    else:
        opened = _open_source(source, {}, arguments)
    undefended = _open_source(undefended_source, options, arguments)
    return replace(opened, undefended=undefended.undefended or undefended.model)


def _is_external(source: str) -> bool:
    return is_reference(source) or is_model_name(source)


def _open_source(source: str, options: dict[str, Any], arguments: Mapping[str, Any]) -> OpenedModel:
    device = arguments["device"]
    if _is_external(source):
        model_source = open_model_source(resolve_model_argument(source), device=device, **options)
        is_complete = isinstance(model_source.model, Classifier) and options.keys() <= {"checkpoint"}
        model = model_source.model if is_complete else build_classifier(model_source)
        return OpenedModel(model, undefended=model.undefended if isinstance(model, Ensemble) else None)
    for name in options:
        flag = "logits-output" if name == "output" else name.replace("_", "-")
        raise AthenaError(f"--{flag} describes an external model. A saved zoo holds that itself.")
    network = import_reference(arguments["network"]) if arguments["network"] else None
    zoo = load_zoo(source, network=network, transforms=map(load_custom_transform, arguments["own"]), device=device)
    return OpenedModel(zoo.ensemble(), zoo, zoo.undefended)


def resolve_model_argument(source: str) -> object:
    """Return what `load_model` takes for the argument MODEL: the object at MODULE:NAME, or else `source` itself."""
    if not is_reference(source):
        return source
    model = import_reference(source)
    if not isinstance(model, nn.Module):
        return model

    def get_model() -> nn.Module:  # as a factory's result, the module may be moved and may take a checkpoint
        return model

    get_model.__name__ = type(model).__name__
    return get_model


def load_training_data(source: str, network: object, recipe: str | None, **options: Any) -> Data:
    """Return the data in `source` at the size that `train_zoo` would use. `options` go to `load_for_training`."""
    if network is None and recipe:
        network = read_toml(Path(recipe)).get("network")
    return load_for_training(source, network, **options)


def parse_transform_set(text: str | None) -> TransformSet | None:
    """Parse `text`: the path of a TOML file, or set names, transformation names and MODULE:NAME with commas."""
    if text is None or text.lower().endswith(".toml"):
        return text
    names = [name.strip() for name in text.split(",") if name.strip()]
    return [load_custom_transform(name) if is_reference(name) else name for name in names]


def load_custom_transform(reference: str) -> Transform:
    """Return the transformation, function or module at `reference` as a `Transform`."""
    function = import_reference(reference)
    return function if isinstance(function, Transform) else custom(function, name=reference.rpartition(":")[2])


def is_reference(text: str) -> bool:
    """Whether `text` has the form MODULE:NAME, and is not an existing path."""
    return text.rpartition(":")[2].isidentifier() and ":" in text and not Path(text).expanduser().exists()


def import_reference(reference: str) -> Any:
    """Return the object at `reference`, package.module:name or path/to/file.py:name, or raise `AthenaError`."""
    module_name, _, name = reference.rpartition(":")
    path = Path(module_name).expanduser()
    is_file = module_name.endswith(".py")
    sys.path.append(str(path.parent.resolve() if is_file else Path.cwd()))
    try:
        return runpy.run_path(str(path))[name] if is_file else pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, KeyError, ValueError, OSError) as error:
        raise AthenaError(f"Can't import {reference} (write module:name or file.py:name): {error!r}") from error
