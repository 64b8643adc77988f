"""One look for all figures, and the one way in which users' text gets into them."""

import html
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.plot.names import cut_names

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
_AXIS = {
    "automargin": True,
    "ticklabeloverflow": "allow",  # the margins make room for labels, so plotly need not measure each to hide it
    "zeroline": False,
    "gridcolor": GRID,
    "title": {"font": {"size": 12}, "standoff": 8},
}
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
    """Return a colour for each run. Pass the result as `colors=` to keep them the same from figure to figure.

    Args:
        names: The runs' names, in the order in which colours are dealt.
    """
    return dict(zip(names, cycle(RUN_COLORS), strict=False))


def seed_colors(groups: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return a colour for each run: a hue for each model, and a shade of it for each further seed.

    Args:
        groups: The runs' names by group, as `al.analysis.group_seeds` returns them.
    """
    return {
        name: _shaded(color, SHADES[(place + 2 * (number // len(RUN_COLORS))) % len(SHADES)])
        for number, (names, color) in enumerate(zip(groups.values(), cycle(RUN_COLORS), strict=False))
        for place, name in enumerate(names)
    }


def _shaded(color: str, amount: float) -> str:
    channels = (round(channel + abs(amount) * (255 * (amount > 0) - channel)) for channel in bytes.fromhex(color[1:]))
    return f"#{bytes(channels).hex().upper()}"


def literal(text: object) -> str:
    """Return text that plotly shows as it is, without reading tags, `%{…}` or `$…$` in it."""
    return _escaped(str(text))


@lru_cache(maxsize=4096)  # a deep model's labels come up in every panel
def _escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def titled(text: str) -> dict[str, Any]:
    """Return the part of an axis that gives it a title."""
    return {"title": {"text": text, "font": {"size": 12}, "standoff": 8}}


def heading(text: str) -> str:
    """Return a panel's title, in bold and with a capital."""
    return f"<b>{text[:1].upper()}{text[1:]}</b>"


def subtitle(text: str) -> str:
    """Return a smaller second line for a title."""
    return f" <br><span style='font-size:11px'>{text or '&nbsp;'}</span>"


def axis_name(name: str, values: xr.DataArray) -> str:
    """Return a quantity's name for an axis, with its summary over tokens."""
    stat = f" ({values['stat'].item()})" if "stat" in values.coords and not values["stat"].dims else ""
    return literal(name.removeprefix("scalars/")) + stat


def at_step(record: xr.Dataset) -> str:
    """Return " · step N" for a title, or nothing for a record without a step."""
    return f" · step {int(record['step']):,}" if "step" in record.coords else ""


def of_heads(values: xr.DataArray) -> str:
    """Return a note for a title, if the weights are the mean over several heads."""
    heads = values.attrs.get("heads")
    return f" · mean of {heads} heads" if heads else ""


class PanelTitle(str):
    """A title that remembers the name in it, so that a grid can shorten the names of all its panels together."""

    name: str
    below: str
    room: int

    def among(self, names: tuple[str, ...]) -> str:
        """Return the title with what tells its name from these others, which include it."""
        return _title(cut_names(names, self.room)[self.name], self.below)


def _title(name: str, below: str) -> str:
    return f"<b>{literal(name)}</b>{subtitle(below)}"


def panel_title(name: str, part: xr.Dataset, note: str = "", room: int = 90) -> str:
    """Return a name in about `room` characters, and below it the step and a note, which must be safe already."""
    below = " · ".join(filter(None, (at_step(part).removeprefix(" · "), note.removeprefix(" · "))))
    title = PanelTitle(_title(cut_names((name,), room)[name], below))
    title.name, title.below, title.room = name, below, room
    return title


def suits_log(arrays: Iterable[xr.DataArray]) -> bool:
    """Return whether a logarithmic scale would show these values, and not drop some of them without a word.

    An RMS or a weight of 0 only means that nothing is there. For another statistic, 0 may be a value like any other.
    """
    for values in arrays:
        counts_zero = values.attrs.get("statistic", "rms") != "rms"
        if (values.values <= 0 if counts_zero else values.values < 0).any():
            return False
    return True


def scale_axis(log: bool, values: np.ndarray) -> dict[str, Any]:
    """Return a value axis. A log axis gets ticks at 1, 2 and 5, or at powers of ten alone if it spans many."""
    positive = values[np.isfinite(values) & (values > 0)]
    if not log or not positive.size:
        return {"rangemode": "tozero"}
    span = positive.max() / positive.min()
    ticks: dict[str, Any] = {"dtick": 1} if 300 < span < 1e8 else {}
    if 5 < span <= 300:  # given one by one, since plotly would set 2 and 5 in a smaller font
        least = int(np.floor(np.log10(positive.min())))
        ticks = {"tickvals": [digit * 10.0**power for power in range(least - 1, least + 5) for digit in (1, 2, 5)]}
    return {"type": "log", "minorloglabels": "complete", "exponentformat": "e", **ticks}
