"""Runs as files for other people and other tools: one HTML page, or a CSV table."""

from attnres_lens.reporting.page import report
from attnres_lens.reporting.tables import export, to_csv

__all__ = ["export", "report", "to_csv"]
