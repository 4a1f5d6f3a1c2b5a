"""The exchange of adversarial images between the models of a comparison."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from athena.core.inputs import to_float
from athena.data import Data
from athena.evaluation.context import EvaluationContext
from athena.evaluation.worst_case import WorstCase


class SparseImages(NamedTuple):
    """Adversarial `images` [n,C,H,W] for the clean images at the ascending `indices` [n]."""

    indices: Tensor
    images: Tensor

    def to_dense(self, data: Data) -> Tensor:
        """Return one image [N,C,H,W] for each of `data`: the adversarial one if there is one, or else the clean one."""
        if len(self.indices) == len(data):
            return self.images
        return to_float(data.pixels).index_copy(0, self.indices, self.images)


@dataclass
class TransferPool:
    """The images that were found for each model, under one threat.

    Attributes:
        get_context: Returns the evaluation of the model with a given name.
        images: The images by the name of the model that they were found for, in order.
        lowest_correct: For each model that has been scored, its lowest accuracy [N] on any selected image.
    """

    get_context: Callable[[str], EvaluationContext]
    images: dict[str, SparseImages] = field(default_factory=dict)
    lowest_correct: dict[str, Tensor] = field(default_factory=dict)

    def merge_for(self, name: str) -> Tensor:
        """Return the image [N,C,H,W] that is best against the model `name`, among those found for the others."""
        context = self.get_context(name)
        worst_case = WorstCase.start(context, "transfer")
        for source_name, found in self.images.items():
            if source_name != name:
                worst_case.add_images(context, source_name, found.to_dense(context.data))
        return worst_case.images

    def select_useful(self, candidates: Tensor, recipient_names: Iterable[str]) -> SparseImages:
        """Return those `candidates` [N,C,H,W] that succeed more often on some recipient than all earlier images.

        The first model's images, which must be complete, count as earlier ones.
        """
        is_useful = torch.zeros(len(candidates), dtype=torch.bool)
        for name in recipient_names:
            if name not in self.lowest_correct:
                self.lowest_correct[name] = self._score(name, next(iter(self.images.values())).images)
            correct = self._score(name, candidates)
            is_useful |= correct < self.lowest_correct[name]
            self.lowest_correct[name] = correct.minimum(self.lowest_correct[name])
        return SparseImages(is_useful.nonzero().flatten(), candidates[is_useful])

    def _score(self, name: str, images: Tensor) -> Tensor:
        return self.get_context(name).score(images, "transfer").float().mean(0)
