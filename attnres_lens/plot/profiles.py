"""One step of each run: a panel per quantity, and in it a line over depth, or bars."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.claims import is_standard
from attnres_lens.analysis.evaluation import as_list, at_hand, each_at, interval_names, long_name, with_interval
from attnres_lens.analysis.layers import layer_bounds
from attnres_lens.analysis.selection import Data, Run, group, records
from attnres_lens.errors import InputError
from attnres_lens.plot import curves, scales, theme
from attnres_lens.plot.grid import PanelGrid
from attnres_lens.plot.lines import (
    UNIFORM,
    Colors,
    Line,
    RunGroups,
    Seeds,
    in_rows,
    require_numbers,
    with_stat,
    with_steps,
)
from attnres_lens.schema import Stat

PANEL_HEIGHT = 220
DILUTION = ("input_rms", "output_rms", "block_rms", "newest_contribution", "embedding_contribution")
GRADIENTS = ("output_grad_rms", "param_grad_norm")
#: The gradient norms that have no depth, with their labels. Older runs lack them.
WHOLE_GRADIENTS = {"model_grad_norm": "whole model", "head_grad_norm": "head"}
DYNAMICS = {"block_rms": "output magnitude", "param_grad_norm": "gradient magnitude"}
TITLES = {
    "input_rms": "reader's input h",
    "output_rms": "sublayer's output v",
    "block_rms": "running sum of the block",
    "input_absmax": "largest value in the input h",
    "output_absmax": "largest value in the output v",
    "output_grad_absmax": "largest value in ∂loss/∂v",
    "output_grad_rms": "gradient at the output, ∂loss/∂v",
    "param_grad_norm": "gradient of each source's parameters",
}
CANNOT_CHOOSE = "a standard residual is uniform by construction"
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
    """Draw any quantities with at most one value per reader, source, layer or token.

    Dots mark the uniform value, and a band is a 95% interval over documents, where the record has one.

    Args:
        data: A record, a run, or a dict of them by name.
        names: One name or several, as `al.analysis.measure` takes them.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        by_kind: Whether to draw bars of the means over each kind of sublayer.
        stat: The summary over tokens: "median", "mean", "max" or "first".
        log: Whether the scale is logarithmic, where the values allow that.
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.

    Example:
        al.plot.profile(runs, ["locality", "output_rms"], seeds=True)
    """
    names, run_groups = as_list(names), RunGroups(data, seeds, colors)
    grid, found = PanelGrid(in_rows(len(names)), PANEL_HEIGHT), at_hand(run_groups.runs, _with_ends(names), step)
    has_uniform_twin: set[str] = set()
    for panel, name in enumerate(names):
        parts = each_at(found, name, step, "kind") if by_kind else _with_intervals(found, name, step)
        _panel(grid, panel, run_groups, name, with_stat(parts, name, stat), log)
        has_uniform_twin |= {key for key, part in parts.items() if f"{name}_uniform" in part}
    if any(_cannot_choose(run_groups.runs[key]) for key in has_uniform_twin):
        grid.explain(CANNOT_CHOOSE, {"mode": "lines", "line": {"color": theme.MUTED, "width": 1.2, "dash": "dot"}})
    return grid.figure()


def _cannot_choose(run: Run) -> bool:
    depth = group(run, "depth") or xr.Dataset()
    return "alpha" not in depth and "mixing_error" in depth and is_standard(run)


def _with_ends(names: Sequence[str]) -> list[str]:
    return [*names, *(end for name in names for end in interval_names(name))]


def _with_intervals(runs: Mapping[str, Run], name: str, step: int | None) -> dict[str, xr.Dataset]:
    return {key: with_interval(part, runs[key], name, step) for key, part in each_at(runs, name, step).items()}


def dilution(
    data: Data,
    step: int | None = None,
    *,
    stat: Stat = "median",
    log: bool = True,
    seeds: Seeds = False,
    colors: Colors = None,
) -> go.Figure:
    """Draw magnitudes by depth, and what the newest source and the embedding contribute to each reader.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        stat: The summary over tokens: "median", "mean", "max" or "first".
        log: Whether the scale is logarithmic, where the values allow that.
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.
    """
    run_groups, grid = RunGroups(data, seeds, colors), PanelGrid([3, 2], PANEL_HEIGHT)
    found = at_hand(run_groups.runs, (*_with_ends(DILUTION), "unexplained", "unexplained_limit"), step)
    doubtful = {
        key: record["unexplained"].values > record["unexplained_limit"].values
        for key, record in records(found, step).items()
    }
    for panel, name in enumerate(DILUTION):
        parts = with_stat(_with_intervals(found, name, step), name, stat)
        _panel(grid, panel, run_groups, name, parts, log and name != "newest_contribution")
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
    """Draw gradients by depth, at each source's output and of its parameters, and the whole model's norm.

    An untied head, the norms and the queries belong to no source, so only the third panel counts them. Older runs do
    not store its numbers.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        stat: The summary over tokens: "median", "mean", "max" or "first".
        log: Whether the scale is logarithmic, where the values allow that.
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.
    """
    run_groups = RunGroups(data, seeds, colors)
    found = at_hand(run_groups.runs, (*GRADIENTS, *WHOLE_GRADIENTS), step)
    totals = {key: _totals(record) for key, record in records(found, step).items() if "model_grad_norm" in record}
    grid = PanelGrid([len(GRADIENTS) + bool(totals)], PANEL_HEIGHT)
    for panel, name in enumerate(GRADIENTS):
        _panel(grid, panel, run_groups, name, with_stat(each_at(found, name, step), name, stat), log)
    if totals:  # bars start at 0, so their axis is never logarithmic
        _panel(grid, len(GRADIENTS), run_groups, "gradient norm", totals, False, "gradient of the whole model")
    return grid.figure()


def _totals(record: xr.Dataset) -> xr.Dataset:
    """Return the whole model's and the head's gradient norm along `kind`, which is drawn as bars."""
    norms = [float(record[name]) for name in WHOLE_GRADIENTS]
    step = {"step": record["step"]} if "step" in record.coords else {}
    return xr.Dataset({"gradient norm": ("kind", norms)}, {"kind": list(WHOLE_GRADIENTS.values())} | step)


def dynamics(
    data: Data,
    step: int | None = None,
    *,
    stat: Stat = "median",
    log: bool = True,
    seeds: Seeds = False,
    colors: Colors = None,
) -> go.Figure:
    """Draw the paper's three panels: the loss over training, and magnitudes and gradients by depth.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        stat: The summary over tokens: "median", "mean", "max" or "first".
        log: Whether the scale is logarithmic, where the values allow that.
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.
    """
    run_groups, grid = RunGroups(data, seeds, colors), PanelGrid([3], PANEL_HEIGHT + 50)
    found = at_hand(run_groups.runs, DYNAMICS, step)
    for panel, (name, title) in enumerate(DYNAMICS.items(), start=1):
        _panel(grid, panel, run_groups, name, with_stat(each_at(found, name, step), name, stat), log, title)
    curves.main_loss(grid, 0, run_groups)
    return grid.figure()


def _panel(
    grid: PanelGrid,
    panel: int,
    run_groups: RunGroups,
    name: str,
    parts: Mapping[str, xr.Dataset],
    log: bool,
    title: str = "",
) -> None:
    """Fill one panel in the way that suits the quantity's dimension."""
    sample = next(iter(parts.values()))[name]
    require_numbers(name, sample)
    if "position" in sample.dims:
        raise InputError(f"{name} lies along position. See al.plot.by_position.")
    if sample.ndim > 1:
        raise InputError(f"{name} has the dimensions {', '.join(map(str, sample.dims))}. Plot it as a heatmap.")
    along, axis = str(sample.dims[0]) if sample.ndim else "", AXES.get(name) or theme.axis_name(name, sample)
    if along == "token":
        lines = list(
            RunGroups(run_groups.runs, False, theme.run_colors(run_groups.runs) | run_groups.colors).lines(parts, name)
        )
        xaxis, yaxis = _counts(grid, panel, lines) | theme.titled(axis), theme.titled("% of tokens")
    else:
        is_log = log and theme.suits_log(part[name] for part in parts.values())
        lines = [line.above_zero() if is_log else line for line in run_groups.lines(parts, name)]
        is_depth = along in ("reader", "source", "layer")
        xaxis = _over_depth(grid, panel, lines, name) if is_depth else _bars(grid, panel, lines)
        shown = np.concatenate([values.values for line in lines for values in line.values.values()], axis=None)
        yaxis = theme.scale_axis(is_log, shown) | theme.titled(axis)
    title = title or TITLES.get(name) or theme.literal(long_name(name, sample))
    grid.frame(panel, theme.heading(title), xaxis, yaxis)
    if not any(np.isfinite(line.values["mean"].values).any() for line in lines):
        grid.note(panel, "no values")


