"""Ablations: what the loss does when a part of the mixing is taken away."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.effects import by_text, each_ablation
from attnres_lens.analysis.selection import Data
from attnres_lens.errors import InputError
from attnres_lens.plot import scales, theme
from attnres_lens.plot.grid import PanelGrid, Spec
from attnres_lens.plot.lines import Colors, in_rows

PANEL_HEIGHT, MATRIX_HEIGHT = 230, 320
EDITS = {"zero": "zeroed", "mean": "replaced by its mean", "renormalise": "removed, with alpha renormalised"}
NAMED_POINTS = 3
OTHER_TEXTS = "made on different texts, each with a scale of its own"


@dataclass(frozen=True)
class ChangeAxis:
    """The axis of the change in loss. With a `knee` it is logarithmic beyond that, on both sides of 0."""

    knee: float | None
    spec: Spec

    @classmethod
    def of(cls, results: Mapping[str, xr.Dataset], log: bool) -> "ChangeAxis":
        names = ("loss_change", "loss_change_low", "loss_change_high", "estimate")
        values = _all_values(results, names)
        known = np.r_[0, _least_reach(results), values[np.isfinite(values)]]
        power = round(math.log10(abs(known).max()))
        axis = cls(10.0 ** (power - 3) if log else None, {"zeroline": True, "zerolinecolor": theme.MUTED})
        low, high = axis.place(np.array([known.min(), known.max()]))
        axis.spec.update(range=[low - 0.06 * (high - low), high + 0.12 * (high - low)], zerolinewidth=1)
        if log:
            ticks = np.array(
                [0, *(sign * 10.0**exponent for exponent in range(power - 3, power + 1) for sign in (-1, 1))]
            )
            axis.spec.update(tickvals=axis.place(ticks), ticktext=[f"{tick:g}" for tick in ticks])
        return axis

    def place(self, values: np.ndarray) -> np.ndarray:
        """Return where these values lie on the axis."""
        return values if self.knee is None else np.arcsinh(2 * values / self.knee)

    def titled(self) -> Spec:
        return self.spec | theme.titled("change in loss" + (" (log beyond ±" + f"{self.knee:g})" if self.knee else ""))


def ablation(
    data: Data, kind: str | None = None, step: int | None = None, *, log: bool = False, colors: Colors = None
) -> go.Figure:
    """Draw the change in loss under each edit: a panel for each run. Runs on the same text share one scale.

    Edges give the first-order matrix, with a disc in the colour of the exact value on each cell that was run.

    Args:
        data: A result of `al.ablate`, a run that stores some, or a dict of either by name.
        kind: Which stored ablation, such as "source-zero". By default, the first that any run has.
        step: Each run gives its latest ablation up to this step, or its first if all come later.
        log: Whether the change in loss is logarithmic on both sides of 0.
        colors: A colour for each run, by its name.
    """
    results = each_ablation(data, kind, step)
    if any(result.attrs["by"] == "edge" for result in results.values()):
        return _edges(results)
    colors, axes = theme.run_colors(results) | dict(colors or {}), _axes(results, log)
    grid = PanelGrid(in_rows(len(results)), PANEL_HEIGHT, gap=0.07, row_gap=120)
    for panel, (key, result) in enumerate(results.items()):
        labels, axis = result[result["loss_change"].dims[0]], axes[key]
        grid.add(panel, _exact(key, result, axis, colors[key]) | {"x": scales.names(labels)})
        xaxis = scales.labelled(labels, False, ticks=36 // in_rows(len(results))[0]) | theme.titled(_edit(result))
        _frame(grid, panel, results, xaxis, axes)
    return _finish(grid, results)


def weight_against_effect(
    data: Data, kind: str | None = None, step: int | None = None, *, log: bool = False, colors: Colors = None
) -> go.Figure:
    """Draw the mean weight of each thing that was removed, against what its removal costs.

    Args:
        data: A result of `al.ablate`, a run that stores some, or a dict of either by name.
        kind: Which stored ablation, such as "source-zero". By default, the first that any run has.
        step: Each run gives its latest ablation up to this step, or its first if all come later.
        log: Whether the change in loss is logarithmic on both sides of 0.
        colors: A colour for each run, by its name.
    """
    results = each_ablation(data, kind, step)
    if any("weight" not in result for result in results.values()):
        raise InputError("An ablation of alpha removes nothing, so it has no weight. Ablate sources, blocks or edges.")
    colors, axes = theme.run_colors(results) | dict(colors or {}), _axes(results, log)
    weights = _all_values(results, ["weight"])
    low, high = (pick(np.r_[0, 0.1, weights[np.isfinite(weights)]]) for pick in (np.min, np.max))
    grid = PanelGrid(in_rows(len(results)), PANEL_HEIGHT, gap=0.07, row_gap=120)
    for panel, (key, result) in enumerate(results.items()):
        axis = axes[key]
        x, names, change = result["weight"].values.ravel(), _names(result), result["loss_change"].values.ravel()
        if "estimate" in result:
            estimate = result["estimate"].values.ravel()
            rest = np.isfinite(estimate) & np.isnan(change)
            faint = {"x": x[rest], "y": axis.place(estimate[rest]), "text": names[rest], "customdata": estimate[rest]}
            faint |= {"mode": "markers", "marker": {"color": theme.MUTED, "size": 4, "opacity": 0.45}}
            grid.add(panel, faint | {"name": "first-order estimate", "hovertemplate": "%{text}: %{customdata:+.3g}"})
        is_run = np.isfinite(change)
        grid.add(panel, _exact(key, result, axis, colors[key], is_run) | {"x": x[is_run]})
        span = [low - 0.06 * (high - low), high + 0.06 * (high - low)]
        _frame(grid, panel, results, {"range": span} | theme.titled(f"mean weight of the {result.by}"), axes)
        spots = np.c_[(x - low) / (high - low), axis.place(change) / np.ptp(axis.spec["range"])]
        width = 0.07 * min(3, len(results)) * result["loss_change"].ndim
        for at in _apart(spots, np.argsort(-abs(np.nan_to_num(change)))[: is_run.sum()], width):
            side = {"xanchor": "right", "xshift": -6} if spots[at, 0] > 0.6 else {"xanchor": "left", "xshift": 6}
            refs = dict(zip(("xref", "yref"), grid.refs(panel), strict=True))
            grid.note(panel, names[at], x=x[at], y=axis.place(change)[at], font={"size": 11}, **refs, **side)
    return _finish(grid, results)


def _by_text(results: Mapping[str, xr.Dataset]) -> list[dict[str, xr.Dataset]]:
    return [{key: results[key] for key in keys} for keys in by_text(results)]


def _axes(results: Mapping[str, xr.Dataset], log: bool) -> dict[str, ChangeAxis]:
    """Return each run's axis. A change in loss compares only on the same tokens, so only then is an axis shared."""
    axes: dict[str, ChangeAxis] = {}
    for alike in _by_text(results):
        axes |= dict.fromkeys(alike, ChangeAxis.of(alike, log))
    return axes


