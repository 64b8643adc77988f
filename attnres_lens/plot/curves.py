"""Curves over training."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Literal

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.evaluation import LIMIT, as_list, each_over, long_name, losses
from attnres_lens.analysis.queries import each_drift
from attnres_lens.analysis.regrouping import ALL, regroup
from attnres_lens.analysis.selection import Data, over_training
from attnres_lens.errors import InputError
from attnres_lens.plot import theme
from attnres_lens.plot.grid import ROW_GAP, SUBTITLE, Grid, Spec
from attnres_lens.plot.lines import Colors, Line, RunGroups, Seeds, in_rows, require_numbers

Along = Literal["step", "tokens_seen"]

MAX_POINTS = 2000
#: The share of a loss curve that is its opening fall.
OPENING = 0.05
PANEL_HEIGHT = 220
DASHES = ("solid", "dash", "dot", "dashdot")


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
    """Any quantities over training, with a panel each. A dotted line is the value under uniform weights.

    `labels` choose a cell, as in `reader="final", source="embed"`, or a kind or a statistic. Without them, a value per
    reader or per source is averaged over depth.
    """
    names, cast = as_list(names), RunGroups(data, seeds, colors)
    panels = []
    for name in names:
        parts = each_over(cast.runs, name, limit, None, {"stat": "median"} | labels)
        sample = next(iter(parts.values()))[name]
        require_numbers(name, sample)
        left = [str(it) for it in sample.dims if it != "step"]
        chosen = [f"{dim} {theme.literal(label)}" for dim, label in labels.items() if dim != "stat"]
        if left in (["reader"], ["source"]) and not chosen:
            parts = {key: regroup(it, "kind").sel(kind=ALL) for key, it in parts.items()}
            chosen = ["mean over depth"]
        elif left:
            raise InputError(f"A curve of {name} needs a choice of {' and '.join(left)}, as in {left[0]}=….")
        title = theme.heading(theme.literal(long_name(name, sample)))
        panels.append((cast.lines(parts, name), title, " · ".join(chosen), theme.axis_name(name, sample)))
    has_subtitles = len(panels) > 1 and any(note for _, _, note, _ in panels)  # one line would not hold them
    grid = Grid(in_rows(len(names)), PANEL_HEIGHT, row_gap=ROW_GAP + SUBTITLE * has_subtitles)
    for panel, (lines, title, note, axis) in enumerate(panels):
        title += theme.subtitle(note) if has_subtitles else note and f" · {note}"
        _panel(grid, panel, lines, along, title, axis, log)
    return grid.figure()


def drift(data: Data, *, limit: int | None = LIMIT, seeds: Seeds = False, colors: Colors = None) -> go.Figure:
    """How far the mixing pattern is from its first and from its last record, and where it settles."""
    cast, grid = RunGroups(data, seeds, colors), Grid([2], PANEL_HEIGHT)
    parts = each_drift(cast.runs, limit)
    for panel, (name, end) in enumerate({"from_first": "first", "to_last": "last"}.items()):
        title = theme.heading(f"distance from the {end} record")
        _panel(grid, panel, cast.lines(parts, name), "step", title, "share that differs", False)
    for line in cast.lines(parts, "to_last"):
        settled = np.max([it["settled_step"].item() for it in line.parts])
        if settled in line.values["step"].values:
            marker = {"symbol": "diamond", "size": 11, "color": line.color}
            spot = {"x": [settled], "y": [line.values["mean"].sel(step=settled).item()], "hovertemplate": "step %{x}"}
            grid.add(1, spot | {"name": "settled", "mode": "markers", "marker": marker, "showlegend": False})
            grid.explain("settled", {"mode": "markers", "marker": marker | {"color": theme.MUTED}})
    return grid.figure()


def loss(data: Data, *, along: Along = "step", seeds: Seeds = False, colors: Colors = None) -> go.Figure:
    """Each logged scalar with "loss" in its name or, for a run without any, the loss of its records.

    A single capture has no curve, and is left out beside runs that have one.
    """
    cast, grid = RunGroups(data, seeds, colors), Grid([1], 300)
    curves = _losses(cast, along)
    if not curves:
        raise InputError("There is no loss to plot. Log one with rec.log(step, loss=loss).")
    sparsest = min(it.values.sizes["step"] for it in next(iter(curves.values())))
    dashes, in_front = cycle(DASHES), {it.color for it in next(iter(curves.values()))}
    for label, lines in curves.items():
        # Beside a sparse held-out curve, the dense training loss is the background, unless it is all a run has.
        is_background = label != next(iter(curves)) and min(it.values.sizes["step"] for it in lines) > 4 * sparsest
        style: Spec = {"line": {"width": 1}, "opacity": 0.35} if is_background else {"line": {"dash": next(dashes)}}
        for line in lines:
            own: Spec = {}
            if is_background:
                line = replace(line, values=line.values[["mean"]])
                own = {"mode": "lines"} | ({} if line.color in in_front else {"opacity": 1})
            _draw(grid, 0, line, along, style | own, f" · {label}")
        if len(curves) > 1:
            grid.explain(label, style | {"mode": "lines", "line": style["line"] | {"color": theme.MUTED}})
    yaxis = _past_the_start(grid, 0) | theme.titled("loss" if len(curves) > 1 else label)
    grid.frame(0, "", theme.titled(along.replace("_", " ")), yaxis)
    return grid.figure()


def main_loss(grid: Grid, panel: int, cast: RunGroups) -> None:
    """One kind of loss: of those that most runs have, the sparsest, which is the held-out one if there is any."""
    curves = _losses(cast)
    label = max(curves, key=lambda it: len(curves[it]), default="loss")
    for line in curves.get(label, []):
        mode = "lines" if line.values.sizes["step"] > 1 else "markers"
        _draw(grid, panel, line, "step", {"showlegend": False, "mode": mode}, points=MAX_POINTS // 3)
    grid.frame(panel, theme.heading("loss"), theme.titled("step"), _past_the_start(grid, panel) | theme.titled(label))
    if not curves:
        grid.note(panel, "no loss over steps")


def _past_the_start(grid: Grid, panel: int) -> Spec:
    """The first steps' fall would flatten all that follows, so it may leave the axis. Later spikes never do."""
    lines = [it for it in grid.traces if it["xaxis"] == grid.refs(panel)[0] and isinstance(it["y"], np.ndarray)]
    if not lines or min(len(it["y"]) for it in lines) < 10:
        return {}
    known = [(it["x"][ok], it["y"][ok]) for it in lines if (ok := np.isfinite(it["x"] + it["y"])).any()]
    later = [y[x >= x.min() + OPENING * np.ptp(x)].max() for x, y in known]
    low, high = min((y.min() for _, y in known), default=0), max(later, default=0)
    return {"range": [low - 0.06 * (high - low), high + 0.15 * (high - low)]} if high - low > 0.01 * abs(high) else {}


