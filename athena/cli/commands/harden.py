"""athena harden"""

from typing import Any

import click

from athena.cli import options
from athena.cli.output import print_json


@click.command()
@click.argument("model")
@click.option("--data", required=True, help="Training images: a named dataset or a path. They need no labels.")
@click.option("--eps", required=True, help="The perturbation budget, such as 2/255.")
@click.option("--out", required=True, help="A new directory for the result. The same command resumes a killed run.")
@click.option("--norm", default="linf", show_default=True, help="The norm of the budget: linf, l2, l1, l0 or patch.")
@click.option("--test", help="Images that the model was not trained on.  [default: up to a fifth of --data]")
@options.add_external_model_options
@click.option("--max-accuracy-loss", default=0.03, show_default=True, help="The largest loss of clean accuracy.")
@click.option("--epochs", type=int, help="The passes over the images.  [default: 30, or fewer above 10,000 images]")
@click.option("--learning-rate", type=float, help="The peak learning rate.")
@click.option("--effort", default="standard", show_default=True, help="Of the evaluations: quick, standard, thorough.")
@click.option("--seed", default=0, help="The seed of the split, the training and the attacks.")
@options.add_json_option
def harden(model: str, norm: str, eps: str, as_json: bool, **harden_options: Any) -> None:
    """Adversarially fine-tune a copy of a model, and measure it before and after.

    MODEL is the name of a timm, torchvision or Hugging Face model, or MODULE:NAME of a module or factory.
    """
    from athena.cli.loading import resolve_model_argument
    from athena.core.threat import Threat
    from athena.hardening import harden_model

    threat = Threat(norm, eps)
    hardened = harden_model(resolve_model_argument(model), threat=threat, **harden_options)
    if as_json:
        print_json(hardened.summary.to_json())
    else:
        click.echo(f"{hardened.summary}\nSaved to {harden_options['out']}. The state dict is hardened.safetensors.")
