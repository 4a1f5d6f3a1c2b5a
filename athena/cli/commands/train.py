"""athena train"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from athena.cli import options
from athena.cli.output import print_json, print_table
from athena.core.errors import AthenaError

if TYPE_CHECKING:
    from athena.data import Data
    from athena.zoo import Zoo

_WORKER_SETTINGS = ("seed", "device", "workers", "ray")
_PATE_SETTINGS = ("out", "epochs", "network", *_WORKER_SETTINGS)


@click.command()
@click.argument("data")
@click.option("--out", required=True, help="The zoo's directory. Training resumes there, and adds new members.")
@click.option("--recipe", help="The name of a shipped recipe, or a TOML file. The options below override it.")
@click.option(
    "--transforms",
    help="Comma-separated sets, names and MODULE:NAME, or a TOML file.  "
    "[default: the members in --out, or the shipped set for the image shape]",
)
@click.option(
    "--network",
    help="small-cnn, mlp, scatter-linear, resnet8, resnet20, resnet18, preact-resnet18, wrn-16-8, wrn-28-10, "
    "shake-shake-26, svm, random-forest, logistic, timm/NAME, torchvision/NAME or MODULE:NAME.  [default: small-cnn]",
)
@click.option("--optimizer", help="muon, adamw or sgd.  [default: that of the zoo in --out, or by the network]")
@click.option("--epochs", type=int, help="[default: 2 with muon and otherwise 3, or more for a small dataset]")
@click.option("--batch-size", type=int, help="[default: 128]")
@click.option("--learning-rate", type=float, help="[default: 0.016 with muon, 0.004 with adamw, 0.1 with sgd]")
@click.option("--augment/--no-augment", default=None, help="Train with random flips and shifts.")
@click.option("--harden", "hardening", metavar="THREAT", help="Train members adversarially, such as at 'linf 0.1'.")
@click.option("--baselines", metavar="THREAT", help="Add an adversarially trained and a smoothed network for reports.")
@click.option("--detector", help="Reject images that appear adversarial: disagreement, trained or both.")
@click.option("--drop-suspects", type=float, metavar="FRACTION", help="Leave out the samples most likely poisoned.")
@click.option("--partitions", type=int, help="The number of members on disjoint data, for poisoning certificates.")
@click.option("--epsilon", type=float, help="Train with differential privacy, by DP-SGD.")
@click.option("--delta", type=float, help="With --epsilon.  [default: 1e-5]")
@click.option("--pate", metavar="PUBLIC", help="With --epsilon: use PATE on these images, with --partitions teachers.")
@click.option("--validation", type=float, help="The fraction of each class to hold out.  [default: 0.1]")
@click.option(
    "--size",
    type=(int, int),
    metavar="HEIGHT WIDTH",
    help="Resize image files to this.  [default: their own size or, if mixed, one that suits the network]",
)
@click.option(
    "--shape", type=(int, int, int), metavar="CHANNELS HEIGHT WIDTH", help="Convert and resize image files to this."
)
@click.option(
    "--classes",
    type=Path,
    callback=options.read_class_names,
    help="A text file with one class name on each line.  [default: the classes in DATA]",
)
@click.option("--strategy", help="The zoo's default strategy.  [default: majority]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--workers", type=int, help="The maximum number of worker processes.  [default: one per core or GPU]")
@options.add_ray_option
@options.add_device_option
@options.add_json_option
def train(data: str, drop_suspects: float | None, pate: str | None, as_json: bool, **option_values: Any) -> None:
    """Train a zoo of weak defenses, and the undefended network.

    DATA is digits, mnist, fashion-mnist, cifar10 or cifar100, or a path: IDX files, class directories, a CSV or a .npz.
    """
    from athena.cli.loading import import_reference, is_reference, parse_transform_set
    from athena.zoo import train_zoo
    from athena.zoo.building import read_training_recipe
    from athena.zoo.planning import load_for_training
    from athena.zoo.resuming import read_resumable_manifest

    image_options = {name: option_values.pop(name) for name in ("size", "shape", "classes")}
    settings = {name: value for name, value in option_values.items() if value is not None}
    privacy: dict[str, float] = {name: settings.pop(name) for name in ("epsilon", "delta") if name in settings}
    if (pate or privacy) and "epsilon" not in privacy:
        raise AthenaError("--pate and --delta need --epsilon.")
    if is_reference(settings.get("network", "")):
        settings["network"] = import_reference(settings["network"])
    if "transforms" in settings:
        settings["transforms"] = parse_transform_set(settings["transforms"])
    saved = read_resumable_manifest(Path(settings["out"]).expanduser())
    # PATE's partitions are its teachers, and its privacy is not the recipe's DP-SGD.
    guarantees = {} if pate else {"privacy": privacy or None, "partitions": settings.get("partitions")}
    recipe = read_training_recipe(settings.get("recipe"), guarantees, settings.get("network"), saved)
    if drop_suspects and (pate or recipe.privacy or recipe.partitions):
        raise AthenaError("--drop-suspects lets one sample affect others, which voids privacy and certificates.")
    dataset = load_for_training(data, settings.get("network", recipe.network), saved=saved, **image_options)
    if drop_suspects:
        dataset = _drop_suspects(dataset, drop_suspects, settings)
    if pate:
        zoo = _train_with_pate(dataset, pate, privacy, settings)
    else:
        zoo = train_zoo(dataset, privacy=privacy or None, **settings)
    _print_result(zoo, as_json)


def _print_result(zoo: "Zoo", as_json: bool) -> None:
    guarantee = zoo.privacy.model_dump() if zoo.privacy else None
    accuracies = zoo.validation_accuracy
    if as_json:
        description = {"zoo": str(zoo.directory), "classes": zoo.classes}
        print_json({**description, "validation_accuracy": accuracies, "privacy": guarantee})
        return
    if guarantee:
        click.echo("Private by {method}, at epsilon {epsilon:g} and delta {delta:g}.".format(**guarantee))
    else:
        rows = [(name, "" if accuracy is None else f"{accuracy:.1%}") for name, accuracy in accuracies.items()]
        print_table(["network", "validation accuracy"], rows)
    click.echo(f"\nSaved to {zoo.directory}. `athena evaluate` measures its robust accuracy.")


def _drop_suspects(data: "Data", fraction: float, settings: dict[str, Any]) -> "Data":
    """Return `data` without the `fraction` of its samples that screening ranks as most likely poisoned."""
    from athena.audits import suspects

    if not 0 < fraction < 1:
        raise AthenaError(f"--drop-suspects must be in (0, 1), such as 0.05, got {fraction:g}.")
    ranking = suspects(data, **{name: settings[name] for name in _WORKER_SETTINGS if name in settings})
    screened_data = ranking.without_worst(fraction)
    click.echo(f"Leaving out {len(data) - len(screened_data)} images. `athena audit poisoning` shows them.", err=True)
    return screened_data


def _train_with_pate(data: "Data", public_source: str, privacy: dict[str, float], settings: dict[str, Any]) -> "Zoo":
    """Return the zoo of a PATE student, from the private `data` and the images of `public_source`."""
    from athena.privacy import train_pate
    from athena.transforms import resolve_transform_set

    arguments: dict[str, Any] = {"teachers": settings.pop("partitions", 250), **privacy}
    transforms = resolve_transform_set(settings.pop("transforms", "clean"))
    if len(transforms) != 1:
        raise AthenaError(f"--pate takes one transformation, got {len(transforms)}.")
    for name in settings.keys() - _PATE_SETTINGS:
        raise AthenaError(f"--pate can't be combined with the setting {name}.")
    return train_pate(data, public_source, transform=transforms[0], **arguments, **settings).zoo
