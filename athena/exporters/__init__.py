"""Export of a whole defense to a file that runs without Athena."""

from athena.exporters.exporting import export_model

__all__ = ["export_model"]
