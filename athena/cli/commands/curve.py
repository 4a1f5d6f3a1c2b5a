"""athena curve"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from athena.cli import attack_options, options
from athena.cli.output import CommandResult, print_table, record_model_source, run_and_publish

if TYPE_CHECKING:
    from athena.evaluation import RobustnessCurve


@click.command()
@options.add_model_options
@options.add_attack_data_options
@click.option("--eps", "budgets", multiple=True, help="A budget to print the accuracy at.  [default: an even grid]")
@attack_options.add_goal_options
@attack_options.add_effort_option
@click.option("--strategy", help="The strategy to attack, or 'undefended'.  [default: the zoo's]")
@click.option("--out", "output_directory", type=Path, help="A directory for curve.json, curve.pdf and report.html.")
@options.add_json_option
def curve(
    budgets: tuple[str, ...], strategy: str | None, output_directory: Path | None, as_json: bool, **arguments: Any
) -> None:
    """Measure robust accuracy at every budget, from each image's nearest adversarial example.

    MODEL is as for `athena evaluate`.
    """
    from athena.cli.loading import open_model
    from athena.core.threat import Threat
    from athena.evaluation import compute_robustness_curve
    from athena.report import save_plot

    threats = [Threat(arguments["norm"], eps) for eps in budgets]
    opened = open_model(arguments)
    data = opened.load_test_data(*(arguments[name] for name in ("data", "split", "images", "seed")))
    settings = attack_options.read_goal(arguments, data) | {name: arguments[name] for name in ("effort", "seed")}

    def compute_result(staging_directory: Path | None) -> CommandResult:
        result = compute_robustness_curve(opened.get_variant(strategy), data, arguments["norm"], **settings)
        content = result.to_json()
        record_model_source(result.record, arguments["source"])
        if threats:
            points = zip(result.to_json(threat.eps for threat in threats)["budgets"], threats, strict=True)
            content["requested_budgets"] = [point | {"eps_text": threat.eps_text} for point, threat in points]
        return CommandResult(
            content,
            lambda: _print_curve(result, content),
            lambda directory: save_plot(content, directory / "curve.pdf"),
        )

    run_and_publish(compute_result, output_directory, as_json)


def _print_curve(result: "RobustnessCurve", content: dict[str, Any]) -> None:
    from athena.evaluation.tables import build_curve_table

    if result.inconclusive:
        click.echo(f"The curve is inconclusive. {result.inconclusive}")
    else:
        print_table(*build_curve_table(content))
        click.echo(f"\nThe median distance to an adversarial example is {result.distances.median():.4g}.")
    for note in result.notes:
        click.echo(note)
