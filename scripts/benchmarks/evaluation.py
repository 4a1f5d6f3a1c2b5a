"""athena.evaluate against AutoAttack, ART and Foolbox, and the robustness curve against separate evaluations."""

from pathlib import Path

import click
import safetensors.torch
import torch
from torch import nn
from torchvision.transforms import Normalize

import athena
from athena.core.hardware import choose_device
from scripts.benchmarks.peers import measure_peer, read_clock, run_art_pgd, run_autoattack, run_foolbox_pgd

SMOOTH = ["rotate90", "flip_horizontal", "shift_top_left", "affine_both_stretch", "distort_x", "geo_swirl"]
SMOOTH += ["filter_gaussian", "filter_sobel"]
NONDIFFERENTIABLE = ["compress_jpeg_quality_30", "compress_png_compression_1", "filter_median", "morph_dilation"]
NONDIFFERENTIABLE += ["filter_rank", "denoise_wavelet", "cartoon_mean_type3", "seg_gradient"]
NOISY = ["noise_gaussian", "noise_salt_pepper", "noise_speckle", "noise_poisson", *SMOOTH[:4]]
COLOR = [*SMOOTH[:5], "filter_median", "bit_depth", "compress_jpeg_quality_30"]

# The zoo, the strategy, the members and the threat of each defense.
DEFENSES = {
    "majority, non-differentiable": ("grayscale", "majority", NONDIFFERENTIABLE, ("linf", 0.04)),
    "majority, noisy": ("grayscale", "majority", NOISY, ("linf", 0.05)),
    "majority, color": ("color", "majority", None, ("l2", 0.3)),
    "top2": ("grayscale", "top2", SMOOTH, ("l2", 0.7)),
    "mean_probability": ("grayscale", "mean_probability", SMOOTH, ("linf", 0.04)),
    "mean_logit, color": ("color", "mean_logit", None, ("linf", "2/255")),
    "random": ("grayscale", "random", SMOOTH, ("linf", 0.04)),
    "adversarially trained network": ("adversarial", None, None, ("linf", 0.1)),
    "hardened zoo": ("hardened", None, None, ("linf", 0.1)),
    "k-winners-take-all": ("k-winners", None, None, ("linf", 0.03)),
}
# The network, the threat, the number of images, and the lowest known accuracy, which is exact for 10,000 images.
PUBLISHED = [
    ("wong_kolter_cnn", ("linf", 0.1), 10_000, 95.62),
    ("lpd_mlp_0.1", ("linf", 0.1), 10_000, 85.55),
    ("lpd_mlp_0.4", ("linf", 0.4), 10_000, 16.83),
    ("crown_cnn_a_adv", ("linf", 0.3), 300, 72.7),
    ("crown_cifar_cnn_a_adv", ("linf", "2/255"), 300, 46.3),
    ("crown_cifar_cnn_a_adv", ("l2", 0.5), 200, 32.0),
    ("crown_cnn_a_adv", ("l2", 2.0), 200, 5.0),
    ("crown_cnn_a_adv", ("l1", 10), 200, 1.5),
    ("wong_kolter_cnn", ("l2", 1.5), 200, 12.5),
    ("wong_kolter_cnn", ("l1", 8), 200, 0.0),
]
CURVES = [
    ("crown_cnn_a_adv", "linf", (0.1, 0.2, 0.3, 0.35, 0.4)),
    ("wong_kolter_cnn", "l2", (0.5, 0.75, 1.0, 1.25, 1.5)),
    ("crown_cnn_a_adv", "l1", (2, 3, 4, 6, 10)),
    ("crown_cifar_cnn_a_adv", "l2", (0.1, 0.25, 0.5, 0.75, 1.0)),
]


class KWinnersTakeAll(nn.Module):
    """Keeps the largest tenth of each image's activations, which makes a network discontinuous (Xiao et al. 2020)."""

    def forward(self, features):
        threshold = features.flatten(1).topk(features[0].numel() // 10, sorted=False).values.amin(1)
        return features * (features >= threshold.view(-1, *[1] * (features.ndim - 1)))


def build_k_winners_network():
    layers = [nn.Conv2d(1, 16, 4, 2, 1), KWinnersTakeAll(), nn.Conv2d(16, 32, 4, 2, 1), KWinnersTakeAll()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 49, 200), KWinnersTakeAll(), nn.Linear(200, 10))


def train_zoo(name, color_source, image_count, work_directory, device):
    """Return the zoo `name` and its test images. It is trained only if `work_directory` lacks it."""
    source = color_source if name == "color" else "fashion-mnist"
    options = {
        "grayscale": {"transforms": sorted({*SMOOTH, *NONDIFFERENTIABLE, *NOISY}), "epochs": 3},
        "color": {"transforms": COLOR, "epochs": 3},
        "adversarial": {"transforms": ["clean"], "epochs": 3, "hardening": {"threats": "linf 0.1", "steps": 2}},
        "hardened": {"recipe": "fashion-hardened", "baselines": {"epochs": 1}},
        "k-winners": {"transforms": ["clean"], "epochs": 3, "network": build_k_winners_network, "optimizer": "adamw"},
    }[name]
    directory = work_directory / name
    if (directory / "manifest.json").exists():
        zoo = athena.load_zoo(directory, network=options.get("network"), device=device)
    else:
        zoo = athena.train_zoo(athena.load_data(source).sample(image_count), out=directory, device=device, **options)
    return zoo, athena.load_data(source, "test")


