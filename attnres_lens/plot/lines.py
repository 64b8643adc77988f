"""From each run's values to lines: one for a run, or a mean and a band for a group of seeds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.seeds import Groups, group_seeds, seed_band
from attnres_lens.analysis.selection import Data, by_name
from attnres_lens.errors import InputError
from attnres_lens.plot import theme
from attnres_lens.plot.grid import Grid, Spec, band
from attnres_lens.schema import STATS, listed

Colors = Mapping[str, str] | None
Seeds = bool | Groups

UNIFORM = "under uniform weights"


@dataclass(frozen=True)
class Line:
    label: str
    """Safe for plotly."""
    color: str
    parts: list[xr.Dataset]
    """Of each seed."""
    values: xr.Dataset
    """`mean`, with `low` and `high` for several seeds, and `uniform` for a metric that has it."""

    def draw(self, grid: Grid, panel: int, x: np.ndarray, style: Spec) -> None:
        if "low" in self.values:
            for trace in band(x, self.values["low"].values, self.values["high"].values, self.color, self.label):
                grid.add(panel, trace)
        line = {"color": self.color, "width": 2 if len(x) <= 70 else 1} | style.get("line", {})
        shared = {"x": x, "name": self.label, "legendgroup": self.label}
        grid.add(panel, shared | {"y": self.values["mean"].values} | style | {"line": line})
        if "uniform" in self.values:
            quiet = {"mode": "lines", "showlegend": False, "hovertemplate": "uniform: %{y:.4g}"}
            dotted = {"color": self.color, "width": 1.2, "dash": "dot"}
            grid.add(panel, shared | quiet | {"y": self.values["uniform"].values, "line": dotted})
            grid.explain(UNIFORM, {"mode": "lines", "line": dotted | {"color": theme.MUTED}})


class RunGroups:
    """Who is drawn, with whom, and in which colour. A group of seeds has the colour of its first run."""

    def __init__(self, data: Data, seeds: Seeds, colors: Colors) -> None:
        self.runs = by_name(data)
        self.groups = dict(seeds if isinstance(seeds, Mapping) else group_seeds(self.runs) if seeds else {})
        grouped = [name for members in self.groups.values() for name in members]
        if absent := [it for it in grouped if it not in self.runs]:
            raise InputError(f"seeds names runs that are not given: {listed(absent)}.")
        alone = {name: [name] for name in self.runs if name not in grouped}
        if clash := alone.keys() & self.groups.keys():
            raise InputError(f"{listed(sorted(clash))} names both a group of seeds and a run outside it.")
        self.groups = {label: members for label, members in (self.groups | alone).items() if members}
        self.colors = theme.run_colors(it[0] for it in self.groups.values()) | dict(colors or {})

    def lines(self, parts: Mapping[str, xr.Dataset], name: str) -> Iterator[Line]:
        for label, members in self.groups.items():
            if not (found := [parts[it] for it in members if it in parts]):
                continue
            first = found[0]
            values = first[[name]].reset_coords(drop=True).rename_vars({name: "mean"})
            if len(found) > 1:
                values = _banded(label, [it[name].reset_coords(drop=True) for it in found])
            if (uniform := first.variables.get(f"{name}_uniform")) is not None:
                values["uniform"] = uniform.set_dims(dict(values["mean"].sizes))
            count = f" · {len(found)} seeds" if len(found) > 1 else ""
            title = theme.literal(label) + count + theme.of_heads(found[0][name])
            yield Line(title, self.colors[members[0]], found, values)


def _banded(label: str, arrays: list[xr.DataArray]) -> xr.Dataset:
    """At the steps that all seeds have."""
    try:
        stacked = xr.concat(arrays, "run", join="inner" if "step" in arrays[0].dims else "exact")
    except ValueError as error:
        raise InputError(f"The runs of {label} differ in shape, so they are not seeds of one model.") from error
    names = [str(it) for it in range(len(arrays))]
    return seed_band(stacked.assign_coords(run=names), {label: names}).isel(group=0, drop=True).drop_vars("n_seeds")


def with_stat(parts: Mapping[str, xr.Dataset], name: str, stat: str) -> dict[str, xr.Dataset]:
    if stat not in STATS:
        raise InputError(f"stat must be one of {', '.join(STATS)}; got {stat!r}.")
    return {key: it.sel(stat=stat) if "stat" in it[name].dims else it for key, it in parts.items()}


def require_numbers(name: str, values: xr.DataArray) -> None:
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} is text, and cannot be plotted.")


def in_rows(count: int) -> list[int]:
    """Up to three panels a row, as evenly as they go."""
    return [len(it) for it in np.array_split(np.arange(count), -(-count // 3))]
