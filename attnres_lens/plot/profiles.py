"""One step of each run: a panel per quantity, and in it a line over depth, or bars."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.evaluation import as_list, at_hand, each_at, long_name
from attnres_lens.analysis.selection import Data, records
from attnres_lens.errors import InputError
from attnres_lens.plot import curves, scales, theme
from attnres_lens.plot.grid import Grid
from attnres_lens.plot.lines import UNIFORM, Colors, Line, RunGroups, Seeds, in_rows, require_numbers, with_stat
from attnres_lens.schema import Stat

PANEL_HEIGHT = 220
DILUTION = ("input_rms", "output_rms", "block_rms", "newest_contribution", "embedding_contribution")
GRADIENTS = ("output_grad_rms", "param_grad_norm")
DYNAMICS = {"block_rms": "output magnitude", "param_grad_norm": "gradient magnitude"}
TITLES = {
    "input_rms": "reader's input h",
    "output_rms": "sublayer's output v",
    "block_rms": "running sum of the block",
    "output_grad_rms": "gradient at the output, ∂loss/∂v",
    "param_grad_norm": "gradient of the parameters",
}
AXES = dict.fromkeys(("newest_contribution", "embedding_contribution"), "‖M v‖ / ‖h‖")


def profile(
    data: Data,
    names: str | Sequence[str],
    step: int | None = None,
    *,
    by_kind: bool = False,
    stat: Stat = "median",
    log: bool = False,
    seeds: Seeds = False,
    colors: Colors = None,
) -> go.Figure:
    """Any quantities with at most one value per reader, source or token. Dots mark the value under uniform weights.

    `by_kind` shows means over pre-attention and pre-MLP readers. `seeds` draws each group's mean and range: True
    groups by the stored settings, and a dict names the groups.
    """
    names, cast = as_list(names), RunGroups(data, seeds, colors)
    grid, found = Grid(in_rows(len(names)), PANEL_HEIGHT), at_hand(cast.runs, names, step)
    for panel, name in enumerate(names):
        parts = each_at(found, name, step, "kind" if by_kind else None)
        _panel(grid, panel, cast, name, with_stat(parts, name, stat), log)
    return grid.figure()


def dilution(
    data: Data,
    step: int | None = None,
    *,
    stat: Stat = "median",
    log: bool = True,
    seeds: Seeds = False,
    colors: Colors = None,
) -> go.Figure:
    """Magnitudes by depth, and what the newest source and the embedding contribute to each reader."""
    cast, grid = RunGroups(data, seeds, colors), Grid([3, 2], PANEL_HEIGHT)
    found = at_hand(cast.runs, (*DILUTION, "unexplained", "unexplained_limit"), step)
    doubtful = {
        key: it["unexplained"].values > it["unexplained_limit"].values for key, it in records(found, step).items()
    }
    for panel, name in enumerate(DILUTION):
        parts = with_stat(each_at(found, name, step), name, stat)
        _panel(grid, panel, cast, name, parts, log and name != "newest_contribution")
        if name in AXES:
            _mark_unexplained(grid, panel, name, parts, doubtful)
    return grid.figure()


def gradients(
    data: Data,
    step: int | None = None,
    *,
    stat: Stat = "median",
    log: bool = True,
    seeds: Seeds = False,
    colors: Colors = None,
) -> go.Figure:
    """Gradients by depth: at each sublayer's output, and of its parameters."""
    return profile(data, GRADIENTS, step, stat=stat, log=log, seeds=seeds, colors=colors)


def dynamics(
    data: Data,
    step: int | None = None,
    *,
    stat: Stat = "median",
    log: bool = True,
    seeds: Seeds = False,
    colors: Colors = None,
) -> go.Figure:
    """The paper's three panels: the loss over training, and magnitudes and gradients by depth."""
    cast, grid = RunGroups(data, seeds, colors), Grid([3], PANEL_HEIGHT + 50)
    found = at_hand(cast.runs, DYNAMICS, step)
    for panel, (name, title) in enumerate(DYNAMICS.items(), start=1):
        _panel(grid, panel, cast, name, with_stat(each_at(found, name, step), name, stat), log, title)
    curves.main_loss(grid, 0, cast)
    return grid.figure()


def _panel(
    grid: Grid, panel: int, cast: RunGroups, name: str, parts: Mapping[str, xr.Dataset], log: bool, title: str = ""
) -> None:
    sample = next(iter(parts.values()))[name]
    require_numbers(name, sample)
    if sample.ndim > 1:
        raise InputError(f"{name} has the dimensions {', '.join(map(str, sample.dims))}. Plot it as a heatmap.")
    along, axis = str(sample.dims[0]) if sample.ndim else "", AXES.get(name) or theme.axis_name(name, sample)
    if along == "token":
        lines = list(RunGroups(cast.runs, False, theme.run_colors(cast.runs) | cast.colors).lines(parts, name))
        xaxis, yaxis = _counts(grid, panel, lines) | theme.titled(axis), theme.titled("% of tokens")
    else:
        lines = list(cast.lines(parts, name))
        xaxis = _over_depth(grid, panel, lines, name) if along in ("reader", "source") else _bars(grid, panel, lines)
        shown = np.concatenate([it.values.ravel() for line in lines for it in line.values.data_vars.values()])
        yaxis = theme.scale_axis(log, shown) | theme.titled(axis)
    title = title or TITLES.get(name) or theme.literal(long_name(name, sample))
    grid.frame(panel, theme.heading(title), xaxis, yaxis)
    if not any(np.isfinite(it.values["mean"].values).any() for it in lines):
        grid.note(panel, "no values")


