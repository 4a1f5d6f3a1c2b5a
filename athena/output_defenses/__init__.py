"""Output defenses: limiting what a response reveals, and refusing clients whose queries look like an attack."""

from athena.output_defenses.admission import Monitor, QueryAdmission
from athena.output_defenses.guarded import Guarded, as_probability_function, remove_output_defenses
from athena.output_defenses.postprocessing import OutputPostprocessor
from athena.output_defenses.prediction import measure_served_latency

__all__ = [
    "Guarded",
    "Monitor",
    "OutputPostprocessor",
    "QueryAdmission",
    "as_probability_function",
    "measure_served_latency",
    "remove_output_defenses",
]
