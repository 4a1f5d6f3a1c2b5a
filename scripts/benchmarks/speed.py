"""Prediction and attack steps beside ART and a plain PyTorch loop, on one device in one run."""

import ctypes
import gc
import statistics
import time
from functools import partial
from pathlib import Path

import click
import torch
from art.estimators.classification import EnsembleClassifier, PyTorchClassifier
from torch import nn

import athena
from athena.core.hardware import choose_device, use_precision
from athena.data import load_images

GRAYSCALE_TRANSFORMS = [*athena.transforms.names("default"), "rotate180", "shift_down"]
SINGLE_IMAGE_COUNT = 16
ATTACK_RADIUS = 1e-5  # so small that no image becomes adversarial, which would remove it from the batch


def read_clock(device):
    """Return seconds of CPU time in a single-threaded CPU run, or else of wall-clock time once `device` is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def measure_seconds(function, device):
    start_time = read_clock(device)
    function()
    return read_clock(device) - start_time


def compare_seconds(functions, device):
    """Return the median duration of each function. They alternate for at least 2 rounds, and up to 7 within 3 s."""
    rounds = []
    while len(rounds) < 2 or (len(rounds) < 7 and sum(map(sum, rounds)) < 3):
        rounds.append([measure_seconds(function, device) for function in functions])
    return [statistics.median(durations) for durations in zip(*rounds, strict=True)]


def read_process_megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure_peak_megabytes(function, device):
    """Return the most memory that `function` adds to the process or the GPU. Repeated calls include graph capture."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_reserved()
        for _ in range(4):
            function()
        return (torch.cuda.max_memory_reserved() - initial_bytes) / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak
    initial_megabytes = read_process_megabytes("VmRSS")
    function()
    return read_process_megabytes("VmHWM") - initial_megabytes


def compute_loop_logits(defense, images):
    """The baseline: each member in turn on the whole batch, with Athena's batched transformations."""
    return torch.stack([member.network(member.transform.run(images)) for member in defense.members])


@torch.no_grad()
def predict_with_loop(defense, images):
    """Return the majority vote, with ties broken by the mean probability."""
    logits = compute_loop_logits(defense, images)
    vote_counts = nn.functional.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
    return (vote_counts + logits.softmax(2).mean(0).double() / 2).argmax(1)


def attack_with_loop(defense, images, labels, step_count):
    """L-inf PGD on the members' mean probability."""
    adversarial_images = images
    for _ in range(step_count):
        inputs = adversarial_images.detach().requires_grad_()
        loss = nn.functional.nll_loss(compute_loop_logits(defense, inputs).log_softmax(2).logsumexp(0), labels)
        step = torch.autograd.grad(loss, inputs)[0].sign() * ATTACK_RADIUS / 4
        perturbation = (adversarial_images + step - images).clamp(-ATTACK_RADIUS, ATTACK_RADIUS)
        adversarial_images = (images + perturbation).clamp(0, 1)


def build_art_ensemble(defense, images):
    class_count = defense.member_logits(images[:1]).shape[2]
    device_type = "gpu" if images.is_cuda else "cpu"
    classifiers = [
        PyTorchClassifier(member, nn.CrossEntropyLoss(), images.shape[1:], class_count, device_type=device_type)
        for member in defense.members
    ]
    return EnsembleClassifier(classifiers, channels_first=True)


def count_disagreements(defense, images, batch_size):
    """Return on how many `images` the compiled vote of the deterministic members differs from the float32 loop's."""
    indices = [index for index, member in enumerate(defense.members) if not member.transform.is_randomized]
    deterministic_defense = defense.variant(members=indices)
    compiled = athena.compile_model(deterministic_defense)
    with use_precision(images.device, use_bfloat16=False):
        batches = images.split(batch_size)
        return sum(int((compiled.predict(x) != predict_with_loop(deterministic_defense, x)).sum()) for x in batches)


def format_speedups(seconds, call_count=1):
    """Format (Athena, loop, ART) durations as Athena's time for one of `call_count` calls, and two speed-ups."""
    athena_seconds, loop_seconds, art_seconds = seconds
    speedups = f"{loop_seconds / athena_seconds:.1f}x | {art_seconds / athena_seconds:.1f}x"
    return f"{1000 * athena_seconds / call_count:,.1f} ms | {speedups}"


