"""Panels in rows, assembled as plain dicts: plotly's `make_subplots` and `update_*` take seconds for many panels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import plotly.graph_objects as go

from attnres_lens.plot import theme

Spec = dict[str, Any]

#: Pixels between two rows, for the ticks and axis title of one and the title of the next.
ROW_GAP = 92
#: What a second line of title takes.
SUBTITLE = 16


_CHECKED = ContextVar("checked", default=True)


@contextmanager
def unchecked() -> Iterator[None]:
    """Skip plotly's checks, which take up to half of the time. This suits figures that go straight to a browser."""
    token = _CHECKED.set(False)
    try:
        yield
    finally:
        _CHECKED.reset(token)


class PanelGrid:
    """A figure in the making. `rows` says how many panels each row has. Panels count from 0, in reading order."""

    def __init__(self, rows: Sequence[int], panel_height: int, gap: float = 0.08, row_gap: int = ROW_GAP) -> None:
        self.height = len(rows) * (panel_height + row_gap) - row_gap
        self._title_height = 0
        self.traces: list[Spec] = []
        self.layout: Spec = {"annotations": [], "shapes": []}
        self._listed: set[str] = set()
        self._domains = []
        #: The order of the panels where there is no room for them side by side. By default it is reading order.
        self.stacking = list(range(sum(rows)))
        self._run_titles: list[tuple[Spec, theme.PanelTitle]] = []
        for row, count in enumerate(rows):
            top, width = 1 - row * (panel_height + row_gap) / self.height, (1 - gap * (count - 1)) / count
            for left in (column * (width + gap) for column in range(count)):
                self._domains.append(([left, min(1, left + width)], [max(0, top - panel_height / self.height), top]))

    @staticmethod
    def refs(panel: int) -> tuple[str, str]:
        """Return plotly's names for a panel's two axes."""
        number = str(panel + 1) if panel else ""
        return f"x{number}", f"y{number}"

    def is_leftmost(self, panel: int) -> bool:
        return self._domains[panel][0][0] == 0

    def frame(self, panel: int, title: str, xaxis: Spec, yaxis: Spec) -> None:
        """Give a panel its title and its axes."""
        (x, y), (across, down) = self.refs(panel), self._domains[panel]
        self.layout[f"xaxis{x[1:]}"] = xaxis | {"domain": across, "anchor": y}
        self.layout[f"yaxis{y[1:]}"] = yaxis | {"domain": down, "anchor": x}
        if title:
            self._title_height = max(self._title_height, 30 + SUBTITLE * ("<br>" in title))
            self.note(panel, title, x=0, y=1, xanchor="left", yanchor="bottom", yshift=2, name="title")
        if isinstance(title, theme.PanelTitle):
            self._run_titles.append((self.layout["annotations"][-1], title))

    def note(self, panel: int, text: str, **place: Any) -> None:
        """Write a text in a panel, by default in its middle."""
        x, y = self.refs(panel)
        spot = {"xref": f"{x} domain", "yref": f"{y} domain", "x": 0.5, "y": 0.5}
        self.layout["annotations"].append(spot | place | {"text": text})

    def add(self, panel: int, trace: Spec) -> None:
        """Add a trace, which is a scatter unless it says otherwise. Each name is in the legend once."""
        x, y = self.refs(panel)
        trace = {"type": "scatter", "xaxis": x, "yaxis": y} | trace
        if trace["type"] != "heatmap" and trace.setdefault("showlegend", trace["name"] not in self._listed):
            self._listed.add(trace["name"])
        self.traces.append(trace)

    def explain(self, name: str, style: Spec) -> None:
        """Add a legend entry for a kind of mark, after those of the runs."""
        if name not in self._listed:
            self.add(0, style | {"name": name, "x": [None], "y": [None], "legendrank": 2000})

    def figure(self, bottom: int = 62, left: int = 72, **layout: Any) -> go.Figure:
        """Return the finished figure. `bottom` and `left` are margins in pixels."""
        names = tuple(title.name for _, title in self._run_titles)
        for annotation, title in self._run_titles:
            annotation["text"] = title.among(names)
        numbers = [self.refs(panel)[0].removeprefix("x") for panel in self.stacking]
        # Plotly grows the top margin for a legend above the panels, so one of any length fits.
        above = max(8, self._title_height)
        legend = {"orientation": "h", "x": 0, "y": 1 + above / self.height, "yanchor": "bottom", "traceorder": "normal"}
        legend_height = 22 * (1 + sum(len(name) + 10 for name in self._listed) // 150) if self._listed else 0
        # Margins that are wide enough from the start spare plotly a second drawing.
        whole = {
            "template": theme.TEMPLATE,
            "height": self.height + above + 8 + legend_height + bottom,
            "margin": {
                "l": left,
                "r": 96 if "coloraxis" in layout else 10,
                "t": above + 8 + legend_height,
                "b": bottom,
                "pad": 3,
            },
            "showlegend": bool(self._listed),
            "legend": legend,
            "meta": {"panels": [number for number in numbers if f"xaxis{number}" in self.layout]},
        }
        return go.Figure(self.traces, self.layout | whole | layout, _validate=_CHECKED.get())


def band(x: Any, low: Any, high: Any, color: str, group: str) -> list[Spec]:
    """Return a shaded band, as one closed shape for each stretch in which both ends are known."""
    known = np.isfinite(low) & np.isfinite(high)
    stretches = [
        stretch for stretch in np.split(np.arange(len(x)), np.flatnonzero(np.diff(known)) + 1) if known[stretch].any()
    ]
    style = {"mode": "lines", "fill": "toself", "fillcolor": color, "opacity": 0.18, "line": {"width": 0}}
    quiet = {"name": group, "legendgroup": group, "showlegend": False, "hoverinfo": "skip"}
    return [
        style | quiet | {"x": np.r_[x[stretch], x[stretch][::-1]], "y": np.r_[low[stretch], high[stretch][::-1]]}
        for stretch in stretches
    ]
