"""Transformations that are composed of other transformations."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from athena.transforms.base import BatchSource, GradientKind, Transform
from athena.transforms.builtin import BuiltinTransform
from athena.transforms.ops.execution import draw_samples, is_eager_cpu

COMPOSITION_KINDS = ("chain", "random_choice", "random_order")


class Composition(Transform):
    """Several transformations applied as one.

    Args:
        kind: "chain" applies the steps in order, "random_choice" applies one of them, and "random_order" applies all
            of them in a random order. The choice or the order is drawn for each image.
        steps: One or more transformations.
        label: The name of the composition. The default lists `kind` and the names of the steps.
    """

    def __init__(self, kind: str, steps: Sequence[Transform], label: str | None = None) -> None:
        super().__init__(label or f"{kind}({','.join(step.name for step in steps)})")
        self.kind = kind
        self.steps = cast(Sequence[Transform], nn.ModuleList(steps))

    @property
    def spec(self) -> dict[str, Any]:
        return {"name": self.kind, "label": self.name, "revision": 1, "steps": [step.spec for step in self.steps]}

    @property
    def is_randomized(self) -> bool:
        return self.kind != "chain" or any(step.is_randomized for step in self.steps)

    @property
    def is_capturable(self) -> bool:
        return all(step.is_capturable for step in self.steps)

    @property
    def gradient(self) -> GradientKind:
        gradient_kinds = {step.gradient for step in self.steps}
        return gradient_kinds.pop() if len(gradient_kinds) == 1 else "smooth"

    def compute_dependency_mask(self, height: int, width: int) -> Tensor:
        dependency_mask = super().compute_dependency_mask(height, width)
        for step in self.steps if self.kind == "chain" else ():
            dependency_mask &= step.compute_dependency_mask(height, width)
            if not (isinstance(step, BuiltinTransform) and step.entry.is_mask):
                break  # this step may move pixels, so the masks after it are not in the input's coordinates
        return dependency_mask

    def fit_batches(self, batches: BatchSource) -> None:
        for step in self.steps:
            step.fit_batches(batches)
            if self.kind == "chain":  # each step is fitted on the output of the steps before it
                batches = partial(_transform_batches, step, batches)

    def _transform_batch(self, images: Tensor) -> Tensor:
        if self.kind == "chain":
            for step in self.steps:
                images = step.run(images)
            return images
        step_orders = draw_samples(torch.rand, images, images.shape[0], len(self.steps)).argsort(1)
        for position in range(1 if self.kind == "random_choice" else len(self.steps)):
            images = self._apply_selected_steps(images, step_orders[:, position])
        return images

    def _apply_selected_steps(self, images: Tensor, step_indices: Tensor) -> Tensor:
        """Apply step `step_indices[i]` to image i of `images`."""
        if is_eager_cpu(images) or not self.is_capturable:
            groups = [step.run(images[step_indices == index]) for index, step in enumerate(self.steps)]
            return torch.cat(groups)[step_indices.argsort(stable=True).argsort()]
        # Running every step on every image keeps all shapes static.
        outputs = images
        for index, step in enumerate(self.steps):
            outputs = torch.where(step_indices[:, None, None, None] == index, step.run(images), outputs)
        return outputs


def _transform_batches(transform: Transform, batches: BatchSource) -> Iterator[Tensor]:
    """Iterate over `batches` with `transform` applied to each."""
    return map(transform.run, batches())
