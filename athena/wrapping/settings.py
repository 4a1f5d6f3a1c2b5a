"""The validated options of one `wrap` run."""

from dataclasses import dataclass

from pydantic import ValidationError

from athena.core.errors import AthenaError
from athena.core.files import format_validation_errors
from athena.core.threat import Threat
from athena.selection.candidates import require_valid_limits
from athena.strategies import Strategy
from athena.transforms import Transform
from athena.zoo.recipe import DetectionSettings


@dataclass(frozen=True)
class WrapSettings:
    """The arguments of `wrap` that determine the defense, with `detector` and `false_alarms` as `detection`.

    Raises:
        AthenaError: If a limit is invalid, or two arguments contradict each other.
    """

    transforms: list[Transform] | None
    strategy: Strategy
    threat: Threat | None
    max_accuracy_loss: float
    max_latency: float | None
    max_members: int | None
    detection: DetectionSettings | None
    seed: int

    def __post_init__(self) -> None:
        require_valid_limits(self.max_members, self.max_latency)
        if not 0 <= self.max_accuracy_loss <= 1:
            raise AthenaError(f"max_accuracy_loss must be in [0, 1], got {self.max_accuracy_loss}.")
        if self.transforms and self.max_members and len(self.transforms) > self.max_members:
            raise AthenaError(
                f"transforms has {len(self.transforms)} members, more than max_members={self.max_members}."
            )
        if self.uses_patch_masks and self.detection:
            raise AthenaError("A detector would void the certificate of the patch masks. Omit detector.")
        if self.uses_patch_masks and (self.max_members or 4) < 4:
            raise AthenaError(f"Patch masks need a grid of at least 2x2, so max_members >= 4, got {self.max_members}.")

    @property
    def uses_patch_masks(self) -> bool:
        """Whether the members are masks that decide by double masking."""
        return self.transforms is None and self.threat is not None and self.threat.norm == "patch"

    @property
    def selects_members(self) -> bool:
        """Whether calibration images, if there are any, select the members."""
        return self.transforms is None and not self.uses_patch_masks


def parse_detection_settings(detector: str | None, false_alarms: float) -> DetectionSettings | None:
    """Return the settings for the kind `detector` and the false positive rate `false_alarms`, or None for none."""
    try:
        return DetectionSettings.model_validate({"kind": detector, "false_alarms": false_alarms}) if detector else None
    except ValidationError as error:
        raise AthenaError(f"Invalid detector: {format_validation_errors(error)}.") from error
