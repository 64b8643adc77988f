"""Heatmaps of values that are no rows of the mixing: cosines, angles between layers, and effects on later sources."""

from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.effects import each_ablation, kinds
from attnres_lens.analysis.selection import Data, by_name
from attnres_lens.errors import InputError
from attnres_lens.plot import scales, theme
from attnres_lens.plot.grid import PanelGrid
from attnres_lens.plot.lines import in_rows
from attnres_lens.plot.scales import ColorScale

PANEL_HEIGHT = 300
PAIRS = (("source", "other_source"), ("reader", "other_reader"), ("layer", "span"))
AXIS_TITLES = {"layer": "first layer", "span": "number of layers"}


def later_effects(data: Data, kind: str | None = None, step: int | None = None) -> go.Figure:
    """Draw how much each later source's output changes when one source is taken away (arXiv:2505.13898).

    A dark row is a source that later ones build on. A pale one only adds to the stream, or does nothing.

    Args:
        data: A result of `al.ablate(by="source")`, a run that stores one, or a dict of either by name.
        kind: Which stored ablation: "source-zero", "source-mean" or "source-renormalise". By default, the first.
        step: Each run gives its latest ablation up to this step, or its first if all come later.
    """
    by_source = [found for run in by_name(data).values() for found in kinds(run) if found.startswith("source")]
    results = each_ablation(data, kind or next(iter(by_source), None), step)
    parts = {key: result for key, result in results.items() if "output_change" in result}
    if not parts:
        raise InputError("There is no output_change here. It comes from al.ablate(model, inputs, by='source').")
    # An output that is replaced by an unrelated one changes by about 1.4, and a few cells far beyond hide the rest.
    scale = ColorScale(0.0, 1.0, ticks={0.0: "0", 0.25: "0.25", 0.5: "0.5", 0.75: "0.75", 1.0: "≥ 1"})
    return pair_heatmaps(parts, "output_change", scale, "‖v′ − v‖ / ‖v‖", ("source taken away", "later source"))


def scale_of_pairs(parts: Mapping[str, xr.Dataset], name: str) -> ColorScale:
    """Return the scale for a quantity of `PAIRS`. That of a cosine always reaches ±1."""
    values = np.concatenate([part[name].values.ravel() for part in parts.values()])
    is_cosine = "_cosine" in name
    return scales.linear(values, 1.0 if is_cosine else 0.1, is_cosine)


def pair_heatmaps(
    parts: Mapping[str, xr.Dataset], name: str, scale: ColorScale, symbol: str, titles: tuple[str, ...] = ()
) -> go.Figure:
    """Draw a panel for each run, on one colour scale. `titles` are those of the rows and of the columns."""
    rows = in_rows(len(parts))
    grid = PanelGrid(rows, PANEL_HEIGHT + 80 * (len(parts) == 1), gap=0.09, row_gap=130)
    for panel, (key, part) in enumerate(parts.items()):
        down, across = (part[dim] for dim in part[name].dims)
        names = titles or [AXIS_TITLES.get(str(dim), str(dim).replace("_", " ")) for dim in part[name].dims]
        gap = int(across.size <= 40)
        cells = {"type": "heatmap", "x": scales.names(across), "y": scales.names(down), "name": theme.literal(key)}
        hover = f"{names[0]} %{{y}}<br>{names[1]} %{{x}}<br>{name} {scale.shown}"
        style = {"coloraxis": "coloraxis", "xgap": gap, "ygap": gap, "hoverongaps": False, "hovertemplate": hover}
        grid.add(panel, cells | style | scale.cells(part[name].values))
        xaxis = scales.labelled(across, down=False, ticks=26 // rows[0]) | theme.titled(names[1])
        yaxis = scales.labelled(down, down=True, ticks=16) | (theme.titled(names[0]) if grid.is_leftmost(panel) else {})
        grid.frame(panel, theme.panel_title(key, part, room=90 // rows[0]), xaxis, yaxis)
    return grid.figure(bottom=72, coloraxis=scale.axis(symbol, PANEL_HEIGHT))
