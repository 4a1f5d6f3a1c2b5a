"""The experiments of the ATHENA paper (Meng et al. 2020), beside its published values."""

from athena.reproduction.pipeline import reproduce_experiments

__all__ = ["reproduce_experiments"]
