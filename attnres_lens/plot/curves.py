"""Curves over training steps."""

from collections.abc import Iterator, Mapping
from itertools import cycle

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.selection import Data, Run, by_name
from attnres_lens.errors import InputError
from attnres_lens.plot import theme

MAX_POINTS = 2000
DASHES = ("solid", "dash", "dot", "dashdot")


def loss(data: Data, *, colors: Mapping[str, str] | None = None) -> go.Figure:
    """Each logged scalar with "loss" in its name or, for a run without any, the loss of its records."""
    runs = by_name(data)
    colors = theme.run_colors(runs) | dict(colors or {})
    figure = go.Figure()
    for name, run in runs.items():
        curves = sorted(_losses(run), key=lambda it: it[1].size)
        dashes = cycle(DASHES)
        for label, values in curves:
            # Beside a sparse held-out curve, the dense training loss is the background.
            is_background = values.size > 4 * curves[0][1].size
            values = _thinned(values)
            figure.add_scatter(
                x=values["step"].values,
                y=values.values,
                name=f"{theme.literal(name)} · {theme.literal(label)}",
                mode="lines+markers" if values.size < 60 and not is_background else "lines",
                line={
                    "color": colors[name],
                    "width": 1 if is_background else 2,
                    "dash": None if is_background else next(dashes),
                },
                marker={"size": 5},
                opacity=0.35 if is_background else 1,
                hovertemplate="step %{x}: %{y:.4f}",
            )
    if not figure.data:
        raise InputError("There is no loss to plot. Log one with rec.log(step, loss=loss).")
    figure.update_layout(xaxis_title="step", yaxis_title="loss")
    legend = {"orientation": "v", "x": 1.01, "y": 1, "yref": "paper"}
    return theme.finish(figure, 380, legend=legend, margin={"t": 15})


def _losses(run: Run) -> Iterator[tuple[str, xr.DataArray]]:
    groups = (
        {name: it.to_dataset() for name, it in run.children.items()} if isinstance(run, xr.DataTree) else {"depth": run}
    )
    logged = {str(it.attrs.get("long_name", key)): it for key, it in groups.get("scalars", xr.Dataset()).items()}
    curves = {label: it for label, it in logged.items() if "loss" in label.lower() and "scale" not in label.lower()}
    if not curves and "depth" in groups and "step" in groups["depth"]["loss"].dims:
        curves = {"loss of the record": groups["depth"]["loss"]}
    for label, values in curves.items():
        if (known := values.compute().dropna("step")).size:
            yield label, known


def _thinned(values: xr.DataArray) -> xr.DataArray:
    """Each stretch's least and greatest point, so that spikes survive, and the two ends."""
    if values.size <= MAX_POINTS:
        return values
    stretches = np.array_split(np.arange(values.size), MAX_POINTS // 2 - 1)
    numbers = values.values
    extremes = [it[pick(numbers[it])] for it in stretches for pick in (np.argmin, np.argmax)]
    return values.isel(step=np.unique([0, *extremes, values.size - 1]))
