"""Figures about whole models: scaling fits, the scorecard, and the cost of each scheme."""

from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.claims import CLAIMS
from attnres_lens.analysis.scaling import fitted_band, require_fit
from attnres_lens.errors import InputError
from attnres_lens.plot import theme
from attnres_lens.plot.grid import PanelGrid, band


def scaling(
    fits: xr.Dataset | Mapping[str, xr.Dataset], *, unit: str = "", colors: Mapping[str, str] | None = None
) -> go.Figure:
    """Draw power laws of loss against compute: the points, the line and its 95% band.

    Args:
        fits: A result of `al.analysis.fit_scaling`, or a dict of them by name.
        unit: The unit of the compute, for the axis.
        colors: A colour for each fit, by its name.
    """
    named = fits if isinstance(fits, Mapping) and not isinstance(fits, xr.Dataset) else {"fit": fits}
    if not named:
        raise InputError("There is no fit to plot.")
    colors = theme.run_colors(named) | dict(colors or {})
    grid = PanelGrid([1], 340)
    for name, fit in named.items():
        require_fit(fit)
        compute, group = fit["compute"].values, theme.literal(name)
        x = np.geomspace(compute.min(), compute.max(), 40)
        line, low, high = fitted_band(fit, x)
        law = f"{group}: {float(fit['coefficient']):.4g} · C<sup>{float(fit['exponent']):.3g}</sup>"
        shared = {"name": law, "legendgroup": group, "hovertemplate": "%{x:.3g}: %{y:.4f}"}
        for trace in band(x, low, high, colors[name], group):
            grid.add(0, trace)
        grid.add(0, shared | {"x": x, "y": line, "mode": "lines", "line": {"color": colors[name], "width": 2}})
        marker = {"color": colors[name], "size": 8}
        grid.add(0, shared | {"x": compute, "y": fit["loss"].values, "mode": "markers", "marker": marker})
    spans = {key: np.concatenate([fit[key].values for fit in named.values()]) for key in ("compute", "loss")}
    title = f"compute C ({theme.literal(unit)})" if unit else "compute C"
    grid.frame(
        0,
        "",
        theme.scale_axis(True, spans["compute"]) | theme.titled(title),
        theme.scale_axis(True, spans["loss"]) | theme.titled("loss (band: 95% interval of the fit)"),
    )
    return grid.figure()


def costs(table: xr.Dataset) -> go.Figure:
    """Draw what each scheme costs, with a panel for each column that is not all 0.

    Args:
        table: A result of `al.analysis.cost_table`.
    """
    if not isinstance(table, xr.Dataset) or "memory_traffic" not in table:
        raise InputError(f"Expected the result of cost_table; got {table!r:.60}.")
    columns = [column for column in table.data_vars.values() if column.any()]
    schemes = table["scheme"].values.tolist()
    grid = PanelGrid([len(columns)], 240, gap=0.07)
    for panel, column in enumerate(columns):
        bars = {"type": "bar", "x": schemes, "y": column.values, "name": str(column.name), "showlegend": False}
        labels = {"texttemplate": "%{y:.3~s}", "textposition": "outside", "cliponaxis": False}
        grid.add(panel, bars | labels | {"marker": {"color": list(theme.run_colors(schemes).values())}})
        axis = theme.titled(column.attrs["units"]) | {"range": [0, 1.12 * float(column.max())], "exponentformat": "SI"}
        grid.frame(panel, theme.heading(column.attrs["long_name"]), {"showgrid": False}, axis)
    return grid.figure()


def scorecard(card: xr.Dataset, *, colors: Mapping[str, str] | None = None) -> go.Figure:
    """Draw each claim's gap to its reference, with the margin that it must clear. Right of 0 agrees with the paper.

    Args:
        card: A result of `al.analysis.scorecard`.
        colors: A colour for each model, by its name.
    """
    if not isinstance(card, xr.Dataset) or "verdict" not in card:
        raise InputError(f"Expected the result of al.analysis.scorecard; got {card!r:.60}.")
    models, claims = card["model"].values.tolist(), card["claim"].values.tolist()
    colors = theme.run_colors(models) | dict(colors or {})
    grid = PanelGrid([1], len(claims) * (22 + 10 * len(models)))
    signs = np.array([CLAIMS[claim].sign for claim in claims])
    for number, model in enumerate(models):
        row = card.sel(model=model)
        percent = 100 / abs(row["reference"].where(row["reference"] != 0).values)
        dots = {
            "x": signs * (row["value"] - row["reference"]).values * percent,
            "y": np.arange(len(claims)) + 0.7 * ((number + 0.5) / len(models) - 0.5),
            "error_x": {"array": row["margin"].values * percent, "width": 0, "color": colors[model]},
            "marker": {"color": colors[model], "size": 9},
            "text": [
                f"{verdict.item()}: {theme.literal(why.item())}"
                for verdict, why in zip(row["verdict"], row["evidence"], strict=True)
            ],
        }
        grid.add(0, dots | {"name": theme.literal(model), "mode": "markers", "hovertemplate": "%{text}"})
    # The dots set the range, so that one wide margin cannot squeeze all the others.
    gaps = np.nan_to_num(np.concatenate([[0], *(trace["x"] for trace in grid.traces)]))
    room = max(10, 0.4 * np.ptp(gaps))
    zero = {"zeroline": True, "zerolinecolor": theme.MUTED, "ticksuffix": "%"}
    zero["range"] = [gaps.min() - room, gaps.max() + room]
    rows = {"tickvals": list(range(len(claims))), "ticktext": claims, "range": [len(claims) - 0.5, -0.5]}
    grid.frame(0, "", zero | theme.titled("gap to the reference, in the paper's direction (bar: the margin)"), rows)
    return grid.figure()
