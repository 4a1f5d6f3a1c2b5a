"""Peak memory and time of the large workloads. Run one at a time, since a peak belongs to the whole process."""

import resource
import time
from pathlib import Path

import click
import torch

import athena
from athena.data.image_directories import find_image_files, read_images


def print_usage(title, start_time):
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{title}: {time.perf_counter() - start_time:.1f} s, peak so far {peak_gigabytes:.2f} GB", flush=True)


@click.group(help=__doc__)
def main():
    pass


@main.command("photos")
@click.argument("directory", type=Path)
@click.argument("transform_names", nargs=-1)
def measure_photo_transforms(directory, transform_names):
    """Transform 256 photos of 224x224 from DIRECTORY, and compute the input gradient."""
    pixels = read_images(list(find_image_files(directory))[:256], (3, 224, 224))
    images = (pixels[torch.arange(256) % len(pixels)] / 255).requires_grad_()
    for name in transform_names or athena.transforms.names():
        start_time = time.perf_counter()
        torch.autograd.grad(athena.transforms.get(name).fit(images[:8])(images).square().sum(), images)
        print_usage(name, start_time)


@main.command("eot")
@click.argument("zoo_directory")
@click.option("--images", "image_count", default=100)
@click.option("--draws", "sample_count", default=100, help="The number of EOT samples.")
def measure_eot_step(zoo_directory, image_count, sample_count):
    """Run one EOT step through a Fashion-MNIST zoo."""
    defense = athena.load_zoo(zoo_directory).ensemble()
    test = athena.load_data("fashion-mnist", "test")[:image_count]
    start_time = time.perf_counter()
    athena.attacks.eot(defense, test.images, test.labels, athena.Threat("linf", 0.1), steps=1, draws=sample_count)
    print_usage(f"{len(defense.members)} members, {image_count} images, {sample_count} EOT samples", start_time)


if __name__ == "__main__":
    main()
