"""The results of a sweep, from its folder of runs. Nothing here imports torch."""

from attnres_lens.studies.figures import figure
from attnres_lens.studies.results import find, table
from attnres_lens.studies.writing import frames, save, summary

__all__ = ["figure", "find", "frames", "save", "summary", "table"]
