"""Plotly figures of a record, a run, or several runs by name. A figure is returned, never shown."""

from attnres_lens.plot.curves import drift, history, loss
from attnres_lens.plot.effects import ablation, weight_against_effect
from attnres_lens.plot.heatmaps import alpha, contribution, difference, heatmap, mixing
from attnres_lens.plot.profiles import dilution, dynamics, gradients, profile
from attnres_lens.plot.studies import costs, scaling, scorecard
from attnres_lens.plot.theme import run_colors, seed_colors
from attnres_lens.plot.timelines import depth_by_step
from attnres_lens.plot.tokens import logit_shares, text, token_matrix

__all__ = [
    "ablation",
    "alpha",
    "contribution",
    "costs",
    "depth_by_step",
    "difference",
    "dilution",
    "drift",
    "dynamics",
    "gradients",
    "heatmap",
    "history",
    "logit_shares",
    "loss",
    "mixing",
    "profile",
    "run_colors",
    "scaling",
    "scorecard",
    "seed_colors",
    "text",
    "token_matrix",
    "weight_against_effect",
]
