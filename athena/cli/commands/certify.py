"""athena certify"""

from dataclasses import asdict
from typing import Any

import click

from athena.cli import options
from athena.cli.output import print_json


@click.command()
@options.add_model_options
@click.option("--data", required=True, help="A named dataset, or the path of labeled or unlabeled images.")
@click.option("--split", default="test", show_default=True, help="The split to use, where the data has splits.")
@click.option("--images", "image_count", default=500, type=click.IntRange(1), help="The maximum number of images.")
@click.option("--norm", required=True, help="patch or l0; or l2, linf or l1 for smoothing.")
@click.option("--eps", required=True, help="The side of the patch, the number of pixels, or the radius.")
@click.option("--sigma", type=float, help="Certify MODEL smoothed with Gaussian noise of this standard deviation.")
@click.option("--strategy", help='Another strategy of a zoo, or its "smoothed" baseline.')
@click.option("--draws", default=1000, show_default=True, help="For smoothing, the noise samples for each image.")
@click.option("--alpha", default=0.001, show_default=True, help="For smoothing, the error probability for each image.")
@click.option("--seed", default=0, help="The seed of the sample and the noise.")
@options.add_json_option
def certify(
    data: str,
    split: str,
    image_count: int,
    norm: str,
    eps: str,
    sigma: float | None,
    strategy: str | None,
    seed: int,
    as_json: bool,
    **other_options: Any,
) -> None:
    """Prove a lower bound on robust accuracy, which holds against every attack within the threat.

    MODEL is a model wrapped for a patch threat, a zoo of pixel subsets, or any model with --sigma.
    """
    import athena
    from athena.classifiers.matching import load_evaluation_data
    from athena.cli.loading import open_model
    from athena.core.intervals import ProportionEstimate

    threat = athena.Threat(norm, eps)
    smoothing_options = {name: other_options.pop(name) for name in ("draws", "alpha")}
    opened = open_model(other_options)
    dataset = load_evaluation_data(opened.model, data, split, max_images=image_count, seed=seed)
    model = opened.get_variant(strategy)
    defense = model if sigma is None else athena.Smoothed(model, sigma)
    certificate = athena.certify_robustness(defense, dataset.pixels, threat, seed=seed, **smoothing_options)
    is_correct = certificate.labels == dataset.labels
    clean = ProportionEstimate.from_outcomes(is_correct)
    certified = ProportionEstimate.from_outcomes(is_correct & certificate.certified)
    if as_json:
        print_json(
            {
                "threat": threat.to_json(),
                "images": len(dataset),
                "clean": asdict(clean),
                "certified": asdict(certified),
                "error_probability": certificate.error_probability,
                "labels_are_predictions": dataset.labels_are_predictions,
                "labels": certificate.labels.tolist(),
                "radius": certificate.radius.tolist(),
            }
        )
        return
    click.echo(f"{threat}, {len(dataset)} images, clean accuracy {clean}: certified accuracy {certified}.")
    if dataset.labels_are_predictions:
        click.echo("The images are unlabeled: accuracy is agreement with the model's predictions on the clean images.")
    if not certificate.is_deterministic:
        click.echo(f"Each certificate is wrong with a probability of at most {certificate.error_probability:g}.")
