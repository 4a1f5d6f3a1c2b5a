"""Time the 72 transformations against one library call per image, in CPU time on one thread."""

import statistics
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import cv2
import torch

import athena
from athena.data.image_directories import find_image_files, read_images
from tests.oracles import ORACLES, to_arrays

# With a diameter of 250, OpenCV takes seconds for a small image and minutes for a photo.
EXCLUDED_NAMES = ("cartoon_gaussian_type1", "cartoon_gaussian_type2")
MIN_SECONDS = 0.03


class Timings(NamedTuple):
    """Seconds per image. `batch` and `single` call `run`, as an ensemble does; `validated` adds the input check."""

    batch: float
    validated: float
    single: float
    library: float


def measure_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def time_transform(name, images):
    """Alternate the contenders for at least `MIN_SECONDS`, and return their median `Timings`."""
    transform = athena.transforms.get(name).fit(images)
    oracle = ORACLES[name]
    arrays = to_arrays(images)
    transform.run(images[:1])  # builds the constants
    library_count = max(1, min(len(arrays), int(MIN_SECONDS / measure_seconds(partial(oracle, arrays[0])))))
    contenders = [
        (partial(transform.run, images), len(images)),
        (partial(transform, images), len(images)),
        (partial(transform.run, images[:1]), 1),
        (lambda: [oracle(array) for array in arrays[:library_count]], library_count),
    ]
    samples = []
    deadline = time.process_time() + MIN_SECONDS
    while time.process_time() < deadline:
        samples.append([measure_seconds(function) / image_count for function, image_count in contenders])
    return Timings(*map(statistics.median, zip(*samples, strict=True)))


def print_summary(timings_by_name):
    library_total = sum(timings.library for timings in timings_by_name.values())
    for field in ("batch", "validated", "single"):
        ratios = {name: timings.library / getattr(timings, field) for name, timings in timings_by_name.items()}
        total = sum(getattr(timings, field) for timings in timings_by_name.values())
        slow_names = [f"{name} {ratio:.2f}x" for name, ratio in ratios.items() if ratio < 0.7]
        print(
            f"  {field}: median {statistics.median(ratios.values()):.1f}x; in sum {library_total / total:.1f}x; "
            f"{sum(ratio < 1 for ratio in ratios.values())} slower; {len(slow_names)} under 0.7x",
            *(slow_names if field == "batch" else ()),
            sep="; ",
        )


@click.command(help=__doc__)
@click.option("--color", "color_dataset", required=True, help="A dataset of 32x32 color images, such as cifar10.")
@click.option("--photos", "photo_directory", required=True, type=Path, help="A directory of photos.")
@click.option("--images", "image_count", default=256, show_default=True, help="The batch size for small images.")
@click.option("--photo-count", default=6, show_default=True, help="The batch size for photos.")
def main(color_dataset, photo_directory, image_count, photo_count):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    photo_paths = list(find_image_files(photo_directory))[:photo_count]
    workloads = {
        f"224x224 color, {photo_count} images": read_images(photo_paths, (3, 224, 224)) / 255,
        f"28x28 grayscale, {image_count} images": athena.load_data("fashion-mnist", "test")
        .sample(image_count, seed=1)
        .images,
        f"32x32 color, {image_count} images": athena.load_data(color_dataset, "test")
        .sample(image_count, seed=1)
        .images,
    }
    names = [name for name in athena.transforms.names("athena72") if name not in EXCLUDED_NAMES]
    for title, images in workloads.items():
        print(f"{title}: microseconds per image ({', '.join(Timings._fields)})")
        timings_by_name = {name: time_transform(name, images) for name in names}
        for name, timings in timings_by_name.items():
            print(f"    {name:30}", *(f"{1e6 * seconds:12.1f}" for seconds in timings))
        print_summary(timings_by_name)


if __name__ == "__main__":
    main()
