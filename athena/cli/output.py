"""Results on standard output and in an output directory."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from athena.evaluation import Study


@dataclass(frozen=True)
class CommandResult:
    """The result of a command that has a report.

    Attributes:
        content: The JSON, which `athena.report.render` takes.
        print_text: Prints the result for a reader.
        write_files: Writes further files into the given directory. It may add to `content`.
    """

    content: dict[str, Any]
    print_text: Callable[[], None]
    write_files: Callable[[Path], None] = lambda directory: None


def run_and_publish(
    compute_result: Callable[[Path | None], CommandResult], output_directory: Path | None, as_json: bool
) -> None:
    """Compute a result, save it with its report, and print it.

    The files are published before anything is printed, so a closed pipe does not lose them. If they can't be written,
    the result is still printed, and the state for resuming is kept.

    Args:
        compute_result: Does the command's work. It gets the staging directory, or None without `output_directory`.
        output_directory: The value of --out. It is locked before the work, so an unwritable one fails at once.
        as_json: Whether to print JSON instead of text.
    """
    if output_directory is None:
        _print_result(compute_result(None), as_json)
        return
    from athena.core.outputs import open_output_directory
    from athena.evaluation.state_store import STATE_DIRECTORY, clear_state
    from athena.report.page import REPORT_FILE, write_report

    result = None
    try:
        with open_output_directory(output_directory) as output:
            result = compute_result(output.staging)
            result.write_files(output.staging)
            write_report(result.content, output.staging)
        clear_state(output_directory.expanduser() / STATE_DIRECTORY)
        click.echo(f"The report is {output.path / REPORT_FILE}.", err=True)
    finally:
        if result is not None:
            _print_result(result, as_json)


def print_json(content: object) -> None:
    """Print `content` as indented JSON."""
    click.echo(json.dumps(content, indent=1))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `header`. Cells are never read as markup, nor truncated to fit a pipe."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(escape_control_characters(name), overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    Console(width=None if Console().is_terminal else 10_000, markup=False, emoji=False, highlight=False).print(table)


def escape_control_characters(value: object) -> str:
    """Return `value` as text, with an escape sequence for each character that a terminal would interpret."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))


def print_study(study: "Study", content: dict[str, Any]) -> None:
    """Print the headline result and the tables of `study`, whose JSON is `content`."""
    from athena.core.intervals import ProportionEstimate
    from athena.evaluation.tables import build_budget_table, build_model_table

    click.echo(f"{study.headline}, the worst case for each image\n{study.verdict}\n\nAccuracy with 95% intervals:")
    print_table(*build_model_table(study.verdicts))
    if budgets := content.get("budgets"):
        click.echo(f"\n{study.headline} at each budget:")
        print_table(*build_budget_table(study.verdict.threat.norm, budgets))
    if certified := content.get("certified"):
        accuracy = ProportionEstimate(**certified["accuracy"])
        click.echo(f"\nCertified by randomized smoothing, up to L2 {certified['radius']:.3g}: {accuracy}.")
    if greedy := content.get("greedy"):
        click.echo(f"\nThe greedy attack on {study.headline}, which is not part of the robust accuracy:")
        rows = [(point["cap"], ProportionEstimate(**point["accuracy"])) for point in greedy]
        print_table(["dissimilarity limit", "accuracy"], rows)
    if png_accuracy := content.get("png_accuracy"):
        click.echo(f"\nOn the PNG files, rounded to 8 bits, the accuracy is {ProportionEstimate(**png_accuracy)}.")


def record_model_source(record: dict[str, Any] | None, source: str) -> None:
    """Add the argument MODEL, `source`, to a run `record`, without parent directories, which may name the user."""
    if record is not None:
        path = Path(source.rpartition(":")[0] if ".py:" in source else source).expanduser()
        record["model"]["source"] = Path(source).absolute().name if path.exists() else source


def _print_result(result: CommandResult, as_json: bool) -> None:
    if as_json:
        print_json(result.content)
    else:
        result.print_text()