def _named(line: Line) -> str:
    steps = sorted({int(it["step"]) for it in line.parts if "step" in it.coords})
    return line.label + (f" · steps {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else theme.at_step(line.parts[0]))


def _depths(part: xr.Dataset, name: str, relative: bool) -> np.ndarray:
    depth = part["reader_depth"].values if "reader" in part[name].dims else np.arange(part.sizes["source"])
    return depth / max(1, part.sizes["source"] - 1) if relative else depth


def _over_depth(grid: Grid, panel: int, lines: Sequence[Line], name: str) -> dict:
    relative = len({it.parts[0].sizes["source"] for it in lines}) > 1
    for line in lines:
        part = line.parts[0]
        x, y = _depths(part, name, relative), line.values["mean"].values
        style = {
            "name": _named(line),
            "text": np.array(scales.names(part[part[name].dims[0]])),
            "mode": "lines+markers" if len(x) <= 40 or np.isnan(y[1:]).any() else "lines",
            "marker": {"size": 5 if len(x) <= 40 else 3},
            "hovertemplate": "%{text}: %{y:.4g}",
        }
        line.draw(grid, panel, x, style)
        if name in ("param_grad_norm", "train_grad_norm"):
            tied = part["source_tied"].values
            _mark(grid, panel, x[tied], y[tied], "tied: includes the output head's share, or other uses", "diamond")
    return theme.titled("relative depth" if relative else "depth (sublayers)")


def _mark_unexplained(
    grid: Grid, panel: int, name: str, parts: Mapping[str, xr.Dataset], doubtful: Mapping[str, np.ndarray]
) -> None:
    relative = len({it.sizes["source"] for it in parts.values()}) > 1
    for key, part in parts.items():
        over = doubtful[key]
        x, y = _depths(part, name, relative)[over], part[name].values[over]
        _mark(grid, panel, x, y, "reader not explained by the sources", "x")


def _mark(grid: Grid, panel: int, x: np.ndarray, y: np.ndarray, note: str, symbol: str) -> None:
    if len(x):
        marker = {"symbol": f"{symbol}-open", "size": 13, "color": theme.MUTED, "line": {"width": 1.5}}
        style = {"name": note, "legendgroup": note, "mode": "markers", "hoverinfo": "name", "legendrank": 2000}
        grid.add(panel, style | {"x": x, "y": y, "marker": marker})


def _bars(grid: Grid, panel: int, lines: Sequence[Line]) -> dict:
    kinds = list(dict.fromkeys(it for line in lines for it in np.atleast_1d(line.values.get("kind", "")).tolist()))
    width = 0.8 / len(lines)
    for number, line in enumerate(lines):
        values = {key: np.atleast_1d(it).astype(float) for key, it in line.values.data_vars.items()}
        places = [kinds.index(it) for it in np.atleast_1d(line.values.get("kind", "")).tolist()]
        x, y = np.array(places) - 0.4 + (number + 0.5) * width, values["mean"]
        bar = {"type": "bar", "x": x, "y": y, "width": 0.9 * width, "marker": {"color": line.color}}
        if "low" in values:
            ends = {"array": values["high"] - y, "arrayminus": y - values["low"]}
            bar["error_y"] = ends | {"color": theme.MUTED, "thickness": 1.5, "width": 0}
        grid.add(panel, bar | {"name": _named(line), "legendgroup": line.label, "hovertemplate": "%{y:.4g}"})
        if "uniform" in values:
            marker = {"color": "white", "size": 7, "line": {"color": "#30363d", "width": 1.5}}
            style = {"name": UNIFORM, "legendgroup": UNIFORM, "mode": "markers", "legendrank": 2000}
            grid.add(panel, style | {"x": x, "y": values["uniform"], "marker": marker, "hovertemplate": "%{y:.4g}"})
    names = [theme.literal(it) for it in kinds]
    return {"tickvals": list(range(len(kinds))), "ticktext": names, "showgrid": False}


def _counts(grid: Grid, panel: int, lines: Sequence[Line]) -> dict:
    seen: set[float] = set()
    for line in lines:
        values = line.values["mean"].values
        x, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        bar = {"type": "bar", "x": x, "y": 100 * counts / max(1, counts.sum()), "marker": {"color": line.color}}
        grid.add(panel, bar | {"name": _named(line), "legendgroup": line.label, "hovertemplate": "%{x}: %{y:.1f}%"})
        seen |= set(x)
    if len(seen) > 16:
        return {"showgrid": False}
    return {"type": "category", "categoryarray": sorted(seen), "tickson": "boundaries", "showgrid": True}
