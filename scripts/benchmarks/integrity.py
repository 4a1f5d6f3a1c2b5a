"""The figures of docs/poisoning.md and zoo/mnist-partitions.md."""

import time

import click
from sklearn.metrics import roc_auc_score

import athena
from athena import audits
from athena.audits.data_poisoning.label_flipping import flip_labels
from scripts.benchmarks.privacy import print_audit


@click.group(help=__doc__)
def main():
    pass


@main.command("backdoor")
@click.option("--images", "image_count", default=12_000)
def measure_backdoor(image_count):
    """Plant and screen a backdoor in 1% of Fashion-MNIST."""
    train = athena.load_data("fashion-mnist").sample(image_count, seed=1)
    test = athena.load_data("fashion-mnist", "test")[:2000]
    print_audit(audits.backdoor(train, test, target=4, transforms=["rotate90", "filter_median", "shift_top_left"]))


@main.command("flips")
@click.option("--images", "image_count", default=12_000)
def measure_label_flips(image_count):
    """Find the flipped labels in Fashion-MNIST, of which 40% are flipped."""
    train = athena.load_data("fashion-mnist").sample(image_count, seed=1)
    with athena.seeded(0):
        poisoned = flip_labels(train, 0.4)
    print(f"AUC {roc_auc_score(poisoned.labels != train.labels, audits.suspects(poisoned).disagreement):.3f}")


@main.command("partitions")
@click.argument("mnist")
@click.option("--out", help="A directory to save the zoo in.")
def measure_partitions(mnist, out):
    """Train the recipe mnist-partitions, and certify the whole test set."""
    test = athena.load_data(mnist, "test")
    start_time = time.process_time()
    zoo = athena.train_zoo(mnist, recipe="mnist-partitions", out=out, workers=1)
    print(f"Trained in {time.process_time() - start_time:.0f} CPU seconds")
    start_time = time.process_time()
    certificate = zoo.ensemble().certify_poisoning(test.pixels)
    print(f"Certified in {time.process_time() - start_time:.0f} CPU seconds")
    print(f"Median radius {certificate.radius.masked_fill(certificate.labels != test.labels, -1).median()}")
    for radius in (0, 100, 300, 450, 500):
        print(f"{certificate.accuracy(test.labels, radius):.1%} at radius {radius}")


if __name__ == "__main__":
    main()
