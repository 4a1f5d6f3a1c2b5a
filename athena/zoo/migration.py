"""Converting manifests of earlier formats to the current one. Weight files never need converting."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import nn

from athena.networks.layout import Normalize
from athena.zoo.manifest import FORMAT

Json = dict[str, Any]

_SAVED_LAYER_NAMES: dict[type[nn.Module], str] = {Normalize: "Normalise"}


def migrate_manifest(content: Json) -> Json:
    """Convert a parsed manifest to the current format.

    Args:
        content: The JSON object of a manifest, with a `format` from 1 to `FORMAT`. It is not modified.

    Returns:
        The equivalent JSON object in the current format. It has not been validated.
    """
    content = deepcopy(content)
    for source_format in range(content["format"], FORMAT):
        _MIGRATIONS[source_format](content)
    return content | {"format": FORMAT}


def get_saved_layer_name(layer: nn.Module) -> str:
    """Return the name of `layer` in a layout hash: its class name, as spelled when that class was first released."""
    return _SAVED_LAYER_NAMES.get(type(layer), type(layer).__name__)


def _migrate_format_1(content: Json) -> None:
    """Format 2 added the hashes of the validation images, which can't be recovered without the data."""
    if content.get("data"):
        content["data"].setdefault("marks", [])


def _migrate_format_2(content: Json) -> None:
    """Format 3 added the choice of optimizer, and removed three options and the base network of `warm_start`."""
    content.pop("base", None)
    training = content.get("training")
    if training is None:
        return
    training["optimizer"] = "adamw"
    hardening = training.get("hardening") or {}
    options = {
        "warm_start": training.pop("warm_start", False),
        "specialise": hardening.pop("specialise", False),
        "joint": hardening.pop("joint", False),
    }
    content["removed_options"] = [name for name, is_enabled in options.items() if is_enabled]


_MIGRATIONS: dict[int, Callable[[Json], None]] = {1: _migrate_format_1, 2: _migrate_format_2}
