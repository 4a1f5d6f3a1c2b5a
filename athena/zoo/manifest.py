"""The schema of manifest.json, which docs/format.md describes."""

import hashlib
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from athena.data.provenance import DataProvenance
from athena.transforms import Transform, needs_fitting
from athena.zoo.recipe import BaselineSettings, DetectionSettings, TrainingSettings
from athena.zoo.wrap_record import WrapRecord

FORMAT = 3
UNDEFENDED = "undefended"
HARDENED = "adversarially trained"
SMOOTHED = "smoothed"
DETECTOR = "detector"
RESERVED_NAMES = (UNDEFENDED, HARDENED, SMOOTHED, DETECTOR)


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NetworkRecord(_Record):
    """The architecture of a zoo's networks.

    Attributes:
        name: The name of a built-in or pretrained network, of an estimator, or of the user's factory.
        layout: A hash of the layer types and tensor shapes that the user's factory builds. Otherwise None.
    """

    name: str
    layout: str | None = None


class MemberRecord(_Record):
    """One network and the transformation in front of it.

    Attributes:
        name: The member's name, unique in the zoo.
        transform: The transformation's spec.
        file: The name of the weights file.
        sha256: The hash of that file, or None until the member is trained.
        validation_accuracy: The accuracy in [0,1] on the validation split, if there is one.
        weight: The member's weight in the ensemble, before normalization.
        part: The index of the only partition that the network was trained on, in a partitioned zoo.
        fitted: Whether the transformation was fitted on the whole training split.
        signature: Outputs of the trained network on fixed images, if it comes from the user's factory.
    """

    name: str
    transform: dict[str, Any]
    file: str = Field(pattern=r"^[\w-]+\.safetensors$")
    sha256: str | None = None
    validation_accuracy: float | None = None
    weight: float = Field(default=1.0, ge=0)
    part: int | None = None
    fitted: bool = False
    signature: list[float] | None = None


class DetectorRecord(_Record):
    """A detector's `threshold`, and its `network`, which is None for a disagreement detector."""

    threshold: float
    network: MemberRecord | None = None


class PrivacyRecord(_Record):
    """The (`epsilon`, `delta`) differential privacy guarantee of a finished zoo, and the `method` that gives it."""

    method: Literal["dp-sgd", "pate"]
    epsilon: float
    delta: float


class Manifest(_Record):
    """Everything about a saved zoo except its weights.

    A trained zoo has `training`. A wrapped model has `wrapped`: its weights are those of `undefended`, and a member's
    file holds only its head, if it has one.

    Attributes:
        double_masking: Whether the members are the masks of a patch defense, which decides in two rounds.
        removed_options: The training options of an earlier release that the members were trained with, and that this
            release does not have. Such a zoo can't be trained further.
        pending_fingerprint: The fingerprint of the data of an unfinished private run. The write that completes the
            zoo removes it.
        measurements: JSON results by name, such as a latency frontier. They hold for exactly these members.
    """

    format: int = FORMAT
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    classes: list[str] = Field(min_length=2)
    strategy: str
    network: NetworkRecord
    training: TrainingSettings | None = None
    wrapped: WrapRecord | None = None
    undefended: MemberRecord | None = None
    members: list[MemberRecord] = Field(min_length=1)
    data: DataProvenance | None = None
    baseline_settings: BaselineSettings | None = None
    baselines: list[MemberRecord] = []
    detection: DetectionSettings | None = None
    detectors: list[DetectorRecord] = []
    privacy: PrivacyRecord | None = None
    double_masking: bool = False
    removed_options: list[str] = []
    pending_fingerprint: str | None = None
    measurements: dict[str, Any] = {}

    @property
    def networks(self) -> list[MemberRecord]:
        """The records of the undefended network, the members and the baselines."""
        return [*filter(None, [self.undefended]), *self.members, *self.baselines]

    @property
    def untrained_names(self) -> list[str]:
        """The names of the networks and the detector that a trained zoo still lacks."""
        names = [record.name for record in self.networks if record.sha256 is None]
        return [*names, DETECTOR] if self.detection and not self.detectors else names


def build_member_record(transform: Transform, partition_index: int | None = None) -> MemberRecord:
    """Return the record of an untrained member behind `transform`, in the partition `partition_index` if given."""
    name = transform.name if partition_index is None else f"{transform.name}-part-{partition_index}"
    return MemberRecord(
        name=name,
        transform=transform.spec,
        file=_build_file_name(name),
        part=partition_index,
        fitted=needs_fitting(transform),
    )


def _build_file_name(member_name: str) -> str:
    """Return a file name that is unique to `member_name`, even on a case-insensitive file system."""
    stem = re.sub(r"[^a-z0-9_]+", "-", member_name.lower())[:60]
    suffix = "" if stem == member_name else hashlib.sha256(member_name.encode()).hexdigest()[:10]
    return f"{stem}{suffix}.safetensors"
