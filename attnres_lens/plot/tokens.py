"""Single tokens of one record or run: the text in colour, and one token's matrix and logit."""

import unicodedata

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis import tokenwise
from attnres_lens.analysis.evaluation import long_name
from attnres_lens.analysis.selection import Data
from attnres_lens.analysis.spelling import REST
from attnres_lens.errors import InputError, require_count
from attnres_lens.plot import heatmaps, scales, theme
from attnres_lens.plot.grid import PanelGrid
from attnres_lens.plot.heatmaps import Across
from attnres_lens.plot.patches import patch_figure

#: By default a line is this many characters wide. A token takes `PADDING` more than its own, or plotly shrinks it.
COLUMNS, PADDING = 100, 0.85
#: The pixels that a character needs, and that the margins and the colour bar take.
CHARACTER_WIDTH, BESIDE_THE_TEXT = 8.4, 100
LINE_HEIGHT = 27
LONGEST = 24


def text(
    data: Data,
    name: str = "token_entropy",
    step: int | None = None,
    *,
    token: int | None = None,
    columns: int = COLUMNS,
    **labels: str,
) -> go.Figure:
    """Draw the measured text, with each token coloured by a quantity. An image's tokens lie on its patch grid.

    Args:
        data: One record or run, measured with `per_token=True`.
        name: A quantity with a value for each token.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        token: A token to frame, by its number among those kept.
        columns: How many characters a line holds. In a figure too narrow for them, the letters shrink.
        labels: The weight to show, as in `reader="final", source="embed"`. Without a reader, the mean over readers.
    """
    require_count("columns", columns, least=LONGEST + 2)
    key, run = tokenwise.one_run(data)
    found = tokenwise.per_token(data, name, step, **labels)
    chosen = [f"{dim} {theme.literal(label)}" for dim, label in labels.items()]
    chosen += ["mean over readers"] if "reader" not in labels and "reader" in heatmaps.dims_of(name) else []
    n_measured = tokenwise.sampled_from(run, found)
    chosen += [f"{found.sizes['token']:,} of {n_measured:,} tokens"] if n_measured else []
    about = " · ".join([theme.literal(long_name(name, found["value"])), *chosen]) + theme.of_heads(found["value"])
    title = theme.panel_title(key, found, about)
    if "token_row" in found:
        return patch_figure(found, title, name, token)
    values = found["value"].values.astype(float)
    words = [_shortened(word) for word in found["label"].values.tolist()]
    starts, widths, lines, gaps = _typeset(words, found, columns)
    scale = scales.span(values, 0.1)
    height = LINE_HEIGHT * max(4, int(lines.max(initial=0)) + 1)
    grid, known = PanelGrid([1], height), np.isfinite(values)
    shade = (np.nan_to_num(values) - scale.low) / (scale.high - scale.low)
    is_dark = abs(shade - 0.5) > 0.35 if scale.is_diverging else shade > 0.6
    for where, fill in ((known, {"color": values[known], "coloraxis": "coloraxis"}), (~known, {"color": theme.GRID})):
        (places,) = np.nonzero(where)
        bars = {"type": "bar", "orientation": "h", "base": starts[where], "x": widths[where] - 0.12, "y": lines[where]}
        ink = np.where(known, np.where(is_dark, "white", "#1b1f24"), theme.INK)[where]
        bars |= {
            "text": [theme.literal(words[place]).replace(" ", "\u00a0") for place in places],
            "textfont": {"family": "ui-monospace, monospace", "size": 13, "color": ink},
            "customdata": np.c_[places, found["token_position"].values[where], values[where]],
            "hovertemplate": "token %{customdata[0]}, position %{customdata[1]}: %{customdata[2]:.4g}<extra></extra>",
        }
        style = {"width": 0.84, "textposition": "inside", "insidetextanchor": "middle", "textangle": 0}
        marker = fill | {"line": {"width": 0}, "cornerradius": 3}
        shown = {"name": "no value", "showlegend": where is not known, "constraintext": "inside", "marker": marker}
        if where.any():
            grid.add(0, bars | style | shown)
    if len(gaps):
        dots = {"mode": "markers", "marker": {"color": theme.MUTED, "size": 4}, "hoverinfo": "skip"}
        grid.add(0, dots | {"x": gaps[:, 0], "y": gaps[:, 1], "name": "tokens outside the sample"})
    if REST in words:
        grid.explain(f"{REST} the rest of a character", {"mode": "markers", "marker": {"color": "rgba(0, 0, 0, 0)"}})
    if token is not None and -len(words) <= token < len(words):
        box = {"x0": starts[token] - 0.06, "x1": starts[token] + widths[token] - 0.06}
        box |= {"y0": lines[token] - 0.48, "y1": lines[token] + 0.48}
        grid.layout["shapes"].append(box | {"type": "rect", "line": {"color": theme.RUN_COLORS[1], "width": 2.5}})
    hidden = {"visible": False, "fixedrange": True}
    axes = hidden | {"range": [-0.2, columns + 0.2]}, hidden | {"range": [height / LINE_HEIGHT - 0.5, -0.5]}
    grid.frame(0, title, *axes)
    return grid.figure(bottom=8, left=4, barmode="overlay", coloraxis=scale.axis(theme.literal(name), min(height, 240)))


