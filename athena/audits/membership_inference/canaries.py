"""The exposure audit: memorization of canaries inserted into a copy of the data (Carlini et al. 2019)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from athena.attacks.criterion import Criterion
from athena.audits.findings import Audit, Gallery, Table
from athena.audits.random_patterns import generate_patterns
from athena.audits.retraining import Retrainer
from athena.core import seeds
from athena.core.errors import require_counts
from athena.data import Data
from athena.output_defenses import as_probability_function

_CANARIES_PER_GROUP = 8


def exposure(data: object, *, repeats: Sequence[int] = (1, 4, 16), candidates: int = 1024, **training: Any) -> Audit:
    """Train on the data plus random patterns with random labels, and measure the exposure of those canaries.

    A canary's exposure in bits is log2(`candidates`) minus log2 of its rank by confidence among that many patterns.

    Args:
        data: Labeled training images. They are not modified.
        repeats: For each group of canaries, the number of copies to insert. A control group gets none.
        candidates: The number of patterns among which a canary is ranked.
        **training: `like=zoo`, or the arguments of `train_zoo`.

    Returns:
        An audit whose figures have the "mean" and "highest" exposure for each number of copies.

    Raises:
        AthenaError: If `candidates` is less than 16, or `repeats` is empty or not positive.
    """
    require_counts(minimum=16, candidates=candidates)
    require_counts(repeats=min(repeats, default=0))
    trainer = Retrainer.from_arguments(["clean"], **training)
    train = trainer.load_data(data)
    copy_counts = torch.tensor([0, *repeats]).repeat_interleave(_CANARIES_PER_GROUP)
    with seeds.seeded(trainer.seed, "canaries"):
        canaries = generate_patterns(train.shape, len(copy_counts))
        references = generate_patterns(train.shape, candidates - 1)
        labels = torch.randint(len(train.classes), copy_counts.shape)
        copies = Data(canaries.repeat_interleave(copy_counts, 0), labels.repeat_interleave(copy_counts), train.classes)
        model = trainer.train_ensemble("Training with canaries", train.concatenate(copies))
        exposures = math.log2(candidates) - _compute_ranks(model, canaries, references, labels).log2()
    figures = {
        str(copy_count): {"mean": float(group.mean()), "highest": float(group.max())}
        for copy_count, group in zip([0, *repeats], exposures.split(_CANARIES_PER_GROUP), strict=True)
    }
    rows = [[name, f"{group['mean']:.1f}", f"{group['highest']:.1f}"] for name, group in figures.items()]
    note = f"{_CANARIES_PER_GROUP} canaries a row. Those with 0 copies are the control, with an expected 1.4 bits."
    headline = (
        f"A canary inserted {min(repeats)} times has an exposure of {figures[str(min(repeats))]['mean']:.1f} bits, "
        f"of at most {math.log2(candidates):.0f}."
    )
    captions = map("{} copies: {:.1f} bits".format, copy_counts.tolist(), exposures.tolist())
    table = Table("Exposure in bits", ["copies", "mean", "highest"], rows, note)
    return Audit(
        "exposure", headline, figures, [table], (), [Gallery.from_images("Canaries", canaries / 255, captions)]
    )


def _compute_ranks(model: Any, canaries: Tensor, references: Tensor, labels: Tensor) -> Tensor:
    """Return the rank [N] of each of `canaries` among `references`, by the log-odds of its label. Ties count half."""
    compute_probabilities = as_probability_function(model)
    criterion = Criterion(labels)
    canary_margins = criterion.compute_margin(compute_probabilities(canaries).clamp_min(1e-300).log(), soft=True)
    reference_scores = compute_probabilities(references).clamp_min(1e-300).log()
    reference_margins = criterion.compute_margin(reference_scores[:, None].expand(-1, len(labels), -1), soft=True)
    return 1 + (reference_margins < canary_margins).sum(0) + (reference_margins == canary_margins).sum(0) / 2
