"""athena export"""

from pathlib import Path
from typing import Any

import click

from athena.cli import options


@click.command()
@options.add_model_options
@click.option("--out", "output_path", required=True, type=Path, help="A new .onnx or .pt2 file.")
@click.option("--strategy", help="majority, top2, mean_probability, mean_logit or random.  [default: the zoo's]")
@click.option("--data", help="A dataset or directory of images to check the file on.  [default: noise]")
def export(output_path: Path, strategy: str | None, data: str | None, **model_options: Any) -> None:
    """Write a defense, with its transformations, vote and detector, to one file that runs without Athena.

    The input "images" is float32 [N,C,H,W] in [0,1]. The outputs are "labels" (-1 for a rejection) and "scores". The
    file is written only if it reproduces the model's outputs.
    """
    from athena.cli.loading import open_model
    from athena.data import load_images
    from athena.exporters import export_model

    model, shape = open_model(model_options | {"device": "cpu"}).get_deployable(strategy)
    sample_images = None if data is None else next(iter(load_images(data, shape)))[1]
    click.echo(export_model(model, output_path, sample_images))
