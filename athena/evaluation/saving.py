"""Saving adversarial images so that what is reported holds for the files."""

import io
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from athena.attacks.budgets import Budget
from athena.attacks.scorer import AttackResult, judge
from athena.core.errors import AthenaError
from athena.core.files import write_atomically
from athena.core.image_io import to_png, to_uint8
from athena.data import Data


def encode_npz(adversarial: Tensor, data: Data) -> bytes:
    """Return a .npz file that `load_data` reads, with the exact float32 `adversarial` images and the clean ones."""
    buffer = io.BytesIO()
    arrays = {"labels": data.labels.numpy(), "classes": np.array(data.classes), "clean": data.pixels.numpy()}
    np.savez(buffer, allow_pickle=False, images=adversarial.cpu().numpy(), **arrays)
    return buffer.getvalue()


def require_png_compatible(data: Data) -> None:
    """Raise `AthenaError` unless PNG files can hold `data` exactly, so that a command fails before its work."""
    batches = data.iterate_batches(64)
    is_8_bit = all(torch.allclose(to_uint8(batch) / 255, batch, rtol=0, atol=1e-7) for batch in batches)
    if data.shape[0] not in (1, 3) or not is_8_bit:
        raise AthenaError("PNG files can hold only attacks on 8-bit grayscale or color images. Save a .npz file.")


def save_png_images(
    directory: Path,
    model: nn.Module,
    adversarial: Tensor,
    data: Data,
    budget: Budget,
    *,
    target: object = None,
    seed: int = 0,
) -> AttackResult:
    """Write PNG files and their labels.csv, rounded to 8 bits within `budget`, and score those files.

    Args:
        directory: A new directory.
        model: The attacked model.
        adversarial: The attack's images [N,C,H,W].
        data: The clean images and their labels.
        budget: The attack's budget.
        target: The attack's target classes, if it had any.
        seed: The seed of the scorer.

    Returns:
        The outcome of the rounded images.

    Raises:
        AthenaError: If the clean images are not 8-bit grayscale or color, or a file can't be written.
    """
    require_png_compatible(data)
    rounded = budget.build_feasible_set(data.images).round_to_uint8_grid(adversarial)
    rows = ["file,class_index"]
    for index, (image, label) in enumerate(zip(rounded, data.labels.tolist(), strict=True)):
        write_atomically(directory / f"{index:06}.png", to_png(image))
        rows.append(f"{index:06}.png,{label}")
    write_atomically(directory / "labels.csv", "\n".join([*rows, ""]).encode())
    return judge(model, data.images, data.labels, rounded, budget, target=target, seed=seed)
