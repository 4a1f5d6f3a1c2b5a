"""athena audit"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from athena.cli import options
from athena.cli.output import CommandResult, print_table, run_and_publish

if TYPE_CHECKING:
    from athena.audits import Audit
    from athena.data import Data


@dataclass(frozen=True)
class _TrainingInputs:
    """A sample of the training `data`, its `sample_ids` in the full dataset, and the arguments for `training` on it."""

    data: "Data"
    sample_ids: list[int]
    training: dict[str, Any]


def _publish_audit(default_image_count: int) -> Callable[[Callable[..., "Audit"]], Callable[..., None]]:
    """Return a decorator that adds the options of every audit to a function, and prints and saves its result."""

    def decorate(run_audit: Callable[..., "Audit"]) -> Callable[..., None]:
        @click.option(
            "--images",
            default=default_image_count,
            type=click.IntRange(1),
            help="The maximum number of images, sampled at random.",
        )
        @click.option("--seed", default=0)
        @click.option("--out", type=Path, help="The output directory for audit.json and report.html.")
        @options.add_json_option
        @wraps(run_audit)
        def run_command(out: Path | None, as_json: bool, **arguments: Any) -> None:
            def compute_result(staging_directory: Path | None) -> CommandResult:
                result = run_audit(**arguments)
                return CommandResult(result.to_json(), lambda: _print_audit(result))

            run_and_publish(compute_result, out, as_json)

        return run_command

    return decorate


_add_training_options = options.combine_options(
    click.argument("data"),
    click.option("--like", metavar="ZOO", help="Use the training settings of this saved zoo."),
    click.option("--recipe", help="A TOML recipe with the training settings."),
    click.option("--transforms", help="Comma-separated sets, names and MODULE:NAME references; or a TOML file."),
    click.option("--network", help="A network's name, or MODULE:NAME."),
    click.option("--epochs", type=int),
    options.add_device_option,
    options.add_ray_option,
)


@click.group()
def audit() -> None:
    """Audit your own model or data for model extraction, privacy leakage, poisoning and sponge examples."""


@audit.command("extraction")
@options.add_model_options
@click.option("--data", required=True, help="Images of the model's distribution, or a .npy file of feature rows.")
@click.option("--queries", type=int, multiple=True, help="A query budget to try. Repeat the option for several.")
@_publish_audit(5000)
def audit_extraction(data: str, queries: tuple[int, ...], images: int, seed: int, **arguments: Any) -> "Audit":
    """Model extraction: the agreement of an extracted model, by query budget and output defense.

    With feature rows, MODEL is MODULE:NAME of a fitted scikit-learn classifier or of a function to probabilities.
    """
    from athena import audits
    from athena.audits.datasets import load_query_images
    from athena.cli.loading import import_reference, open_model
    from athena.data.arrays import read_npy

    settings: dict[str, Any] = {"seed": seed} | ({"queries": queries} if queries else {})
    if data.lower().endswith(".npy"):
        return audits.tabular_extraction(import_reference(arguments["source"]), read_npy(Path(data)), **settings)
    model = open_model(arguments).model
    return audits.extraction(model, load_query_images(model, data).sample(images, seed=seed), **settings)


@audit.command("membership")
@options.add_model_options
@click.option("--members", required=True, help="The dataset that the model was trained on.")
@click.option("--non-members", required=True, help="Other data of that distribution: its test split, if it has one.")
@click.option("--shadows", default=16, help="The number of shadow models.")
@click.option("--recipe", help="A TOML recipe with the model's training settings.  [default: the zoo's]")
@options.add_ray_option
@_publish_audit(50_000)
def audit_membership(members: str, non_members: str, images: int, **arguments: Any) -> "Audit":
    """Membership inference: the fraction of training images that an attacker identifies at low false positive rates."""
    from athena import audits
    from athena.cli.loading import import_reference, open_model

    opened_model = open_model(arguments)
    network = import_reference(arguments["network"]) if arguments["network"] else None
    settings = {name: arguments[name] for name in ("shadows", "recipe", "ray", "device", "seed")}
    return audits.membership(
        opened_model.model, members, non_members, max_images=images, like=opened_model.zoo, network=network, **settings
    )


@audit.command("inversion")
@options.add_model_options
@click.option("--data", required=True, help="Labeled images to compare the reconstructions with.")
@click.option("--queries", default=3000, help="The number of queries of the black-box attack.")
@_publish_audit(5000)
def audit_inversion(data: str, queries: int, images: int, seed: int, **arguments: Any) -> "Audit":
    """Model inversion: an image of each class, reconstructed by a white-box and a black-box attack."""
    from athena import audits
    from athena.audits.datasets import load_labeled_images
    from athena.cli.loading import open_model

    model = open_model(arguments).model
    sample = load_labeled_images(model, data, "train").sample(images, seed=seed)
    return audits.inversion(model, sample, queries=queries, seed=seed)


@audit.command("exposure")
@_add_training_options
@_publish_audit(10_000)
def audit_exposure(**arguments: Any) -> "Audit":
    """Canary exposure: how strongly a model memorizes random patterns inserted into a copy of DATA."""
    from athena import audits

    inputs = _load_training_inputs(arguments)
    return audits.exposure(inputs.data, **inputs.training)


@audit.command("poisoning")
@_add_training_options
@click.option(
    "--share", "shares", type=float, multiple=True, default=(0.1, 0.2, 0.4), help="A fraction of the labels to flip."
)
@_publish_audit(5000)
def audit_poisoning(shares: tuple[float, ...], **arguments: Any) -> "Audit":
    """Data poisoning: the effect of label flipping and feature collision, and the suspect samples of DATA."""
    from athena import audits

    inputs = _load_training_inputs(arguments)
    return audits.poisoning(inputs.data, shares=shares, sample_ids=inputs.sample_ids, **inputs.training)


@audit.command("backdoor")
@_add_training_options
@click.option("--share", default=0.01, help="The fraction of the images that get the trigger.")
@click.option("--target", default=0, help="The index of the attacker's class.")
@click.option("--drop", default=0.05, help="The fraction of the images that screening removes.")
@_publish_audit(20_000)
def audit_backdoor(share: float, target: int, drop: float, **arguments: Any) -> "Audit":
    """Backdoors: the attack success rate of a trigger inserted into a copy of DATA, before and after screening."""
    from athena import audits

    inputs = _load_training_inputs(arguments)
    return audits.backdoor(inputs.data, share=share, target=target, drop=drop, **inputs.training)


@audit.command("availability")
@options.add_model_options
@click.option("--data", required=True, help="Typical images.")
@click.option("--generations", default=8, help="The number of generations of the genetic search.")
@_publish_audit(200)
def audit_availability(data: str, generations: int, images: int, seed: int, **arguments: Any) -> "Audit":
    """Sponge examples: the slowest inputs that a search finds, and what the latency of a response reveals."""
    from athena import audits
    from athena.audits.datasets import load_query_images
    from athena.cli.loading import open_model

    model = open_model(arguments).model
    sample = load_query_images(model, data).sample(images, seed=seed)
    return audits.availability(model, sample, generations=generations, seed=seed)


def _load_training_inputs(arguments: dict[str, Any]) -> _TrainingInputs:
    """Load what the training options in `arguments` name."""
    from athena.cli.loading import import_reference, is_reference, load_training_data, parse_transform_set
    from athena.data import load_data
    from athena.zoo import load_zoo

    network = arguments["network"]
    if network and is_reference(network):
        network = import_reference(network)
    zoo = load_zoo(arguments["like"], network=network) if arguments["like"] else None
    if zoo:
        data = load_data(arguments["data"], shape=zoo.shape)
    else:
        data = load_training_data(arguments["data"], network, arguments["recipe"])
    indices = data.sample_indices(arguments["images"], arguments["seed"])
    training = {name: arguments[name] for name in ("recipe", "epochs", "device", "ray", "seed")}
    training |= {"like": zoo, "network": network, "transforms": parse_transform_set(arguments["transforms"])}
    return _TrainingInputs(data[indices], indices.tolist(), training)


def _print_audit(result: "Audit") -> None:
    click.echo(result.headline)
    for table in result.tables:
        click.echo(f"\n{table.title}")
        print_table(table.header, table.rows)
        click.echo(table.note, nl=bool(table.note))
