"""How differently the members of an ensemble fail."""

from dataclasses import dataclass

import torch
from torch import Tensor

from athena import attacks
from athena.classifiers.matching import load_evaluation_data
from athena.core import seeds
from athena.core.threat import Threat
from athena.ensemble import Ensemble
from athena.ensemble.ensemble import require_ensemble

_ATTACK_STEPS = 10


@dataclass(frozen=True)
class Diversity:
    """Measures of how the members' errors differ.

    Attributes:
        members: The member names.
        psi: The lowest member accuracy minus the fraction of images that all members classify correctly.
        disagreement: [M,M] fractions of the images on which two members predict different classes.
        transfer: [M,M] fractions of the adversarial examples for member i that member j misclassifies too, among the
            images that both classified correctly. It is NaN where there are none, and None without a threat.
    """

    members: list[str]
    psi: float
    disagreement: Tensor
    transfer: Tensor | None

    def to_json(self) -> dict[str, float | None]:
        """Return `psi`, and the means of the two matrices over all pairs of different members."""
        return {
            "psi": self.psi,
            "disagreement": _compute_pair_mean(self.disagreement),
            "transfer": None if self.transfer is None else _compute_pair_mean(self.transfer),
        }


def diversity(defense: Ensemble, data: object, threat: Threat | None = None, *, seed: int = 0) -> Diversity:
    """Measure the diversity of the members of an ensemble.

    Args:
        defense: The ensemble.
        data: Labeled images, in any form that `load_data` takes.
        threat: If given, each member is also attacked alone with PGD, for the `transfer` matrix.
        seed: The seed of the attacks and of randomized members.

    Returns:
        The measures.

    Raises:
        AthenaError: If `defense` is not an `Ensemble`, or `data` does not fit it.
    """
    require_ensemble(defense)
    dataset = load_evaluation_data(defense, data)

    @torch.no_grad()
    def predict_members(images: Tensor) -> Tensor:
        with seeds.seeded(seed, "diversity"):
            return defense.member_logits(images).argmax(2)

    predictions = predict_members(dataset.pixels)
    is_correct = predictions == dataset.labels
    transfer = None
    if threat is not None:
        transfer = torch.empty(len(predictions), len(predictions))
        for index, member in enumerate(defense.members):
            single_member = Ensemble([member], "mean_logit", shape=defense.shape)
            result = attacks.pgd(single_member, dataset.pixels, dataset.labels, threat, steps=_ATTACK_STEPS, seed=seed)
            is_counted = is_correct & is_correct[index] & result.success
            is_misclassified = predict_members(result.adversarial) != dataset.labels
            transfer[index] = (is_counted & is_misclassified).sum(1) / is_counted.sum(1)
    disagreement = torch.stack([(member_labels != predictions).float().mean(1) for member_labels in predictions])
    return Diversity([member.name for member in defense.members], compute_psi(is_correct), disagreement, transfer)


def compute_psi(is_correct: Tensor) -> float:
    """Return `Diversity.psi`, given whether each member classifies each image correctly, as `is_correct` [M,N]."""
    return float(is_correct.sum(1).min() - is_correct.all(0).sum()) / is_correct.shape[1]


def _compute_pair_mean(matrix: Tensor) -> float | None:
    """Return the mean of `matrix` [M,M] without its diagonal and its NaN entries, or None if nothing is left."""
    mean = matrix[~torch.eye(len(matrix), dtype=torch.bool)].nanmean()
    return None if mean.isnan() else float(mean)
