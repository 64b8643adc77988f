"""Depth down, steps across: how a profile changes over training."""

import math

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.evaluation import LIMIT, each_over
from attnres_lens.analysis.selection import Data
from attnres_lens.errors import InputError
from attnres_lens.plot import scales, theme
from attnres_lens.plot.grid import Grid
from attnres_lens.plot.heatmaps import columns_for

PANEL_HEIGHT = 260


def depth_by_step(data: Data, name: str, *, log: bool = False, limit: int | None = LIMIT, **labels: str) -> go.Figure:
    """A quantity with a value per reader or source, over training: a heatmap per run, all on one scale.

    `labels` choose the statistic (the median, unless told), or one row or column of a matrix: `reader="final"`.
    """
    parts = each_over(data, name, limit, None, {"stat": "median"} | labels)
    sample = next(iter(parts.values()))[name]
    if sample.ndim != 2 or sample.dims[1] not in ("reader", "source", "block"):
        left = ", ".join(map(str, sample.dims[1:])) or "none"
        raise InputError(f"This figure needs one dimension of depth beside the steps, but {name} has: {left}.")
    values = np.concatenate([it[name].values.ravel() for it in parts.values()]).astype(float)
    if name in ("ratio_to_uniform", "sink"):
        scale = scales.ratio(values)
    else:
        signed = scales.is_signed(values)
        scale = scales.logarithmic(values) if log and not signed else scales.linear(values, 0.0, signed)
    across = columns_for(len(parts))
    grid = Grid([across] * math.ceil(len(parts) / across), PANEL_HEIGHT, gap=0.075)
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
