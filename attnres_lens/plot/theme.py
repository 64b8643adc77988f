"""One look for all figures, and the one way in which users' text gets into them."""

import html
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr

#: Okabe and Ito's palette for colour-blind readers, without its black and yellow, and two of Paul Tol's colours.
RUN_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933")
#: Towards white, or below 0 towards black.
SHADES = (0, 0.38, -0.22, 0.2, -0.11)

#: After ColorBrewer's YlGnBu. Its zero is a colour, so that it cannot be taken for a blank cell, and it changes fastest
#: near zero, where the weights of a softmax over many blocks lie.
SEQUENTIAL = (
    (0.0, "#f5fac8"),
    (0.06, "#c7e9b4"),
    (0.15, "#7fcdbb"),
    (0.3, "#41b6c4"),
    (0.5, "#1d91c0"),
    (0.75, "#225ea8"),
    (1.0, "#253494"),
)
#: The same colours at equal distances, for logarithms.
EVEN = tuple(color for _, color in SEQUENTIAL)
DIVERGING = ("#b35806", "#f1a340", "#fee0b6", "#f1f1e8", "#a6cfe3", "#4393c3", "#253494")

MUTED = "#7d8590"
ALERT = "#d62728"
GRID = "rgba(128, 128, 128, 0.18)"

#: Text has the same contrast, 4.3 to 1, on white and on near-black. Backgrounds are the page's own.
INK = "#737a86"
_AXIS = {"automargin": True, "zeroline": False, "gridcolor": GRID, "title": {"font": {"size": 12}, "standoff": 8}}
TEMPLATE = {
    "layout": {
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "hoverlabel": {"namelength": -1},
        "annotationdefaults": {"showarrow": False, "align": "left", "font": {"size": 13}},
    }
}


def run_colors(names: Iterable[str]) -> dict[str, str]:
    """A colour per run. Pass the result as `colors=` to keep them the same from figure to figure."""
    return dict(zip(names, cycle(RUN_COLORS), strict=False))


def seed_colors(groups: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """A colour per run, from `group_seeds`: a hue for each model, and a shade of it for each further seed."""
    return {
        name: _shaded(color, SHADES[(place + 2 * (number // len(RUN_COLORS))) % len(SHADES)])
        for number, (names, color) in enumerate(zip(groups.values(), cycle(RUN_COLORS), strict=False))
        for place, name in enumerate(names)
    }


def _shaded(color: str, amount: float) -> str:
    channels = (round(it + abs(amount) * (255 * (amount > 0) - it)) for it in bytes.fromhex(color[1:]))
    return f"#{bytes(channels).hex().upper()}"


def literal(text: object) -> str:
    """Text that plotly shows as it is, without reading tags, `%{…}` or `$…$` in it."""
    return _escaped(str(text))


@lru_cache(maxsize=4096)  # a deep model's labels come up in every panel
def _escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def titled(text: str) -> dict[str, Any]:
    return {"title": {"text": text, "font": {"size": 12}, "standoff": 8}}


def heading(text: str) -> str:
    return f"<b>{text[:1].upper()}{text[1:]}</b>"


def subtitle(text: str) -> str:
    return f" <br><span style='font-size:11px'>{text or '&nbsp;'}</span>"


def axis_name(name: str, values: xr.DataArray) -> str:
    """The tensor, as an axis names it."""
    stat = f" ({values['stat'].item()})" if "stat" in values.coords and not values["stat"].dims else ""
    return literal(name.removeprefix("scalars/")) + stat


def at_step(record: xr.Dataset) -> str:
    return f" · step {int(record['step']):,}" if "step" in record.coords else ""


def of_heads(values: xr.DataArray) -> str:
    return f" · mean of {heads} heads" if (heads := values.attrs.get("heads")) else ""


def panel_title(name: str, part: xr.Dataset, note: str = "", room: int = 90) -> str:
    """Whose panel it is, in at most about `room` characters, and below that its step and a note that is safe."""
    name = name if len(name) <= room else f"{name[: room // 3]}…{name[room // 3 - room + 1 :]}"
    below = " · ".join(filter(None, (at_step(part).removeprefix(" · "), note.removeprefix(" · "))))
    return f"<b>{literal(name)}</b>{subtitle(below)}"


def scale_axis(log: bool, values: np.ndarray) -> dict[str, Any]:
    """A log axis gets ticks at 1, 2 and 5, or at powers of ten alone if it spans many."""
    positive = values[np.isfinite(values) & (values > 0)]
    if not log or not positive.size:
        return {"rangemode": "tozero"}
    span = positive.max() / positive.min()
    ticks: dict[str, Any] = {"dtick": 1} if 300 < span < 1e8 else {}
    if 5 < span <= 300:  # given one by one, since plotly would set 2 and 5 in a smaller font
        least = int(np.floor(np.log10(positive.min())))
        ticks = {"tickvals": [it * 10.0**power for power in range(least - 1, least + 5) for it in (1, 2, 5)]}
    return {"type": "log", "minorloglabels": "complete", "exponentformat": "e", **ticks}
