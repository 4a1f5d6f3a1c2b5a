"""The result of an evaluation, and its JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from torch import Tensor

from athena.core.intervals import ProportionEstimate
from athena.core.threat import Threat

FORMAT = 1


@dataclass(frozen=True)
class AttackRecord:
    """One attack of an evaluation. The field names are keys of the JSON.

    Attributes:
        name: The attack or stage.
        threat_model: What the attacker knew.
        images: The number of images that it attacked.
        accuracy: The accuracy under this threat model after it. For a randomized model that is the attacker's own
            estimate, on the draws that it chose its images by.
        gradients: The number of single images that it differentiated.
        queries: The number of single images that it sent to the model.
        seconds: Its duration.
        over_budget: The number of its images that had to be projected into the budget.
    """

    name: str
    threat_model: str
    images: int
    accuracy: float
    gradients: int
    queries: int
    seconds: float
    over_budget: int


@dataclass(frozen=True)
class FailureIndicator:
    """One check of whether the attacks worked.

    Attributes:
        sign: The indicator's name.
        outcome: "passed" if it did not fire, "escalated" if stronger attacks resolved it, and otherwise "failed".
        detail: The evidence.
    """

    sign: str
    outcome: Literal["passed", "escalated", "failed"]
    detail: str


@dataclass(frozen=True)
class MemberResult:
    """The accuracy of the member `name` on the `clean` images, and on the `adversarial` ones of the whole defense."""

    name: str
    clean: float
    adversarial: float


@dataclass(frozen=True)
class EvaluationResult:
    """The worst case of all attacks on each of N images, scored on the real model.

    For a randomized model every accuracy is an expectation over independent draws.

    Attributes:
        threat: The budget.
        effort: The name of the plan.
        clean: The accuracy without an attack.
        worst_case: The accuracy under the best attack on each image: always an upper bound on robust accuracy.
        by_threat_model: The accuracy under each attacker that was run, the white-box one last.
        retry: For a randomized model, the fraction of images that are correct on every draw. Otherwise None.
        inconclusive: Why the attacks can't be trusted, or None if they can.
        seconds: The duration.
        notes: What a reader needs to know about the model, the data and the attacks.
        checks: The failure indicators.
        attempts: The attacks in the order in which they ran.
        members: Each member's accuracy, for an ensemble.
        adversarial: The best attack on each image [N,C,H,W].
        correct: The fraction [N] of draws on which each of those counts as correct.
        certified: The certified accuracy, a lower bound on robust accuracy, or None if nothing can be certified.
        external: The accuracy under each supplied attack alone, by name.
        is_targeted: Whether a success had to reach a given class.
        is_masked: Whether perturbations were confined to a region.
        record: The versions, seed, device, model, data, sampled indices and plan, as JSON.
    """

    threat: Threat
    effort: str
    clean: ProportionEstimate
    worst_case: ProportionEstimate
    by_threat_model: dict[str, ProportionEstimate]
    retry: ProportionEstimate | None
    inconclusive: str | None
    seconds: float
    notes: list[str]
    checks: list[FailureIndicator] = field(repr=False)
    attempts: list[AttackRecord] = field(repr=False)
    members: list[MemberResult] = field(repr=False)
    adversarial: Tensor = field(repr=False)
    correct: Tensor = field(repr=False)
    certified: ProportionEstimate | None = None
    external: dict[str, ProportionEstimate] = field(default_factory=dict)
    is_targeted: bool = False
    is_masked: bool = False
    record: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def clean_accuracy(self) -> float:
        """The accuracy without an attack."""
        return self.clean.value

    @property
    def robust_accuracy(self) -> float | None:
        """The accuracy under the best attack on each image, or None if the evaluation is inconclusive."""
        return None if self.inconclusive else self.worst_case.value

    @property
    def certified_accuracy(self) -> float | None:
        """The accuracy that no attack within the threat can lower, or None if nothing can be certified."""
        return None if self.certified is None else self.certified.value

    def __str__(self) -> str:
        outcome = f"inconclusive. {self.inconclusive}" if self.inconclusive else f"robust accuracy {self.worst_case}."
        lines = [f"{self.threat}, {len(self.correct)} images, clean accuracy {self.clean}: {outcome}"]
        if self.certified:
            lines.append(f"Certified accuracy, the lower bound: {self.certified}.")
        if self.retry and not self.inconclusive:
            lines.append(f"Against an attacker who retries: {self.retry}.")
        return "\n".join([*lines, *self.notes])

    def to_json(self) -> dict[str, Any]:
        """Return everything but the tensors, in the format of docs/comparing.md."""
        return {
            "format": FORMAT,
            "threat": self.threat.to_json(),
            "eps_text": self.threat.eps_text,
            "effort": self.effort,
            "images": len(self.correct),
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "certified_accuracy": self.certified_accuracy,
            "inconclusive": self.inconclusive,
            "targeted": self.is_targeted,
            "masked": self.is_masked,
            "clean": asdict(self.clean),
            "worst_case": asdict(self.worst_case),
            "by_threat_model": {name: asdict(estimate) for name, estimate in self.by_threat_model.items()},
            "external": {name: asdict(estimate) for name, estimate in self.external.items()},
            "retry": self.retry and asdict(self.retry),
            "certified": self.certified and asdict(self.certified),
            "seconds": self.seconds,
            "notes": self.notes,
            **{name: list(map(asdict, getattr(self, name))) for name in ("checks", "attempts", "members")},
            "record": self.record,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any], adversarial: Tensor, correct: Tensor) -> Self:
        """Return the result for the JSON `content` of any release, with its tensors `adversarial` and `correct`."""
        return cls(
            threat=read_threat(content["threat"]["norm"], content["threat"] | content),
            effort=content["effort"],
            clean=ProportionEstimate(**content["clean"]),
            worst_case=ProportionEstimate(**content["worst_case"]),
            by_threat_model={name: ProportionEstimate(**fields) for name, fields in content["by_threat_model"].items()},
            retry=content["retry"] and ProportionEstimate(**content["retry"]),
            inconclusive=content["inconclusive"],
            seconds=content["seconds"],
            notes=content["notes"],
            checks=[FailureIndicator(**fields) for fields in content["checks"]],
            attempts=[AttackRecord(**fields) for fields in content["attempts"]],
            members=[MemberResult(**fields) for fields in content["members"]],
            adversarial=adversarial,
            correct=correct,
            certified=ProportionEstimate(**content["certified"]) if content.get("certified") else None,
            external={name: ProportionEstimate(**fields) for name, fields in content.get("external", {}).items()},
            is_targeted=content.get("targeted", False),
            is_masked=content.get("masked", False),
            record=content.get("record"),
        )


def read_threat(norm: str, content: Mapping[str, Any]) -> Threat:
    """Return the threat in `norm` for the `eps` of the JSON `content`, written as its `eps_text` if it has one."""
    eps_text = content.get("eps_text", "")
    is_exact_fraction = "/" in eps_text and Threat(norm, eps_text).eps == content["eps"]
    return Threat(norm, eps_text if is_exact_fraction else content["eps"])
