"""What wrapping costs and what it gains, and which defense suits a threat."""

from dataclasses import asdict, dataclass
from typing import Any

from athena.core.intervals import ProportionEstimate
from athena.core.threat import Threat
from athena.evaluation import EvaluationResult

_TRANSFORMS_LIMIT = "Transformations only stop an attacker who doesn't know them: rely on the white-box accuracy."
_HARDENING_ADVICE = "Against a white-box attacker, fine-tune with `athena harden` (harden_model), at no added latency."
_ADVICE_BY_NORM = {
    "l2": f"{_HARDENING_ADVICE} For a certificate, use smoothing (athena.Smoothed, `athena certify --sigma`).",
    "l0": "For a certificate against changed pixels, train a zoo of pixel subsets, like the recipe mnist-pixels.",
    "patch": "Patch masks give a certificate against this threat: wrap without transforms=.",
}
_PATCH_MASKS_ADVICE = (
    "Patch masks suit this threat: certified accuracy holds against every attacker with one such patch. "
    "They give no protection against perturbations of the whole image, for which `athena harden` suits."
)


@dataclass(frozen=True)
class Summary:
    """Measurements of a wrapped model, on images that were not used to select its members.

    Attributes:
        members: The member names.
        undefended: The evaluation of the undefended model.
        defended: The evaluation of the wrapped model, or None for patch masks, which have `certified` instead.
        clean: The wrapped model's clean accuracy.
        certified: Its certified accuracy, a lower bound against every attack, or None if it has no certificate.
        undefended_latency: The undefended model's served seconds for one image.
        latency: The wrapped model's served seconds for one image.
        max_accuracy_loss: The limit on the loss of clean accuracy.
        labels_are_predictions: Whether the images were unlabeled, so that accuracy means agreement with the undefended
            model's predictions on the clean images.
    """

    members: list[str]
    undefended: EvaluationResult
    defended: EvaluationResult | None
    clean: ProportionEstimate
    certified: ProportionEstimate | None
    undefended_latency: float
    latency: float
    max_accuracy_loss: float
    labels_are_predictions: bool

    @property
    def advice(self) -> str:
        """Which defense suits the threat."""
        return get_advice(self.undefended.threat, has_patch_masks=self.certified is not None)

    def __str__(self) -> str:
        undefended_accuracy = _format_robust_accuracy(self.undefended)
        rows: list[tuple[str, object, object]] = [
            ("accuracy (95% interval)", "undefended", "wrapped"),
            ("clean", self.undefended.clean, self.clean),
        ]
        if self.defended:
            rows.append(
                ("zero-knowledge attacker", undefended_accuracy, self.defended.by_threat_model["zero-knowledge"])
            )
            rows.append(("white-box attacker", undefended_accuracy, _format_robust_accuracy(self.defended)))
        else:
            rows.append(("white-box attacker", undefended_accuracy, f"at least {self.certified}, certified"))
        rows.append(("served latency", f"{1000 * self.undefended_latency:.1f} ms", f"{1000 * self.latency:.1f} ms"))
        lines = [
            format_members(self.members, has_patch_masks=self.certified is not None),
            f"Measured at {self.undefended.threat} on {len(self.undefended.correct)} held-out images.",
            *(f"  {name:26}{undefended!s:30}{wrapped}" for name, undefended, wrapped in rows),
        ]
        accuracy_loss = self.undefended.clean.value - self.clean.value
        if self.labels_are_predictions:
            lines.append("The images are unlabeled: accuracy is agreement with the undefended model's predictions.")
        elif accuracy_loss > self.max_accuracy_loss:
            lines.append(f"Clean accuracy decreases by {100 * accuracy_loss:.1f} points, more than max_accuracy_loss.")
        if self.defended and self.defended.effort == "quick":
            lines.append("These are the quick attacks: `athena evaluate` runs stronger ones, which may find less.")
        if self.defended:
            lines += filter(None, [*self.defended.notes, self.defended.inconclusive])
        return "\n".join([*lines, self.advice])

    def to_json(self) -> dict[str, Any]:
        """Return the summary under the keys of the saved manifest."""
        return {
            "members": self.members,
            "bare": self.undefended.to_json(),
            "defended": self.defended and self.defended.to_json(),
            "clean": asdict(self.clean),
            "certified": self.certified and asdict(self.certified),
            "bare_seconds": self.undefended_latency,
            "seconds": self.latency,
            "allowed_loss": self.max_accuracy_loss,
            "labels_are_predictions": self.labels_are_predictions,
            "advice": self.advice,
        }


def get_advice(threat: Threat | None, *, has_patch_masks: bool) -> str:
    """Return which defense suits `threat` (None for L-inf), given whether the model was wrapped in patch masks."""
    if has_patch_masks:
        return _PATCH_MASKS_ADVICE
    return f"{_TRANSFORMS_LIMIT} {_ADVICE_BY_NORM.get(threat.norm if threat else 'linf', _HARDENING_ADVICE)}"


def format_members(names: list[str], *, has_patch_masks: bool) -> str:
    """Return one line that lists the members with these `names`, or counts them if they are patch masks."""
    return f"Members: {len(names)} patch masks" if has_patch_masks else f"Members: {', '.join(names)}"


def _format_robust_accuracy(result: EvaluationResult) -> str:
    if result.inconclusive:
        return f"inconclusive, {result.worst_case.value:.1%} at most"
    return (
        f"at most {result.worst_case}"
        if result.effort == "quick" and result.worst_case.value
        else str(result.worst_case)
    )
