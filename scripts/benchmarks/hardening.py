"""Adversarial training and fine-tuning, measured by the standard evaluation and by AutoAttack."""

from pathlib import Path

import click
import timm
import torch
from pyautoattack import AutoAttack
from torch import nn

import athena
from athena.core.hardware import choose_device, get_model_device
from athena.networks.layout import Normalize
from athena.zoo.jobs import MemberJob
from athena.zoo.recipe import TrainingSettings, read_recipe
from scripts.benchmarks.training import read_clock

FASHION_THREAT = athena.Threat("linf", 0.1)
CIFAR_THREAT = athena.Threat("linf", "8/255")
PGD_BASELINE = "adversarially trained"
APGD_ATTACKS = ("apgd-ce", "apgd-t")
add_work_option = click.option("--work", "work_directory", default="runs", type=Path, help="Where zoos are kept.")
add_images_option = click.option("--images", "image_count", default=1000, help="The number of test images.")
add_autoattack_option = click.option(
    "--autoattack-images", "autoattack_count", default=1000, help="How many of those AutoAttack gets."
)


def build_wide_cnn(shape, class_count):
    """small-cnn with 56 and 112 channels and 224 hidden units, which has 2.98 times its multiplications."""
    layers = [Normalize()]
    for in_channels, out_channels in ((shape[0], 56), (56, 112)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU()]
    head = nn.Linear(112 * 49, 224, bias=False), nn.BatchNorm1d(224), nn.ReLU(), nn.Linear(224, class_count)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def build_pretrained_resnet18(shape, class_count):
    """timm's ImageNet ResNet-18 with a new output layer, applied to 32x32 images."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)
    return nn.Sequential(Normalize(), remove_padding_weights(network))


def remove_padding_weights(network):
    """Return the same function of 32x32 images at half the cost: most weights of the last stage meet only padding."""
    for layer in network.layer4.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            side = layer.stride[0]
            layer.weight = nn.Parameter(layer.weight.detach()[:, :, 1 : 1 + side, 1 : 1 + side].clone())
            layer.kernel_size = (side, side)
            layer.padding = (0, 0)
    return network.to(memory_format=torch.channels_last)


# For each dataset: the threat, the number of fine-tuning images, and the original's network and training.
FINE_TUNING_CASES = {
    "fashion-mnist": (athena.Threat("linf", 0.05), 10_000, "small-cnn", TrainingSettings(epochs=2)),
    "cifar10": (
        athena.Threat("linf", "2/255"),
        5000,
        build_pretrained_resnet18,
        TrainingSettings(epochs=2, batch_size=256, learning_rate=0.004),
    ),
}


def train_fashion_zoo(recipe, work_directory):
    return athena.train_zoo("fashion-mnist", recipe=recipe, out=work_directory / recipe)


def train_single_network(data, network, settings):
    """Return the network of a `clean` member that is trained on all of `data`, and print the time."""
    device = choose_device()
    start = read_clock(device)
    member = MemberJob("clean", athena.transforms.get("clean"), network, settings, torch.arange(len(data))).run(
        data, device
    )
    print(f"Trained on {len(data)} images in {read_clock(device) - start:.0f} s", flush=True)
    return member.network.requires_grad_(False)


def print_clean_accuracy(name, network, test):
    accuracy = (athena.load_model(network).predict(test.pixels) == test.labels).float().mean()
    print(f"{name}: clean accuracy {accuracy:.1%} on all test images", flush=True)


def print_evaluation(name, model, test, threat):
    result = athena.evaluate(model, test, threat, progress=False)
    print(f"{name}: {result}", result.by_threat_model.get("zero-knowledge", ""), flush=True)
    return result


def run_auto_attack(model, test, threat, attack_names=None):
    """Return whether each image [N] withstands the standard AutoAttack, or only its `attack_names`."""
    device = get_model_device(model, torch.device("cpu"))
    attack = AutoAttack(model, norm="Linf", eps=threat.eps, version="standard", seed=0, device=device)
    attack.attacks_to_run = list(attack_names or attack.attacks_to_run)
    adversarial = attack.run_standard_evaluation(test.images.to(device), test.labels.to(device), batch_size=1000)[0]
    with torch.no_grad():
        return model(adversarial.to(device)).argmax(1).cpu() == test.labels


def compare_fine_tuning(case, data, image_count, **hardening_options):
    """Harden a model with unlabeled images that it was not trained on, and measure it on other test images."""
    threat, tuning_count, network_name, settings = FINE_TUNING_CASES[case]
    training_data = athena.load_data(data)
    is_tuning = torch.zeros(len(training_data), dtype=torch.bool)
    is_tuning[training_data.sample_indices(tuning_count, 0)] = True
    original = train_single_network(training_data[~is_tuning], network_name, settings)
    all_test = athena.load_data(data, "test")
    test = all_test.sample(image_count)
    start = read_clock(choose_device())
    options = {"test": all_test.exclude(test), "classes": test.classes, "effort": "quick", "progress": False}
    hardened = athena.harden_model(original, training_data.images[is_tuning], threat, **options, **hardening_options)
    print(f"Hardened in {read_clock(choose_device()) - start:.0f} s, with {hardened.summary.trade_off}", flush=True)
    for name, network in (("hardened", hardened.network), ("original", original)):
        print_clean_accuracy(name, network, all_test)
        print_evaluation(name, network, test, threat)
        apgd_accuracy = run_auto_attack(network, test, threat, APGD_ATTACKS).float().mean()
        print(f"{name}: APGD-CE and APGD-T {apgd_accuracy:.1%}", flush=True)


@click.group(help=__doc__)
def main():
    pass


@main.command("fine-tuning")
@click.argument("case", type=click.Choice(list(FINE_TUNING_CASES)))
@click.option("--data", help="A copy of the dataset.  [default: the named dataset]")
@add_images_option
@click.option("--epochs", type=int, help="The fine-tuning epochs.  [default: those of harden_model]")
@click.option("--max-accuracy-loss", default=0.03)
def measure_fine_tuning(case, data, image_count, **hardening_options):
    """harden_model, before and after."""
    compare_fine_tuning(case, data or case, image_count, **hardening_options)


@main.command("cifar10")
@click.option("--data", default="cifar10", help="A copy of the dataset.")
@add_images_option
@add_autoattack_option
@click.option("--network", "network_name", help="[default: the recipe's]")
@click.option("--epochs", type=int, help="[default: the recipe's]")
def measure_cifar10_recipe(data, image_count, autoattack_count, network_name, epochs):
    """The member of cifar10-hardened: its training time, and AutoAttack."""
    recipe = read_recipe("cifar10-hardened", {"network": network_name, "epochs": epochs})
    network = train_single_network(athena.load_data(data), recipe.network, recipe.training)
    all_test = athena.load_data(data, "test")
    print_clean_accuracy("cifar10-hardened", network, all_test)
    test = all_test.sample(image_count)
    result = print_evaluation("cifar10-hardened", network, test, CIFAR_THREAT)
    indices = test.sample_indices(autoattack_count, 1)
    theirs = run_auto_attack(network, test[indices], CIFAR_THREAT).float().mean()
    print(f"On {len(indices)} of them: ours {result.correct[indices].mean():.1%}, AutoAttack {theirs:.1%}")


@main.command("ensemble")
@add_work_option
@add_images_option
@add_autoattack_option
def measure_ensemble(work_directory, image_count, autoattack_count):
    """fashion-hardened and one of its members, and AutoAttack on the first images."""
    defense = train_fashion_zoo("fashion-hardened", work_directory).ensemble().requires_grad_(False)
    all_test = athena.load_data("fashion-mnist", "test")
    print_clean_accuracy("ensemble", defense, all_test)
    print_clean_accuracy("one member", defense.members[1], all_test)
    test = all_test[:image_count]
    ours = print_evaluation("ensemble", defense, test, FASHION_THREAT).correct[:autoattack_count].cpu()
    print_evaluation("one member", defense.members[1], test, FASHION_THREAT)
    theirs = run_auto_attack(defense, test[:autoattack_count], FASHION_THREAT).float()
    both = ours.minimum(theirs)
    print(f"First {len(ours)}: ours {ours.mean():.1%}, AutoAttack {theirs.mean():.1%}, both {both.mean():.1%}")


@main.command("baseline")
@add_work_option
@add_images_option
def measure_baseline(work_directory, image_count):
    """The PGD-trained small-cnn of fashion-hardened."""
    network = train_fashion_zoo("fashion-hardened", work_directory).baselines[PGD_BASELINE]
    print_evaluation("PGD-trained", network, athena.load_data("fashion-mnist", "test")[:image_count], FASHION_THREAT)


@main.command("wide")
@add_images_option
def measure_wide_network(image_count):
    """One network with the operation count and training of fashion-hardened, but no transformation."""
    data = athena.load_data("fashion-mnist").sample(54_000)
    network = train_single_network(data, build_wide_cnn, read_recipe("fashion-hardened", {}).training)
    print_evaluation("wide", network, athena.load_data("fashion-mnist", "test")[:image_count], FASHION_THREAT)


@main.command("union")
@add_work_option
@add_images_option
@click.option("--effort", default="standard")
def measure_union(work_directory, image_count, effort):
    """The accuracy of fashion-union as each threat in turn attacks the images that are still robust."""
    zoo = train_fashion_zoo("fashion-union", work_directory)
    models = {
        "ensemble": zoo.ensemble(),
        "union-trained": zoo.baselines[PGD_BASELINE],
        "L-inf-trained": train_fashion_zoo("fashion-hardened", work_directory).baselines[PGD_BASELINE],
    }
    for name, model in models.items():
        test = athena.load_data("fashion-mnist", "test")[:image_count]
        is_correct = athena.load_model(model).predict(test.images) == test.labels
        print(name, f"clean {is_correct.float().mean():.1%}", end="; ")
        robust_data = test[athena.attacks.spatial(model, test.images, test.labels).correct == 1]
        print(f"spatial {len(robust_data) / image_count:.1%}", end="; ")
        for threat in (athena.Threat("l1", 8), athena.Threat("l2", 1), FASHION_THREAT):
            result = athena.evaluate(model, robust_data, threat, effort=effort, threat_models=(), progress=False)
            robust_data = robust_data[result.correct == 1]
            print(
                f"and {threat} {len(robust_data) / image_count:.1%} {result.inconclusive or ''}", end="; ", flush=True
            )
        print()


if __name__ == "__main__":
    main()
