"""Membership inference attacks. Each returns scores [N] that are higher for likely members."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor

_MAX_TRAINING_EXAMPLE_COUNT = 50_000
_VARIANCE_PRIOR_WEIGHT = 16


@dataclass(frozen=True)
class AttackInputs:
    """What the attacker knows of N images and S shadow models.

    Attributes:
        target_signals: [N,4] from the audited model: the log-odds of the label, and the top three log-probabilities.
        shadow_signals: [S,N,4] the same from the shadow models.
        is_shadow_member: [S,N] whether each shadow model was trained on each image.
        labels: [N] true labels.
    """

    target_signals: Tensor
    shadow_signals: Tensor
    is_shadow_member: Tensor
    labels: Tensor


def score_by_loss(inputs: AttackInputs) -> Tensor:
    """Return the log-odds of the label, since members have a low loss (Yeom et al. 2018)."""
    return inputs.target_signals[:, 0]


def score_by_shadow_classifier(inputs: AttackInputs) -> Tensor:
    """Return the scores of a classifier that learns membership from the shadow models (Shokri et al. 2017)."""
    shadow_labels = inputs.labels.expand(len(inputs.shadow_signals), -1)
    examples = torch.cat([inputs.shadow_signals, shadow_labels[..., None]], 2).flatten(0, 1)
    indices = torch.randperm(len(examples))[:_MAX_TRAINING_EXAMPLE_COUNT]
    attack_model = HistGradientBoostingClassifier(max_iter=50, max_leaf_nodes=15, random_state=0)
    attack_model.fit(examples[indices].numpy(), inputs.is_shadow_member.flatten()[indices].numpy())
    target_examples = torch.cat([inputs.target_signals, inputs.labels[:, None]], 1)
    return torch.from_numpy(attack_model.decision_function(target_examples.numpy()))


def score_by_lira(inputs: AttackInputs) -> Tensor:
    """Return the log-likelihood ratio of two Gaussians, fitted with and without each image (Carlini et al. 2022).

    A few shadow models can't estimate a variance for each image, so it is shrunk toward the mean over all images.
    """
    log_odds = inputs.shadow_signals[..., 0]
    log_likelihoods = []
    for mask in (inputs.is_shadow_member, ~inputs.is_shadow_member):
        shadow_count = mask.sum(0)
        mean = (log_odds * mask).sum(0) / shadow_count
        squared_error = ((log_odds - mean).square() * mask).sum(0)
        prior = _VARIANCE_PRIOR_WEIGHT * (squared_error / (shadow_count - 1)).mean()
        variance = (squared_error + prior) / (shadow_count - 1 + _VARIANCE_PRIOR_WEIGHT) + 1e-12
        log_likelihoods.append(-((inputs.target_signals[:, 0] - mean).square() / variance + variance.log()) / 2)
    return log_likelihoods[0] - log_likelihoods[1]


def score_by_rmia(inputs: AttackInputs) -> Tensor:
    """Return the ratio of the label's probability to that under the shadow models (Zarifzadeh et al. 2024).

    The paper ranks this ratio within a population, which changes neither the order of the images nor the ROC curve.
    """
    temperature = 2  # without it, all confident predictions would have the same probability
    probabilities = (inputs.shadow_signals[..., 0] / temperature).sigmoid()
    masks = inputs.is_shadow_member, ~inputs.is_shadow_member
    marginal_probability = sum((probabilities * mask).sum(0) / mask.sum(0) for mask in masks) / 2
    return (inputs.target_signals[:, 0] / temperature).sigmoid() / marginal_probability


ATTACKS: dict[str, Callable[[AttackInputs], Tensor]] = {
    "LiRA": score_by_lira,
    "RMIA": score_by_rmia,
    "shadow classifier": score_by_shadow_classifier,
    "loss threshold": score_by_loss,
}
