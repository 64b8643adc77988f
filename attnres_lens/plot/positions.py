"""Profiles by position: the same quantity over depth, for the first token and for later and later ones."""

import numpy as np
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from attnres_lens.analysis.evaluation import each_at
from attnres_lens.analysis.selection import Data
from attnres_lens.errors import InputError
from attnres_lens.plot import scales, theme
from attnres_lens.plot.grid import PanelGrid
from attnres_lens.plot.lines import in_rows
from attnres_lens.schema import MAGNITUDES_BY_POSITION, POSITION_STARTS, SAMPLED_BY_POSITION, listed

PANEL_HEIGHT = 260
FIRST_TOKEN_COLOR = theme.RUN_COLORS[1]


def by_position(
    data: Data, name: str = "input_rms", step: int | None = None, *, log: bool = True, **labels: str
) -> go.Figure:
    """Draw a quantity over depth, with a line for the first token and one for each bin of later positions.

    Args:
        data: What `al.capture` returned, a run of such records, or a dict of them by name.
        name: "input_rms", "output_rms", "input_absmax", "output_absmax", "write_ratio", "contribution" or "alpha".
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        log: Whether the scale is logarithmic, where the values allow that.
        labels: For "contribution" and "alpha", one row or column: `reader="final"`, or `source="embed"`.

    Example:
        al.plot.by_position(record, "input_absmax")
    """
    offered = (*MAGNITUDES_BY_POSITION, *SAMPLED_BY_POSITION)
    if name not in offered:
        raise InputError(f"There is no {name!r} by position, only {listed(offered)}.")
    profiles, parts = {}, each_at(data, f"position_{name}", step)
    for key, part in parts.items():
        values = part[f"position_{name}"]
        if not all(dim in values.dims and label in values[dim].values for dim, label in labels.items()):
            raise InputError(
                f"{name} of {key} has no {', '.join(f'{dim} {label!r}' for dim, label in labels.items())}."
            )
        values = values.sel(labels)
        if values.ndim != 2 or "position" not in values.dims:
            raise InputError(f"A profile of {name} needs one dimension of depth. Choose a row, as in reader='final'.")
        profiles[key] = values.dropna("position", how="all")

    starts = sorted({int(start) for values in profiles.values() for start in values["position"].values} - {0})
    later_colors = sample_colorscale(list(theme.EVEN[2:]), np.linspace(0, 1, len(starts)).tolist())
    colors = {0: FIRST_TOKEN_COLOR} | dict(zip(starts, later_colors, strict=True))
    shown = np.concatenate([values.values.ravel() for values in profiles.values()])
    yaxis = theme.scale_axis(log and theme.suits_log(profiles.values()), shown)
    grid = PanelGrid(in_rows(len(profiles)), PANEL_HEIGHT, gap=0.06, row_gap=110)
    for panel, (key, values) in enumerate(profiles.items()):
        depth = values[values.dims[1]]
        x = values["reader_depth"].values if depth.name == "reader" else np.arange(depth.size)
        for start, row in zip(values["position"].values.tolist(), values.values, strict=True):
            line = {"color": colors[start], "width": 1.6 if start else 2.4}
            about = {
                "name": _bin_name(start),
                "legendgroup": str(start),
                "legendrank": 1 + POSITION_STARTS.index(start),
            }
            hover = {"text": scales.names(depth), "hovertemplate": "%{text}: %{y:.4g}"}
            grid.add(panel, about | hover | {"x": x, "y": row, "mode": "lines", "line": line})
        chosen = " · ".join(f"{dim} {theme.literal(label)}" for dim, label in labels.items())
        xaxis = theme.titled("block" if depth.name == "block" else "depth (sublayers)")
        own_axis = theme.titled(f"{name} (mean)") if grid.is_leftmost(panel) else {}
        shared = {"matches": "y"} if panel else {}
        grid.frame(panel, theme.panel_title(key, parts[key], chosen, room=40), xaxis, yaxis | own_axis | shared)
    return grid.figure()


def _bin_name(start: int) -> str:
    if start < 2:
        return "position 1" if start else "first token"
    return f"from {start:,}" if start == POSITION_STARTS[-1] else f"{start:,}–{2 * start - 1:,}"
