"""Ranking training samples by how likely they are to be poisoned."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from athena.attacks.criterion import Criterion
from athena.audits.data_poisoning.features import compute_dataset_features
from athena.audits.findings import Gallery
from athena.audits.retraining import Retrainer
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.data import Data

SCREENING_TRANSFORMS = ["clean", "filter_gaussian", "filter_median"]
_FOLD_COUNT = 2
_MAX_COMPONENT_COUNT = 48
_GALLERY_SIZE = 48


@dataclass(frozen=True)
class Suspects:
    """Two outlier scores for each training sample. A higher score is more suspect.

    Attributes:
        data: The samples.
        disagreement: [N] margins by which members that were not trained on a sample prefer another class to its label.
        signature: [N] spectral signatures: the distance from the class in a network's feature space, along directions
            that a small group of samples shares, as those with a backdoor trigger do.
        predictions: [N] out-of-fold predicted labels.
    """

    data: Data
    disagreement: Tensor = field(repr=False)
    signature: Tensor = field(repr=False)
    predictions: Tensor = field(repr=False)

    @property
    def order(self) -> Tensor:
        """All sample indices [N], the most suspect first. The rankings by the two scores are interleaved."""
        ranks = [score.argsort(descending=True, stable=True).argsort() for score in (self.disagreement, self.signature)]
        return torch.minimum(2 * ranks[0] + 1, 2 * ranks[1]).argsort()

    def get_worst_indices(self, share: float = 0.05) -> Tensor:
        """Return the indices of the most suspect fraction `share` of the samples.

        Raises:
            AthenaError: If `share` is not in [0, 1).
        """
        if not 0 <= share < 1:
            raise AthenaError(f"share must be in [0, 1), got {share}.")
        return self.order[: int(share * len(self.data))]

    def without_worst(self, share: float = 0.05) -> Data:
        """Return a copy of the data, in its original order, without the most suspect fraction `share`.

        Raises:
            AthenaError: If `share` is not in [0, 1).
        """
        return self.data[self.order[len(self.get_worst_indices(share)) :].sort().values]

    def build_gallery(self, sample_ids: Sequence[int]) -> Gallery:
        """Return the most suspect images, each captioned with its entry of `sample_ids`, its label and prediction."""
        indices = self.order[:_GALLERY_SIZE]
        names = self.data.classes
        captions = (
            f"{sample_ids[index]}: {names[self.data.labels[index]]}, predicted {names[self.predictions[index]]}"
            for index in indices.tolist()
        )
        return Gallery.from_images("The most suspect samples, by index", self.data[indices].images, captions)


def suspects(data: object, **training: Any) -> Suspects:
    """Rank samples by out-of-fold disagreement and by spectral signature.

    Args:
        data: Labeled training images.
        **training: `like=zoo`, or the arguments of `train_zoo`.

    Returns:
        The scores and the ranking.

    Raises:
        AthenaError: If `data` has fewer than 50 images.
    """
    trainer = Retrainer.from_arguments(SCREENING_TRANSFORMS, **training)
    return screen_samples(trainer.load_data(data), trainer)


def screen_samples(data: Data, trainer: Retrainer) -> Suspects:
    """Return `suspects` for the loaded `data`, training the models with `trainer`."""
    if len(data) < 50:
        raise AthenaError(f"Screening needs at least 50 images, got {len(data)}.")
    trainer = replace(trainer, settings=trainer.settings.replace(hardening=None, privacy=None))
    with seeds.seeded(trainer.seed, "screening"):
        folds = torch.randperm(len(data)) % _FOLD_COUNT
        probabilities = torch.empty(len(data), len(data.classes))
        training_subsets = [(folds != fold).nonzero()[:, 0] for fold in range(_FOLD_COUNT)]
        for fold, ensemble in trainer.train_ensembles("Screening out of fold", data, training_subsets):
            with torch.no_grad():
                for indices in (folds == fold).nonzero()[:, 0].split(2048):
                    probabilities[indices] = ensemble.member_logits(data.pixels[indices]).softmax(2).mean(0)
        feature_extractor = trainer.undefended.train_ensemble("Screening by features", data).members[0]
        features = compute_dataset_features(feature_extractor, data)
    signatures = torch.zeros(len(data))
    for label in data.labels.unique():
        is_in_class = data.labels == label
        signatures[is_in_class] = _compute_spectral_signatures(features[is_in_class].double()).float()
    return Suspects(data, Criterion(data.labels).compute_margin(probabilities), signatures, probabilities.argmax(1))


def _compute_spectral_signatures(features: Tensor) -> Tensor:
    """Return scores [N] for one class's `features` [N,F] (Tran et al. 2018), whitened robustly (Hayase et al. 2021)."""
    if len(features) < 8:
        return features.new_zeros(len(features))
    component_count = min(_MAX_COMPONENT_COUNT, max(len(features) // 30, 1), features.shape[1])
    centered = features - features.mean(0)
    points = centered @ torch.linalg.svd(centered, full_matrices=False).Vh[:component_count].T
    scores = (points - points.median(0).values).norm(dim=1)
    for inlier_fraction in (0.6, *[0.75] * 5):
        inliers = points[scores.argsort()[: int(inlier_fraction * len(points))]]
        variances, axes = torch.linalg.eigh(torch.atleast_2d(inliers.T.cov()))
        whitened = (points - inliers.mean(0)) @ axes / (variances + 1e-6 * variances.max() + 1e-12).sqrt()
        eigenvalues, directions = torch.linalg.eigh(whitened.T @ whitened / len(whitened))
        direction_weights = (4 * (eigenvalues - 1) / (eigenvalues.max() - 1).clamp_min(1e-6)).softmax(0)
        scores = (whitened @ directions).square() @ direction_weights
    return scores