def _finish(grid: PanelGrid, results: Mapping[str, xr.Dataset], **layout: Spec) -> go.Figure:
    if len(by_text(results)) > 1:
        marker = {"symbol": "triangle-up-open", "size": 9, "color": theme.ALERT}
        grid.explain(OTHER_TEXTS, {"mode": "markers", "marker": marker})
    return grid.figure(**layout)  # type: ignore[arg-type]


def _apart(spots: np.ndarray, order: np.ndarray, width: float) -> list[int]:
    """Return the first few points whose labels, of this `width`, cover no other point or label."""
    chosen: list[int] = []
    for at in order[: 3 * NAMED_POINTS]:
        across, down = (spots - spots[at]).T
        ahead = -across if spots[at, 0] > 0.6 else across
        is_covered = (abs(down) < 0.04) & (ahead > 0) & (ahead < width)
        is_near = (abs(down[chosen]) < 0.07) & (abs(across[chosen]) < 2 * width)
        if np.isfinite(spots[at]).all() and not is_covered.any() and not is_near.any():
            chosen.append(at)
    return chosen[:NAMED_POINTS]


def _all_values(results: Mapping[str, xr.Dataset], names: Sequence[str]) -> np.ndarray:
    arrays = [result[name].values for result in results.values() for name in names if name in result]
    return np.concatenate(arrays, axis=None)


def _least_reach(results: Mapping[str, xr.Dataset]) -> float:
    """Return how far a scale must reach, so that rounding cannot look like an effect."""
    return max(1e-3, *(10 * _floor(result) for result in results.values()))


def _floor(result: xr.Dataset) -> float:
    """Return the size of the change under an empty edit. Less than that is noise."""
    return float(np.nan_to_num(abs(result["rounding"].item())))


def _edit(result: xr.Dataset) -> str:
    return "alpha, forced to be" if result.attrs["by"] == "alpha" else f"{result.by}, {EDITS[result.how]}"


def _names(result: xr.Dataset) -> np.ndarray:
    labels = [scales.names(result[dim]) for dim in result["loss_change"].dims]
    return np.array(labels[0] if len(labels) == 1 else [f"{a} ← {b}" for a in labels[0] for b in labels[1]])


