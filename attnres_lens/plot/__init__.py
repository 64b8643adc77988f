"""Plotly figures of a record, a run, or several runs by name. A figure is returned, never shown."""

from attnres_lens.plot.curves import loss
from attnres_lens.plot.heatmaps import alpha, contribution, mixing
from attnres_lens.plot.profiles import dilution, gradients
from attnres_lens.plot.studies import costs, scaling
from attnres_lens.plot.theme import run_colors

__all__ = ["alpha", "contribution", "costs", "dilution", "gradients", "loss", "mixing", "run_colors", "scaling"]
