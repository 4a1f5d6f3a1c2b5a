"""Training a copy of a model to give, on adversarial examples, the outputs that the original gives on clean images."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from athena.attacks.criterion import Criterion
from athena.classifiers.adapters import NormalizedModel
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.files import write_atomically
from athena.core.geometry import expand_per_image
from athena.core.hardware import get_model_device
from athena.core.progress import ProgressCallback
from athena.core.threat import Threat
from athena.data import Data
from athena.zoo.augmentation import flip_randomly, shift_randomly
from athena.zoo.hardening import compute_kl_divergence, find_differentiable_logits, run_training_attack
from athena.zoo.member_losses import build_image_loader
from athena.zoo.recipe import TrainingSettings
from athena.zoo.training import BatchLoss, TrainingRun

_ATTACK_STEP_COUNT = 2
_AUGMENTED_FRACTION = 0.5
_CHECKPOINT_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class TradeOff:
    """How far one fine-tuning run gives up clean accuracy for robustness.

    Attributes:
        attacked_fraction: The fraction of each batch that is attacked. The rest is clean.
        radius_scale: The budget of the training attack, as a multiple of the threat's.
        learning_rate_scale: The multiple of the learning rate. A smaller one forgets less of the original.
    """

    attacked_fraction: float
    radius_scale: float
    learning_rate_scale: float


TRADE_OFFS = (TradeOff(1, 1, 1), TradeOff(0.5, 1, 0.5), TradeOff(0.5, 0.5, 0.1), TradeOff(0.25, 0.25, 0.01))
"""The runs to try in turn, from the most robust to the closest to the original."""


def fine_tune_network(
    student: NormalizedModel,
    teacher: nn.Module,
    data: Data,
    threat: Threat,
    trade_off: TradeOff,
    settings: TrainingSettings,
    checkpoint_path: Path | None,
    update_progress: ProgressCallback,
) -> None:
    """Fine-tune `student` in place, and leave it in evaluation mode.

    Args:
        student: A float32 copy of the model.
        teacher: The original, from images to logits, on the same device.
        data: The training images. Their labels are not read.
        threat: The threat to train against.
        trade_off: The strength of this run.
        settings: The optimizer, schedule and seed.
        checkpoint_path: The file to resume from, if it exists, and to save the state to. None saves nothing.
        update_progress: Receives amounts that add up to 1.

    Raises:
        AthenaError: If the model has no input gradient, training diverges, or the checkpoint is damaged.
    """
    settings = settings.replace(learning_rate=settings.learning_rate * trade_off.learning_rate_scale)
    with seeds.seeded(settings.seed, "fine-tuning"):
        compute_loss = _build_loss(student, teacher, data, threat.scale(trade_off.radius_scale), trade_off)
        run = TrainingRun("the model", student, compute_loss, len(data), settings)
    if checkpoint_path is not None and checkpoint_path.exists():
        try:
            run.load_state(safetensors.torch.load(checkpoint_path.read_bytes()))
        except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
            raise AthenaError(f"{checkpoint_path} is damaged. Delete it to start again.") from error
        update_progress(run.completed_steps / run.step_count, "resumed")
    saved_at = time.monotonic()
    while not run.is_finished:
        run.run_turn(update_progress)
        is_due = run.is_finished or time.monotonic() - saved_at >= _CHECKPOINT_INTERVAL_SECONDS
        if checkpoint_path is not None and run.is_between_epochs and is_due:
            state = {name: tensor.cpu().contiguous().clone() for name, tensor in run.get_state().items()}
            write_atomically(checkpoint_path, safetensors.torch.save(state))
            saved_at = time.monotonic()
    student.eval()


def _build_loss(
    student: NormalizedModel, teacher: nn.Module, data: Data, threat: Threat, trade_off: TradeOff
) -> BatchLoss:
    """Return the KL divergence of the student's output on an attacked image from the teacher's on the clean one."""
    device = get_model_device(student, torch.device("cpu"))
    load_images = build_image_loader(data.pixels, torch.arange(len(data)), device)
    compute_attack_logits = find_differentiable_logits(student, next(data.iterate_batches(8)).to(device))
    batch_norms = [module for module in student.modules() if isinstance(module, _BatchNorm)]

    def compute_loss(indices: Tensor) -> Tensor:
        images, target_logits = _draw_training_pairs(teacher, load_images(indices))
        attacked_count = math.ceil(trade_off.attacked_fraction * len(images))
        criterion = Criterion(target_logits[:attacked_count].argmax(1))
        student.model.eval()
        adversarial = run_training_attack(
            lambda candidates: criterion.compute_margin(compute_attack_logits(candidates), soft=True),
            images[:attacked_count],
            threat,
            _ATTACK_STEP_COUNT,
        )
        # Only the batch statistics are updated: dropout and auxiliary outputs stay as they are in deployment.
        for batch_norm in batch_norms:
            batch_norm.train()
        logits = student(torch.cat([adversarial, images[attacked_count:]]))
        return compute_kl_divergence(target_logits, logits).mean()

    return compute_loss


@torch.no_grad()
def _draw_training_pairs(teacher: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images`, about half of them shifted and perhaps mirrored, and the teacher's logits for the result.

    An augmentation that changes the teacher's prediction, as mirroring a digit may, is not used for that image.
    """
    augmented = shift_randomly(flip_randomly(images))
    logits, augmented_logits = teacher(torch.cat([images, augmented])).clamp_min(-1e4).chunk(2)
    is_augmented = logits.argmax(1) == augmented_logits.argmax(1)
    is_augmented &= seeds.draw_uniform(images, len(images)) < _AUGMENTED_FRACTION
    return (
        torch.where(expand_per_image(is_augmented), augmented, images),
        torch.where(is_augmented[:, None], augmented_logits, logits),
    )