def _exact(key: str, result: xr.Dataset, axis: ChangeAxis, color: str, where: np.ndarray | slice = slice(None)) -> Spec:
    """Return a trace of the changes that were measured by running the edit, with their intervals."""
    values = np.array([result[f"loss_change{end}"].values.ravel()[where] for end in ("", "_low", "_high")])
    y, low, high = axis.place(values)
    return {
        "y": y,
        "error_y": {"array": high - y, "arrayminus": y - low, "color": color, "thickness": 1.2, "width": 0},
        "text": _names(result)[where],
        "customdata": values.T,
        "hovertemplate": "%{text}: %{customdata[0]:+.3g} [%{customdata[1]:+.3g}, %{customdata[2]:+.3g}]",
        "mode": "markers",
        "marker": {"color": color, "size": 7 if len(y) <= 40 else 4},
        "name": theme.literal(key),
        "showlegend": False,
    }


def _title(key: str, results: Mapping[str, xr.Dataset]) -> str:
    result, texts = results[key], by_text(results)
    rounding = "unknown" if np.isnan(result["rounding"].item()) else f"{_floor(result):.1g}"
    count = int(result["n_sequences"])
    basis = f"{count} sequences" if count > 1 else "no interval"
    text = next(f"text {number} · " for number, keys in enumerate(texts, 1) if key in keys) if len(texts) > 1 else ""
    return theme.panel_title(key, result, f"{text}{basis} · rounding {rounding}", room=32)


def _frame(
    grid: PanelGrid, panel: int, results: Mapping[str, xr.Dataset], xaxis: Spec, axes: Mapping[str, ChangeAxis]
) -> None:
    keys = list(results)
    key = keys[panel]
    result, axis = results[key], axes[key]
    is_as_to_the_left = not grid.is_leftmost(panel) and axes[keys[panel - 1]] is axis
    grid.frame(panel, _title(key, results), xaxis, axis.spec if is_as_to_the_left else axis.titled())
    x, y = grid.refs(panel)
    reach = float(axis.place(np.array(_floor(result))))
    strip = {"type": "rect", "xref": f"{x} domain", "yref": y, "x0": 0, "x1": 1, "y0": -reach, "y1": reach}
    grid.layout["shapes"].append(strip | {"fillcolor": theme.MUTED, "opacity": 0.25, "line": {"width": 0}})


def _edges(results: Mapping[str, xr.Dataset]) -> go.Figure:
    color_axes, axis_of_run = _color_axes(results)
    grid = PanelGrid(in_rows(len(results)), MATRIX_HEIGHT, row_gap=120)
    for panel, (key, result) in enumerate(results.items()):
        readers, columns = (result[dim] for dim in result["estimate"].dims)
        x, y = np.array(scales.names(columns)), np.array(scales.names(readers))
        cells: Spec = {"type": "heatmap", "x": x, "y": y, "z": result["estimate"].values, "coloraxis": axis_of_run[key]}
        cells |= {"xgap": int(len(x) <= 40), "ygap": int(len(x) <= 40), "hoverongaps": False}
        grid.add(panel, cells | {"name": theme.literal(key), "hovertemplate": "%{y} ← %{x}: about %{z:+.3g}"})
        is_run = np.isfinite(result["loss_change"].values)
        rows, across = np.nonzero(is_run)
        exact = _exact(key, result, ChangeAxis(None, {}), theme.MUTED, is_run.ravel())
        rim = {"size": max(5, min(12, 190 // len(y))), "line": {"color": "#24292f", "width": 1}}
        marker = rim | {"color": exact.pop("y"), "coloraxis": axis_of_run[key]}
        grid.add(panel, exact | {"x": x[across], "y": y[rows], "marker": marker, "error_y": {"visible": False}})
        grid.explain("run exactly: the disc has that value", {"mode": "markers", "marker": rim | {"color": "white"}})
        axes = scales.labelled(columns, False), scales.labelled(readers, True)
        down = theme.titled("reader") if grid.is_leftmost(panel) else {}
        grid.frame(
            panel, _title(key, results), axes[0] | theme.titled(f"{columns.name}, {EDITS[result.how]}"), axes[1] | down
        )
    return _finish(grid, results, **color_axes)


def _color_axes(results: Mapping[str, xr.Dataset]) -> tuple[dict[str, Spec], dict[str, str]]:
    """Return a colour axis for each text by its name in plotly, and each run's name. Their bars stand in one column."""
    texts = _by_text(results)
    axes: dict[str, Spec] = {}
    axis_of_run: dict[str, str] = {}
    for number, alike in enumerate(texts):
        name = f"coloraxis{number + 1}" if number else "coloraxis"
        scale = scales.linear(_all_values(alike, ("estimate", "loss_change")), _least_reach(alike), signed=True)
        if len(texts) == 1:
            axes[name] = scale.axis("change in loss, to first order", MATRIX_HEIGHT)
        else:
            axes[name] = scale.axis(f"change, text {number + 1}", MATRIX_HEIGHT)
            axes[name]["colorbar"] |= {"lenmode": "fraction", "len": 0.9 / len(texts), "y": 1 - number / len(texts)}
        axis_of_run |= dict.fromkeys(alike, name)
    return axes, axis_of_run
