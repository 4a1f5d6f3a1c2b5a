"""Defending a deployed model without retraining it."""

from athena.wrapping.defense import WrappedDefense
from athena.wrapping.frontier import Frontier
from athena.wrapping.summary import Summary
from athena.wrapping.wrapping import wrap

__all__ = ["Frontier", "Summary", "WrappedDefense", "wrap"]
