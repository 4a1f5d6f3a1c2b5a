"""Time every command and public function on a small input and on a multiple of the usual one, under a memory limit.

The images are Fashion-MNIST, repeated with shifts where more are needed. The members are three cheap networks, so that
Athena's own overheads show. Each case runs in its own process. PREFIXES selects the cases whose names start with them.
"""

import multiprocessing
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import httpx
import numpy as np
import torch
from sklearn import linear_model, neural_network, svm, tree

import athena
from athena import attacks, audits
from athena.core.image_io import to_pil_image, to_png

TRANSFORMS = ["rotate90", "filter_median", "compress_jpeg_quality_30"]
TRAINING = {"transforms": TRANSFORMS, "network": "mlp", "epochs": 1}
TRAINING_OPTIONS = f"--transforms {','.join(TRANSFORMS)} --network mlp --epochs 1"
THREAT = athena.Threat("linf", 0.02)
PATCH_THREAT = athena.Threat("patch", 2)


class Case(NamedTuple):
    """`run(build_input(size))` is timed at `small_size`, and at a multiple of `usual_size` unless that is 0."""

    small_size: int
    usual_size: int
    build_input: Callable
    run: Callable


def load_images(image_count, split="test"):
    data = athena.load_data("fashion-mnist", split)
    copy_count = -(-image_count // len(data))
    pixels = torch.cat([data.pixels.roll((index % 4, index // 4), (2, 3)) for index in range(copy_count)])
    return athena.Data(pixels[:image_count], data.labels.repeat(copy_count)[:image_count], data.classes)


def write_archive(image_count, split="test"):
    data = load_images(image_count, split)
    np.savez("data.npz", images=data.pixels.numpy(), labels=data.labels.numpy(), classes=data.classes)
    return "data.npz"


def write_image_files(image_count):
    data = load_images(100)
    encoded_images = [to_png(image) for image in data.images]
    for index in range(image_count):
        directory = Path("images", str(int(data.labels[index % 100])))
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.png").write_bytes(encoded_images[index % 100])
    return "images"


def write_photos(photo_count):
    Path("photos/one").mkdir(parents=True)
    to_pil_image(load_images(3).images[:, 0]).resize((4032, 3024)).save("photos/one/0.jpg")
    for index in range(1, photo_count):
        shutil.copy("photos/one/0.jpg", f"photos/one/{index}.jpg")
    return "photos"


def write_zoo(member_count):
    data = load_images(100 * member_count, "train")
    athena.train_zoo(data, transforms=["clean"], network="mlp", epochs=1, partitions=member_count, out="partitions")
    return "partitions"


def generate_rows(row_count, feature_count=10):
    return np.random.default_rng(0).uniform(-1, 1, (row_count, feature_count))


def fit_estimator(estimator, feature_count):
    rows = generate_rows(2000, feature_count)
    return estimator.fit(rows, rows[:, :3].sum(1) > rows[:, 3] ** 2)


def load_defense():
    return athena.load_zoo("../zoo").ensemble()


def load_undefended():
    return athena.load_zoo("../zoo").undefended


def run_attack(name, data, **settings):
    return getattr(attacks, name)(load_defense(), data.pixels, data.labels, **settings)


def run_extraction(name, estimator, **settings):
    return getattr(audits, name)(estimator, estimator.n_features_in_, **settings)


def run_command(template, path=None):
    subprocess.run([sys.executable, "-m", "athena", *template.format(path).split()], check=True, capture_output=True)


def certify_patch_masks(data):
    defense = athena.wrap(load_undefended(), shape=data.shape, threat=PATCH_THREAT)
    return athena.certify_robustness(defense, data.pixels, PATCH_THREAT)


def send_requests(request_count):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    server = subprocess.Popen([sys.executable, "-m", "athena", "serve", "../zoo", "--port", str(port)])
    try:
        with httpx.Client(transport=httpx.HTTPTransport(retries=8), trust_env=False) as client:
            encoded_image = to_png(load_images(1).images[0])
            for _ in range(request_count):
                client.post(f"http://127.0.0.1:{port}/predict", content=encoded_image).raise_for_status()
    finally:
        server.terminate()
        server.wait()


load_training_images = partial(load_images, split="train")
fit_logistic = partial(fit_estimator, linear_model.LogisticRegression())

# The small size, the usual size, and the function of that many images.
TRAINING_CASES = {
    "train_zoo": (600, 60_000, lambda data: athena.train_zoo(data, **TRAINING)),
    "train_zoo, adversarially trained": (100, 3000, lambda data: athena.train_zoo(data, hardening=THREAT, **TRAINING)),
    "train_zoo, private": (600, 6000, lambda data: athena.train_zoo(data, privacy=3, epochs=2)),
    "train_pate": (
        2000,
        6000,
        lambda data: athena.train_pate(data[len(data) // 6 :], data[: len(data) // 6], epsilon=30, teachers=25),
    ),
    "audits.membership": (
        100,
        5000,
        lambda data: audits.membership(load_defense(), data, load_images(len(data)), **TRAINING),
    ),
    "audits.inversion": (100, 5000, lambda data: audits.inversion(load_defense(), data, queries=500)),
    "audits.exposure": (100, 10_000, partial(audits.exposure, **TRAINING)),
    "audits.suspects": (100, 10_000, partial(audits.suspects, **TRAINING)),
    "audits.poisoning": (200, 2000, partial(audits.poisoning, **TRAINING)),
    "audits.backdoor": (200, 5000, partial(audits.backdoor, **TRAINING)),
}
TEST_CASES = {
    "Data": (100, 10_000, lambda data: athena.Data(data.pixels.numpy(), data.labels).compute_fingerprint()),
    "predict": (1, 10_000, lambda data: load_defense().predict(data.pixels)),
    "member_logits": (1, 10_000, lambda data: load_defense().member_logits(data.pixels)),
    "forward": (1, 10_000, lambda data: load_defense()(data.pixels)),
    "compile_model": (1, 10_000, lambda data: athena.compile_model(load_defense()).predict(data.pixels)),
    "load_model": (1, 10_000, lambda data: athena.load_model(load_undefended()).predict(data.pixels)),
    "transforms": (1, 10_000, lambda data: athena.transforms.get("filter_median")(data.pixels)),
    **{
        f"attacks.{name}": (5, 500, partial(run_attack, name, threat=THREAT))
        for name in ("fgsm", "bim", "mim", "pgd", "eot", "deepfool", "fmn", "universal")
    },
    **{
        f"attacks.{name}": (5, 100, partial(run_attack, name, threat=THREAT))
        for name in ("carlini_wagner", "square", "hopskipjump")
    },
    **{f"attacks.{name}": (5, 100, partial(run_attack, name)) for name in ("greedy", "jsma", "patch", "spatial")},
    "attacks.one_pixel": (5, 10, partial(run_attack, "one_pixel")),
    "attacks.judge": (
        5,
        10_000,
        lambda data: attacks.judge(load_defense(), data.pixels, data.labels, data.pixels, THREAT),
    ),
    "evaluate": (10, 500, lambda data: athena.evaluate(load_defense(), data, THREAT)),
    "compute_robustness_curve": (10, 100, lambda data: athena.compute_robustness_curve(load_defense(), data, "l2")),
    "compare_models": (
        10,
        100,
        lambda data: athena.compare_models({"vote": load_defense(), "undefended": load_undefended()}, data, [THREAT]),
    ),
    "study, and its report": (
        10,
        30,
        lambda data: athena.report.render(athena.study(load_defense(), data, THREAT, effort="quick").to_json()),
    ),
    "wrap": (
        30,
        500,
        lambda data: athena.wrap(load_undefended(), calibration=data, classes=data.classes, max_accuracy_loss=0.2),
    ),
    "harden_model": (100, 1000, lambda data: athena.harden_model(load_undefended(), data, THREAT, max_accuracy_loss=1)),
    "select": (40, 3000, lambda data: athena.select(load_defense(), data, THREAT)),
    "learn_weights": (40, 3000, lambda data: athena.learn_weights(load_defense(), data, THREAT)),
    "diversity": (30, 500, lambda data: athena.diversity(load_defense(), data, THREAT)),
    "add_detector": (100, 6000, lambda data: athena.add_detector(load_defense(), data)),
    "certify_robustness": (1, 100, certify_patch_masks),
    "Smoothed.certify": (1, 100, lambda data: athena.Smoothed(load_undefended(), 0.1).certify(data.pixels)),
    "Guarded": (1, 10_000, lambda data: athena.Guarded(load_defense(), top_k=3, noise=1)(data.pixels)),
    "Monitor": (100, 10_000, lambda data: athena.Monitor(data).observe_queries(data.pixels)),
    "audits.extraction": (100, 5000, lambda data: audits.extraction(load_defense(), data, network="mlp")),
    "audits.availability": (20, 200, lambda data: audits.availability(load_defense(), data)),
}
# The small size, the usual size, and the command for an archive of that many images.
ARCHIVE_COMMANDS = [
    (5, 500, "attack ../zoo --data {} --images 99999 --eps 0.02 --out attacked"),
    (10, 100, "evaluate ../zoo --data {} --images 99999 --eps 0.02"),
    (10, 100, "curve ../zoo --data {} --images 99999 --norm l2"),
    (10, 100, "compare ../zoo ../models.py:model --data {} --images 99999 --eps 0.02"),
    (5, 100, "certify ../zoo --data {} --images 99999 --norm l2 --eps 0.1 --sigma 0.1 --strategy undefended"),
    (
        30,
        500,
        "wrap ../models.py:model --calibration {} --classes ../classes.txt --max-accuracy-loss 0.2 --out wrapped",
    ),
    (100, 1000, "harden ../models.py:model --data {} --eps 0.02 --max-accuracy-loss 1 --out hardened"),
    (40, 3000, "select ../zoo --data {} --images 99999 --eps 0.02 --out selected"),
    (10, 1000, "export ../zoo --data {} --out defense.onnx"),
    (100, 10_000, f"audit exposure {{}} --images 999999 {TRAINING_OPTIONS} --out report"),
]
CASES = {
    "load_data, image files": Case(100, 5000, write_image_files, athena.load_data),
    "load_data, 12-megapixel photos": Case(2, 20, write_photos, partial(athena.load_data, size=(224, 224))),
    "load_data, .npz": Case(100, 10_000, write_archive, athena.load_data),
    "load_zoo, members": Case(3, 72, write_zoo, athena.load_zoo),
    **{name: Case(*sizes, load_training_images, run) for name, (*sizes, run) in TRAINING_CASES.items()},
    **{name: Case(*sizes, load_images, run) for name, (*sizes, run) in TEST_CASES.items()},
    "audits.tabular_extraction": Case(
        100, 10_000, generate_rows, lambda rows: audits.tabular_extraction(fit_logistic(10), rows)
    ),
    "audits.extract_linear, features": Case(4, 100, fit_logistic, partial(run_extraction, "extract_linear")),
    "audits.extract_boundary, features": Case(4, 100, fit_logistic, partial(run_extraction, "extract_boundary")),
    "audits.extract_encoded, features": Case(
        4, 10, fit_logistic, lambda estimator: audits.extract_encoded(estimator, [[0, 1]] * estimator.n_features_in_)
    ),
    "audits.extract_mlp, features": Case(
        4,
        10,
        partial(fit_estimator, neural_network.MLPClassifier([4], "tanh")),
        partial(run_extraction, "extract_mlp", hidden=4),
    ),
    "audits.extract_kernel, features": Case(
        4, 10, fit_logistic, partial(run_extraction, "extract_kernel", representers=4, gamma=0.1)
    ),
    "audits.extract_tree, features": Case(
        4, 10, partial(fit_estimator, tree.DecisionTreeClassifier(max_depth=5)), partial(run_extraction, "extract_tree")
    ),
    "audits.extract_by_retraining, queries": Case(
        100,
        1000,
        int,
        lambda query_count: audits.extract_by_retraining(fit_logistic(10), 10, svm.SVC(), queries=query_count),
    ),
    "audits.shift_centroid": Case(
        50,
        500,
        generate_rows,
        lambda rows: audits.shift_centroid(rows, rows[0] + 9, radius=3, rule="nearest-out", steps=20),
    ),
    "audits.bridge_clusters": Case(50, 500, generate_rows, partial(audits.bridge_clusters, cutoff=0.8, budget=50)),
    **{f"athena {name}": Case(1, 0, int, partial(run_command, name)) for name in ("--help", "transforms", "demo")},
    "athena train": Case(
        600,
        60_000,
        partial(write_archive, split="train"),
        partial(run_command, f"train {{}} --out trained {TRAINING_OPTIONS}"),
    ),
    "athena predict": Case(1, 5000, write_image_files, partial(run_command, "predict ../zoo {}")),
    "athena serve, requests": Case(1, 500, int, send_requests),
    **{
        f"athena {template.split()[0]}": Case(*sizes, write_archive, partial(run_command, template))
        for *sizes, template in ARCHIVE_COMMANDS
    },
}


def measure_case(case, size, max_bytes, connection):
    """In a new process, send to `connection` the time and the largest process's memory, or the cause of a failure."""
    os.setsid()
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        case_input = case.build_input(size)
        start_time = time.perf_counter()
        case.run(case_input)
        seconds = time.perf_counter() - start_time
        usages = [resource.getrusage(scope) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        connection.send(f"{seconds:.2f} s, {max(usage.ru_maxrss for usage in usages) / 1e6:.1f} GB")
    except Exception as error:
        connection.send("FAILED: " + repr(getattr(error, "stderr", None) or error)[-200:])


def measure_with_timeout(case, size, max_bytes, timeout):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=measure_case, args=(case, size, max_bytes, sender))
    process.start()
    process.join(timeout)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        return f"over {timeout} s"
    return receiver.recv() if receiver.poll() else "FAILED: killed"


@click.command(help=__doc__)
@click.argument("prefixes", nargs=-1)
@click.option("--gigabytes", default=4.0, help="The memory limit of each process.")
@click.option("--timeout", default=400, help="The time limit of each run, in seconds.")
@click.option("--factor", default=10, help="The large input, as a multiple of the usual one. 0 skips it.")
def main(prefixes, gigabytes, timeout, factor):
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        Path("models.py").write_text("import athena\nmodel = athena.load_zoo('../zoo').undefended\n")
        Path("classes.txt").write_text("\n".join(load_images(1).classes))
        run_command(f"train fashion-mnist --out zoo {TRAINING_OPTIONS}")
        # Lazy imports happen here, outside every case's time.
        for name in athena.__all__:
            getattr(athena, name)
        torch.optim.AdamW([torch.zeros(1)])
        print("| Case | Small | Time, memory | Large | Time, memory |\n|---|---|---|---|---|")
        for name, case in CASES.items():
            if name.startswith(prefixes or ""):
                cells = []
                for size in filter(None, (case.small_size, factor * case.usual_size)):
                    os.chdir(tempfile.mkdtemp(dir=directory))
                    cells += [f"{size:,}", measure_with_timeout(case, size, int(gigabytes * 2**30), timeout)]
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
