"""Adversarial fine-tuning of a deployed model, which needs no labels and adds no latency."""

from athena.hardening.pipeline import harden_model
from athena.hardening.results import HardenedModel, HardeningSummary

__all__ = ["HardenedModel", "HardeningSummary", "harden_model"]
