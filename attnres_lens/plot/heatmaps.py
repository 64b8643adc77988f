"""Depth-mixing heatmaps: readers down, sources or blocks across, runs side by side on one colour scale."""

import math
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from plotly.subplots import make_subplots

from attnres_lens.analysis.selection import Data, records
from attnres_lens.errors import InputError
from attnres_lens.plot import theme
from attnres_lens.schema import SIGNIFICANT, Status

RUNS_ACROSS = 3
PANEL_HEIGHT = 200
MAX_TICKS = 10


def mixing(data: Data, step: int | None = None) -> go.Figure:
    """The mean mixing matrix M. A standard residual is 1 everywhere; cells that a reader cannot see are blank."""
    return _heatmaps(records(data, step), "mixing", "M")


def alpha(data: Data, step: int | None = None) -> go.Figure:
    """The mean softmax weight on each block, for the runs that have one."""
    found = records(data, step)
    with_alpha = {name: record for name, record in found.items() if "alpha" in record}
    if found and not with_alpha:
        raise InputError("There is no alpha here: only a softmax over blocks has one. Plot mixing instead.")
    return _heatmaps(with_alpha, "alpha", "alpha")


def contribution(data: Data, step: int | None = None) -> go.Figure:
    """What each source really adds to each reader, `‖M v‖ / ‖h‖`, which compares across schemes."""
    return _heatmaps(records(data, step), "contribution", "‖M v‖ / ‖h‖")


