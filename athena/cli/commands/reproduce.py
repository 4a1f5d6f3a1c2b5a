"""athena reproduce"""

from pathlib import Path
from typing import Any

import click

from athena.cli import options
from athena.cli.output import CommandResult, print_table, run_and_publish


@click.command()
@click.argument("dataset", type=click.Choice(["mnist", "cifar10", "cifar100"]))
@click.option(
    "--scale",
    default="small",
    type=click.Choice(["smoke", "small", "medium", "full"]),
    help="smoke takes seconds on a CPU, small minutes, and medium up to an hour. full needs GPUs.",
)
@click.option("--data", help="The path of a local copy of the dataset.  [default: download it]")
@click.option("--recipe", help="A recipe whose members and training settings replace those of the scale.")
@click.option(
    "--out",
    "output_directory",
    type=Path,
    help="A directory for the zoo and the report. A run resumes there.  [default: runs/reproduce-DATASET]",
)
@click.option("--seed", default=0, help="The seed of the samples, the training and the attacks.")
@options.add_device_option
@options.add_ray_option
@options.add_json_option
def reproduce(dataset: str, output_directory: Path | None, as_json: bool, **arguments: Any) -> None:
    """Run the experiments of the ATHENA paper, and report them beside its published values.

    It first prints a measured estimate of its duration.
    """
    from athena.reproduction import reproduce_experiments

    directory = output_directory or Path("runs", f"reproduce-{dataset}")

    def compute_result(staging_directory: Path | None) -> CommandResult:
        content = reproduce_experiments(dataset, directory, **arguments)
        return CommandResult(content, lambda: _print_tables(content))

    run_and_publish(compute_result, directory, as_json)


def _print_tables(content: dict[str, Any]) -> None:
    click.echo("\n".join(content["notes"]))
    for experiment in content["experiments"].values():
        for table in experiment["tables"]:
            click.echo(f"\n{table['title']}")
            print_table(table["header"], table["rows"])
            if table["note"]:
                click.echo(table["note"])
