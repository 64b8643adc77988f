"""From each run's values to lines: one for a run, or a mean and a band for a group of seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from attnres_lens.analysis.seeds import Groups, group_seeds
from attnres_lens.analysis.selection import Data, by_name
from attnres_lens.errors import InputError
from attnres_lens.plot import bands, theme
from attnres_lens.plot.grid import PanelGrid, Spec, band
from attnres_lens.plot.names import short_names
from attnres_lens.schema import STATS, listed

Colors = Mapping[str, str] | None
Seeds = bool | Groups

UNIFORM = "under uniform weights"
INTERVAL = "95% interval over documents"


@dataclass(frozen=True)
class Line:
    """What is drawn for one run, or for one group of seeds."""

    label: str
    """Safe for plotly."""
    color: str
    parts: list[xr.Dataset]
    """Of each seed."""
    values: xr.Dataset
    """`mean`, with `low` and `high` for several seeds or an interval, and `uniform` for a metric that has it."""
    gaps: Sequence[str] = ()
    """A phrase for each seed that is missing from a part of the mean."""

    def explain_gaps(self, grid: PanelGrid) -> None:
        """Name the missing seeds in the legend."""
        marker = {"symbol": "triangle-up-open", "size": 9, "color": theme.ALERT}
        for phrase in self.gaps:
            grid.explain(theme.literal(phrase), {"mode": "markers", "marker": marker})

    def above_zero(self) -> "Line":
        """Return the line for a log axis, where a band that reaches 0 ends at a third of the line's least value."""
        if "low" not in self.values:
            return self
        low, mean = self.values["low"], self.values["mean"]
        return replace(self, values=self.values.assign(low=low.where(~(low <= 0), mean.where(mean > 0).min() / 3)))

    def draw(self, grid: PanelGrid, panel: int, x: np.ndarray, style: Spec) -> None:
        """Add the band, the line and its dotted twin to a panel."""
        if "low" in self.values:
            for trace in band(x, self.values["low"].values, self.values["high"].values, self.color, self.label):
                grid.add(panel, trace)
            if len(self.parts) == 1:
                swatch = {"symbol": "square", "size": 12, "color": theme.MUTED, "opacity": 0.3}
                grid.explain(INTERVAL, {"mode": "markers", "marker": swatch})
        line = {"color": self.color, "width": 2 if len(x) <= 70 else 1} | style.get("line", {})
        shared = {"x": x, "name": self.label, "legendgroup": self.label}
        grid.add(panel, shared | {"y": self.values["mean"].values} | style | {"line": line})
        if "uniform" in self.values:
            quiet = {"mode": "lines", "showlegend": False, "hovertemplate": "uniform: %{y:.4g}"}
            dotted = {"color": self.color, "width": 1.2, "dash": "dot"}
            grid.add(panel, shared | quiet | {"y": self.values["uniform"].values, "line": dotted})
            grid.explain(UNIFORM, {"mode": "lines", "line": dotted | {"color": theme.MUTED}})
        self.explain_gaps(grid)


class RunGroups:
    """Who is drawn, with whom, and in which colour. A group of seeds has the colour of its first run."""

    def __init__(self, data: Data, seeds: Seeds, colors: Colors) -> None:
        self.runs = by_name(data)
        if not isinstance(seeds, Mapping):
            seeds = group_seeds(self.runs) if seeds else {}
        self.groups = dict(seeds)
        grouped = [name for members in self.groups.values() for name in members]
        absent = [name for name in grouped if name not in self.runs]
        if absent:
            raise InputError(f"seeds names runs that are not given: {listed(absent)}.")
        alone = {name: [name] for name in self.runs if name not in grouped}
        clash = alone.keys() & self.groups.keys()
        if clash:
            raise InputError(f"{listed(sorted(clash))} names both a group of seeds and a run outside it.")
        self.groups = {label: members for label, members in (self.groups | alone).items() if members}
        self.colors = theme.run_colors(members[0] for members in self.groups.values()) | dict(colors or {})
        self._short_labels = short_names(tuple(self.groups))

    def lines(self, parts: Mapping[str, xr.Dataset], name: str) -> Iterator[Line]:
        """Yield a line for each group in which any run has the quantity."""
        for label, members in self.groups.items():
            found = {member: parts[member] for member in members if member in parts}
            if not found:
                continue
            first = next(iter(found.values()))
            title, gaps = theme.literal(self._short_labels[label]), []
            if len(found) == 1:
                roles = {name: "mean", f"{name}_low": "low", f"{name}_high": "high"}
                values = _in_roles(first, roles | {f"{name}_uniform": "uniform"})
            else:
                by_run = {member: part[name].reset_coords(drop=True) for member, part in found.items()}
                stacked = bands.stack_seeds(label, by_run)
                values, gaps = bands.mean_and_range(stacked), bands.gaps(stacked)
                title += f" · {len(found)} seeds"
                if f"{name}_uniform" in first:
                    values["uniform"] = first.variables[f"{name}_uniform"].set_dims(dict(values["mean"].sizes))
            yield Line(title + theme.of_heads(first[name]), self.colors[members[0]], list(found.values()), values, gaps)


def _in_roles(part: xr.Dataset, roles: Mapping[str, str]) -> xr.Dataset:
    """Return the variables that a part has under the names of their roles, all in the shape of the first."""
    found = {key: role for key, role in roles.items() if key in part}
    sizes = dict(part.variables[next(iter(found))].sizes)
    # Dropping is the one way to a smaller Dataset in which xarray neither aligns nor copies anything.
    values = part.drop_vars([key for key in part.variables if key not in found and key not in sizes]).rename_vars(found)
    for role in found.values():
        if values.variables[role].dims != tuple(sizes):
            values[role] = values.variables[role].set_dims(sizes)
    return values


def with_steps(line: Line) -> str:
    """Return a line's entry in the legend, with the steps of its records."""
    steps = sorted({int(part["step"]) for part in line.parts if "step" in part.coords})
    return line.label + (f" · steps {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else theme.at_step(line.parts[0]))


def with_stat(parts: Mapping[str, xr.Dataset], name: str, stat: str) -> dict[str, xr.Dataset]:
    """Choose one summary over tokens, where the quantity has several."""
    if stat not in STATS:
        raise InputError(f"stat must be one of {', '.join(STATS)}; got {stat!r}.")
    return {key: part.sel(stat=stat) if "stat" in part[name].dims else part for key, part in parts.items()}


def require_numbers(name: str, values: xr.DataArray) -> None:
    """Refuse a quantity that is text."""
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} is text, and cannot be plotted.")


def in_rows(count: int) -> list[int]:
    """Return how many panels each row gets: up to three, as evenly as they go."""
    return [len(row) for row in np.array_split(np.arange(count), -(-count // 3))]
