"""Depth profiles: one line per run, in a panel per quantity."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from plotly.subplots import make_subplots

from attnres_lens.analysis import embedding_contribution, newest_contribution
from attnres_lens.analysis.selection import Data, records
from attnres_lens.errors import InputError
from attnres_lens.plot import theme
from attnres_lens.schema import STATS, Stat

ROW_HEIGHT = 290


@dataclass(frozen=True)
class Panel:
    title: str
    axis: str
    values: Callable[[xr.Dataset], xr.DataArray]
    log: bool


def dilution(
    data: Data,
    step: int | None = None,
    *,
    stat: Stat = "median",
    log: bool = True,
    colors: Mapping[str, str] | None = None,
) -> go.Figure:
    """Magnitudes by depth, and what the newest source and the embedding contribute to each reader."""
    magnitudes = [
        _per_token("Reader's input h", "input_rms", stat, log),
        _per_token("Sublayer's output v", "output_rms", stat, log),
        _per_token("Running sum of the block", "block_rms", stat, log),
    ]
    shares = [
        Panel("Contribution of the newest source", "‖M v‖ / ‖h‖", newest_contribution, False),
        Panel("Contribution of the embedding", "‖M v‖ / ‖h‖", embedding_contribution, log),
    ]
    return _profiles(records(data, step), [magnitudes, shares], colors)


def gradients(
    data: Data,
    step: int | None = None,
    *,
    stat: Stat = "median",
    log: bool = True,
    colors: Mapping[str, str] | None = None,
) -> go.Figure:
    """Gradients by depth: at each sublayer's output, and of its parameters."""
    panels = [
        _per_token("Gradient at the output, ∂loss/∂v", "output_grad_rms", stat, log),
        Panel("Gradient of the parameters", "param_grad_norm", lambda it: it["param_grad_norm"], log),
    ]
    return _profiles(records(data, step), [panels], colors)


def _per_token(title: str, variable: str, stat: Stat, log: bool) -> Panel:
    if stat not in STATS:
        raise InputError(f"stat must be one of {', '.join(STATS)}; got {stat!r}.")
    return Panel(title, f"{variable} ({stat})", lambda it: it[variable].sel(stat=stat), log)


def _profiles(
    found: dict[str, xr.Dataset], grid: Sequence[Sequence[Panel]], colors: Mapping[str, str] | None
) -> go.Figure:
    if not found:
        raise InputError("There is no record to plot yet.")
    colors = theme.run_colors(found) | dict(colors or {})
    relative = len({it.sizes["source"] for it in found.values()}) > 1
    # Six columns, so that rows of two and of three panels both fill the width.
    specs = [[it for _ in row for it in ({"colspan": 6 // len(row)}, *[None] * (6 // len(row) - 1))] for row in grid]
    titles = [panel.title for row in grid for panel in row]
    figure = make_subplots(
        len(grid), 6, specs=specs, subplot_titles=titles, horizontal_spacing=0.075, vertical_spacing=0.2
    )
    listed: set[str] = set()
    for row, panels in enumerate(grid, start=1):
        for index, panel in enumerate(panels):
            place = {"row": row, "col": index * 6 // len(panels) + 1}
            shown: list[float] = []
            for name, record in found.items():
                values = panel.values(record).compute()
                for trace in _lines(name, record, values, relative, colors[name]):
                    figure.add_trace(trace.update(showlegend=trace.name not in listed), **place)
                    listed.add(trace.name)
                shown += values.values.tolist()
            figure.update_yaxes(theme.scale_axis(panel.log, shown), title_text=panel.axis, **place)
            if not np.isfinite(shown).any():
                figure.add_annotation(
                    text="no values", xref="x domain", yref="y domain", x=0.5, y=0.5, showarrow=False, **place
                )
    figure.update_xaxes(title_text="relative depth" if relative else "depth (sublayers)")
    return theme.finish(figure, len(grid) * ROW_HEIGHT + 70)


def _lines(name: str, record: xr.Dataset, values: xr.DataArray, relative: bool, color: str) -> list[go.Scatter]:
    along = str(values.dims[0])
    depth = record["reader_depth"].values if along == "reader" else np.arange(record.sizes["source"])
    x = depth / max(1, record.sizes["source"] - 1) if relative else depth
    labels = np.array([theme.literal(it) for it in record[along].values])
    line = go.Scatter(
        x=x,
        y=values.values,
        text=labels,
        name=theme.literal(name) + theme.at_step(record),
        legendgroup=theme.literal(name),
        mode="lines+markers",
        line={"color": color, "width": 2},
        marker={"size": 5 if len(x) <= 40 else 3},
        hovertemplate="%{text}: %{y:.4g}",
    )
    notes = {}
    if values.name == "param_grad_norm":
        notes["tied: includes the output head's share, or other uses"] = record["source_tied"].values, "diamond-open"
    if values.name == "contribution":
        notes["reader not explained by the sources"] = (
            (record["unexplained"] > record["unexplained_limit"]).values,
            "x-open",
        )
    marks = [
        go.Scatter(
            x=x[where],
            y=values.values[where],
            name=note,
            legendgroup=note,
            mode="markers",
            hoverinfo="name",
            marker={"symbol": symbol, "size": 13, "color": theme.MUTED, "line": {"width": 1.5}},
        )
        for note, (where, symbol) in notes.items()
        if where.any()
    ]
    return [line, *marks]
