"""Building transformations from names, specs and set files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.files import read_toml
from athena.core.shipped import get_shipped_files
from athena.transforms.base import Transform
from athena.transforms.builtin import BuiltinTransform
from athena.transforms.catalog import CATALOG, SETS
from athena.transforms.composition import COMPOSITION_KINDS, Composition
from athena.transforms.custom import custom

TransformLike = str | Mapping[str, Any] | Transform | Callable[[Tensor], Any]
TransformSet = str | PathLike[str] | Iterable[TransformLike]

_MIN_PHOTO_SIDE = 96


def get(name: str, /, *, label: str | None = None, **parameters: Any) -> Transform:
    """Build a transformation from the catalog.

    Args:
        name: A catalog name, or "chain", "random_choice" or "random_order".
        label: The name of the result, and of the ensemble member that uses it.
        **parameters: Values that replace the preset's. A composition takes only `steps`, a list of transformations.

    Returns:
        A new transformation.

    Raises:
        AthenaError: If `name` or a parameter is unknown, or a value is out of bounds.
    """
    if name in COMPOSITION_KINDS:
        steps = parameters.get("steps")
        if len(parameters) != 1 or not isinstance(steps, list | tuple) or not steps:
            raise AthenaError(f"{name} takes only steps, a non-empty list of transformations, got {parameters}.")
        return Composition(name, [resolve_transform(step) for step in steps], label)
    if not isinstance(name, str) or name not in CATALOG:
        known_names = [*CATALOG, *COMPOSITION_KINDS, *SETS, *get_shipped_files("transforms")]
        error = build_unknown_name_error("transformation", name, known_names)
        raise AthenaError(f"{error} `athena transforms` lists all names.")
    return BuiltinTransform(name, CATALOG[name], parameters, label)


def resolve_transform(item: TransformLike, custom_transforms: Mapping[str, Transform] | None = None) -> Transform:
    """Convert any description of a transformation to a `Transform`.

    Args:
        item: A catalog name, a spec, a function, a module, or a `Transform`, which is returned as it is.
        custom_transforms: The custom transformations that a spec may refer to, by name.

    Returns:
        The transformation.

    Raises:
        AthenaError: If `item` is invalid, has another revision, or refers to a missing custom transformation.
    """
    if isinstance(item, Transform):
        return item
    if isinstance(item, str):
        return get(item)
    if not isinstance(item, Mapping):
        return custom(item)
    parameters = dict(item)
    name = parameters.pop("name", None)
    revision = parameters.pop("revision", None)
    label = parameters.get("label", "")
    if not isinstance(name, str) or not isinstance(label, str):
        raise AthenaError(f"A transformation needs a name, and its name and label must be strings, got {dict(item)}.")
    if name == "custom":
        if custom_transforms is None or label not in custom_transforms:
            raise AthenaError(
                f"{label!r} is a custom transformation. Supply it again with transforms=, or --own file.py:name."
            )
        return custom_transforms[label]
    if isinstance(parameters.get("steps"), list):
        parameters["steps"] = [resolve_transform(step, custom_transforms) for step in parameters["steps"]]
    transform = get(name, **parameters)
    if revision not in (None, transform.spec["revision"]):
        raise AthenaError(f"{name} was saved at revision {revision}, which this release of Athena does not have.")
    return transform


def resolve_transform_set(items: TransformSet) -> list[Transform]:
    """Convert any description of a set of transformations to a list.

    Args:
        items: The name of a built-in or shipped set, the path of a TOML set file, or a list of set names and of
            anything that `resolve_transform` accepts.

    Returns:
        The transformations, in order.

    Raises:
        AthenaError: If the file can't be read, or an item is invalid.
    """
    if isinstance(items, PathLike) or (isinstance(items, str) and items.lower().endswith(".toml")):
        items = _read_set_file(Path(items))
    item_list = items if isinstance(items, Iterable) and not isinstance(items, str | Mapping) else [items]
    return [resolve_transform(member) for item in item_list for member in _expand_set_name(item)]


def get_default_set_name(image_shape: Sequence[int]) -> str:
    """Return the name of the set that suits images of a given shape.

    Args:
        image_shape: (C, H, W) of one image.

    Returns:
        "large-photos" if both sides have at least 96 pixels, else "small-colour" for 3 or more channels, else
        "default". `resolve_transform_set` accepts each.
    """
    channel_count, height, width = image_shape
    if min(height, width) >= _MIN_PHOTO_SIDE:
        return "large-photos"
    return "small-colour" if channel_count >= 3 else "default"


def needs_fitting(transform: Transform) -> bool:
    """Return whether `fit` computes any parameter of `transform`, or of one of its steps, from the data."""
    return any(isinstance(module, BuiltinTransform) and module.has_fitted_parameters for module in transform.modules())


def _expand_set_name(item: TransformLike) -> Sequence[TransformLike]:
    """Return the members of the set that `item` names, or `[item]` if it is not the name of a set."""
    if not isinstance(item, str) or item in CATALOG:
        return [item]
    if item in SETS:
        return SETS[item]
    shipped_path = get_shipped_files("transforms").get(item)
    return [item] if shipped_path is None else _read_set_file(shipped_path)


def _read_set_file(path: Path) -> list[TransformLike]:
    """Return the names and specs in the TOML file at `path`."""
    content = read_toml(path)
    if content.keys() != {"transforms"} or not isinstance(content["transforms"], list):
        raise AthenaError(f"{path} must contain only one key, transforms, with a list as its value.")
    return content["transforms"]
