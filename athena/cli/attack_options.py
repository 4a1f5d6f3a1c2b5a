"""Options of the commands that attack a model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from athena.cli.options import combine_options
from athena.core.errors import build_unknown_name_error

if TYPE_CHECKING:
    from athena.data import Data


def add_effort_option[F: Callable[..., Any]](command: F) -> F:
    """Add --effort to `command`."""
    efforts = click.Choice(["quick", "standard", "thorough"])
    return click.option("--effort", default="standard", type=efforts, help="How hard the attacks try.")(command)


def add_goal_options[F: Callable[..., Any]](command: F) -> F:
    """Add --target and --mask to `command`. `read_goal` reads their values."""
    return combine_options(
        click.option("--target", help="The class that an attack must reach, by name or index."),
        click.option(
            "--mask", type=Path, help="An image that is white where the attacker may change pixels, or a .npy."
        ),
    )(command)


def read_goal(arguments: Mapping[str, Any], data: "Data") -> dict[str, Any]:
    """Return the `target` and `mask` arguments of `evaluate` for the options in `arguments`."""
    from athena.data.arrays import read_npy
    from athena.data.image_directories import read_images

    mask = arguments["mask"]
    if mask is not None:
        # The mask is resized and cropped as the images are.
        mask = read_npy(mask) if mask.suffix.lower() == ".npy" else read_images([mask], data.shape) > 127
    target = None if arguments["target"] is None else find_class_index(arguments["target"], data.classes)
    return {"target": target, "mask": mask}


def find_class_index(name_or_index: str, classes: list[str]) -> int:
    """Return the index of a class that is given by one of `classes`, or by a number."""
    if name_or_index in classes:
        return classes.index(name_or_index)
    if name_or_index.isdecimal():
        return int(name_or_index)
    raise build_unknown_name_error("class", name_or_index, classes)


def warn_of_private_images(model: object, path: Path) -> None:
    """Tell the user, before any is written to `path`, that images of a private model's data are not private."""
    if getattr(model, "is_private", False):
        click.echo(
            f"This model is private, so it has no record of its training images, and none can be left out. {path} will "
            "hold copies of the evaluated images, which its epsilon does not cover. Stop now if they are private.",
            err=True,
        )