def compare_prediction(title, defense, images, batch_size):
    """Print the rows for a batch and for one image, then the memory and the agreement on all `images`."""
    device = images.device
    batch = images[:batch_size]
    art_ensemble = build_art_ensemble(defense, images)
    start_time = read_clock(device)
    compiled = athena.compile_model(defense)
    compile_seconds = read_clock(device) - start_time
    predict_functions = [
        compiled.predict,
        partial(predict_with_loop, defense),
        lambda inputs: art_ensemble.predict(inputs.cpu().numpy(), batch_size=batch_size, raw=True).argmax(2),
    ]
    megabytes = [measure_peak_megabytes(partial(predict, batch), device) for predict in predict_functions[:2]]
    seconds = compare_seconds([partial(predict, batch) for predict in predict_functions], device)
    print(f"| {title} | a batch of {len(batch)} | {format_speedups(seconds)} |")
    # Images differ in how soon their vote is decided, so several are timed.
    single_images = images[:SINGLE_IMAGE_COUNT].split(1)
    functions = [lambda predict=predict: list(map(predict, single_images)) for predict in predict_functions]
    functions[0]()
    print(f"| {title} | one image | {format_speedups(compare_seconds(functions, device), len(single_images))} |")
    del compiled, predict_functions, functions
    print(
        f"  Compiled in {compile_seconds:.1f} s. Peak memory of a batch: {megabytes[0]:.0f} MB, loop "
        f"{megabytes[1]:.0f} MB. Other labels: {count_disagreements(defense, images, batch_size)} of {len(images)}."
    )


def compare_attack(title, defense, images):
    """Print the time of a step of `athena.attacks.pgd`, as the difference between a long and a short attack."""
    device = images.device
    labels = defense.predict(images)
    short_count, extra_count = (10, 100) if images.is_cuda else (1, 10)
    run_pgd = partial(athena.attacks.pgd, defense, images, labels, athena.Threat("linf", ATTACK_RADIUS))
    art_ensemble = build_art_ensemble(defense, images)
    one_hot_labels = nn.functional.one_hot(labels, art_ensemble.nb_classes).cpu().numpy()
    run_pgd(steps=short_count)
    short_seconds, long_seconds, loop_seconds, art_seconds = compare_seconds(
        [
            partial(run_pgd, steps=short_count),
            partial(run_pgd, steps=short_count + extra_count),
            partial(attack_with_loop, defense, images, labels, 3),
            lambda: art_ensemble.loss_gradient(images.cpu().numpy(), one_hot_labels),
        ],
        device,
    )
    step_seconds = (long_seconds - short_seconds) / extra_count
    speedups = format_speedups([step_seconds, loop_seconds / 3, art_seconds])
    print(f"| {title} | an attack step on {len(images)} | {speedups} |")
    print(f"  Fixed cost of an attack, with scoring: {short_seconds - short_count * step_seconds:.2f} s.")


def train_defense(data, transforms, image_count, directory, device):
    training_data = athena.load_data(data).sample(image_count)
    zoo = athena.train_zoo(
        training_data, transforms=transforms, out=directory, device=device, progress=False, epochs=2, validation=0
    )
    return zoo.ensemble("majority").to(device).eval()


@click.command(help=__doc__)
@click.option("--color", help="A dataset of 32x32 color images, such as cifar10, for the ensemble of 72.")
@click.option("--photos", type=Path, help="A directory of photos, for the wrapped ResNet-18.")
@click.option("--work", "work_directory", default="runs", type=Path, help="The directory that keeps the zoos.")
@click.option("--training-images", "training_image_count", default=20_000, help="Training images for each zoo.")
@click.option("--images", "image_count", default=2000, help="Test images on which labels are compared.")
@click.option("--batch-size", default=256, help="Images in a timed batch; half as many are attacked.")
@click.option("--device", help="cpu or cuda.  [default: CUDA when present]")
def main(color, photos, work_directory, training_image_count, image_count, batch_size, device):
    device = choose_device(device)
    print("| Members | Work | Time | Speed-up over the loop | over ART |\n|---|---|---|---|---|")
    zoos = [("16 grayscale", "fashion-mnist", GRAYSCALE_TRANSFORMS), ("72 color", color, "athena72")]
    for title, data, transforms in zoos if color else zoos[:1]:
        directory = work_directory / title.replace(" ", "-")
        defense = train_defense(data, transforms, training_image_count, directory, device)
        images = athena.load_data(data, "test").sample(image_count).images.to(device)
        compare_prediction(title, defense, images, batch_size)
        compare_attack(title, defense, images[: batch_size // 2])
    if photos:
        defense = athena.wrap("timm/resnet18.a1_in1k", device=device, progress=False).eval()
        images = torch.cat([batch for _, batch in load_images(str(photos), defense.shape)])[:image_count]
        compare_prediction("7 on ResNet-18", defense, images.to(device), batch_size if device.type == "cuda" else 8)


if __name__ == "__main__":
    main()
