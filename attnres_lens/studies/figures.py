"""A study's figure."""

from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.plot import scaling, theme
from attnres_lens.plot.grid import PanelGrid, Spec
from attnres_lens.schema import listed
from attnres_lens.studies.results import fits

ROW_PIXELS = 28
ONE_SEED = "only one seed: no interval, so it cannot tell"


def figure(table: xr.Dataset, *, colors: Mapping[str, str] | None = None) -> go.Figure:
    """Draw a study: its power laws, its loss by shape, or each arm's change in loss, as its design asks.

    Args:
        table: A result of `al.studies.table`.
        colors: A colour for each arm, by its name.
    """
    colors = theme.run_colors(table["arm"].values.tolist()) | dict(colors or {})
    draw = {"compute": _by_compute, "aspect": _by_shape, "arm": _by_arm}[drawn_against(table)]
    return draw(table, colors)


def drawn_against(table: xr.Dataset) -> str:
    """Return what `figure` draws the loss against. A study of compute is drawn by "arm" until it has a power law."""
    against = table.attrs["against"]
    return "arm" if against == "compute" and not fits(table) else against


def figure_caveats(table: xr.Dataset) -> list[str]:
    """Return a sentence for each thing that the figure leaves out, or cannot tell."""
    caveats = []
    if table.attrs["against"] == "compute":
        laws = fits(table)
        lacking = [arm for arm in table["arm"].values.tolist() if arm not in laws]
        if lacking:
            caveats.append(
                f"There is no power law for {listed(lacking)}: that takes two sizes or more, and a loss at each."
            )
    if _is_of_one_seed(table, "change").any():
        caveats.append("A change from one seed has no interval. It may be that seed's luck, so it shows no winner.")
    return caveats


def _is_of_one_seed(part: xr.Dataset, variable: str) -> np.ndarray:
    return (part[variable].notnull() & part[f"{variable}_high"].isnull()).values


def _by_compute(table: xr.Dataset, colors: Mapping[str, str]) -> go.Figure:
    laws = fits(table)
    drawn = scaling(laws, unit="FLOP", colors=colors)
    if "paper_exponent" in table:
        quoted = table["paper_exponent"].dropna("arm").to_series().items()
        text = "The paper's exponents: " + ", ".join(f"{theme.literal(arm)} {exponent:g}" for arm, exponent in quoted)
        drawn.add_annotation(text=text, x=1, y=1, xref="x domain", yref="y domain", xanchor="right", yanchor="top")
    return drawn


def _by_arm(table: xr.Dataset, colors: Mapping[str, str]) -> go.Figure:
    arms, points = ([theme.literal(label) for label in table[dim].values] for dim in ("arm", "point"))
    grid = PanelGrid([2], max(120, ROW_PIXELS * len(arms) * (1 + len(points) // 3)), gap=0.04)
    rows = np.arange(len(arms))
    for index, (point, color) in enumerate(theme.run_colors(points).items()):
        part, y = table.isel(point=index), rows + 0.6 * ((index + 0.5) / len(points) - 0.5)
        for panel, name in enumerate(("loss", "change")):
            means = _means(part, name, "x", color if point else theme.MUTED, point or "mean and 95% interval")
            if not point and table["loss_high"].isnull().all():
                means["showlegend"] = False  # there is no interval to explain
            if not point:  # without a grid, the colours are free to be the arms'
                means["marker"] |= {"color": [colors[arm] for arm in table["arm"].values.tolist()], "size": 10}
            grid.add(panel, means | {"y": y})
        _explain_one_seed(grid, part)
        seeds = part["seed_loss"].transpose("arm", "seed")
        ticks = {"symbol": "line-ns-open", "color": theme.MUTED, "size": 12}
        each = {"x": seeds.values.ravel(), "y": y.repeat(seeds.sizes["seed"]), "hovertemplate": "%{x:.4f}"}
        grid.add(0, each | {"name": "each seed", "mode": "markers", "marker": ticks})
    if "paper_change" in table:
        diamonds = {"symbol": "diamond-open", "color": theme.INK, "size": 9, "line": {"width": 1.5}}
        paper = {"x": table["paper_change"].values, "y": rows, "hovertemplate": "%{x:+.3f}"}
        grid.add(1, paper | {"name": "the paper, at its own scale", "mode": "markers", "marker": diamonds})
    down = {"tickvals": rows, "ticktext": arms, "range": [len(arms) - 0.5, -0.5]}
    grid.frame(0, theme.heading("held-out loss"), theme.titled("nats per token"), down)
    grid.frame(1, _change_heading(table), _change_axis(), down | {"showticklabels": False})
    return grid.figure()


def _by_shape(table: xr.Dataset, colors: Mapping[str, str]) -> go.Figure:
    grid = PanelGrid([2], 320)
    for arm in table["arm"].values.tolist():
        part, name, color = table.sel(arm=arm).sortby("aspect"), theme.literal(arm), colors[arm]
        for panel, variable in enumerate(("loss", "change")):
            line = {"x": part["aspect"].values, "mode": "lines+markers", "line": {"color": color}}
            grid.add(panel, _means(part, variable, "y", color, name) | line)
        _explain_one_seed(grid, part)
        best = float(part.get("paper_best_aspect", np.nan))
        if np.isfinite(best):
            rule = {"type": "line", "x0": best, "x1": best, "y0": 0, "y1": 1, "yref": "y domain", "showlegend": True}
            style = {"name": f"{name}: the paper's best", "line": {"color": color, "dash": "dot", "width": 1.5}}
            grid.layout["shapes"].append(rule | style)
    shapes = table["aspect"].max("arm").dropna("point")
    labels = [f"{float(shape):.3g}<br>{theme.literal(shape['point'].item())}" for shape in shapes]
    across = {"type": "log", "tickvals": shapes.values, "ticktext": labels} | theme.titled("width per layer")
    grid.frame(0, theme.heading("held-out loss"), across, theme.titled("nats per token (mean and 95% interval)"))
    grid.frame(1, _change_heading(table), across, _change_axis())
    return grid.figure()


def _means(part: xr.Dataset, variable: str, axis: str, color: str, name: str) -> Spec:
    bars = {"array": (part[f"{variable}_high"] - part[variable]).values, "color": color, "thickness": 1.5, "width": 3}
    shown = {axis: part[variable].values, f"error_{axis}": bars, "hovertemplate": f"%{{{axis}:.4f}}"}
    marker: Spec = {"color": color, "size": 8}
    is_of_one_seed = _is_of_one_seed(part, variable)
    if is_of_one_seed.any():
        marker["symbol"] = np.where(is_of_one_seed, "circle-open", "circle").tolist()
        marker["line"] = {"width": np.where(is_of_one_seed, 1.5, 0).tolist()}
    return shown | {"name": name, "legendgroup": name, "mode": "markers", "marker": marker}


def _explain_one_seed(grid: PanelGrid, part: xr.Dataset) -> None:
    if any(_is_of_one_seed(part, variable).any() for variable in ("loss", "change")):
        ring = {"symbol": "circle-open", "color": theme.MUTED, "size": 9, "line": {"width": 1.5}}
        grid.explain(ONE_SEED, {"mode": "markers", "marker": ring})


def _change_heading(table: xr.Dataset) -> str:
    return theme.heading(f"change from {theme.literal(table.attrs['baseline'])}, seed by seed")


def _change_axis() -> Spec:
    zero = {"zeroline": True, "zerolinecolor": theme.MUTED, "zerolinewidth": 1, "rangemode": "tozero"}
    return zero | theme.titled("nats per token (below 0 is better)")
