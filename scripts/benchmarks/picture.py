"""The README's figure and table: accuracy against budget on Fashion-MNIST, for a STANDARD and a HARDENED zoo."""

from pathlib import Path

import click
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import athena

BUDGETS = (0.025, 0.05, 0.1, 0.15)
TABLE_BUDGETS = (0.05, 0.1)
COLORS = {"undefended": "#8a8a8a", "majority vote": "#c2571a", "adversarially trained at 0.1": "#1f5fa8"}


def evaluate_budgets(model, data, budgets, **options):
    """Return the result at each budget. Each starts from that of the one before."""
    results = {}
    for eps in budgets:
        start = next(reversed(results.values()), None)
        results[eps] = athena.evaluate(model, data, athena.Threat("linf", eps), start=start, **options)
    return results


def draw_curve(axes, results, threat_model, style, **options):
    estimates = [results[BUDGETS[0]].clean, *(result.by_threat_model[threat_model] for result in results.values())]
    lower_bounds = [estimate.low for estimate in estimates]
    upper_bounds = [estimate.high for estimate in estimates]
    axes.fill_between((0, *BUDGETS), lower_bounds, upper_bounds, color=options["color"], alpha=0.12, linewidth=0)
    axes.plot((0, *BUDGETS), [estimate.value for estimate in estimates], style, ms=4, clip_on=False, **options)


def draw_figure(results_by_model, path):
    axes = Figure(figsize=(8, 3.4), layout="constrained").subplots()
    for name, color in COLORS.items():
        draw_curve(axes, results_by_model[name], "white-box", "o-", color=color, label=f"{name}, white-box")
    vote_results = results_by_model["majority vote"]
    draw_curve(
        axes,
        vote_results,
        "zero-knowledge",
        "o--",
        color=COLORS["majority vote"],
        label="majority vote, zero-knowledge",
    )
    axes.set(xlabel="L-inf budget", ylabel="robust accuracy", xlim=(0, BUDGETS[-1]), ylim=(0, 1))
    axes.set_xticks((0, *BUDGETS), [f"{eps:g}" for eps in (0, *BUDGETS)])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.6))
    axes.figure.savefig(path, dpi=150)


def print_row(name, results):
    cells = [f"{results[TABLE_BUDGETS[0]].clean_accuracy:.0%}"]
    for result in (results[eps] for eps in TABLE_BUDGETS):
        zero_knowledge = result.by_threat_model.get("zero-knowledge")
        cells += [f"{zero_knowledge.value:.0%}" if zero_knowledge else "", f"{result.worst_case.value:.0%}"]
        cells[-1] += " (inconclusive)" * bool(result.inconclusive)
    print("", name, *cells, sep=" | ", end=" |\n", flush=True)


@click.command(help=__doc__)
@click.argument("standard")
@click.argument("hardened")
@click.option("--members", help="The members of STANDARD that vote, with commas between.  [default: all]")
@click.option("--images", default=300)
@click.option("--out", type=Path, default="docs/budgets.png")
def main(standard, hardened, members, images, out):
    data = athena.load_data("fashion-mnist", "test").sample(images)
    standard_zoo = athena.load_zoo(standard)
    hardened_zoo = athena.load_zoo(hardened)
    vote = standard_zoo.ensemble(members=members and members.split(","))
    results_by_model = {}
    for name, model in zip(COLORS, (standard_zoo.undefended, vote, hardened_zoo.ensemble()), strict=True):
        results_by_model[name] = evaluate_budgets(model, data, BUDGETS)
        print_row(name, results_by_model[name])
    draw_figure(results_by_model, out)
    for name, zoo in (("one member of the vote", standard_zoo), ("one adversarially trained member", hardened_zoo)):
        member_name = vote.members[0].name if zoo is standard_zoo else zoo.members[0].name
        print_row(f"{name}: {member_name}", evaluate_budgets(zoo.ensemble(members=[member_name]), data, TABLE_BUDGETS))


if __name__ == "__main__":
    main()
