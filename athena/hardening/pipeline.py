"""From a deployed model to a fine-tuned copy that is measured and saved."""

import hashlib
import shutil
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Unpack, cast

import torch
from torch import Tensor, nn

from athena.classifiers.adapters import ModelSource
from athena.classifiers.loading import build_classifier
from athena.classifiers.sources import ModelOptions, open_model_source
from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error
from athena.core.hardware import choose_device, get_model_device
from athena.core.models import enable_gradients
from athena.core.outputs import open_output_directory
from athena.core.progress import track_progress
from athena.core.threat import Threat
from athena.data import Data
from athena.evaluation import evaluate
from athena.hardening.fine_tuning import TRADE_OFFS, TradeOff, fine_tune_network
from athena.hardening.results import HardenedModel, HardeningSummary, write_hardened_model
from athena.hardening.splitting import HardeningData, split_hardening_data
from athena.zoo.recipe import TrainingSettings, read_recipe

_TRAINABLE_KINDS = ("module", "timm", "torchvision", "huggingface")
_EFFORTS = ("quick", "standard", "thorough")
_STATE_DIRECTORY_NAME = ".hardening"
_MAX_DEFAULT_EPOCHS = 30
_DEFAULT_TRAINING_SAMPLES = 300_000
_DEFAULT_SETTINGS = {"learning_rate": 0.012, "weight_decay": 0.02}
_MAX_BATCH_VALUES = 32 * 3 * 224 * 224


@dataclass(frozen=True)
class _Candidate:
    model: HardenedModel
    trade_off: TradeOff
    accuracy_loss: float


