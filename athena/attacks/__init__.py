"""Attacks. Each is a plain function whose proposals one scorer checks against the budget and the real defense."""

from athena.attacks.boundary import hopskipjump
from athena.attacks.gradient import bim, eot, fgsm, mim, pgd
from athena.attacks.greedy_members import greedy
from athena.attacks.jitter import Jitter
from athena.attacks.minimum_norm import carlini_wagner, deepfool, fmn
from athena.attacks.physical import patch, spatial, universal
from athena.attacks.random_search import square
from athena.attacks.scorer import AttackResult, judge
from athena.attacks.sparse import jsma, one_pixel

__all__ = [
    "AttackResult",
    "Jitter",
    "bim",
    "carlini_wagner",
    "deepfool",
    "eot",
    "fgsm",
    "fmn",
    "greedy",
    "hopskipjump",
    "jsma",
    "judge",
    "mim",
    "one_pixel",
    "patch",
    "pgd",
    "spatial",
    "square",
    "universal",
]
