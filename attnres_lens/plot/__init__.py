"""Plotly figures of a record, a run, or several runs by name. A figure is returned, never shown."""

from attnres_lens.plot.curves import drift, history, loss
from attnres_lens.plot.depth_panels import depth_use
from attnres_lens.plot.effects import ablation, weight_against_effect
from attnres_lens.plot.heatmaps import alpha, contribution, difference, heatmap, mixing
from attnres_lens.plot.matrices import later_effects
from attnres_lens.plot.positions import by_position
from attnres_lens.plot.printing import save
from attnres_lens.plot.profiles import dilution, dynamics, gradients, profile
from attnres_lens.plot.spikes import every_step, spike
from attnres_lens.plot.studies import costs, scaling, scorecard
from attnres_lens.plot.theme import run_colors, seed_colors
from attnres_lens.plot.timelines import depth_by_step
from attnres_lens.plot.tokens import logit_shares, text, token_matrix

__all__ = [
    "ablation",
    "alpha",
    "by_position",
    "contribution",
    "costs",
    "depth_by_step",
    "depth_use",
    "difference",
    "dilution",
    "drift",
    "dynamics",
    "every_step",
    "gradients",
    "heatmap",
    "history",
    "later_effects",
    "logit_shares",
    "loss",
    "mixing",
    "profile",
    "run_colors",
    "save",
    "scaling",
    "scorecard",
    "seed_colors",
    "spike",
    "text",
    "token_matrix",
    "weight_against_effect",
]