def _depths(part: xr.Dataset, name: str, relative: bool) -> np.ndarray:
    if "layer" in part[name].dims:  # a layer lies midway between its input and the next one's
        inputs = layer_bounds(part)
        return (inputs[:-1] + inputs[1:]) / 2 / (max(1, inputs[-1]) if relative else 1)
    depth = part["reader_depth"].values if "reader" in part[name].dims else np.arange(part.sizes["source"])
    return depth / max(1, part.sizes["source"] - 1) if relative else depth


def _over_depth(grid: PanelGrid, panel: int, lines: Sequence[Line], name: str) -> dict:
    """Draw lines over depth, and return the horizontal axis."""
    relative = len({line.parts[0].sizes["source"] for line in lines}) > 1
    for line in lines:
        part = line.parts[0]
        x, y = _depths(part, name, relative), line.values["mean"].values
        style = {
            "name": with_steps(line),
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
    grid: PanelGrid, panel: int, name: str, parts: Mapping[str, xr.Dataset], doubtful: Mapping[str, np.ndarray]
) -> None:
    relative = len({part.sizes["source"] for part in parts.values()}) > 1
    for key, part in parts.items():
        over = doubtful[key]
        x, y = _depths(part, name, relative)[over], part[name].values[over]
        _mark(grid, panel, x, y, "reader not explained by the sources", "x")


