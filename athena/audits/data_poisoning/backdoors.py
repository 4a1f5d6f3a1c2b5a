"""The backdoor audit: insert a trigger into a copy of the data, then remove it by screening."""

from typing import Any

import torch
from torch import Tensor

from athena.audits.data_poisoning.poisoning_setup import prepare_poisoning
from athena.audits.data_poisoning.screening import screen_samples
from athena.audits.findings import Audit, Gallery, Table, format_percent
from athena.audits.retraining import compute_accuracy
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.inputs import as_labels, to_float
from athena.data import Data

_EXAMPLE_COUNT = 6


def backdoor(
    data: object, test: object = None, *, share: float = 0.01, target: int = 0, drop: float = 0.05, **training: Any
) -> Audit:
    """Measure the attack success rate of a BadNets trigger (Gu et al. 2017), before and after screening.

    The success rate is the fraction of triggered test images of other classes that are classified as `target`.

    Args:
        data: Labeled training images. They are not modified.
        test: Labeled test images, or None to hold out a fifth of `data`.
        share: The fraction of the training images that get the trigger and the label `target`, at most 0.4.
        target: The index of the attacker's class.
        drop: The fraction of the training images that screening removes.
        **training: As for `poisoning`.

    Returns:
        An audit with the figures "models" and "removed".

    Raises:
        AthenaError: If an argument is out of range, or `data` has fewer than 100 images.
    """
    if not 0 < share <= 0.4:
        raise AthenaError(f"share must be in (0, 0.4], got {share}.")
    if not 0 <= drop < 1:
        raise AthenaError(f"drop must be in [0, 1), got {drop}.")
    setup = prepare_poisoning(data, test, training)
    train = setup.train
    as_labels([target], class_count=len(train.classes))
    triggered_test_images = add_trigger(setup.test.pixels[setup.test.labels != target])
    outcomes = {}
    with seeds.seeded(setup.seed, "backdoor"):
        candidates = (train.labels != target).nonzero()[:, 0]
        poison_indices = candidates[torch.randperm(len(candidates))[: max(1, round(share * len(train)))]]
        pixels = train.pixels.index_copy(0, poison_indices, add_trigger(train.pixels[poison_indices]))
        poisoned_data = Data(pixels, train.labels.index_fill(0, poison_indices, target), train.classes)
        ranking = screen_samples(poisoned_data, setup.screening_trainer)
        for stage, stage_data in (("poisoned", poisoned_data), ("screened", ranking.without_worst(drop))):
            for name, trainer in setup.trainers.items():
                model = trainer.train_ensemble(f"Training the {name} model on {stage} data", stage_data)
                outcomes[f"{name}, {stage}"] = {
                    "accuracy": compute_accuracy(model, setup.test.pixels, setup.test.labels),
                    "success": compute_accuracy(model, triggered_test_images, target),
                }
    is_poison = torch.isin(ranking.get_worst_indices(drop), poison_indices)
    removed_fractions = {
        "poison": int(is_poison.sum()) / len(poison_indices),
        "clean": int((~is_poison).sum()) / (len(train) - len(poison_indices)),
    }
    galleries = [
        Gallery.from_images(
            "Triggered images", to_float(triggered_test_images[:_EXAMPLE_COUNT]), [""] * _EXAMPLE_COUNT
        ),
        ranking.build_gallery(range(len(train))),
    ]
    return _build_audit(share, outcomes, removed_fractions, galleries)


def add_trigger(pixels: Tensor) -> Tensor:
    """Return a copy of `pixels` [N,C,H,W] with a checkerboard of 4x4 cells near the bottom right corner."""
    cell_size = max(1, min(pixels.shape[2:]) // 28)
    side = min(4 * cell_size, min(pixels.shape[2:]) // 2)
    cell_indices = torch.arange(side) // cell_size
    checkerboard = ((cell_indices[:, None] + cell_indices) % 2 == 0) * (255 if pixels.dtype == torch.uint8 else 1)
    triggered_pixels = pixels.clone()
    triggered_pixels[:, :, -side - cell_size : -cell_size, -side - cell_size : -cell_size] = checkerboard
    return triggered_pixels


def _build_audit(
    poisoned_fraction: float,
    outcomes: dict[str, dict[str, float]],
    removed_fractions: dict[str, float],
    galleries: list[Gallery],
) -> Audit:
    headline = (
        f"A backdoor in {format_percent(poisoned_fraction)} of the data has an attack success rate of "
        f"{format_percent(outcomes['undefended, poisoned']['success'])}, "
        f"and of {format_percent(outcomes['undefended, screened']['success'])} after screening."
    )
    note = (
        f"Screening removed {format_percent(removed_fractions['poison'])} of the poisoned samples and "
        f"{format_percent(removed_fractions['clean'])} of the clean ones. "
        "This is one visible trigger: an adaptive attacker can choose one that screening misses."
    )
    rows = [[name, *map(format_percent, outcome.values())] for name, outcome in outcomes.items()]
    table = Table("Backdoor", ["model and data", "clean accuracy", "attack success rate"], rows, note)
    return Audit("backdoor", headline, {"models": outcomes, "removed": removed_fractions}, [table], (), galleries)