def load_published_network(name, directory):
    if "mlp" in name:
        layers = [nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100)]
    else:
        channel_count, side = (3, 32) if "cifar" in name else (1, 28)
        layers = [Normalize([0.4914, 0.4824, 0.4467], [0.2471, 0.2435, 0.2616])] if "cifar" in name else []
        layers += [nn.Conv2d(channel_count, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(2 * side**2, 100)]
    network = nn.Sequential(*layers, nn.ReLU(), nn.Linear(100, 10))
    network.load_state_dict(safetensors.torch.load_file(directory / f"{name}.safetensors"))
    return network.eval().requires_grad_(False)


def load_published_images(name, mnist, cifar):
    """Return the test images. Those of CIFAR-10 are taken from each class directory in turn."""
    data = athena.load_data(cifar if "cifar" in name else mnist, "test")
    if "cifar" in name:
        data = data[torch.arange(len(data)).view(len(data.classes), -1).T.flatten()]
    return athena.Data(data.pixels, data.labels)


def measure(function, model, *arguments, **options):
    """Return the result of `function` on `model`, and its seconds."""
    device = next(model.parameters()).device
    start_time = read_clock(device)
    result = function(model, *arguments, progress=False, **options)
    return result, read_clock(device) - start_time


def format_accuracy(result, digits=1):
    return f"{'inconclusive, ' if result.inconclusive else ''}{result.worst_case.value:.{digits}%}"


def print_row(*cells):
    print("", *cells, sep=" | ", end=" |\n", flush=True)


def add_common_options(command):
    command = click.option("--only", type=int, multiple=True, help="The index of a row to run.  [default: all]")(
        command
    )
    command = click.option("--work", default="runs/evaluation", type=Path, help="For zoos and peers' images.")(command)
    return click.option("--device", callback=lambda context, option, name: choose_device(name))(command)


def add_published_options(command):
    command = click.option("--weights", required=True, type=Path, help="The published networks.")(command)
    command = click.option("--mnist", default="mnist")(command)
    return click.option("--cifar", required=True, help="Lossless CIFAR-10 test images in class directories.")(command)


def select_rows(rows, indices):
    return [row for index, row in enumerate(rows) if index in indices or not indices]


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--color", required=True, help="A data set of 32x32 color images, such as cifar10.")
@click.option("--images", default=200)
@click.option("--training-images", default=60_000)
@add_common_options
def defenses(color, images, training_images, device, work, only):
    """Ten defenses of our own."""
    print_row("Defense", "Threat", "Clean", "AutoAttack", "ART", "Foolbox", "Standard", "Quick", "Missed")
    for name, (zoo_name, strategy, members, budget) in select_rows(DEFENSES.items(), only):
        zoo, test = train_zoo(zoo_name, color, training_images, work, device)
        model = zoo.members[0].network if len(zoo.members) == 1 else zoo.ensemble(strategy, members=members)
        model.requires_grad_(False)  # spares the peers the weights' gradients
        data = test.sample(images)
        threat = athena.Threat(*budget)
        attacks = (run_autoattack, run_art_pgd, run_foolbox_pgd)
        peers = [measure_peer(attack, name, model, data, threat, work) for attack in attacks]
        runs = [
            measure(athena.evaluate, model, data, threat, effort=effort, threat_models=())
            for effort in ("standard", "quick")
        ]
        cells = [
            f"{format_accuracy(result)}, {seconds:.1f} s ({peers[0].seconds / seconds:.1f}x)"
            for result, seconds in runs
        ]
        is_robust = runs[0][0].correct == 1
        is_broken = (torch.stack([peer.correct for peer in peers]) == 0).any(0)
        missed = f"{int((is_robust & is_broken).sum())} of {int(is_robust.sum())}"
        print_row(name, threat, f"{runs[0][0].clean_accuracy:.1%}", *peers, *cells, missed)


@main.command()
@add_published_options
@click.option("--peer-images", default=200, help="The most images on which AutoAttack runs, and Athena beside it.")
@add_common_options
def published(weights, mnist, cifar, peer_images, device, work, only):
    """Networks that other people trained, with known robust accuracies."""
    print_row("Network", "Threat", "Images", "Lowest known", "Standard", "Compared on", "AutoAttack", "Standard")
    for name, budget, image_count, lowest_known in select_rows(PUBLISHED, only):
        model = load_published_network(name, weights).to(device)
        data = load_published_images(name, mnist, cifar)[:image_count]
        threat = athena.Threat(*budget)
        result, seconds = measure(athena.evaluate, model, data, threat)
        compared = result
        if image_count > peer_images:
            compared, seconds = measure(athena.evaluate, model, data[:peer_images], threat)
        peer = measure_peer(run_autoattack, name, model, data[:peer_images], threat, work)
        comparison = (len(compared.correct), peer, f"{format_accuracy(compared)}, {seconds:.1f} s")
        print_row(name, threat, image_count, f"{lowest_known}%", format_accuracy(result, 2), *comparison)


@main.command()
@add_published_options
@click.option("--images", default=200)
@add_common_options
def curves(weights, mnist, cifar, images, device, work, only):
    """One robustness curve against five separate evaluations."""
    print_row("Network", "Norm", "Budgets", "Curve", "Separate", "Cost in evaluations")
    for name, norm, budgets in select_rows(CURVES, only):
        model = load_published_network(name, weights).to(device)
        data = load_published_images(name, mnist, cifar)[-images:]
        curve, seconds = measure(athena.compute_robustness_curve, model, data, norm)
        runs = [measure(athena.evaluate, model, data, athena.Threat(norm, eps)) for eps in budgets]
        from_curve = curve.inconclusive or ", ".join(f"{curve.compute_accuracy(eps):.1%}" for eps in budgets)
        separate = ", ".join(format_accuracy(result) for result, _ in runs)
        mean_seconds = sum(run_seconds for _, run_seconds in runs) / len(runs)
        print_row(name, norm, ", ".join(map(str, budgets)), from_curve, separate, f"{seconds / mean_seconds:.1f}")


if __name__ == "__main__":
    main()
