"""A hardened model, its measurements, and its saved form."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from athena.classifiers.adapters import ModelSource
from athena.classifiers.huggingface import HuggingFaceModel
from athena.classifiers.matching import get_class_names
from athena.classifiers.single_model import SingleModelClassifier
from athena.core.image_io import Shape
from athena.data.provenance import DataProvenance
from athena.evaluation import EvaluationResult
from athena.hardening.fine_tuning import TRADE_OFFS, TradeOff
from athena.transforms import get
from athena.zoo import storage
from athena.zoo.manifest import UNDEFENDED, Manifest, NetworkRecord, build_member_record
from athena.zoo.wrapped import build_wrap_record

SUMMARY_KEY = "hardening"
_MEMBER_NAME = "hardened"


@dataclass(frozen=True)
class HardeningSummary:
    """The original and the hardened model on the same held-out images, which no fit or selection has used.

    Attributes:
        before: The evaluation of the original.
        after: The evaluation of the hardened model, including the adversarial examples made for the original.
        validation_accuracy_loss: The clean accuracy lost on the validation images, as a fraction.
        trade_off: The first fine-tuning run that stayed within `max_accuracy_loss`.
        has_labels: If false, accuracy means agreement with the original's predictions on clean images.
    """

    before: EvaluationResult
    after: EvaluationResult
    validation_accuracy_loss: float
    trade_off: TradeOff
    has_labels: bool

    def __str__(self) -> str:
        lines = [f"Before: {self.before}", f"After: {self.after}"]
        if not self.has_labels:
            lines.append("The held-out images have no labels, so accuracy means agreement with the original model.")
        if self.trade_off != TRADE_OFFS[0]:
            lines.append(
                "Training was weakened to stay within max_accuracy_loss. A larger limit gives more robustness."
            )
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Return the attributes by name, with each evaluation in the format of `EvaluationResult.to_json`."""
        evaluations = {"before": self.before.to_json(), "after": self.after.to_json()}
        return vars(self) | evaluations | {"trade_off": asdict(self.trade_off)}


class HardenedModel(SingleModelClassifier):
    """The result of `harden_model`: a classifier of images in [0,1], with the original's latency.

    Attributes:
        summary: The measurements before and after.
        provenance: The record of the images that it was fitted on, which evaluations leave out.
    """

    summary: HardeningSummary
    provenance: DataProvenance

    @property
    def network(self) -> nn.Module:
        """The fine-tuned module. It has the original's class, and takes the same normalized input."""
        module = self.get_submodule("model.model")
        return module.network if isinstance(module, HuggingFaceModel) else module


def write_hardened_model(directory: Path, hardened: HardenedModel, source: ModelSource, shape: Shape) -> None:
    """Write a zoo whose one member is `hardened`, and whose undefended network is the original `source`.

    Args:
        directory: An empty directory.
        hardened: The hardened model.
        source: The original model.
        shape: The (channels, height, width) of the images.
    """
    original_record = build_member_record(get("clean", label=UNDEFENDED))
    original_record.sha256 = storage.write_weights(directory, original_record, source.model)
    member_record = build_member_record(get("clean", label=_MEMBER_NAME))
    member_record.sha256 = storage.write_weights(directory, member_record, hardened.get_submodule("model.model"))
    manifest = Manifest(
        shape=(shape[0], shape[1], shape[2]),
        classes=get_class_names(hardened, shape),
        strategy="mean_logit",
        network=NetworkRecord(name=source.name),
        wrapped=build_wrap_record(source, source.build_network(), shape).model_copy(update={"fine_tuned": True}),
        undefended=original_record,
        members=[member_record],
        data=hardened.provenance,
        measurements={SUMMARY_KEY: hardened.summary.to_json()},
    )
    storage.write_manifest(directory, manifest)