def harden_model(
    model: object,
    data: object,
    threat: Threat,
    *,
    test: object = None,
    max_accuracy_loss: float = 0.03,
    epochs: int | None = None,
    learning_rate: float | None = None,
    effort: str = "standard",
    out: str | PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> HardenedModel:
    """Fine-tune a copy of a model to give, on adversarial examples, what the original gives on clean images.

    Args:
        model: A trainable PyTorch model in any form that `load_model` takes. It is not modified.
        data: Training images, from any source that `load_data` takes. They need no labels.
        threat: The threat to train against and to measure at.
        test: Images that the model was not trained on, preferably labeled. One part checks `max_accuracy_loss`, and
            another gives the summary. By default, up to a fifth of `data` is held out for both.
        max_accuracy_loss: The largest loss of clean accuracy, as a fraction. A run that exceeds it is repeated with
            weaker training. Without labels, the loss is estimated from the original's probabilities.
        epochs: The passes over `data` in each run. By default 30, or fewer above 10,000 images.
        learning_rate: The peak learning rate of the first run.
        effort: The effort of the two evaluations: "quick", "standard" or "thorough".
        out: A new directory for the result, which `load_zoo` and the commands open. Its `hardened.safetensors` is a
            state dict for the model's own class. The same call resumes a run that was interrupted.
        seed: The seed of the split, the training and the attacks.
        progress: Whether to show progress on standard error.
        **model_options: As for `load_model`. `device` is where training runs, by default on a GPU if there is one.

    Returns:
        A classifier of images in [0,1], on the original's device, with the fine-tuned `network` and a `summary`.

    Raises:
        AthenaError: If an argument is invalid, the model can't be trained, `out` already holds a model, or no run
            stays within `max_accuracy_loss`.
    """
    _validate_arguments(threat, max_accuracy_loss, effort)
    settings = read_recipe(None, {"epochs": epochs, "learning_rate": learning_rate, "seed": seed}, _DEFAULT_SETTINGS)
    source = _open_trainable_source(model, model_options)
    state_directory = None if out is None else Path(out).expanduser() / _STATE_DIRECTORY_NAME
    with enable_gradients(), ExitStack() as stack:
        output = out and stack.enter_context(open_output_directory(out, reserved=("manifest.json", "*.safetensors")))
        original = _copy_source(source, choose_device(model_options.get("device")))
        classifier = build_classifier(original)
        split = split_hardening_data(classifier, data, test, seed)
        training = _complete_settings(settings.training, split.training)
        candidate = _find_candidate(original, split, threat, training, max_accuracy_loss, state_directory, progress)
        hardened = candidate.model
        hardened.provenance = split.provenance
        hardened.shape = source.shape or split.training.shape
        measure = partial(evaluate, data=split.test, threat=threat, effort=effort, seed=seed, progress=progress)
        before = measure(classifier, state_directory=state_directory and state_directory / "before")
        transfer = {"made for the original": before.adversarial}
        after = measure(hardened, attacks=transfer, state_directory=state_directory and state_directory / "after")
        has_labels = not split.test.labels_are_predictions
        hardened.summary = HardeningSummary(before, after, candidate.accuracy_loss, candidate.trade_off, has_labels)
        if output:
            write_hardened_model(output.staging, hardened, original, hardened.shape)
    if state_directory is not None:
        shutil.rmtree(state_directory, ignore_errors=True)
    return hardened.to(get_model_device(source.model, torch.device("cpu")))


def _validate_arguments(threat: Threat, max_accuracy_loss: float, effort: str) -> None:
    if not isinstance(threat, Threat):
        raise AthenaError(f"threat must be a Threat, such as athena.Threat('linf', '2/255'), got {threat!r}.")
    if not 0 <= max_accuracy_loss <= 1:
        raise AthenaError(f"max_accuracy_loss must be in [0, 1], got {max_accuracy_loss}.")
    if effort not in _EFFORTS:
        raise build_unknown_name_error("effort", effort, _EFFORTS)


def _open_trainable_source(model: object, model_options: ModelOptions) -> ModelSource:
    source = open_model_source(model, **model_options)
    if source.kind not in _TRAINABLE_KINDS or next(source.model.parameters(), None) is None:
        raise AthenaError(
            f"{source.name} has no trainable PyTorch weights. Pass the nn.Module that it was made from, "
            "or defend it as it is with athena.wrap."
        )
    if source.reject_class is not None:
        raise AthenaError("reject_class can't be saved with a hardened model. Pass it to load_model afterwards.")
    return source


def _copy_source(source: ModelSource, device: torch.device) -> ModelSource:
    return replace(source, model=deepcopy(source.model).to(device))


def _complete_settings(settings: TrainingSettings, data: Data) -> TrainingSettings:
    """Fill in the epoch count, and keep a batch of photos within the memory of 32 images of 224x224."""
    default_epochs = min(_MAX_DEFAULT_EPOCHS, max(3, _DEFAULT_TRAINING_SAMPLES // len(data)))
    batch_size = max(8, min(settings.batch_size, _MAX_BATCH_VALUES // data.pixels[0].numel()))
    return settings.replace(epochs=settings.epochs or default_epochs, batch_size=batch_size)


def _find_candidate(
    source: ModelSource,
    split: HardeningData,
    threat: Threat,
    settings: TrainingSettings,
    max_accuracy_loss: float,
    state_directory: Path | None,
    progress: bool,
) -> _Candidate:
    """Return the result of the first of `TRADE_OFFS` that loses at most `max_accuracy_loss`."""
    teacher = source.build_network()
    accuracy_losses: list[float] = []
    for trade_off in TRADE_OFFS:
        student = replace(source, model=deepcopy(source.model).float().requires_grad_()).build_network()
        checkpoint_path = None
        if state_directory is not None:
            checkpoint_path = state_directory / _hash_run(teacher, split.training, threat, trade_off, settings)
        title = f"Fine-tuning on {len(split.training)} images at {threat}"
        if accuracy_losses:
            title = f"That lost {accuracy_losses[-1]:.1%} of clean accuracy. Fine-tuning less"
        with track_progress(title, 1, show=progress) as update_progress:
            arguments = split.training, threat, trade_off, settings, checkpoint_path, update_progress
            fine_tune_network(student, teacher, *arguments)
        # A new copy has the original's dtypes, modes and `requires_grad` flags.
        network = deepcopy(source.model)
        network.load_state_dict(student.model.state_dict())
        hardened = cast(HardenedModel, HardenedModel.from_source(replace(source, model=network)))
        with seeds.seeded(settings.seed, "validation"):
            accuracy_losses.append(_compute_accuracy_loss(build_classifier(source), hardened, split.validation))
        if accuracy_losses[-1] <= max_accuracy_loss + 1e-6:
            return _Candidate(hardened, trade_off, accuracy_losses[-1])
    raise AthenaError(
        f"No run stayed within max_accuracy_loss={max_accuracy_loss}. From the most to the least robust, they lost "
        f"{', '.join(f'{loss:.3f}' for loss in accuracy_losses)}. Raise the limit, lower eps, or pass more images. "
        "If the model was trained on these images, pass others as test."
    )


@torch.no_grad()
def _compute_accuracy_loss(original: nn.Module, hardened: nn.Module, data: Data) -> float:
    """Return the loss of clean accuracy or, without labels, its expectation under the original's probabilities."""
    original_logits = original(data.pixels)
    if data.labels_are_predictions:
        label_probabilities = original_logits.softmax(1)
    else:
        label_probabilities = nn.functional.one_hot(data.labels, original_logits.shape[1]).float()

    def compute_accuracy(logits: Tensor) -> float:
        return float(label_probabilities.gather(1, logits.argmax(1, keepdim=True)).mean())

    return compute_accuracy(original_logits) - compute_accuracy(hardened(data.pixels))


def _hash_run(teacher: nn.Module, data: Data, *settings: object) -> str:
    """Return a name that differs between runs unless their weights, layers, images and `settings` are the same."""
    digest = hashlib.sha256(repr((data.compute_fingerprint(), settings)).encode())
    digest.update(repr([type(module).__name__ for module in teacher.modules()]).encode())
    for tensor in (*teacher.parameters(), *teacher.buffers()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:32]