def columns_within(pixels: int) -> int:
    """Return the `columns` at which `text` fills a figure of this width with letters of their full size."""
    return max(LONGEST + 2, int((pixels - BESIDE_THE_TEXT) / CHARACTER_WIDTH))


def _width(word: str) -> int:
    """Return how many columns a word takes. Chinese and emoji take two each, and an accent on a letter takes none."""
    letters = [letter for letter in word if not unicodedata.combining(letter)]
    return max(1, sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters))


def _shortened(word: str) -> str:
    if _width(word) <= LONGEST:
        return word
    while _width(word) >= LONGEST:
        word = word[:-1]
    return f"{word}…"


def _typeset(words: list[str], tokens: xr.Dataset, columns: int) -> tuple[np.ndarray, ...]:
    """Return each token's start, width and line, and the spots where tokens are missing. A sequence starts a line."""
    sequences, positions = tokens["token_sequence"].values, tokens["token_position"].values
    widths = np.array([_width(word) + PADDING for word in words])
    starts, lines, gaps = np.zeros(len(words)), np.zeros(len(words)), []
    x, line = 0.0, 0
    for at, width in enumerate(widths):
        is_first = at == 0 or sequences[at] != sequences[at - 1]
        gap = float(positions[at] != (0 if is_first else positions[at - 1] + 1))
        if at and (is_first or x + gap + width > columns):
            x, line = 0.0, line + 1
        if gap:
            gaps.append((x + 0.45, line))
        starts[at], lines[at] = x + gap, line
        x += gap + width
    return starts, widths, lines, np.array(gaps)


def token_matrix(
    data: Data, token: int, step: int | None = None, *, name: str = "token_mixing", by: Across = None
) -> go.Figure:
    """Draw one token's own matrix, where other figures show the mean over tokens.

    Args:
        data: One record or run, measured with `per_token=True`.
        token: The token's number among those kept, from 0.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        name: "token_mixing", "token_alpha" or "token_contribution".
        by: Regroups the values by "source" or by "block".
    """
    _, run = tokenwise.one_run(data)
    if heatmaps.dims_of(name)[:2] != ("token", "reader") or len(heatmaps.dims_of(name)) != 3:
        raise InputError(f"{name} is not a matrix for each token, as token_mixing is.")
    part = tokenwise.of_token(data, name, token, step, by)
    return heatmaps.matrices({_quoted(part): part}, {_quoted(part): run}, name, step)


def logit_shares(data: Data, token: int, step: int | None = None) -> go.Figure:
    """Draw what each source adds directly to the logit of the token that the model predicts after this one.

    Args:
        data: One record or run, measured with `per_token=True`.
        token: The token's number among those kept, from 0.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
    """
    part = tokenwise.logit_terms(data, token, step)
    shares, along, logit = part["token_logit_share"].values, part["source"], part["token_logit"].item()
    grid = PanelGrid([1], 240)
    colors = np.where(shares < 0, theme.DIVERGING[1], theme.DIVERGING[-2])
    bars = {"type": "bar", "x": scales.names(along), "y": shares, "marker": {"color": colors}, "showlegend": False}
    grid.add(0, bars | {"name": "share", "hovertemplate": "%{x}: %{y:+.4g}<extra></extra>"})
    predicted = theme.literal(part["predicted"].item())
    title = theme.panel_title(_quoted(part), part, f"predicts “{predicted}” with a logit of {logit:.4g}, the bars' sum")
    zero = {"zeroline": True, "zerolinecolor": theme.MUTED, "zerolinewidth": 1}
    xaxis = scales.labelled(along, False, ticks=34) | theme.titled("source")
    grid.frame(0, title, xaxis, zero | theme.titled("token_logit_share"))
    if np.isnan(shares).any():
        grid.note(0, "A share cannot be known, so the bars do not add up.", y=1, yanchor="top")
    return grid.figure()


def _quoted(part: xr.Dataset) -> str:
    return f"“{part['label'].item()}” at position {part['token_position'].item()}"