def _heatmaps(found: dict[str, xr.Dataset], variable: str, symbol: str) -> go.Figure:
    if not found:
        raise InputError("There is no record to plot yet.")
    needed = [variable, "status", "mixing_error", "unexplained", "unexplained_limit"]
    found = {name: record[needed].compute() for name, record in found.items()}
    panels = 1 + any((it["reader_kind"] == "mlp").any() for it in found.values())
    across = 2 if len(found) == 4 else min(len(found), RUNS_ACROSS)
    bands = math.ceil(len(found) / across)
    # A lone run has room for its two panels side by side.
    rows, columns = (1, panels) if len(found) == 1 else (bands * panels, across)
    height = 400 if len(found) == 1 else rows * (PANEL_HEIGHT + 80) + 40
    figure = make_subplots(
        rows, columns, horizontal_spacing=0.22 / columns, vertical_spacing=min(95 / height, 1 / rows)
    )
    shapes, titles = [], []
    for index, (name, record) in enumerate(found.items()):
        is_mlp = record["reader_kind"] == "mlp"
        for panel, part in enumerate([record.isel(reader=~is_mlp), record.isel(reader=is_mlp)][:panels]):
            row, column = (0, panel) if len(found) == 1 else (index // across * panels + panel, index % across)
            number = row * columns + column + 1
            axes = {"xaxis": f"x{number}", "yaxis": f"y{number}"} if number > 1 else {"xaxis": "x", "yaxis": "y"}
            if part.sizes["reader"]:
                figure.add_traces(
                    [trace.update(axes) for trace in (_cells(name, part, variable), *_marks(part, variable))]
                )
                figure.update_xaxes(_labels(part[part[variable].dims[1]]), tickangle=-45, row=row + 1, col=column + 1)
                figure.update_yaxes(_labels(part["reader"], reverse=True), row=row + 1, col=column + 1)
                shapes += _boundaries(part, variable, axes)
                titles.append(_title(name, part, axes))
    listed: set[str] = set()
    for trace in figure.select_traces({"type": "scatter"}):
        trace.showlegend = trace.name not in listed
        listed.add(trace.name)
    bar = {
        "title": {"text": symbol},
        "thickness": 12,
        "lenmode": "pixels",
        "len": PANEL_HEIGHT + 30,
        "y": 1,
        "yanchor": "top",
    }
    coloraxis = _scale(found, variable) | {"colorbar": bar | {"outlinewidth": 0}}
    margin = {"t": 70 if listed else 35}
    return theme.finish(figure, height, shapes=shapes, annotations=titles, coloraxis=coloraxis, margin=margin)


def _scale(found: dict[str, xr.Dataset], variable: str) -> dict[str, Any]:
    """From 0 to at least 1, so that rounding noise around a constant cannot fill the scale and look like a pattern."""
    peak = max(1.0, *(float(abs(it[variable]).fillna(0).max()) for it in found.values()))
    peak = 1.0 if peak < 1.05 else peak
    signed = variable == "mixing" and any(
        (it["mixing"] < -SIGNIFICANT * it["mixing_error"] - 1e-3).any() for it in found.values()
    )
    colors = theme.DIVERGING if signed else theme.SEQUENTIAL
    return {"colorscale": list(colors), "cmin": -peak if signed else 0.0, "cmax": peak}


def _names(coordinate: xr.DataArray) -> list[str]:
    return [theme.literal(it) for it in coordinate.values]


def _cells(name: str, part: xr.Dataset, variable: str) -> go.Heatmap:
    values = part[variable]
    across = str(values.dims[1])
    value = "%{z:.3f}" + (" (± %{customdata:.1g} per token)" if variable == "mixing" else "")
    gap = 1 if values.shape[1] <= 40 else 0
    return go.Heatmap(
        z=values.values,
        x=_names(part[across]),
        y=_names(part["reader"]),
        customdata=part["mixing_error"].values if variable == "mixing" else None,
        name=theme.literal(name),
        coloraxis="coloraxis",
        xgap=gap,
        ygap=gap,
        hoverongaps=False,
        hovertemplate=f"reader %{{y}}<br>{across} %{{x}}<br>{variable} {value}",
    )


def _marks(part: xr.Dataset, variable: str) -> list[go.Scatter]:
    """A blank cell means "not visible", so every other cell without a value, and each doubtful row, gets a sign."""
    values = part[variable]
    place = xr.DataArray(np.arange(values.shape[1]), dims=values.dims[1:])
    visible = place < part["n_visible"] if variable == "alpha" else part["status"] != Status.NOT_VISIBLE
    absent = values.isnull() & visible
    diverged = (part["status"] == Status.NOT_FINITE).any("source")
    doubtful = part["unexplained"] > part["unexplained_limit"]
    marks = [
        (
            "no value: cannot be known" if variable != "alpha" else "no value: unknown, or no softmax",
            absent & ~diverged & ~doubtful,
            "circle-open",
            theme.MUTED,
        ),
        ("not finite", absent & diverged, "x", theme.ALERT),
        ("row not explained by the sources", doubtful & visible, "line-ne-open", theme.ALERT),
    ]
    traces = []
    for label, where, symbol, color in marks:
        down, across = np.nonzero(where.transpose(*values.dims).values)
        if len(down):
            x, y = np.array(_names(part[values.dims[1]]))[across], np.array(_names(part["reader"]))[down]
            marker = {"symbol": symbol, "color": color, "size": max(2, min(8, 160 // values.shape[1]))}
            traces.append(
                go.Scatter(x=x, y=y, mode="markers", marker=marker, name=label, legendgroup=label, hoverinfo="name")
            )
    return traces


def _labels(coordinate: xr.DataArray, reverse: bool = False) -> dict[str, Any]:
    names = _names(coordinate)
    stride = math.ceil(len(names) / MAX_TICKS)
    limits = [-0.5, len(names) - 0.5]
    return {
        "type": "category",
        "categoryarray": names,
        "tickvals": names[::stride],
        "range": limits[::-1] if reverse else limits,
        "tickfont": {"size": 10},
        "showgrid": False,
        "ticks": "outside",
        "ticklen": 3,
        "tickcolor": theme.MUTED,
    }


def _boundaries(part: xr.Dataset, variable: str, axes: dict[str, str]) -> list[dict[str, Any]]:
    """Lines between blocks, unless every source is a block of its own."""
    blocks = part["source_block"].values
    if len(set(blocks)) in (1, len(blocks)):
        return []
    style = {"type": "line", "xref": axes["xaxis"], "yref": axes["yaxis"], "line": {"color": "#4b5563", "width": 1.5}}
    depth = part["reader_depth"].values
    reach = part["n_visible"].values if variable == "alpha" else depth + 1
    # A reader belongs to the block that its sublayer writes to; the final one belongs to none.
    owners = np.append(blocks, "")[depth + 1]
    lines: list[tuple] = [
        (-0.5, reach[y + 1] - 0.5, y + 0.5, y + 0.5) for y in np.flatnonzero(owners[1:] != owners[:-1])
    ]
    for x in np.flatnonzero(blocks[1:] != blocks[:-1]) if variable != "alpha" else []:
        lines += [(x + 0.5, x + 0.5, np.searchsorted(depth, x) - 0.5, len(depth) - 0.5)]
    return [style | dict(zip(("x0", "x1", "y0", "y1"), line, strict=True)) for line in lines]


def _title(name: str, part: xr.Dataset, axes: dict[str, str]) -> dict[str, Any]:
    kinds = [it for it in dict.fromkeys(part["reader_kind"].values.tolist()) if it != "final"]
    readers = "/".join({"attn": "attention", "mlp": "MLP"}.get(it, theme.literal(it)) for it in kinds)
    hidden = " · scale by convention" if part["reader_normed"].any() else ""
    return {
        "text": f"<b>{theme.literal(name)}</b>{theme.at_step(part)} · pre-{readers}{hidden}",
        "xref": f"{axes['xaxis']} domain",
        "yref": f"{axes['yaxis']} domain",
        "x": 0,
        "y": 1,
        "xanchor": "left",
        "yanchor": "bottom",
        "showarrow": False,
        "font": {"size": 12},
    }
