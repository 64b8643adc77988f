"""Curves over training."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Literal

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.evaluation import LIMIT, LOGGED, as_list, each_over, long_name, losses
from attnres_lens.analysis.queries import each_drift
from attnres_lens.analysis.regrouping import ALL, regroup
from attnres_lens.analysis.selection import Data, over_training
from attnres_lens.errors import InputError
from attnres_lens.plot import theme
from attnres_lens.plot.grid import ROW_GAP, SUBTITLE, PanelGrid, Spec
from attnres_lens.plot.lines import Colors, Line, RunGroups, Seeds, in_rows, require_numbers

Along = Literal["step", "tokens_seen"]

MAX_POINTS = 2000
#: The share of a loss curve that is its opening fall.
OPENING = 0.05
PANEL_HEIGHT = 220
LONGEST_TITLE = 32
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
#: The dashes and opacities of dense losses in the background. A broken line needs more ink to be seen.
FAINT = tuple(zip(DASHES, (0.35, 0.6, 0.8, 0.6, 0.5, 0.5), strict=True))


def history(
    data: Data,
    names: str | Sequence[str],
    *,
    along: Along = "step",
    log: bool = False,
    limit: int | None = LIMIT,
    seeds: Seeds = False,
    colors: Colors = None,
    **labels: str,
) -> go.Figure:
    """Draw any quantities over training, with a panel each. A dotted line is the value under uniform weights.

    Args:
        data: A record, a run, or a dict of them by name.
        names: One name or several, as `al.analysis.measure` takes them.
        along: The horizontal axis: "step" or "tokens_seen".
        log: Whether the scale is logarithmic, where the values allow that.
        limit: The most records to read of each run, evenly spread. None reads all.
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.
        labels: The cell, kind or summary to draw, as in `reader="final"`. Without them, a value per reader or per
            source is averaged over depth.

    Example:
        al.plot.history(runs, "mixing", reader="final", source="embed", seeds=True)
    """
    names, run_groups = as_list(names), RunGroups(data, seeds, colors)
    panels = []
    for name in names:
        parts = each_over(run_groups.runs, name, limit, None, {"stat": "median"} | labels)
        sample = next(iter(parts.values()))[name]
        require_numbers(name, sample)
        left = [str(dim) for dim in sample.dims if dim != "step"]
        chosen = [f"{dim} {theme.literal(label)}" for dim, label in labels.items() if dim != "stat"]
        if left in (["reader"], ["source"]) and not chosen:
            parts = {key: regroup(part, "kind").sel(kind=ALL) for key, part in parts.items()}
            chosen = ["mean over depth"]
        elif left == ["layer"]:
            parts = {key: part.assign({name: part[name].mean("layer", skipna=False)}) for key, part in parts.items()}
            chosen = ["mean over depth"]
        elif left:
            raise InputError(f"A curve of {name} needs a choice of {' and '.join(left)}, as in {left[0]}=….")
        title = theme.heading(theme.literal(long_name(name, sample)))
        axis = theme.axis_name(name, sample)
        if name.startswith(LOGGED):  # the user's own name keeps its case
            axis = theme.literal(_shortened(name.removeprefix(LOGGED)))
            title = f"<b>{axis}</b>"
        is_log = log and theme.suits_log(part[name] for part in parts.values())
        panels.append((run_groups.lines(parts, name), title, " · ".join(chosen), axis, is_log))
    has_subtitles = len(panels) > 1 and any(note for _, _, note, _, _ in panels)  # one line would not hold them
    grid = PanelGrid(in_rows(len(names)), PANEL_HEIGHT, row_gap=ROW_GAP + SUBTITLE * has_subtitles)
    for panel, (lines, title, note, axis, is_log) in enumerate(panels):
        title += theme.subtitle(note) if has_subtitles else note and f" · {note}"
        _panel(grid, panel, lines, along, title, axis, is_log)
    return grid.figure()


def _shortened(name: str) -> str:
    """Return a name that fits above a panel. The end of a long name is what tells it from its neighbours."""
    return name if len(name) <= LONGEST_TITLE else f"…{name[1 - LONGEST_TITLE :]}"


def drift(data: Data, *, limit: int | None = LIMIT, seeds: Seeds = False, colors: Colors = None) -> go.Figure:
    """Draw how far the mixing pattern is from its first and from its last record, and where it settles.

    Args:
        data: A record, a run, or a dict of them by name.
        limit: The most records to read of each run, evenly spread. None reads all.
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.
    """
    run_groups, grid = RunGroups(data, seeds, colors), PanelGrid([2], PANEL_HEIGHT)
    parts = each_drift(run_groups.runs, limit)
    for panel, (name, end) in enumerate({"from_first": "first", "to_last": "last"}.items()):
        title = theme.heading(f"distance from the {end} record")
        _panel(grid, panel, run_groups.lines(parts, name), "step", title, "share that differs", False)
    for line in run_groups.lines(parts, "to_last"):
        settled = np.max([part["settled_step"].item() for part in line.parts])
        if settled in line.values["step"].values:
            marker = {"symbol": "diamond", "size": 11, "color": line.color}
            spot = {"x": [settled], "y": [line.values["mean"].sel(step=settled).item()], "hovertemplate": "step %{x}"}
            grid.add(1, spot | {"name": "settled", "mode": "markers", "marker": marker, "showlegend": False})
            grid.explain("settled", {"mode": "markers", "marker": marker | {"color": theme.MUTED}})
    return grid.figure()


def loss(data: Data, *, along: Along = "step", seeds: Seeds = False, colors: Colors = None) -> go.Figure:
    """Draw each run's logged loss, held-out and training, or else the loss of its records.

    Side terms such as `aux_loss` are left to `history`. A single capture has no curve, and is left out beside runs that
    have one.

    Args:
        data: A record, a run, or a dict of them by name.
        along: The horizontal axis: "step" or "tokens_seen".
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.
    """
    return loss_grid(RunGroups(data, seeds, colors), along).figure()


def loss_grid(run_groups: RunGroups, along: Along = "step") -> PanelGrid:
    """Return the one panel of `loss`, to which more can be added."""
    grid = PanelGrid([1], 300)
    curves = _losses(run_groups, along)
    if not curves:
        raise InputError("There is no loss to plot. Log one with rec.log(step, loss=loss).")
    front_label = next(iter(curves))
    front_colors = {line.color for line in curves[front_label]}
    dashes, faint_looks = cycle(DASHES), cycle(FAINT)
    for label, lines in curves.items():
        # Beside a sparse held-out curve, the dense training loss is the background, unless it is all a run has.
        is_background = label != front_label and _fewest_points(lines) > 4 * _fewest_points(curves[front_label])
        if is_background:
            dash, opacity = next(faint_looks)
            style: Spec = {"line": {"width": 1, "dash": dash}, "opacity": opacity}
        else:
            style = {"line": {"dash": next(dashes)}}
        for line in lines:
            own: Spec = {}
            if is_background:
                line = replace(line, values=line.values[["mean"]])
                own = {"mode": "lines"} | ({} if line.color in front_colors else {"opacity": 1})
            _draw(grid, 0, line, along, style | own, f" · {label}")
        if len(curves) > 1:
            grid.explain(label, style | {"mode": "lines", "line": style["line"] | {"color": theme.MUTED}})
    yaxis = _past_the_start(grid, 0) | theme.titled("loss" if len(curves) > 1 else front_label)
    grid.frame(0, "", theme.titled(along.replace("_", " ")), yaxis)
    return grid


def _fewest_points(lines: Iterable[Line]) -> int:
    return min(line.values.sizes["step"] for line in lines)


def main_loss(grid: PanelGrid, panel: int, run_groups: RunGroups) -> None:
    """Draw one kind of loss: of those that most runs have, the sparsest, which is the held-out one if any is."""
    curves = _losses(run_groups)
    label = max(curves, key=lambda kind: len(curves[kind]), default="loss")
    for line in curves.get(label, []):
        mode = "lines" if line.values.sizes["step"] > 1 else "markers"
        _draw(grid, panel, line, "step", {"showlegend": False, "mode": mode}, points=MAX_POINTS // 3)
    grid.frame(panel, theme.heading("loss"), theme.titled("step"), _past_the_start(grid, panel) | theme.titled(label))
    if not curves:
        grid.note(panel, "no loss over steps")


def _past_the_start(grid: PanelGrid, panel: int) -> Spec:
    """Return a range for a loss axis that may cut off the opening fall, which would flatten all that follows."""
    in_panel = [trace for trace in grid.traces if trace["xaxis"] == grid.refs(panel)[0]]
    curves = [(trace["x"], trace["y"]) for trace in in_panel if isinstance(trace["y"], np.ndarray)]
    if not curves or min(len(y) for _, y in curves) < 10:
        return {}
    lows, highs = [], []
    for x, y in curves:
        known = np.isfinite(x + y)
        if known.any():
            is_later = x >= x[known].min() + OPENING * np.ptp(x[known])
            lows.append(y[known].min())
            highs.append(y[known & is_later].max())
    low, high = min(lows, default=0), max(highs, default=0)
    return {"range": [low - 0.06 * (high - low), high + 0.15 * (high - low)]} if high - low > 0.01 * abs(high) else {}


def _losses(run_groups: RunGroups, along: Along = "step") -> dict[str, list[Line]]:
    """Return the loss curves by a label that is safe for plotly, the sparsest first."""
    parts: dict[str, dict[str, xr.Dataset]] = {}
    for key, run in over_training(run_groups.runs).items():
        for label, part in losses(run, along == "tokens_seen").items():
            parts.setdefault(theme.literal(label), {})[key] = part
    order = sorted(parts, key=lambda label: np.median([part.sizes["step"] for part in parts[label].values()]))
    return {label: list(run_groups.lines(parts[label], "loss")) for label in order}


def _panel(grid: PanelGrid, panel: int, lines: Iterable[Line], along: Along, title: str, axis: str, log: bool) -> None:
    shown = np.concatenate([_draw(grid, panel, line, along, {}) for line in lines])
    yaxis = theme.scale_axis(log, shown) if log or not _is_lively(shown) else {}
    grid.frame(panel, title, theme.titled(along.replace("_", " ")), yaxis | theme.titled(axis))
    if not np.isfinite(shown).any():
        grid.note(panel, "no values")


def _is_lively(values: np.ndarray) -> bool:
    """Return whether the values vary. If not, the axis starts at 0, so that rounding noise cannot fill it."""
    known = values[np.isfinite(values)]
    return bool(known.size and np.ptp(known) > 0.01 * abs(known).max())


def _draw(
    grid: PanelGrid, panel: int, line: Line, along: Along, style: Spec, note: str = "", points: int = MAX_POINTS
) -> np.ndarray:
    """Draw one line, thinned to about `points`, and return the values that were drawn."""
    if along not in ("step", "tokens_seen"):
        raise InputError(f"along must be step or tokens_seen; got {along!r}.")
    line = replace(line, values=line.values.isel(step=thinned(line.values["mean"].values, points)))
    x = line.values["step"].values
    if along == "tokens_seen":
        x = _tokens_seen(line, x)
        if np.isnan(x).all():
            raise InputError(f"{line.label} does not say how many tokens it has seen. Plot it along step.")
    plain = {
        "mode": "lines+markers" if len(x) < 25 else "lines",
        "marker": {"size": 4},
        "hovertemplate": f"{along.replace('_', ' ')} %{{x:,}}{note}: %{{y:.4g}}",
    }
    line.draw(grid, panel, x, plain | style)
    return line.values["mean"].values.astype(float)


def thinned(values: np.ndarray, points: int) -> np.ndarray:
    """Return the places of each stretch's least and greatest point, so that spikes survive, and of the two ends."""
    if values.size <= points:
        return np.arange(values.size)
    width = math.ceil(values.size / (points // 2 - 1))
    stretches = np.pad(values, (0, -values.size % width), mode="edge").reshape(-1, width)
    extremes = np.arange(len(stretches)) * width + [stretches.argmin(axis=1), stretches.argmax(axis=1)]
    return np.unique(np.r_[0, extremes.ravel(), values.size - 1].clip(max=values.size - 1))


def _tokens_seen(line: Line, steps: np.ndarray) -> np.ndarray:
    """Return the tokens seen at each step, from the first seed that knows."""
    seen = np.full(len(steps), np.nan)
    for part in line.parts:
        seen = np.where(np.isnan(seen), part["tokens_seen"].reindex(step=steps).values, seen)
    return seen
