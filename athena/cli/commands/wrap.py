"""athena wrap"""

from typing import Any

import click

from athena.cli import options
from athena.cli.output import print_json
from athena.core.errors import AthenaError


@click.command()
@click.argument("model")
@click.option("--out", required=True, help="A new directory for the defense, which other commands open like a zoo.")
@click.option("--calibration", help="Labeled or unlabeled images on which to select the members.")
@click.option("--test", help="Images for the summary.  [default: a third of the calibration images]")
@options.add_external_model_options
@click.option("--transforms", help="The members, with no selection: comma-separated names, or a TOML file.")
@click.option("--strategy", default="majority", show_default=True, help="The strategy of the vote.")
@click.option("--norm", default="linf", help="linf, l2, l1 or l0; or patch, which wraps the model in certified masks.")
@click.option("--eps", help="The perturbation budget, or the side of the patch.  [default: by image size]")
@click.option("--max-accuracy-loss", default=0.03, show_default=True, help="The clean accuracy that may be lost.")
@click.option("--max-latency", type=float, help="The maximum served seconds for one image.")
@click.option("--max-members", type=int, help="The maximum number of members.  [default: 7, or 36 patch masks]")
@click.option("--reuse", metavar="DIRECTORY", help="Take the members from the frontier of this earlier run.")
@click.option("--detector", type=click.Choice(["disagreement", "trained", "both"]), help="Reject suspicious images.")
@click.option("--false-alarms", default=0.05, show_default=True, help="The detector's false positive rate.")
@click.option("--heads", is_flag=True, hidden=True)
@click.option(
    "--effort",
    type=click.Choice(["quick", "standard", "thorough"]),
    help="[default: quick, then standard if over 10% is robust]",
)
@click.option("--seed", default=0, help="The seed of the split and the attacks.")
@options.add_json_option
def wrap(model: str, transforms: str | None, norm: str, eps: str | None, as_json: bool, **wrap_options: Any) -> None:
    """Defend a model without retraining it, and measure the cost and the gain.

    MODEL is the name of a timm, torchvision or Hugging Face model, an .onnx or .pt2 file, or MODULE:NAME of a module,
    factory, estimator or function.
    """
    import athena
    from athena.cli.loading import parse_transform_set, resolve_model_argument
    from athena.ensemble.patch_masking import PatchCleanser
    from athena.wrapping.summary import format_members, get_advice

    if eps is None and norm != "linf":
        raise AthenaError(f"--norm {norm} needs --eps.")
    source = resolve_model_argument(model)
    threat = None if eps is None else athena.Threat(norm, eps)
    defense = athena.wrap(source, transforms=parse_transform_set(transforms), threat=threat, **wrap_options)
    member_names = [member.name for member in defense.members]
    if as_json:
        summary = defense.summary and defense.summary.to_json()
        print_json(
            {
                "members": member_names,
                "summary": summary,
                "frontier": defense.frontier and defense.frontier.model_dump(),
            }
        )
        return
    if defense.frontier:
        click.echo(f"{defense.frontier}\nFor another limit, add --reuse {wrap_options['out']} and a new --out.\n")
    if defense.summary:
        click.echo(defense.summary)
    else:
        has_patch_masks = isinstance(defense, PatchCleanser)
        click.echo(format_members(member_names, has_patch_masks=has_patch_masks))
        click.echo("Nothing was measured: pass --calibration or --test images.")
        click.echo(get_advice(threat, has_patch_masks=has_patch_masks))
    click.echo(f"Saved to {wrap_options['out']}.")