def _mark(grid: PanelGrid, panel: int, x: np.ndarray, y: np.ndarray, note: str, symbol: str) -> None:
    if len(x):
        marker = {"symbol": f"{symbol}-open", "size": 13, "color": theme.MUTED, "line": {"width": 1.5}}
        style = {"name": note, "legendgroup": note, "mode": "markers", "hoverinfo": "name", "legendrank": 2000}
        grid.add(panel, style | {"x": x, "y": y, "marker": marker})


def _kinds(line: Line) -> list[str]:
    """Return the labels of a line's bars. A single number has one blank label."""
    return np.atleast_1d(line.values.get("kind", "")).tolist()


def _bars(grid: PanelGrid, panel: int, lines: Sequence[Line]) -> dict:
    """Draw a group of bars for each kind, and return the horizontal axis."""
    kinds = list(dict.fromkeys(kind for line in lines for kind in _kinds(line)))
    width = 0.8 / len(lines)
    for number, line in enumerate(lines):
        values = {key: np.atleast_1d(column).astype(float) for key, column in line.values.data_vars.items()}
        places = [kinds.index(kind) for kind in _kinds(line)]
        x, y = np.array(places) - 0.4 + (number + 0.5) * width, values["mean"]
        bar = {"type": "bar", "x": x, "y": y, "width": 0.9 * width, "marker": {"color": line.color}}
        if "low" in values:
            ends = {"array": values["high"] - y, "arrayminus": y - values["low"]}
            bar["error_y"] = ends | {"color": theme.MUTED, "thickness": 1.5, "width": 0}
        grid.add(panel, bar | {"name": with_steps(line), "legendgroup": line.label, "hovertemplate": "%{y:.4g}"})
        if "uniform" in values:
            marker = {"color": "white", "size": 7, "line": {"color": "#30363d", "width": 1.5}}
            style = {"name": UNIFORM, "legendgroup": UNIFORM, "mode": "markers", "legendrank": 2000}
            grid.add(panel, style | {"x": x, "y": values["uniform"], "marker": marker, "hovertemplate": "%{y:.4g}"})
        line.explain_gaps(grid)
    names = [theme.literal(kind) for kind in kinds]
    return {"tickvals": list(range(len(kinds))), "ticktext": names, "showgrid": False}


def _counts(grid: PanelGrid, panel: int, lines: Sequence[Line]) -> dict:
    """Draw how many tokens have each value, and return the horizontal axis."""
    seen: set[float] = set()
    for line in lines:
        values = line.values["mean"].values
        x, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        bar = {"type": "bar", "x": x, "y": 100 * counts / max(1, counts.sum()), "marker": {"color": line.color}}
        grid.add(panel, bar | {"name": with_steps(line), "legendgroup": line.label, "hovertemplate": "%{x}: %{y:.1f}%"})
        seen |= set(x)
    if len(seen) > 16:
        return {"showgrid": False}
    return {"type": "category", "categoryarray": sorted(seen), "tickson": "boundaries", "showgrid": True}
