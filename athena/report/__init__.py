"""HTML reports and plots, drawn from a result's JSON alone."""

from athena.report.charts import save_plot
from athena.report.page import render, save

__all__ = ["render", "save", "save_plot"]
