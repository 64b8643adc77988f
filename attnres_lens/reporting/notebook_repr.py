"""A record or run at a glance, as HTML that needs no script."""

from collections.abc import Iterator
from html import escape

import numpy as np
import xarray as xr
from plotly.colors import sample_colorscale

from attnres_lens import analysis
from attnres_lens.analysis.selection import Run, attributes
from attnres_lens.errors import InputError
from attnres_lens.plot import theme

SHADES = 32
MAX_FINDINGS = 5


def to_html(data: Run) -> str:
    """Return a summary of a record or a run, with xarray's own view folded away below it."""
    own = data._repr_html_()
    try:
        return f"{notebook_repr(data)}<details><summary>All variables</summary>{own}</details>"
    except (KeyError, ValueError, TypeError, IndexError, OSError):  # somebody else's data, or a slice of ours
        return own


def notebook_repr(run: Run) -> str:
    """Return the summary as HTML. Anything but a whole record or run raises a KeyError or an InputError."""
    attrs = attributes(run)
    if "wiring" not in attrs or (isinstance(run, xr.DataTree) and not run.is_root):
        raise InputError("This is not a record or a run.")
    ((name, record),) = analysis.records(run).items()
    wiring = attrs["wiring"]
    if (record.sizes["reader"], record.sizes["source"]) != (len(wiring["reads"]), len(wiring["writes"])):
        raise InputError("This is only a part of a record.")
    found = analysis.findings(run)["text"].values.tolist()
    more = [f"And {len(found) - MAX_FINDINGS} more."] if len(found) > MAX_FINDINGS else []
    facts = [*_facts(run, record), *(("finding", text) for text in [*found[:MAX_FINDINGS], *more] or ["none"])]
    rows = "".join(
        f'<tr><th style="text-align:left;font-weight:normal;opacity:.7">{escape(label)}</th>'
        f'<td style="text-align:left">{escape(text)}</td></tr>'
        for label, text in facts
    )
    # The two classes keep MathJax from reading $…$ in a name.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="display:flex;gap:2em;flex-wrap:wrap;align-items:start">'
        f"<div><b>{escape(name)}</b><table>{rows}</table></div>{_thumbnail(record['mixing'].values)}</div>"
    )


def _facts(run: Run, record: xr.Dataset) -> Iterator[tuple[str, str]]:
    attrs = attributes(run)
    model = attrs["model"]
    yield "model", f"{model['name'] or model['class']}, {model['n_parameters']:,} parameters, {model['dtype']}"
    blocks = f", softmax over {record.sizes['block']} blocks" if "alpha" in record else ", no softmax"
    yield "depth", f"{record.sizes['source'] - 1} sublayers{blocks}"
    steps = analysis.steps(run)
    if len(steps) > 1:
        yield "records", f"{len(steps):,}, steps {steps[0]:,} to {steps[-1]:,}; the last is shown"
    loss = "" if np.isnan(record["loss"]) else f", loss {float(record['loss']):.4f}"
    yield "measured on", f"{int(record['n_tokens']):,} tokens{loss}"
    first, last = record["input_rms"].sel(stat="median").values[[0, -1]]
    yield "input_rms (median)", f"{first:.3g} at the first reader, {last:.3g} at the last"
    left, limit = (float(record[name].max()) for name in ("unexplained", "unexplained_limit"))
    yield "unexplained", f"at most {left:.1g}, where rounding allows {limit:.1g}"


def _thumbnail(mixing: np.ndarray) -> str:
    """Return the mixing matrix as SVG, with one path per shade. Readers run down, and sources across."""
    peak = max(1.0, float(np.nanmax(np.abs(mixing), initial=0)))
    shades = np.round(np.abs(mixing) / peak * SHADES)
    colors = sample_colorscale([list(stop) for stop in theme.SEQUENTIAL], SHADES + 1)
    paths = ""
    for shade, color in enumerate(colors):
        squares = "".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(shades == shade))
        if squares:
            paths += f'<path fill="{color}" d="{squares}"/>'
    return (
        f'<div style="font-size:smaller"><svg width="170" height="170" viewBox="0 0 {mixing.shape[1]} {len(mixing)}" '
        f'preserveAspectRatio="none" shape-rendering="crispEdges">{paths}</svg>'
        f"<br>|mixing|, from 0 (pale) to {peak:.3g}<br>readers down, sources across</div>"
    )
