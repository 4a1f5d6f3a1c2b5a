"""The command `athena transforms`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from athena.cli import options
from athena.cli.output import print_json, print_table
from athena.core.errors import AthenaError

if TYPE_CHECKING:
    from athena.transforms import Transform

_MAX_DEFAULT_SIDE = 224
_NON_PARAMETER_KEYS = ("name", "label", "revision", "steps")


@click.command()
@click.argument("selections", nargs=-1, metavar="[SET | NAME | FILE.toml]...")
@click.option("--image", "image_path", type=Path, help="Draw a contact sheet of this image under each transformation.")
@click.option("--out", "output_path", type=Path, default="contact-sheet.png", help="The PNG file to write.")
@click.option(
    "--size",
    type=(click.IntRange(1, 4096), click.IntRange(1, 4096)),
    metavar="HEIGHT WIDTH",
    help="Resize the image to your model's input size first.  [default: at most 224 pixels a side]",
)
@options.add_json_option
def transforms(
    selections: tuple[str, ...], image_path: Path | None, output_path: Path, size: tuple[int, int] | None, as_json: bool
) -> None:
    """List transformations with their parameters, or draw a contact sheet of an image.

    SET is default, athena72, all, small-grey, small-colour or large-photos.
    """
    from athena.transforms import resolve_transform_set

    selected = [transform for selection in selections or ["all"] for transform in resolve_transform_set(selection)]
    if image_path is not None:
        _write_contact_sheet(selected, image_path, output_path, size)
        click.echo(f"Drew {len(selected)} transformations to {output_path}.", err=as_json)
    if as_json:
        print_json(
            [
                {**transform.spec, "gradient": transform.gradient, "random": transform.is_randomized}
                for transform in selected
            ]
        )
    elif image_path is None:
        print_table(["name", "gradient", "random", "parameters"], [_format_row(transform) for transform in selected])


def _write_contact_sheet(
    selected: list["Transform"], image_path: Path, output_path: Path, size: tuple[int, int] | None
) -> None:
    """Write the image at `image_path`, resized to `size`, under each of `selected` to `output_path`."""
    from athena.core.files import write_atomically
    from athena.data.image_directories import read_images
    from athena.report.sheet import render_contact_sheet

    if not selected:
        raise AthenaError("The set has no transformations to draw.")
    if output_path.resolve() == image_path.resolve():
        raise AthenaError(f"--out would overwrite the input image, {image_path}.")
    if size is None:
        height, width = read_images([image_path]).shape[2:]
        scale = min(1, _MAX_DEFAULT_SIDE / max(height, width))
        size = max(1, round(height * scale)), max(1, round(width * scale))
    write_atomically(output_path, render_contact_sheet(read_images([image_path], size=size)[0] / 255, selected))


def _format_row(transform: "Transform") -> tuple[str, str, str, str]:
    """Return the table cells that describe `transform`."""
    from athena.transforms.builtin import BuiltinTransform

    parameters = [f"{key}={value}" for key, value in transform.spec.items() if key not in _NON_PARAMETER_KEYS]
    if isinstance(transform, BuiltinTransform) and transform.entry.alias_of:
        parameters.append(f"(alias of {transform.entry.alias_of})")
    return transform.name, transform.gradient, "yes" if transform.is_randomized else "", " ".join(parameters)
