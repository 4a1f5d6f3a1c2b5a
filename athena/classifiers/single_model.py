"""One external model as a `Classifier`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from athena.classifiers.adapters import ModelSource, NormalizedModel
from athena.classifiers.huggingface import is_huggingface_model
from athena.classifiers.protocol import Classifier
from athena.classifiers.sources import open_model_source
from athena.classifiers.surrogates import SurrogateCache
from athena.core.errors import AthenaError
from athena.core.hardware import compute_batch_size, get_model_device, use_precision
from athena.core.image_io import Shape
from athena.core.inputs import as_pixels, to_float
from athena.core.models import LogitReader, ensure_finite_logits, use_eval_mode


class SingleModelClassifier(nn.Module):
    """A model with no defense added, as a `Classifier`. The model is neither copied nor changed.

    Args:
        model: A module from images [N,C,H,W] in [0,1] to class scores, in any form that `LogitReader` reads.
        shape: The input's (channels, height, width), or None to accept any.
        classes: The names of the outputs.
        reject_class: The index of the output that means "rejected", if there is one.
    """

    class_aliases: Mapping[str, int] | None = None

    def __init__(
        self,
        model: nn.Module,
        *,
        shape: Shape | None = None,
        classes: Sequence[str] | None = None,
        reject_class: int | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.shape = shape
        self.classes = None if classes is None else [str(name) for name in classes]
        self.reject_class = reject_class
        self.training = False
        self._read_logits = LogitReader()
        self._read_logits.image_shape = shape
        self._surrogates = SurrogateCache()

    @classmethod
    def from_source(cls, source: ModelSource) -> "SingleModelClassifier":
        """Return the classifier of `source`, whose `model` includes the normalization. The model is not called."""
        network = source.build_network()
        classifier = cls(network, shape=source.shape, classes=source.classes, reject_class=source.reject_class)
        classifier.class_aliases = source.class_aliases
        return classifier

    @property
    def is_randomized(self) -> bool:
        """Whether the model drew random numbers in its first call. Before that call, this is False."""
        return self._read_logits.is_randomized

    def forward(self, images: object) -> Tensor:
        """Return finite float32 logits [N,K] for one image or a batch, on the device of `images`.

        Raises:
            AthenaError: If `images` are invalid, or the model fails on them or returns NaN.
        """
        pixels = as_pixels(images, shape=self.shape)
        device = get_model_device(self, pixels.device)
        batch_size = compute_batch_size("network", pixels[:1].to(device))
        is_grad_enabled = torch.is_grad_enabled()
        # A model may compute gradients of its own, which `inference_mode` would forbid.
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            with use_precision(device, use_bfloat16=False), use_eval_mode(self.model):
                batches = pixels.split(batch_size)
                logits = torch.cat([self.compute_logits(to_float(batch.to(device))) for batch in batches])
            if self.reject_class is not None and self.reject_class >= logits.shape[1]:
                raise AthenaError(f"reject_class must be below the {logits.shape[1]} outputs, got {self.reject_class}.")
            return ensure_finite_logits(logits).to(pixels.device)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return logits [N,K] for validated `images` [N,C,H,W] on the model's device, in the caller's precision."""
        model = self.model
        with use_eval_mode(model):
            return self._read_logits(model, images)

    def predict(self, images: object) -> Tensor:
        """Return the labels [N] of `images`, with -1 where the output `reject_class` is the largest."""
        return self.predict_with_scores(images)[0]

    @torch.no_grad()
    def predict_with_scores(self, images: object) -> tuple[Tensor, Tensor]:
        """Return the labels [N] of `predict` and log-probabilities [N,K], from one forward pass over `images`."""
        logits = self(images)
        return self.compute_labels(logits), logits.log_softmax(1)

    def compute_labels(self, logits: Tensor) -> Tensor:
        """Return the labels [N] of `predict` for `logits` [N,K], without host synchronization."""
        labels = logits.argmax(1)
        return labels if self.reject_class is None else labels.masked_fill(labels == self.reject_class, -1)

    def get_surrogates(self) -> dict[str, nn.Module]:
        """Return, by name, differentiable modules that approximate a model which has no gradient of its own.

        They are checked against the model, so the image shape must be known: from `shape`, or from an earlier call.
        """
        return self._surrogates.get_surrogates(self, self.model, self._read_logits, self._replace_model)

    def _replace_model(self, model: nn.Module) -> nn.Module:
        return NormalizedModel(model, reader=self._read_logits.copy_output_format())


def as_classifier(model: object) -> Classifier:
    """Return `model` if it is a `Classifier`, or else the `SingleModelClassifier` of a module.

    A module takes images in [0,1], except a pretrained Hugging Face model, which gets its own preprocessing.

    Raises:
        AthenaError: If `model` is not an `nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise AthenaError(
            f"model must be an nn.Module, such as zoo.ensemble(), got {type(model).__name__}. "
            "athena.load_model makes one from a name, a file, a function or an estimator."
        )
    if isinstance(model, Classifier):
        return model
    if is_huggingface_model(model) and model.name_or_path:
        return SingleModelClassifier.from_source(open_model_source(model))
    return SingleModelClassifier(model)
