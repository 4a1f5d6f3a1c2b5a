"""athena select"""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from athena.cli import options
from athena.cli.output import print_json, print_table
from athena.core.errors import AthenaError

if TYPE_CHECKING:
    from athena.selection import Selection

_DIVERSITY_IMAGE_COUNT = 200


@click.command()
@options.add_model_options
@click.option("--data", required=True, help="The zoo's training data, whose validation split is used, or other images.")
@click.option("--images", "image_count", default=3000, type=click.IntRange(1), help="The maximum number of images.")
@click.option("--norm", default="linf", help="linf, l2, l1, l0 or patch.")
@click.option("--eps", required=True, help="The perturbation budget, such as 0.1 or 8/255.")
@click.option("--max-members", type=int, help="The maximum number of members.  [default: 12 without --max-latency]")
@click.option("--max-latency", type=float, help="The maximum sum of the members' seconds for one image.")
@click.option("--weighted", is_flag=True, help="Learn the weights of the selected members too.")
@click.option("--strategy", help="The strategy of the vote.  [default: the zoo's]")
@click.option("--out", "output_directory", type=Path, help="A new directory for the smaller zoo and frontier.png.")
@click.option("--seed", default=0, help="The seed of the sample, the split and the attack.")
@options.add_json_option
def select(
    data: str,
    image_count: int,
    norm: str,
    eps: str,
    strategy: str | None,
    output_directory: Path | None,
    seed: int,
    as_json: bool,
    **other_options: Any,
) -> None:
    """Select the best members of a saved zoo within a limit on their number or latency."""
    import athena
    from athena.classifiers.matching import load_evaluation_data
    from athena.cli.loading import open_model
    from athena.core.files import write_atomically
    from athena.core.outputs import open_output_directory
    from athena.report.charts import plot_frontier
    from athena.zoo.storage import ZOO_FILE_PATTERNS
    from athena.zoo.subsets import save_subset

    threat = athena.Threat(norm, eps)
    settings = {name: other_options.pop(name) for name in ("max_members", "max_latency", "weighted")}
    opened = open_model(other_options)
    if output_directory and opened.zoo is None:
        raise AthenaError("--out needs a saved zoo as MODEL, to copy the members from.")
    defense = cast(athena.Ensemble, opened.get_variant(strategy))  # select raises for any other model
    with (
        open_output_directory(output_directory, reserved=ZOO_FILE_PATTERNS)
        if output_directory
        else nullcontext() as output
    ):
        held_out = load_evaluation_data(defense, data, "train", max_images=image_count, seed=seed, for_fitting=True)
        selection = athena.select(defense, held_out, threat, seed=seed, **settings)
        diversity = athena.diversity(selection.defense, held_out.sample(_DIVERSITY_IMAGE_COUNT), threat).to_json()
        if output and opened.zoo:
            save_subset(opened.zoo, selection.defense, output.staging)
            write_atomically(output.staging / "frontier.png", plot_frontier(selection.to_json()))
    if as_json:
        print_json(selection.to_json() | {"diversity": diversity})
    else:
        _print_selection(selection, diversity)
    if output:
        click.echo(f"Saved to {output.path}.", err=True)


def _print_selection(selection: "Selection", diversity: dict[str, float | None]) -> None:
    named_results = [(f"+ {result.members[-1]}", result) for result in selection.frontier]
    rows = [
        (
            name,
            len(result.members),
            f"{1000 * result.seconds:.1f}",
            result.clean,
            result.zero_knowledge,
            f"{result.psi:.3f}",
        )
        for name, result in [*named_results, ("selected", selection.chosen), ("all", selection.whole)]
    ]
    print_table(["subset", "members", "ms per image", "clean", "zero-knowledge", "psi"], rows)
    measures = ", ".join(f"{name} {value:.3f}" for name, value in diversity.items() if value is not None)
    click.echo(f"\nDiversity of the selected members: {measures}.")
    click.echo("White-box accuracy is lower than zero-knowledge accuracy: measure it with `athena evaluate`.")
