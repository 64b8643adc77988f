"""Depth-mixing heatmaps: readers down, sources or blocks across, runs side by side on one colour scale."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.catalog import QUANTITIES
from attnres_lens.analysis.evaluation import each_at
from attnres_lens.analysis.joining import warn_if_unlike
from attnres_lens.analysis.queries import UNPAIRED, cells_of, subtract
from attnres_lens.analysis.selection import Data, Run, by_name, part_of_record, records
from attnres_lens.errors import InputError
from attnres_lens.plot import scales, theme
from attnres_lens.plot.grid import PanelGrid, Spec
from attnres_lens.plot.matrices import PAIRS, pair_heatmaps, scale_of_pairs
from attnres_lens.plot.names import short_names
from attnres_lens.plot.scales import ColorScale
from attnres_lens.schema import SIGNIFICANT, Status

Across = Literal["source", "block"] | None

RUNS_ACROSS = 4
PANEL_HEIGHT, LONE_HEIGHT = 215, 300
SYMBOLS = {"mixing": "M", "contribution": "‖M v‖ / ‖h‖", "signed_share": "⟨M v, h⟩ / ‖h‖²"}
#: These are of whole vectors, and so no mean over heads.
SIZES = ("contribution", "signed_share")
#: The least that a scale reaches.
LEAST = dict.fromkeys(("mixing", "alpha", "contribution", "share", "signed_share", "query_similarity"), 1.0)
LEAST |= {"mixing_std": 0.1, "alpha_std": 0.1}
LEAST_DIFFERENCE = 0.05
TRUST = ("status", "mixing_error", "unexplained", "unexplained_limit")


def mixing(data: Data, step: int | None = None) -> go.Figure:
    """Draw the mean mixing matrix M. A standard residual is 1 everywhere; cells that a reader cannot see are blank.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
    """
    return heatmap(data, "mixing", step)


def alpha(data: Data, step: int | None = None) -> go.Figure:
    """Draw the mean softmax weight on each block, for the runs that have one.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
    """
    return heatmap(data, "alpha", step)


def contribution(data: Data, step: int | None = None) -> go.Figure:
    """Draw what each source really adds to each reader, `‖M v‖ / ‖h‖`, which compares across schemes.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
    """
    return heatmap(data, "contribution", step)


def heatmap(data: Data, name: str, step: int | None = None, *, by: Across = None) -> go.Figure:
    """Draw any matrix, for the runs that have it, on one colour scale.

    Args:
        data: A record, a run, or a dict of them by name.
        name: A matrix of `al.analysis.QUANTITIES`, such as `share`.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        by: Regroups the values by "source" or by "block".
    """
    runs = by_name(data)
    parts = each_at(runs, name, step, by)
    if _is_of_pairs(parts, name):
        return pair_heatmaps(parts, name, scale_of_pairs(parts, name), name)
    return matrices(parts, runs, name, step)


def _is_of_pairs(parts: Mapping[str, xr.Dataset], name: str) -> bool:
    return name != "query_similarity" and next(iter(parts.values()))[name].dims in PAIRS


def dims_of(name: str) -> tuple[str, ...]:
    """Return the dimensions of a built-in quantity, and none for any other name."""
    return QUANTITIES[name].dims if name in QUANTITIES else ()


def matrices(parts: dict[str, xr.Dataset], runs: Mapping[str, Run], name: str, step: int | None) -> go.Figure:
    """Draw matrices that have been read already. `runs` say how far each cell can be trusted."""
    _require_matrix(next(iter(parts.values()))[name])
    parts = {key: part.assign(_trust(runs[key], step)) for key, part in parts.items()}
    values = np.concatenate([part[name].values.ravel() for part in parts.values()])
    if name == "ratio_to_uniform":
        scale = scales.ratio(values)
    else:
        signed = name == "query_similarity" or any(_has_negatives(part, name) for part in parts.values())
        scale = scales.linear(values, LEAST.get(name.removeprefix("token_"), 0.0), signed)
    return _figure(parts, name, scale, SYMBOLS.get(name.removeprefix("token_"), name))


def difference(data: Data, name: str, step: int | None = None, *, by: Across = None) -> go.Figure:
    """Draw a matrix of the first of two runs minus the second's, on a diverging scale.

    Args:
        data: A dict of two runs by name.
        name: A matrix of `al.analysis.QUANTITIES`, such as `share`.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        by: Regroups the values by "source" or by "block".
    """
    warn_if_unlike(data)
    part, found = subtract(data, name, step, by), records(data, step)
    if _is_of_pairs({"": part}, name):
        scale = scales.linear(part[name].values, LEAST_DIFFERENCE, True)
        return pair_heatmaps({" − ".join(found): part}, name, scale, f"Δ {name}")
    _require_matrix(part[name])
    heads = {key: theme.of_heads(record["mixing"]) if name not in SIZES else "" for key, record in found.items()}
    labels = short_names(tuple(found))
    title = " − ".join(
        f"<b>{theme.literal(labels[key])}</b>{theme.at_step(record)}{heads[key]}" for key, record in found.items()
    )
    errors = [float(record["mixing_error"].fillna(0).max()) for record in found.values() if name in ("mixing", "alpha")]
    scale = scales.linear(part[name].values, max(LEAST_DIFFERENCE, SIGNIFICANT * math.hypot(*errors)), True)
    stretched = " · at equal relative depth" if len({record.sizes["source"] for record in found.values()}) > 1 else ""
    return _figure({"difference": part}, name, scale, f"Δ {SYMBOLS.get(name, name)}", title + stretched)


def _require_matrix(values: xr.DataArray) -> None:
    if values.dims not in (("reader", "source"), ("reader", "block"), ("reader", "other_reader")):
        raise InputError(f"{values.name} is not a matrix over readers. Plot its profile or its history.")


def _trust(run: Run, step: int | None) -> dict[str, xr.Variable]:
    """Read the variables that say which cells are unknown, not finite or doubtful."""
    record = part_of_record(run, TRUST, step)
    assert record is not None
    return {name: record.variables[name].compute() for name in TRUST}


def _has_negatives(part: xr.Dataset, name: str) -> bool:
    """Return whether any cell is below 0 by more than its error."""
    noise = SIGNIFICANT * part["mixing_error"].fillna(0).values
    is_like_mixing = "source" in part[name].dims
    return bool((part[name].values < -(noise if is_like_mixing else noise.max(axis=1, keepdims=True)) - 1e-3).any())


def columns_for(count: int) -> int:
    """Return how many runs go side by side, so that as few rows as will do are filled evenly."""
    return math.ceil(count / math.ceil(count / RUNS_ACROSS))


def _figure(parts: dict[str, xr.Dataset], name: str, scale: ColorScale, symbol: str, heading: str = "") -> go.Figure:
    """Lay out each run's matrix, with the pre-MLP readers in a panel of their own."""
    is_split = name != "query_similarity" and any("mlp" in part["reader_kind"].values for part in parts.values())
    halves = 2 if is_split else 1
    is_lone, across = len(parts) == 1, columns_for(len(parts))
    # A lone run has room for its two panels side by side.
    rows = [halves] if is_lone else [across] * (math.ceil(len(parts) / across) * halves)
    height = LONE_HEIGHT if is_lone or not is_split else PANEL_HEIGHT
    grid = PanelGrid(rows, height, gap=0.1 if is_lone else 0.075, row_gap=72 if len(rows) == halves else 108)
    x_ticks = 17 if rows[0] < 3 else 26 // across + 1
    kinds_to_the_left = ["", ""]
    grid.stacking = []  # a run's two panels stay together
    for index, (key, whole) in enumerate(parts.items()):
        is_mlp = (whole["reader_kind"].values == "mlp") & is_split
        note = theme.of_heads(whole[name]) + (" · scale by convention" if whole["reader_normed"].values.any() else "")
        title = heading or theme.panel_title(key, whole, note, room=90 // across)
        row, column = divmod(index, across)
        for half, readers in enumerate([~is_mlp, is_mlp][:halves]):
            if not readers.any():
                continue
            panel = half if is_lone else (row * halves + half) * across + column
            grid.stacking.append(panel)
            part = whole.isel(reader=readers)
            for trace in (_cells(key, part, name, scale), *_marks(part, name)):
                grid.add(panel, trace)
            columns, kind = part[part[name].dims[1]], _readers(part, name)
            xaxis = scales.labelled(columns, down=False, ticks=x_ticks)
            yaxis = scales.labelled(part["reader"], down=True, ticks=height // 16)
            if is_lone or half == halves - 1:
                xaxis |= theme.titled(str(columns.name).replace("_", " "))
            if grid.is_leftmost(panel) or kind != kinds_to_the_left[half]:
                yaxis |= theme.titled(kind)
            kinds_to_the_left[half] = kind
            grid.frame(panel, "" if half else title, xaxis, yaxis)
            grid.layout["shapes"] += _boundaries(part, name, *grid.refs(panel))
    return grid.figure(bottom=72, coloraxis=scale.axis(symbol, height))


def _cells(key: str, part: xr.Dataset, name: str, scale: ColorScale) -> Spec:
    values = part[name]
    across, gap = str(values.dims[1]), 1 if values.shape[1] <= 40 else 0
    cells, shown = scale.cells(values.values), scale.shown
    if name == "mixing" and across == "source" and "mixing_error" in part and part["mixing_error"].max() > 0:
        cells["customdata"] = part["mixing_error"].values.astype(np.float32)
        shown += " (± %{customdata:.1g} per token)"
    return cells | {
        "type": "heatmap",
        "x": scales.names(part[across]),
        "y": scales.names(part["reader"]),
        "name": theme.literal(key),
        "coloraxis": "coloraxis",
        "xgap": gap,
        "ygap": gap,
        "hoverongaps": False,
        "hovertemplate": f"reader %{{y}}<br>{across.replace('_', ' ')} %{{x}}<br>{name} {shown}",
    }


def _marks(part: xr.Dataset, name: str) -> list[Spec]:
    """Return a sign for each visible cell without a value, and for each doubtful row. Blank means "not visible"."""
    values, across = part[name].values, part[name].dims[1]
    if across == "source":
        seen = cells_of(part, name)
    else:
        seen = np.arange(values.shape[1]) < (part["n_visible"].values[:, None] if across == "block" else np.inf)
    unpaired = seen & (part[UNPAIRED].values > 0 if UNPAIRED in part else False)
    absent = np.isnan(values) & seen & ~unpaired
    diverged = doubtful = np.zeros((len(values), 1), bool)
    if "unexplained_limit" in part and across != "other_reader":
        diverged = (part["status"].values == Status.NOT_FINITE).any(axis=1, keepdims=True)
        doubtful = (part["unexplained"].values > part["unexplained_limit"].values)[:, None]
    unknown = {"alpha": "unknown, or no softmax", "query_similarity": "a query is zero or unknown"}
    marks = [
        (f"no value: {unknown.get(name, 'cannot be known')}", absent & ~diverged & ~doubtful, "circle-open"),
        ("only one of the two runs has this cell", unpaired, "line-ew-open"),
        ("not finite", absent & diverged, "x"),
        ("row not explained by the sources", doubtful & seen, "line-ne-open"),
    ]
    traces = []
    for label, where, symbol in marks:
        rows, columns = np.nonzero(where)
        if len(rows):
            x, y = np.array(scales.names(part[across]))[columns], np.array(scales.names(part["reader"]))[rows]
            color = theme.MUTED if symbol in ("circle-open", "line-ew-open") else theme.ALERT
            marker = {"symbol": symbol, "color": color, "size": max(2, min(8, 160 // values.shape[1]))}
            style = {"mode": "markers", "name": label, "legendgroup": label, "hoverinfo": "name"}
            traces.append(style | {"x": x, "y": y, "marker": marker})
    return traces


def _boundaries(part: xr.Dataset, name: str, xref: str, yref: str) -> list[Spec]:
    """Return lines between blocks, unless each source is one. They are one shape, as plotly is slow with many."""
    blocks, across = part["source_block"].values, part[name].dims[1]
    if len(set(blocks)) in (1, len(blocks)) or across == "other_reader":
        return []
    depth = part["reader_depth"].values
    reach = part["n_visible"].values if across == "block" else depth + 1
    # A reader belongs to the block that its sublayer writes to; the final one belongs to none.
    owners = np.append(blocks, "")[depth + 1]
    lines = [f"M-0.5,{y + 0.5}L{reach[y + 1] - 0.5},{y + 0.5}" for y in np.flatnonzero(owners[1:] != owners[:-1])]
    for x in np.flatnonzero(blocks[1:] != blocks[:-1]) if across == "source" else []:
        lines.append(f"M{x + 0.5},{np.searchsorted(depth, x) - 0.5}L{x + 0.5},{len(depth) - 0.5}")
    line = {"color": theme.MUTED, "width": 1.8 if len(blocks) <= 40 else 1}
    return [{"type": "path", "path": "".join(lines), "xref": xref, "yref": yref, "line": line}] if lines else []


def _readers(part: xr.Dataset, name: str) -> str:
    if name == "query_similarity":
        return "reader"
    kinds = [kind for kind in dict.fromkeys(part["reader_kind"].values.tolist()) if kind != "final"]
    readers = "/".join({"attn": "attention", "mlp": "MLP"}.get(kind, theme.literal(kind)) for kind in kinds)
    return f"pre-{readers} reader"
