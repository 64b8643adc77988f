"""Colour scales and labelled axes of heatmaps. No scale is so narrow that rounding noise could look like a pattern."""

import math
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from attnres_lens.plot import theme
from attnres_lens.plot.grid import Spec

MAX_TICKS = 10
#: Ratios to uniform beyond this factor, either way, share the scale's last colour.
MAX_RATIO = 16


@dataclass(frozen=True)
class ColorScale:
    """The range and the kind of a heatmap's colours."""

    low: float
    high: float
    is_diverging: bool = False
    is_log: bool = False
    """Then `low` and `high` are logarithms, to base 10."""
    is_span: bool = False
    """Then it need not start at 0."""
    ticks: dict[float, str] = field(default_factory=dict)

    def cells(self, values: np.ndarray) -> Spec:
        """Return a heatmap's values. Its hover text names them by `shown`."""
        if not self.is_log:
            return {"z": values}
        return {"z": np.log10(np.maximum(values, 10**self.low)).astype(np.float32), "customdata": values}

    @property
    def shown(self) -> str:
        return "%{customdata:.4g}" if self.is_log else "%{z:.4g}"

    def axis(self, title: str, height: int) -> Spec:
        """Return plotly's colour axis, with a bar of this height in pixels."""
        bar: Spec = {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0, "ypad": 0}
        bar |= {"lenmode": "pixels", "len": height, "y": 1, "yanchor": "top"}
        if self.ticks:
            bar |= {"tickvals": list(self.ticks), "ticktext": list(self.ticks.values())}
        even = theme.DIVERGING if self.is_diverging else theme.EVEN if self.is_log or self.is_span else ()
        stops = [(place / (len(even) - 1), color) for place, color in enumerate(even)] or list(theme.SEQUENTIAL)
        return {"colorscale": stops, "cmin": self.low, "cmax": self.high, "colorbar": bar}


def is_signed(values: np.ndarray) -> bool:
    """Return whether any value is below 0 by more than rounding."""
    return bool((values < -1e-2 * abs(values[np.isfinite(values)]).max(initial=0)).any())


def linear(values: np.ndarray, least: float, signed: bool) -> ColorScale:
    """Return a scale from 0, or around 0 if `signed`, that reaches at least `least`."""
    peak = float(abs(values[np.isfinite(values)]).max(initial=0))
    peak = least if peak < 1.05 * least else peak
    return ColorScale(-peak if signed else 0.0, peak or 1.0, signed)


def span(values: np.ndarray, least: float) -> ColorScale:
    """Return a scale from the least value to the greatest, at least `least` wide. Signed values centre on 0."""
    known = values[np.isfinite(values)]
    if not known.size or is_signed(values):
        return linear(values, least, bool(known.size))
    low = max(0.0, min(float(known.min()), float(known.min() + known.max() - least) / 2))
    return ColorScale(low, max(float(known.max()), low + least), is_span=True)


def ratio(values: np.ndarray) -> ColorScale:
    """Return a log scale around 1. It spans 19 cells in 20, so that a few near 0 do not wash out the rest."""
    known = abs(np.log2(values[np.isfinite(values)].clip(1 / MAX_RATIO, MAX_RATIO)))
    reach = max(1, math.ceil(np.quantile(known, 0.95))) if known.size else 1
    ticks = {
        power * math.log10(2): f"{2**power}×" if power >= 0 else f"1/{2**-power}" for power in range(-reach, reach + 1)
    }
    ticks |= {min(ticks): f"≤ {ticks[min(ticks)]}", max(ticks): f"≥ {ticks[max(ticks)]}"}
    return ColorScale(min(ticks), max(ticks), is_diverging=True, is_log=True, ticks=ticks)


def logarithmic(values: np.ndarray) -> ColorScale:
    """Return a scale over the positive values that spans between 1 and 12 powers of ten."""
    known = np.log10(values[np.isfinite(values) & (values > 0)])
    if not known.size:
        return ColorScale(0.0, 1.0)
    high = float(known.max())
    low = min(max(float(known.min()), high - 12), high - 1)
    stride = math.ceil((high - low) / 7)
    marks = [m * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1, stride) for m in (1, 2, 5)]
    marks = marks if high - low < 2.5 else marks[::3]
    return ColorScale(low, high, is_log=True, ticks={math.log10(mark): f"{mark:g}" for mark in marks})


def names(coordinate: xr.DataArray) -> list[str]:
    """Return a coordinate's labels, safe for plotly."""
    return [theme.literal(label) for label in coordinate.values.tolist()]


def labelled(coordinate: xr.DataArray, down: bool, ticks: int = MAX_TICKS) -> Spec:
    """Return an axis with a place for each label and at most `ticks` ticks. It runs downwards if `down`."""
    labels, limits = names(coordinate), [-0.5, coordinate.size - 0.5]
    return {
        "type": "category",
        "categoryarray": labels,
        "tickvals": labels[:: math.ceil(len(labels) / ticks)],
        "range": limits[::-1] if down else limits,
        "tickangle": 0 if down else -45,
        "tickfont": {"size": 10},
        "showgrid": False,
        "ticks": "outside",
        "ticklen": 3,
        "tickcolor": theme.MUTED,
    }