def _losses(cast: RunGroups, along: Along = "step") -> dict[str, list[Line]]:
    """By a label that is safe for plotly, the sparsest first."""
    parts: dict[str, dict[str, xr.Dataset]] = {}
    for key, run in over_training(cast.runs).items():
        for label, part in losses(run, along == "tokens_seen").items():
            parts.setdefault(theme.literal(label), {})[key] = part
    order = sorted(parts, key=lambda label: np.median([it.sizes["step"] for it in parts[label].values()]))
    return {label: list(cast.lines(parts[label], "loss")) for label in order}


def _panel(grid: Grid, panel: int, lines: Iterable[Line], along: Along, title: str, axis: str, log: bool) -> None:
    shown = np.concatenate([_draw(grid, panel, line, along, {}) for line in lines])
    yaxis = theme.scale_axis(log, shown) if log or not _is_lively(shown) else {}
    grid.frame(panel, title, theme.titled(along.replace("_", " ")), yaxis | theme.titled(axis))
    if not np.isfinite(shown).any():
        grid.note(panel, "no values")


def _is_lively(values: np.ndarray) -> bool:
    """If not, the axis starts at 0, so that rounding noise around a constant cannot fill it."""
    known = values[np.isfinite(values)]
    return bool(known.size and np.ptp(known) > 0.01 * abs(known).max())


def _draw(
    grid: Grid, panel: int, line: Line, along: Along, style: Spec, note: str = "", points: int = MAX_POINTS
) -> np.ndarray:
    if along not in ("step", "tokens_seen"):
        raise InputError(f"along must be step or tokens_seen; got {along!r}.")
    line = replace(line, values=line.values.isel(step=_thinned(line.values["mean"].values, points)))
    x = line.values["step"].values
    if along == "tokens_seen":
        x = line.parts[0]["tokens_seen"].sel(step=x).values
        if np.isnan(x).all():
            raise InputError(f"{line.label} does not say how many tokens it has seen. Plot it along step.")
    plain = {
        "mode": "lines+markers" if len(x) < 25 else "lines",
        "marker": {"size": 4},
        "hovertemplate": f"{along.replace('_', ' ')} %{{x:,}}{note}: %{{y:.4g}}",
    }
    line.draw(grid, panel, x, plain | style)
    return line.values["mean"].values.astype(float)


def _thinned(values: np.ndarray, points: int) -> np.ndarray:
    """The places of each stretch's least and greatest point, so that spikes survive, and of the two ends."""
    if values.size <= points:
        return np.arange(values.size)
    width = -(-values.size // (points // 2 - 1))
    stretches = np.pad(values, (0, -values.size % width), mode="edge").reshape(-1, width)
    extremes = np.arange(len(stretches)) * width + [stretches.argmin(axis=1), stretches.argmax(axis=1)]
    return np.unique(np.r_[0, extremes.ravel(), values.size - 1].clip(max=values.size - 1))
