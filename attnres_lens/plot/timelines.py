"""Depth down, steps across: how a profile changes over training."""

import math

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.evaluation import LIMIT, each_over
from attnres_lens.analysis.selection import Data
from attnres_lens.errors import InputError
from attnres_lens.plot import scales, theme
from attnres_lens.plot.grid import PanelGrid
from attnres_lens.plot.heatmaps import columns_for

PANEL_HEIGHT = 260


def depth_by_step(data: Data, name: str, *, log: bool = False, limit: int | None = LIMIT, **labels: str) -> go.Figure:
    """Draw a quantity with a value per reader or source over training: a heatmap per run, all on one scale.

    Args:
        data: A record, a run, or a dict of them by name.
        name: One of `al.analysis.QUANTITIES`, a variable of a statistic of your own, or a logged scalar.
        log: Whether the scale is logarithmic, where the values allow that.
        limit: The most records to read of each run, evenly spread. None reads all.
        labels: The summary over tokens (the median, unless told), or one row or column of a matrix: `reader="final"`.
    """
    parts = each_over(data, name, limit, None, {"stat": "median"} | labels)
    sample = next(iter(parts.values()))[name]
    if sample.ndim != 2 or sample.dims[1] not in ("reader", "source", "block", "layer"):
        left = ", ".join(map(str, sample.dims[1:])) or "none"
        raise InputError(f"This figure needs one dimension of depth beside the steps, but {name} has: {left}.")
    values = np.concatenate([part[name].values.ravel() for part in parts.values()]).astype(float)
    if name in ("ratio_to_uniform", "sink"):
        scale = scales.ratio(values)
    else:
        is_log = log and theme.suits_log(part[name] for part in parts.values())
        scale = scales.logarithmic(values) if is_log else scales.linear(values, 0.0, scales.is_signed(values))
    across = columns_for(len(parts))
    grid = PanelGrid([across] * math.ceil(len(parts) / across), PANEL_HEIGHT, gap=0.075)
    chosen = "".join(f" · {dim} {theme.literal(label)}" for dim, label in labels.items() if dim != "stat")
    for panel, (key, part) in enumerate(parts.items()):
        depth = part[part[name].dims[1]]
        cells = {
            "type": "heatmap",
            "x": part["step"].values,
            "y": scales.names(depth),
            "name": theme.literal(key),
            "coloraxis": "coloraxis",
            "hoverongaps": False,
            "hovertemplate": f"step %{{x:,}}<br>{depth.name} %{{y}}<br>{name} {scale.shown}",
        }
        grid.add(panel, cells | scale.cells(part[name].values.T))
        xaxis = theme.titled("step") | {"showgrid": False}
        yaxis = scales.labelled(depth, True) | (theme.titled(str(depth.name)) if grid.is_leftmost(panel) else {})
        title = theme.panel_title(key, xr.Dataset(), chosen + theme.of_heads(part[name]), room=90 // across)
        grid.frame(panel, title, xaxis, yaxis)
    return grid.figure(coloraxis=scale.axis(theme.axis_name(name, sample), PANEL_HEIGHT))
