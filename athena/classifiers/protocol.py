"""What the scorer, the server and the audits need of any model."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from athena.core.image_io import Shape


@runtime_checkable
class Classifier(Protocol):
    """A model with a real decision. Every implementation is also an `nn.Module` that takes images in [0,1].

    Attackers use these members too, where a classifier has them:

    - `compute_logits(images)`: `forward` for a validated batch, in the caller's precision, with no host
      synchronization. An `Ensemble` has `compute_member_logits`, `weights` and `detectors` instead.
    - `get_surrogates()`: differentiable modules by name that approximate the classifier, such as a converted ONNX
      graph. They give logits with the same columns as `forward`, and are never scored.
    - `reject_class`: the column of `forward` that means "rejected", for which `predict` returns -1.

    Attributes:
        shape: The input's (channels, height, width), or None if any is accepted.
        classes: The class names by label, or None if they are unknown.
    """

    shape: Shape | None
    classes: list[str] | None

    @property
    def is_randomized(self) -> bool:
        """Whether two calls are known to give different results for one image. Evaluations also test this."""

    def predict(self, images: object) -> Tensor:
        """Return the real labels [N] of `images`, with -1 for a rejection or an abstention. Only these are scored."""

    def __call__(self, images: object) -> Tensor:
        """Return float32 scores [N,K], differentiable where the model is."""
