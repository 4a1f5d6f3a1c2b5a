"""AutoAttack, ART's PGD and Foolbox's PGD, scored by Athena. Their images are kept between runs."""

import hashlib
import time
from typing import NamedTuple

import foolbox
import safetensors.torch
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from pyautoattack import AutoAttack
from torch import nn

import athena
from athena.attacks.attacked_model import AttackedModel

PGD_STEP_COUNT = 50
NOISE_SAMPLE_COUNT = 4


class PeerResult(NamedTuple):
    """Whether each image is correct after the attack [N], and the attack's duration."""

    correct: torch.Tensor
    seconds: float

    def __str__(self):
        return f"{self.correct.mean():.1%}, {self.seconds:.1f} s"


class NoiseAverage(nn.Module):
    """The mean of a few draws, which gives the peers' PGD an expectation over a defense's noise."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return torch.stack([self.model(images) for _ in range(NOISE_SAMPLE_COUNT)]).mean(0)


def read_clock(device):
    """Return CPU seconds, which other processes don't inflate, or on an accelerator wall-clock seconds."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def run_autoattack(model, images, labels, threat):
    version = "rand" if AttackedModel(model, images).is_randomized else "standard"
    norm = threat.norm.capitalize()
    attack = AutoAttack(model, norm=norm, eps=threat.eps, version=version, seed=0, device=images.device)
    return attack.run_standard_evaluation(images, labels, batch_size=len(images))[0]


def run_art_pgd(model, images, labels, threat):
    classifier = PyTorchClassifier(
        _average_noise(model, images),
        nn.CrossEntropyLoss(),
        images.shape[1:],
        model(images[:2]).shape[1],
        clip_values=(0, 1),
        device_type="cpu" if images.is_cpu else "gpu",
    )
    options = {"max_iter": PGD_STEP_COUNT, "num_random_init": 1, "batch_size": len(images), "verbose": False}
    attack = ProjectedGradientDescent(
        classifier, 2 if threat.norm == "l2" else "inf", threat.eps, threat.eps / 8, **options
    )
    return torch.from_numpy(attack.generate(images.cpu().numpy(), labels.cpu().numpy()))


def run_foolbox_pgd(model, images, labels, threat):
    attack_class = foolbox.attacks.L2PGD if threat.norm == "l2" else foolbox.attacks.LinfPGD
    classifier = foolbox.PyTorchModel(_average_noise(model, images).eval(), (0, 1), device=images.device)
    return attack_class(rel_stepsize=1 / 8, steps=PGD_STEP_COUNT)(classifier, images, labels, epsilons=threat.eps)[1]


def measure_peer(attack, name, model, data, threat, work_directory):
    """Return the `PeerResult` of `attack`, which runs only if `work_directory` has no images for this problem."""
    device = next(model.parameters()).device
    checksum = sum(float(parameter.double().sum()) for parameter in model.parameters())
    key = hashlib.sha256(f"{name} {threat} {data.compute_fingerprint()} {checksum:.3f} {device.type}".encode())
    path = work_directory / f"{attack.__name__}-{key.hexdigest()[:16]}.safetensors"
    if not path.exists():
        start_time = read_clock(device)
        images = attack(model, data.images.to(device), data.labels.to(device), threat).detach().cpu().contiguous()
        seconds = torch.tensor(read_clock(device) - start_time)
        work_directory.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file({"images": images, "seconds": seconds}, path)
    saved = safetensors.torch.load_file(path)
    result = athena.attacks.judge(model, data.images, data.labels, saved["images"], threat)
    return PeerResult(result.correct, float(saved["seconds"]))


def _average_noise(model, images):
    return NoiseAverage(model) if AttackedModel(model, images).has_noise else model
