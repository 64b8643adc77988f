"""The tokens of images, each drawn at its place on the patch grid."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.plot import scales, theme
from attnres_lens.plot.grid import PanelGrid

MAX_IMAGES, IMAGES_PER_ROW = 12, 3
PANEL_HEIGHT = 360
#: Class and register tokens stand in a row of their own, one empty row above the patches.
TOP_ROW = -2


def patch_figure(found: xr.Dataset, title: str, name: str, token: int | None) -> go.Figure:
    """Draw a panel for each image.

    Args:
        found: The kept tokens, with their `value`, `token_row` and `token_column`.
        title: Of the first panel.
        name: The quantity, for the colour bar.
        token: A token to frame, by its number among those kept.
    """
    values, images = found["value"].values.astype(float), found["token_sequence"].values
    is_patch = found["token_row"].values >= 0
    rows = np.where(is_patch, found["token_row"].values, TOP_ROW)
    columns = np.where(is_patch, found["token_column"].values, found["token_position"].values)
    shown = np.unique(images)[:MAX_IMAGES]
    per_row = min(len(shown), IMAGES_PER_ROW)
    grid = PanelGrid([per_row] * -(-len(shown) // per_row), PANEL_HEIGHT, gap=0.06, row_gap=60)
    shape = rows.max() - TOP_ROW + 1, columns.max() + 1
    for panel, image in enumerate(shown):
        (places,) = np.nonzero(images == image)
        cells, labels = np.full(shape, np.nan), np.full(shape, "", object)
        cells[rows[places] - TOP_ROW, columns[places]] = values[places]
        labels[rows[places] - TOP_ROW, columns[places]] = [
            f"token {place}, {theme.literal(found['label'].values[place])}" for place in places
        ]
        numbers = np.full((*shape, 1), None)  # a click on a cell reports the first of its own values
        numbers[rows[places] - TOP_ROW, columns[places], 0] = places.tolist()
        look = {"type": "heatmap", "coloraxis": "coloraxis", "xgap": 1, "ygap": 1, "hoverongaps": False}
        hover = {"text": labels, "customdata": numbers.tolist(), "hovertemplate": "%{text}: %{z:.4g}<extra></extra>"}
        grid.add(panel, look | hover | {"name": name, "z": cells, "y0": TOP_ROW, "dy": 1})
        other_kinds = dict.fromkeys(found["token_kind"].values[places][~is_patch[places]])
        heading = title if len(shown) == 1 else f"image {image}" if panel else f"image {image} · {title}"
        grid.frame(panel, heading, *_axes(grid.refs(panel)[0], shape, " + ".join(other_kinds)))
        if token is not None and -len(values) <= token < len(values) and images[token] == image:
            grid.layout["shapes"].append(_frame(grid.refs(panel), rows[token], columns[token]))
    color_axis = scales.span(values, 0.1).axis(theme.literal(name), 240)
    return grid.figure(bottom=24, left=100, coloraxis=color_axis)


def _axes(x_name: str, shape: tuple[int, int], top_label: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return axes on which patches are square, and the image is upright."""
    plain = {"showgrid": False, "zeroline": False, "showline": False, "ticks": "", "constrain": "domain"}
    n_rows = shape[0] + TOP_ROW
    numbered = list(range(0, n_rows, max(1, n_rows // 4)))
    ticks = {"tickvals": [TOP_ROW, *numbered], "ticktext": [top_label, *map(str, numbered)]}
    across = plain | {"range": [-0.5, shape[1] - 0.5], "constraintoward": "left", "dtick": max(1, shape[1] // 4)}
    down = plain | ticks | {"range": [n_rows - 0.5, TOP_ROW - 0.5], "scaleanchor": x_name, "constraintoward": "top"}
    return across, down


def _frame(refs: tuple[str, str], row: int, column: int) -> dict[str, Any]:
    box = {"xref": refs[0], "yref": refs[1], "x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
    return box | {"type": "rect", "line": {"color": theme.RUN_COLORS[1], "width": 2.5}}
