"""scikit-learn classifiers as the networks of members."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from athena.core import seeds
from athena.core.checkpoints import convert_bytes_to_tensor
from athena.core.errors import AthenaError
from athena.core.models import promote_predicted_classes
from athena.networks.estimator_files import dump_estimator, load_estimator
from athena.networks.formulas import build_score_function

PREFIX = "scikit-learn "
KINDS = ("svm", "random-forest", "logistic")
_MAX_SVM_IMAGE_COUNT = 10_000
_MEMBER_PROBABILITY_OFFSET = 1e-4
_MISSING_CLASS_MARGIN = 20


def is_estimator(network: object) -> bool:
    """Whether `network` is a scikit-learn estimator, one of `KINDS`, or the result of `describe_estimator`."""
    if isinstance(network, str):
        return network in KINDS or network.startswith(PREFIX)
    return hasattr(network, "fit") and hasattr(network, "get_params") and not isinstance(network, type)


def describe_estimator(network: Any) -> str:
    """Return the name under which a manifest records the estimator `network`, with its parameters."""
    return network if isinstance(network, str) else PREFIX + " ".join(network.__repr__(N_CHAR_MAX=10**6).split())


def compute_estimator_logits(estimator: Any, images: Tensor, *, probability_offset: float, use_predict: bool) -> Tensor:
    """Return the most detailed scores that a fitted `estimator` has, as logits [N,K] in the order of its `classes_`.

    Args:
        estimator: A classifier of flattened images.
        images: [N,C,H,W].
        probability_offset: What is added to probabilities before their logarithm is taken.
        use_predict: Whether to make the argmax agree with `estimator.predict`, which scores need not do.

    Raises:
        AthenaError: If the estimator takes another number of features.
    """
    features = images.detach().flatten(1).cpu().numpy()
    feature_count = getattr(estimator, "n_features_in_", features.shape[1])
    if feature_count != features.shape[1]:
        raise AthenaError(f"The estimator takes {feature_count} values, but an image has {features.shape[1]}.")
    is_pairwise = getattr(estimator, "decision_function_shape", None) == "ovo" and len(estimator.classes_) > 2
    if hasattr(estimator, "predict_proba"):
        scores = np.log(np.maximum(estimator.predict_proba(features), 0) + probability_offset)
    elif hasattr(estimator, "decision_function") and not is_pairwise:
        scores = estimator.decision_function(features)
        scores = scores if scores.ndim == 2 else np.stack([-scores, scores], 1) / 2
    else:
        return torch.as_tensor(np.log(_predict_one_hot(estimator, features) + probability_offset)).to(images)
    logits = torch.as_tensor(scores).to(images)
    if not use_predict:
        return logits
    predictions = torch.from_numpy(_predict_one_hot(estimator, features).argmax(1))
    return promote_predicted_classes(logits, predictions.to(images.device))


def _predict_one_hot(estimator: Any, features: Any) -> Any:
    return np.reshape(estimator.predict(features), (-1, 1)) == np.asarray(estimator.classes_)


def scatter_class_scores(scores: Tensor, class_indices: Sequence[int], class_count: int) -> Tensor:
    """Return [N,`class_count`] with the columns of `scores` at `class_indices`, and every other class far behind."""
    missing_scores = (scores.detach().amin(1, keepdim=True) - _MISSING_CLASS_MARGIN).repeat(1, class_count)
    return missing_scores.index_copy(1, torch.as_tensor(class_indices, device=scores.device).long(), scores)


class EstimatorNetwork(nn.Module):
    """A scikit-learn classifier of flattened images that gives its own predictions, with a gradient.

    For linear models and kernel SVMs the gradient is exact. Others take it from a surrogate network, which is trained
    to imitate them.

    Args:
        surrogate: An untrained network for the same images and classes.
        class_count: The number of classes K.
    """

    # These two names are keys of saved weights.
    stored: Tensor
    stand_in: nn.Module

    def __init__(self, surrogate: nn.Module, class_count: int) -> None:
        super().__init__()
        self.stand_in = surrogate
        self.class_count = class_count
        self.name = "A scikit-learn classifier"
        self.estimator: Any = None
        self._score_function: Callable[[Tensor], Tensor] | None = None
        self.register_buffer("stored", torch.zeros(0, dtype=torch.uint8))

    @property
    def uses_surrogate_gradient(self) -> bool:
        """Whether the gradient is that of the surrogate network."""
        return self._score_function is None

    def fit(self, kind: Any, images: Tensor, labels: Tensor) -> None:
        """Fit a copy of the estimator `kind`, or one of `KINDS`, to `images` [N,C,H,W] and `labels` [N].

        Raises:
            AthenaError: If scikit-learn refuses the data, or the result can't be stored safely.
        """
        estimator = _create_estimator(kind)
        indices = torch.randperm(len(images))[: _MAX_SVM_IMAGE_COUNT if kind == "svm" else None].sort().values
        try:
            estimator.fit(images[indices].flatten(1).float().cpu().numpy(), labels[indices].cpu().numpy())
        except ValueError as error:
            raise AthenaError(f"{type(estimator).__name__} can't be fitted to these images: {error}") from error
        self.stored = convert_bytes_to_tensor(dump_estimator(estimator)).to(self.stored.device)
        self._restore_estimator()

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [N,K] of `images` [N,C,H,W]."""
        if self.estimator is None:
            return self.stand_in(images)
        with torch.autocast(images.device.type, enabled=False):
            if self._score_function:
                scores = self._score_function(images.flatten(1))
            else:
                is_svm = hasattr(self.estimator, "support_")  # its scores can disagree with its vote
                scores = compute_estimator_logits(
                    self.estimator, images, probability_offset=_MEMBER_PROBABILITY_OFFSET, use_predict=is_svm
                )
        scores = scatter_class_scores(scores, self.estimator.classes_, self.class_count)
        if self._score_function or not images.requires_grad:
            return scores
        surrogate_scores = self.stand_in(images).float().log_softmax(1)
        return scores + (surrogate_scores - surrogate_scores.detach())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        self.stored = state.get(f"{prefix}stored", self.stored).to(self.stored.device, copy=True)
        super()._load_from_state_dict(*args, **kwargs)
        self._restore_estimator()

    def _restore_estimator(self) -> None:
        self.estimator = load_estimator(self.stored.cpu().numpy().tobytes())
        self.name = type(self.estimator).__name__
        self._score_function = build_score_function(self.estimator)


def _create_estimator(kind: Any) -> Any:
    from sklearn import base, ensemble, linear_model, svm

    presets: dict[str, Callable[[], Any]] = {
        "svm": lambda: svm.SVC(C=10),
        "random-forest": lambda: ensemble.RandomForestClassifier(50, min_samples_leaf=3),
        "logistic": lambda: linear_model.LogisticRegression(alpha=10, max_iter=500),
    }
    estimator = presets[kind]() if isinstance(kind, str) else base.clone(kind)
    parameters = estimator.get_params()
    seed_names = [name for name, value in parameters.items() if name.endswith("random_state") and value is None]
    return estimator.set_params(**dict.fromkeys(seed_names, seeds.draw_seed() % 2**31))
