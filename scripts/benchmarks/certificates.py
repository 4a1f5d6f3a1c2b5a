"""Measure certified accuracy against patches and against changed pixels."""

import time

import click
import torch

import athena
from athena.classifiers.matching import load_evaluation_data
from athena.core.intervals import ProportionEstimate


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("photos")
@click.option("--model", "model_name", default="timm/resnet18.a1_in1k")
@click.option("--checkpoint", help="A local weights file for the model.")
@click.option("--side", default=32, help="The side of the patch in pixels.")
@click.option("--grid", "grid_sizes", multiple=True, default=[6], help="The masks along each axis. Can be repeated.")
@click.option("--images", "image_count", type=int, help="The size of a random sample of the photos.")
@click.option("--device")
def patch(photos, model_name, checkpoint, side, grid_sizes, image_count, device):
    """Wrap a pretrained model in patch masks, and certify the labeled PHOTOS."""
    threat = athena.Threat("patch", side)
    model = athena.load_model(model_name, checkpoint=checkpoint, device=device)
    data = load_evaluation_data(model, photos, max_images=image_count)
    accuracy = ProportionEstimate.from_outcomes(model.predict(data.pixels) == data.labels)
    print(f"{model_name}, {threat}, {len(data)} images, undefended clean accuracy {accuracy}")
    for grid_size in grid_sizes:
        defense = athena.wrap(model_name, checkpoint=checkpoint, device=device, threat=threat, max_members=grid_size**2)
        image_counts = []
        hook = defense.undefended.register_forward_hook(
            lambda _, inputs, logits, counts=image_counts: counts.append(len(logits))
        )
        start_time = time.perf_counter()
        certificate = athena.certify_robustness(defense, data, threat, progress=False)
        duration = time.perf_counter() - start_time
        hook.remove()
        is_correct = certificate.labels == data.labels
        print(
            f"{grid_size}x{grid_size} masks: clean {ProportionEstimate.from_outcomes(is_correct)}, "
            f"certified {ProportionEstimate.from_outcomes(is_correct & certificate.certified)}; "
            f"{sum(image_counts) / len(data):.0f} passes per image, {duration:.1f} s"
        )


@main.command()
@click.argument("mnist")
@click.option("--out", help="A directory for the zoo, from which a second run loads it.")
def pixels(mnist, out):
    """Train the recipe mnist-pixels on the dataset at MNIST, and certify its test images."""
    start_time = time.process_time()
    zoo = athena.train_zoo(mnist, recipe="mnist-pixels", out=out, workers=1)
    print(f"Trained in {time.process_time() - start_time:.0f} s of CPU time")
    data = athena.load_data(mnist, "test")
    for strategy in ("minimax", "majority"):
        start_time = time.process_time()
        certificate = athena.certify_robustness(zoo.ensemble(strategy), data, athena.Threat("l0", 13), progress=False)
        median_radius = torch.where(certificate.labels == data.labels, certificate.radius, -1).median()
        accuracies = ", ".join(
            f"{count}: {certificate.accuracy(data.labels, count):.1%}" for count in (0, 1, 5, 9, 13, 17, 21)
        )
        print(f"{strategy}: median {median_radius} pixels; {accuracies}; {time.process_time() - start_time:.0f} s")


if __name__ == "__main__":
    main()
