"""The time to train the default zoo beside a plain PyTorch loop, with the accuracy that each reaches."""

import time
from statistics import mean

import click
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import athena
from athena.core.hardware import choose_device
from athena.networks import small_cnn
from athena.zoo.jobs import MemberJob
from athena.zoo.recipe import Recipe, read_recipe
from tests.oracles import ORACLES, to_arrays

THREAT = athena.Threat("linf", 0.05)
# Both keep the epoch count that suits them on all 60,000 images.
PLAIN_EPOCHS = 3
ATHENA_EPOCHS = Recipe().compute_schedule(60_000)[1]
LIBRARY_CALLS = ORACLES | {"clean": np.asarray, "bit_depth": lambda image: np.rint(image * 7) / 7}


def read_clock(device):
    """CPU seconds on a CPU, which other processes don't disturb, and otherwise wall-clock seconds."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def transform_with_library(name, data):
    arrays = np.stack([LIBRARY_CALLS[name](array).reshape(array.shape) for array in to_arrays(data.images)])
    return torch.from_numpy(arrays.clip(0, 1)).float().permute(0, 3, 1, 2).contiguous()


def train_plain_network(images, data, device):
    """small-cnn, trained as in a PyTorch tutorial: a DataLoader, AdamW and a one-cycle schedule, in float32."""
    normalization, *layers = small_cnn(data.shape, len(data.classes))
    network = nn.Sequential(*layers).to(device)
    loader = DataLoader(TensorDataset((images - 0.5) * 4, data.labels), 128, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, PLAIN_EPOCHS * len(loader), pct_start=0.15)
    for _ in range(PLAIN_EPOCHS):
        for batch, labels in loader:
            nn.functional.cross_entropy(network(batch.to(device)), labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return nn.Sequential(normalization, *network).eval()


def train_plain_zoo(data, names, device):
    """Return the ensemble, and the seconds that the library calls took."""
    members = []
    library_seconds = 0
    for name in ["clean", *names]:
        start = read_clock(device)
        images = transform_with_library(name, data)
        library_seconds += read_clock(device) - start
        members.append(athena.Member(name, train_plain_network(images, data, device)))
    return athena.Ensemble(members[1:], undefended=members[0].network).to(device), library_seconds


def train_athena_zoo(data, names, device):
    options = {"epochs": ATHENA_EPOCHS, "validation": 0, "workers": 1, "device": device, "progress": False}
    return athena.train_zoo(data, transforms=names, **options).ensemble()


def print_accuracy(defenses, test):
    """Each vote meets the adversarial examples of both undefended networks, since their strength varies by chance."""
    adversarial_sets = [
        athena.attacks.pgd(defense.undefended, test.images, test.labels, THREAT, steps=10).adversarial
        for defense in defenses.values()
    ]
    for name, defense in defenses.items():
        clean, *transferred = (
            float((defense.predict(images).cpu() == test.labels).float().mean())
            for images in (test.images, *adversarial_sets)
        )
        details = ", ".join(
            f"{accuracy:.1%} from {source}" for source, accuracy in zip(defenses, transferred, strict=True)
        )
        print(f"{name}: clean {clean:.1%}, zero-knowledge at {THREAT} {mean(transferred):.1%} ({details})", flush=True)


def compare_training(data="fashion-mnist", image_count=8000, device=None, test_count=2000):
    """Print the time and accuracy of both ways to train on `image_count` grayscale images of `data`."""
    device = choose_device(device)
    training_data = athena.load_data(data).sample(image_count)
    names = athena.transforms.names("default")
    warmup_data = training_data[:256]  # loads the libraries and kernels of both
    train_plain_zoo(warmup_data, names[:1], device)
    train_athena_zoo(warmup_data[:64], names[:1], device)
    start = read_clock(device)
    ours = train_athena_zoo(training_data, names, device)
    our_seconds = read_clock(device) - start
    print(f"Athena: {our_seconds:.1f} s for {len(names) + 1} networks on {len(training_data)} images", flush=True)
    start = read_clock(device)
    plain, library_seconds = train_plain_zoo(training_data, names, device)
    plain_seconds = read_clock(device) - start
    print(
        f"Plain loop: {plain_seconds:.1f} s ({plain_seconds / our_seconds:.2f}x); without its library calls "
        f"{plain_seconds - library_seconds:.1f} s ({(plain_seconds - library_seconds) / our_seconds:.2f}x)"
    )
    print_accuracy({"Athena": ours, "plain loop": plain}, athena.load_data(data, "test")[:test_count])


def compare_pretrained(data, network, image_count, device, test_count):
    """Print the accuracy of one member that is trained on few images, from scratch and from `network`."""
    training_data = athena.load_data(data).sample(image_count)
    test = athena.load_data(data, "test").sample(test_count)
    device = choose_device(device)
    for name in ("small-cnn", network):
        start = read_clock(device)
        settings = read_recipe(None, {"network": name}).training
        job = MemberJob("clean", athena.transforms.get("clean"), name, settings, torch.arange(len(training_data)))
        classifier = athena.load_model(job.run(training_data, device).network)
        seconds = read_clock(device) - start
        predictions = torch.cat([classifier.predict(images) for images in test.iterate_batches(16)])
        print(f"{name}: {seconds:.0f} s, accuracy {(predictions == test.labels).float().mean():.1%}", flush=True)


@click.command(help=__doc__)
@click.option("--data", default="fashion-mnist", help="The dataset. Without --pretrained, it must be grayscale.")
@click.option("--images", "image_count", default=8000, help="The number of training images.")
@click.option("--test-images", "test_count", default=2000, help="The number of test images.")
@click.option("--device", help="The device of both.  [default: a GPU if there is one]")
@click.option("--pretrained", metavar="NETWORK", help="Instead, compare this pretrained network with small-cnn.")
def main(pretrained, **options):
    if pretrained:
        compare_pretrained(network=pretrained, **options)
    else:
        compare_training(**options)


if __name__ == "__main__":
    main()
