"""What is run for each dataset and scale, and what the authors published.

The published values are error rates that were read off the authors' plots, to about 0.02.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from athena.core.threat import Threat
from athena.zoo.manifest import HARDENED, SMOOTHED, UNDEFENDED


class AttackSetting(NamedTuple):
    """The `attack` "FGSM", "BIM" or "PGD" under `threat`."""

    attack: str
    threat: Threat

    def __str__(self) -> str:
        return f"{self.attack}, {self.threat}"


@dataclass(frozen=True)
class Protocol:
    """The experiments on one dataset.

    Attributes:
        class_count: The number of classes that a local copy must have.
        threat: The paper's PGD budget, at which the baseline is trained and the threat models are compared.
        attack_settings: The zero-knowledge attacks, each at several strengths.
        published_errors: The paper's zero-knowledge error by setting, and by strategy or baseline.
        published_source: The dataset and models of `published_errors`.
        full_training: The arguments of `train_zoo` at the full scale.
    """

    class_count: int
    threat: Threat
    attack_settings: Sequence[AttackSetting]
    published_errors: Mapping[AttackSetting, Mapping[str, float]]
    published_source: str
    full_training: Mapping[str, Any]


@dataclass(frozen=True)
class Scale:
    """The size of a run.

    Attributes:
        training_image_count: The size of the training sample, or None for all images.
        member_count: How many members of the default set are trained, or None for the paper's 72.
        training: The arguments of `train_zoo`, or None for the protocol's `full_training`.
        test_image_count: The images of the zero-knowledge attacks.
        step_count: The steps of BIM and PGD in those attacks.
        attacked_image_count: The images of the attacks on the defense itself, which cost far more.
        attacked_baselines: The baselines that get those attacks too. The smoothed one costs more than the ensemble.
        effort: The effort of those attacks.
        query_count: The queries of HopSkipJump for each image.
        caveat: What a reader must know about results at this scale.
    """

    training_image_count: int | None
    member_count: int | None
    training: Mapping[str, Any] | None
    test_image_count: int
    step_count: int
    attacked_image_count: int
    attacked_baselines: Sequence[str]
    effort: str
    query_count: int
    caveat: str


def _list_settings(attack: str, norm: str, *budgets: float | str) -> list[AttackSetting]:
    return [AttackSetting(attack, Threat(norm, eps)) for eps in budgets]


def _build_cifar_protocol(class_count: int) -> Protocol:
    threat = Threat("linf", 0.005)
    published = {"majority": 0.19, "top2": 0.23, "random": 0.33, UNDEFENDED: 0.83, HARDENED: 0.51, SMOOTHED: 0.57}
    return Protocol(
        class_count,
        threat,
        attack_settings=[
            *_list_settings("FGSM", "linf", 0.005, 0.015, "8/255"),
            *_list_settings("BIM", "linf", 0.005, 0.015, "8/255"),
            *_list_settings("BIM", "l2", 0.25, 0.5, 1.0),
            *_list_settings("PGD", "linf", 0.005, 0.015, "8/255"),
        ],
        published_errors={AttackSetting("PGD", threat): published},
        published_source="CIFAR-100, WRN-28-10",
        full_training={"network": "wrn-28-10", "epochs": 50, "augment": True},
    )


PROTOCOLS = {
    "mnist": Protocol(
        class_count=10,
        threat=Threat("linf", 0.11),
        attack_settings=[
            *_list_settings("FGSM", "linf", 0.1, 0.2, 0.3),
            *_list_settings("BIM", "linf", 0.04, 0.08, 0.12),
            *_list_settings("BIM", "l2", 0.4, 0.8, 1.2),
            *_list_settings("PGD", "linf", 0.05, 0.08, 0.11),
        ],
        published_errors={
            AttackSetting("FGSM", Threat("linf", 0.3)): {"majority": 0.30, HARDENED: 0.29},
            AttackSetting("BIM", Threat("linf", 0.12)): {"majority": 0.017, HARDENED: 0.035},
            AttackSetting("BIM", Threat("l2", 1.2)): {"majority": 0.023, HARDENED: 0.041},
            AttackSetting("PGD", Threat("linf", 0.11)): {"majority": 0.016, HARDENED: 0.032},
        },
        published_source="MNIST, 12 members",
        full_training={"network": "small-cnn", "epochs": 10},
    ),
    "cifar10": _build_cifar_protocol(10),
    "cifar100": _build_cifar_protocol(100),
}

SCALES = {
    "smoke": Scale(
        training_image_count=300,
        member_count=3,
        training={"network": "mlp", "epochs": 2},
        test_image_count=24,
        step_count=3,
        attacked_image_count=4,
        attacked_baselines=[HARDENED],
        effort="quick",
        query_count=100,
        caveat="The smoke scale only checks that every step runs. Its values mean nothing.",
    ),
    "small": Scale(
        training_image_count=4000,
        member_count=8,
        training={"network": "small-cnn", "epochs": 2},
        test_image_count=200,
        step_count=10,
        attacked_image_count=20,
        attacked_baselines=[HARDENED],
        effort="quick",
        query_count=300,
        caveat="The small scale has small networks, short training and few images. It shows only large effects. "
        "It can't match the published values, or rank results whose intervals overlap.",
    ),
    "medium": Scale(
        training_image_count=25_000,
        member_count=12,
        training={"network": "small-cnn", "epochs": 3},
        test_image_count=1000,
        step_count=20,
        attacked_image_count=100,
        attacked_baselines=[HARDENED],
        effort="quick",
        query_count=1000,
        caveat="The medium scale has small networks, which on CIFAR are far less accurate than the paper's.",
    ),
    "full": Scale(
        training_image_count=None,
        member_count=None,
        training=None,
        test_image_count=10_000,
        step_count=100,
        attacked_image_count=1000,
        attacked_baselines=[HARDENED, SMOOTHED],
        effort="standard",
        query_count=5000,
        caveat="The full scale has the paper's 72 transformations, but Athena's own training settings and attacks.",
    ),
}

# The paper has the following for one setting, so they are shown for every dataset.
PUBLISHED_THREAT_MODEL_ERRORS = {"zero-knowledge": 0.19, "grey-box": 0.32, "white-box": 0.38}
PUBLISHED_PARTIAL_KNOWLEDGE_ERRORS = (0.32, 0.38)
"""With 20% and with all of the members known."""
PUBLISHED_GREEDY_ERRORS = {0.05: 0.07, 0.275: 0.72}
PUBLISHED_QUERY_DISTANCES = {"ensemble": 2.9, UNDEFENDED: 0.2}
"""The L2 distance that HopSkipJump reaches in 5,000 queries."""

COLOR_TRANSFORM_SETTINGS: dict[str, dict[str, Any]] = {
    "geo_swirl": {"strength": 1.5, "radius": 45},
    "denoise_tv_bregman": {"weight": 15},
    "denoise_wavelet": {"method": "BayesShrink"},
}
"""The milder parameters that the paper uses for 32x32 color images."""
