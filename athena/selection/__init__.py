"""The diversity of an ensemble's members, and their selection and weighting from cached logits."""

from athena.selection.member_diversity import Diversity, diversity
from athena.selection.subsets import Selection, learn_weights, select

__all__ = ["Diversity", "Selection", "diversity", "learn_weights", "select"]
