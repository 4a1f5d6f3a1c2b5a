"""Measuring robust accuracy: plans of attacks, threat models, failure indicators and comparisons."""

from athena.evaluation.comparing import compare_models
from athena.evaluation.comparison import Comparison
from athena.evaluation.results import EvaluationResult
from athena.evaluation.robust_accuracy import evaluate
from athena.evaluation.robustness_curve import RobustnessCurve, compute_robustness_curve
from athena.evaluation.studies import Study, study

__all__ = [
    "Comparison",
    "EvaluationResult",
    "RobustnessCurve",
    "Study",
    "compare_models",
    "compute_robustness_curve",
    "evaluate",
    "study",
]
