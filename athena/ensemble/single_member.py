"""Any model viewed as an ensemble, for internal code that needs members."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from athena.classifiers import SingleModelClassifier, as_classifier
from athena.core.image_io import Shape
from athena.ensemble.ensemble import Ensemble
from athena.ensemble.member import Member


class SingleMemberEnsemble(Ensemble):
    """An ensemble whose only member is `model`, without a transformation.

    Args:
        model: A module from images to class scores.
        shape: The input's (channels, height, width), or None to accept any.
        classes: The class names.
    """

    def __init__(self, model: nn.Module, *, shape: Shape | None = None, classes: Sequence[str] | None = None) -> None:
        super().__init__([Member("clean", model)], "mean_logit", shape=shape, classes=classes)


class _DecidingSingleMemberEnsemble(SingleMemberEnsemble):
    """The view of a `Classifier` whose `predict` is not the argmax of its scores."""

    @torch.no_grad()
    def predict(self, images: object) -> Tensor:
        classifier = as_classifier(self.members[0].network)

        def predict_batch(batch: Tensor) -> Tensor:
            labels = classifier.predict(batch).to(batch.device)
            return self.apply_detectors(labels, batch, self.compute_member_logits(batch)) if self.detectors else labels

        return self._map_batches(predict_batch, images)


def as_ensemble(model: nn.Module) -> Ensemble:
    """Return an ensemble that predicts as `model` does: a plain `Ensemble` itself, or else a view with one member.

    Raises:
        AthenaError: If `model` is not an `nn.Module`.
    """
    if isinstance(model, SingleMemberEnsemble) or (isinstance(model, Ensemble) and not model.has_custom_decision):
        return model
    classifier = as_classifier(model)
    is_argmax = type(classifier) is SingleModelClassifier and classifier.reject_class is None
    view_class = SingleMemberEnsemble if is_argmax else _DecidingSingleMemberEnsemble
    return view_class(model, shape=classifier.shape, classes=classifier.classes)
