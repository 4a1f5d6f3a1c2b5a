"""Ensembles of weak defenses against adversarial examples, and the attacks that measure them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from athena import attacks as attacks
    from athena import audits as audits
    from athena import report as report
    from athena import transforms as transforms
    from athena.classifiers import Classifier as Classifier
    from athena.classifiers.loading import load_model as load_model
    from athena.core.errors import AthenaError as AthenaError
    from athena.core.seeds import seeded as seeded
    from athena.core.threat import Threat as Threat
    from athena.data import Data as Data
    from athena.data import load_data as load_data
    from athena.ensemble import Ensemble as Ensemble
    from athena.ensemble import Member as Member
    from athena.ensemble import compile_model as compile_model
    from athena.ensemble.certificates import certify_robustness as certify_robustness
    from athena.ensemble.smoothing import Smoothed as Smoothed
    from athena.evaluation import EvaluationResult as EvaluationResult
    from athena.evaluation import compare_models as compare_models
    from athena.evaluation import compute_robustness_curve as compute_robustness_curve
    from athena.evaluation import evaluate as evaluate
    from athena.evaluation import study as study
    from athena.exporters import export_model as export_model
    from athena.hardening import harden_model as harden_model
    from athena.output_defenses import Guarded as Guarded
    from athena.output_defenses import Monitor as Monitor
    from athena.output_defenses import OutputPostprocessor as OutputPostprocessor
    from athena.privacy import train_pate as train_pate
    from athena.selection import diversity as diversity
    from athena.selection import learn_weights as learn_weights
    from athena.selection import select as select
    from athena.strategies import Strategy as Strategy
    from athena.wrapping import wrap as wrap
    from athena.zoo import Zoo as Zoo
    from athena.zoo import load_zoo as load_zoo
    from athena.zoo import train_zoo as train_zoo
    from athena.zoo.detection import add_detector as add_detector

# Importing torch takes a second, so names load on first use and `athena --help` stays fast.
_SUBPACKAGES = ("attacks", "audits", "report", "transforms")
_MODULE_BY_NAME = {
    "Classifier": "classifiers",
    "load_model": "classifiers.loading",
    "AthenaError": "core.errors",
    "seeded": "core.seeds",
    "Threat": "core.threat",
    "Data": "data",
    "load_data": "data",
    "Ensemble": "ensemble",
    "Member": "ensemble",
    "compile_model": "ensemble",
    "certify_robustness": "ensemble.certificates",
    "Smoothed": "ensemble.smoothing",
    "EvaluationResult": "evaluation",
    "compare_models": "evaluation",
    "compute_robustness_curve": "evaluation",
    "evaluate": "evaluation",
    "study": "evaluation",
    "export_model": "exporters",
    "Guarded": "output_defenses",
    "Monitor": "output_defenses",
    "OutputPostprocessor": "output_defenses",
    "train_pate": "privacy",
    "diversity": "selection",
    "learn_weights": "selection",
    "select": "selection",
    "Strategy": "strategies",
    "wrap": "wrapping",
    "Zoo": "zoo",
    "load_zoo": "zoo",
    "train_zoo": "zoo",
    "add_detector": "zoo.detection",
    "harden_model": "hardening",
}

__all__ = [*_SUBPACKAGES, *_MODULE_BY_NAME]


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return import_module(f"athena.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"athena.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'athena' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
