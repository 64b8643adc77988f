"""Figures for a paper: a theme for print, and files that hold a figure as a picture."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

import plotly.graph_objects as go
import plotly.io

from attnres_lens.errors import InputError, require_count
from attnres_lens.files import PathLike, atomic_write
from attnres_lens.plot.theme import RUN_COLORS

Theme = Literal["screen", "print"]

FORMATS = ("pdf", "svg", "png")
#: By a run's colour, so that lines stay apart on a page that is printed in grey. Dots are kept for uniform weights.
DASHES = dict(zip(RUN_COLORS, ("solid", "7px,3px", "9px,3px,2px,3px", "4px,2px", "14px,4px"), strict=False))
_AXIS = {"showline": True, "linecolor": "black", "gridcolor": "#e6e6e6", "ticks": "outside", "tickcolor": "black"}


def themed(figure: go.Figure, theme: Theme) -> go.Figure:
    """Return the figure for the screen, or a copy for print: black on white, with axis lines and a dash per run."""
    if theme not in get_args(Theme):
        raise InputError(f"theme must be one of {', '.join(get_args(Theme))}; got {theme!r}.")
    if theme == "screen":
        return figure
    printed = go.Figure(figure)
    font = {"color": "black", "family": "Helvetica, Arial, sans-serif", "size": 13}
    printed.update_layout(font=font, paper_bgcolor="white", plot_bgcolor="white")
    printed.layout.template.layout.update(xaxis=_AXIS, yaxis=_AXIS)
    lines = [trace.line for trace in printed.select_traces({"type": "scatter"}) if trace.line.color in DASHES]
    has_own_dashes = any(line.dash not in (None, "dot") for line in lines)  # as the loss has, for its kinds
    if len({line.color for line in lines}) > 1 and not has_own_dashes:
        for line in lines:
            line.dash = line.dash or DASHES[line.color]
    return printed


def save(figure: go.Figure, path: PathLike, *, theme: Theme = "print", width: int = 1000) -> Path:
    """Write a figure as a PDF, SVG or PNG file, and return its path. This needs kaleido and Chrome, but no network.

    Args:
        figure: Any figure of `al.plot`.
        path: The file, whose ending chooses the format. An existing one is replaced.
        theme: "print" is black on white, with a dash for each run. "screen" keeps the transparent background.
        width: In pixels, at 96 an inch. Text keeps its size, so it is larger in a narrow figure that is scaled up.

    Example:
        al.plot.save(al.plot.depth_use(records), "depth.pdf")
    """
    path = Path(path).expanduser()
    kind = path.suffix.lower().removeprefix(".")
    if not isinstance(figure, go.Figure):
        raise InputError(f"save takes a plotly figure; got {type(figure).__name__}.")
    if kind not in FORMATS:
        raise InputError(f"{path} must end in one of {', '.join(f'.{known}' for known in FORMATS)}.")
    require_count("width", width, least=100)
    figure = themed(figure, theme)
    with _without_mathjax():
        picture = figure.to_image(kind, width=width, height=figure.layout.height, scale=3 if kind == "png" else 1)
    with atomic_write(path) as draft:
        draft.write_bytes(picture)
    return path


@contextmanager
def _without_mathjax() -> Iterator[None]:
    """Give plotly an empty script in place of MathJax, which it would download. Our figures have no LaTeX."""
    before = plotly.io.defaults.mathjax
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "empty.js")
        script.touch()
        plotly.io.defaults.mathjax = script.as_uri()
        try:
            yield
        finally:
            plotly.io.defaults.mathjax = before
