"""athena compare"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from athena.cli import attack_options, options
from athena.cli.output import (
    CommandResult,
    escape_control_characters,
    print_table,
    record_model_source,
    run_and_publish,
)
from athena.core.errors import AthenaError

if TYPE_CHECKING:
    from torch import nn

    from athena.evaluation import Comparison


@click.command()
@click.argument("model_arguments", metavar="[NAME=]MODEL...", nargs=-1, required=True)
@options.add_attack_data_options
@click.option("--eps", "budgets", multiple=True, help="A budget in --norm, such as 8/255. Repeat it for more budgets.")
@click.option("--threat", "threat_texts", multiple=True, help='A budget in any norm, such as "l2 0.5". Repeatable.')
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    help="A row for this strategy or baseline of each ensemble, or for 'undefended'. Repeatable.  [default: the zoo's]",
)
@click.option("--autoattack", is_flag=True, help="Add a column for AutoAttack.")
@click.option("--curves", is_flag=True, help="Plot whole robustness curves, not only the given budgets.")
@attack_options.add_effort_option
@options.add_undefended_option
@click.option("--network", metavar="MODULE:NAME", help="Your network factory, or the model that the zoos wrap.")
@click.option("--own", multiple=True, metavar="MODULE:NAME", help="A custom transformation that a zoo uses.")
@options.add_device_option
@click.option(
    "--out",
    "output_directory",
    type=Path,
    help="A directory for the report, JSON, LaTeX, CSV and plots. A run resumes there.",
)
@options.add_ray_option
@options.add_json_option
def compare(
    model_arguments: tuple[str, ...],
    budgets: tuple[str, ...],
    threat_texts: tuple[str, ...],
    strategies: tuple[str, ...],
    output_directory: Path | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Compare models on the same images. Each is also attacked with the images found for the others.

    MODEL is as for `athena evaluate`, and NAME labels its row. The first is the reference of the paired differences.
    A model that needs a checkpoint or a normalization goes into a function that returns athena.load_model(...).
    """
    from athena.core.threat import Threat
    from athena.evaluation import compare_models
    from athena.evaluation.state_store import STATE_DIRECTORY

    threats = [Threat(arguments["norm"], eps) for eps in budgets]
    threats += [Threat(*text.strip().partition(" ")[::2]) for text in threat_texts]
    if not threats:
        raise AthenaError('Give at least one budget, such as --eps 8/255 or --threat "l2 0.5".')
    rows = _open_models(model_arguments, strategies, arguments)
    undefended_source = arguments["undefended"]
    undefended = undefended_source and _open_undefended(undefended_source, arguments)

    def compute_result(staging_directory: Path | None) -> CommandResult:
        comparison = compare_models(
            {name: row.model for name, row in rows.items()},
            arguments["data"],
            threats,
            max_images=arguments["images"],
            undefended=undefended,
            state_directory=output_directory and output_directory.expanduser() / STATE_DIRECTORY,
            **{name: arguments[name] for name in ("split", "effort", "autoattack", "curves", "seed", "ray")},
        )
        for name, results in comparison.results.items():
            for result in results.values():
                record_model_source(result.record, rows[name].source)
        content = comparison.to_json()
        return CommandResult(
            content,
            lambda: _print_comparison(comparison, content),
            lambda directory: _write_files(comparison, content, directory),
        )

    run_and_publish(compute_result, output_directory, as_json)


class _Row(NamedTuple):
    source: str
    model: "nn.Module"


def _open_models(
    model_arguments: tuple[str, ...], strategies: tuple[str, ...], arguments: dict[str, Any]
) -> dict[str, _Row]:
    """Return the models of the table by name: each of `model_arguments`, or each of its `strategies` if it has them."""
    from athena.cli.loading import open_model

    rows = {}
    for argument in model_arguments:
        is_named = "=" in argument and not Path(argument).expanduser().exists()
        name, source = argument.rsplit("=", 1) if is_named else (argument, argument)
        opened = open_model(arguments | {"source": source, "undefended": None})
        for strategy in strategies if strategies and opened.zoo else [None]:
            row_name = name if strategy is None else strategy if len(model_arguments) == 1 else f"{name}, {strategy}"
            if row_name in rows:
                raise AthenaError(f"Two models have the name {row_name!r}. Name them: NAME=MODEL.")
            rows[row_name] = _Row(source, opened.get_variant(strategy))
    return rows


def _open_undefended(source: str, arguments: dict[str, Any]) -> "nn.Module":
    from athena.cli.loading import open_model

    opened = open_model(arguments | {"source": source, "undefended": None})
    return opened.undefended or opened.model


def _write_files(comparison: "Comparison", content: dict[str, Any], directory: Path) -> None:
    from athena.core.files import write_atomically
    from athena.report import save_plot

    write_atomically(directory / "comparison.tex", comparison.to_latex().encode())
    # Without the byte order mark, Excel reads the file in a legacy encoding.
    write_atomically(directory / "comparison.csv", comparison.to_csv().encode("utf-8-sig"))
    for file_name in ("curves.pdf", "curves.svg"):
        save_plot(content, directory / file_name)


def _print_comparison(comparison: "Comparison", content: dict[str, Any]) -> None:
    from athena.evaluation.comparison import build_difference_table
    from athena.evaluation.tables import build_comparison_table, collect_notes

    click.echo(f"Accuracy on {len(comparison.data):,} images, with 95% intervals:")
    print_table(*build_comparison_table(comparison.results))
    if content["differences"]:
        click.echo("\nPaired differences of robust accuracy:")
        print_table(*build_difference_table(content))
    for note in collect_notes(comparison.results):
        click.echo(f"\n{escape_control_characters(note)}")
