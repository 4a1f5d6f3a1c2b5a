"""athena demo"""

from pathlib import Path

import click

from athena.cli import options
from athena.cli.commands.evaluate import build_study_result
from athena.cli.output import CommandResult, run_and_publish

_IMAGE_COUNT = 50


@click.command()
@click.option("--out", "output_directory", type=Path, help="A directory for the zoo and the report.")
@options.add_device_option
@options.add_json_option
def demo(output_directory: Path | None, device: str | None, as_json: bool) -> None:
    """Train a zoo on scikit-learn's bundled digits, and evaluate every strategy. It needs no network."""
    import athena

    def compute_result(staging_directory: Path | None) -> CommandResult:
        zoo_directory = staging_directory and staging_directory / "zoo"
        zoo = athena.train_zoo("digits", epochs=3, out=zoo_directory, device=device)
        data = zoo.unseen(athena.load_data("digits", split="test")).sample(_IMAGE_COUNT)
        threat = athena.Threat("linf", 0.15)
        return build_study_result(athena.study(zoo.ensemble(), data, threat, effort="quick", full=False))

    run_and_publish(compute_result, output_directory, as_json)
