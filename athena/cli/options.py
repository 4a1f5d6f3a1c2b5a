"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_MAX_CLASS_FILE_BYTES = 2**24


def combine_options[F: Callable[..., Any]](*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Return one decorator that applies `decorators`, so that the help lists them in the given order."""

    def apply_options(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_options


def add_json_option[F: Callable[..., Any]](command: F) -> F:
    """Add --json to `command`, as `as_json`."""
    return click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")(command)


def add_device_option[F: Callable[..., Any]](command: F) -> F:
    """Add --device to `command`."""
    return click.option("--device", help="cpu, cuda, cuda:N or mps.  [default: a GPU if there is one]")(command)


def add_ray_option[F: Callable[..., Any]](command: F) -> F:
    """Add --ray to `command`."""
    return click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster, started with `ray start`.")(command)


def _parse_numbers(context: click.Context, option: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError as error:
        raise click.BadParameter(f"expected one number, or one for each channel with commas, got {text!r}") from error


def _parse_output_key(context: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text is not None and text.removeprefix("-").isdecimal() else text


def read_class_names(context: click.Context, option: click.Parameter, path: Path | None) -> list[str] | None:
    """Return the non-blank lines of the file at `path`. This is the click callback of --classes."""
    if path is None:
        return None
    from athena.core.files import read_text

    return [line.strip() for line in read_text(path, _MAX_CLASS_FILE_BYTES).splitlines() if line.strip()]


def add_external_model_options[F: Callable[..., Any]](command: F) -> F:
    """Add the fields of `ModelOptions`, which describe a model that is not a saved zoo, to `command`."""
    return combine_options(
        click.option("--checkpoint", help="A weights file for a named model, or for MODULE:NAME."),
        click.option("--mean", callback=_parse_numbers, help="The model's normalization, such as 0.485,0.456,0.406."),
        click.option("--std", callback=_parse_numbers, help="With --mean, such as 0.229,0.224,0.225."),
        click.option("--shape", type=(int, int, int), metavar="CHANNELS HEIGHT WIDTH", help="The model's input shape."),
        click.option("--crop", type=float, help="Take this fraction of each image's shorter side, from its center."),
        click.option("--classes", type=Path, callback=read_class_names, help="A text file with one class name a line."),
        click.option(
            "--logits-output",
            "output",
            metavar="INDEX|NAME",
            callback=_parse_output_key,
            help="The output that holds the class scores, if the model has several.",
        ),
        click.option("--reject-class", type=click.IntRange(0), help='The index of the class that means "rejected".'),
        add_device_option,
    )(command)


def add_model_options[F: Callable[..., Any]](command: F) -> F:
    """Add the argument MODEL, and the options that `loading.open_model` takes, to `command`."""
    return combine_options(
        click.argument("source", metavar="MODEL"),
        click.option("--network", metavar="MODULE:NAME", help="Your network factory, or the model that a zoo wraps."),
        click.option("--own", multiple=True, metavar="MODULE:NAME", help="A custom transformation that the zoo uses."),
        add_external_model_options,
    )(command)


def add_undefended_option[F: Callable[..., Any]](command: F) -> F:
    """Add --undefended to `command`. `loading.open_model` opens it as `OpenedModel.undefended`."""
    return click.option(
        "--undefended",
        metavar="MODEL",
        help="The model without its defense, which a zero-knowledge attacker attacks.  [default: the zoo's own]",
    )(command)


def add_attack_data_options[F: Callable[..., Any]](command: F) -> F:
    """Add --data, --split, --images, --norm and --seed to `command`."""
    return combine_options(
        click.option("--data", required=True, help="A named dataset, or the path of images, with or without labels."),
        click.option("--split", default="test", help="The split to use, if the data has splits."),
        click.option("--images", default=500, type=click.IntRange(1), help="The maximum size of a random sample."),
        click.option("--norm", default="linf", help="The norm of the threat model, such as linf, l2 or l1."),
        click.option("--seed", default=0, help="The seed of the sample and of the attacks."),
    )(command)
