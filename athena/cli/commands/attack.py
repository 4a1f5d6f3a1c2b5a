"""athena attack"""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from athena.cli import attack_options, options
from athena.cli.output import print_json
from athena.core.errors import AthenaError, build_unknown_name_error

if TYPE_CHECKING:
    from athena.attacks import AttackResult

_SETTINGS = ("target", "steps", "draws", "over", "max_dissimilarity", "order", "queries", "pixels", "side")


@click.command()
@options.add_model_options
@options.add_attack_data_options
@click.option(
    "--method",
    default="eot",
    help="eot, greedy, fgsm, bim, mim, pgd, fmn, carlini-wagner, deepfool, universal, square, hopskipjump, jsma, "
    "one-pixel, patch or spatial.",
)
@click.option("--eps", help="The budget of a norm-bounded attack, such as 0.1 or 8/255.")
@click.option("--strategy", help="The strategy to attack, or 'undefended'.  [default: the zoo's]")
@click.option("--target", help="The class that the attack must reach, by name or index.")
@click.option("--steps", type=int, help="The number of gradient steps.")
@click.option("--draws", type=int, help="eot: the noise samples of each step.")
@click.option("--over", type=(float, float, float), metavar="DEGREES SHIFT NOISE", help="eot: the jitter to survive.")
@click.option("--max-dissimilarity", type=float, help="greedy: the limit on |x' - x| / |x|.")
@click.option("--order", help="greedy: random, most_effective or least_effective.")
@click.option("--queries", type=int, help="square, hopskipjump: the maximum for each image.")
@click.option("--pixels", type=int, help="jsma, one-pixel: how many may change. spatial: the largest translation.")
@click.option("--side", type=int, help="patch: the side of the square.")
@click.option("--out", type=Path, help="Save the images: exactly to a new .npz file, or as PNG to a new directory.")
@options.add_json_option
def attack(
    method: str, eps: str | None, strategy: str | None, out: Path | None, as_json: bool, **arguments: Any
) -> None:
    """Run one attack. MODEL is as for `athena evaluate`.

    One attack gives only an upper bound on robust accuracy. For a result to quote, use `athena evaluate`.
    """
    from dataclasses import replace

    from athena.attacks.budgets import DissimilarityLimit
    from athena.cli.loading import open_model
    from athena.core.outputs import open_output_directory, require_new_file, write_new_file
    from athena.evaluation.saving import encode_npz, require_png_compatible, save_png_images

    function, settings = _parse_attack(method, eps, arguments)
    opened = open_model(arguments)
    model = opened.get_variant(strategy)
    data = opened.load_test_data(*(arguments[name] for name in ("data", "split", "images", "seed")))
    if "target" in settings:
        settings["target"] = attack_options.find_class_index(settings["target"], data.classes)
    if out:
        attack_options.warn_of_private_images(opened.model, out)
    if out is None:
        result = function(model, data.pixels, data.labels, **settings)
    elif out.suffix.lower() == ".npz":
        require_new_file(out)
        result = function(model, data.pixels, data.labels, **settings)
        write_new_file(out, encode_npz(result.adversarial, data))
    else:
        require_png_compatible(data)
        with open_output_directory(out, reserved=("*",)) as output:
            exact = function(model, data.pixels, data.labels, **settings)
            limit = settings.get("max_dissimilarity", 0.3) if method == "greedy" else math.inf
            budget = settings.get("threat") or DissimilarityLimit(limit)
            scoring = {"target": settings.get("target"), "seed": settings["seed"]}
            saved = save_png_images(output.staging, model, exact.adversarial, data, budget, **scoring)
        has_own_distance = "threat" in settings or method == "greedy"
        result = replace(saved, notes=exact.notes, distance=saved.distance if has_own_distance else exact.distance)
    _print_result(method, result, as_json)
    if out and not as_json:
        click.echo(f"Saved to {out}. The results are those of the saved images.")


def _parse_attack(
    method: str, eps: str | None, arguments: dict[str, Any]
) -> tuple[Callable[..., "AttackResult"], dict[str, Any]]:
    """Return the attack function and its keyword arguments. An option that it does not take is an error."""
    from athena import attacks
    from athena.core.threat import Threat

    methods = [name.replace("_", "-") for name in attacks.__all__ if name.islower() and name != "judge"]
    if method.replace("_", "-") not in methods:
        raise build_unknown_name_error("method", method, methods)
    function = getattr(attacks, method.replace("-", "_"))
    parameters = inspect.signature(function).parameters
    settings = {name: arguments[name] for name in (*_SETTINGS, "seed") if arguments[name] is not None}
    if eps is not None:
        settings["threat"] = Threat(arguments["norm"], eps)
    elif "threat" in parameters:
        raise AthenaError(f"{method} needs a budget, such as --eps 8/255.")
    for name in settings.keys() - parameters.keys():
        raise AthenaError(f"--{name.replace('threat', 'eps').replace('_', '-')} does not apply to {method}.")
    if "over" in settings:
        rotation, translation, noise = settings["over"]
        settings["over"] = attacks.Jitter(rotation=rotation, translation=translation, noise=noise)
    return function, settings


def _print_result(method: str, result: "AttackResult", as_json: bool) -> None:
    from athena.core.intervals import ProportionEstimate

    success_rate = ProportionEstimate.from_outcomes(result.success_rate)
    accuracy = ProportionEstimate.from_outcomes(result.correct)
    image_count = len(result.success)
    if as_json:
        summary = {
            "method": method,
            "images": image_count,
            "success_rate": success_rate.value,
            "accuracy": accuracy.value,
        }
        per_image = {"success": result.success.tolist(), "distance": result.distance.tolist()}
        print_json(summary | per_image | {"notes": result.notes})
        return
    click.echo(f"{method} on {image_count} images: success rate {success_rate}, accuracy {accuracy}")
    click.echo(f"Distance: median {result.distance.median():.4g}, maximum {result.distance.max():.4g}")
    for note in result.notes:
        click.echo(note)
