"""Every scalar that the chosen runs logged, with a panel each."""

from functools import partial

import address
import markup
import numpy as np
import streamlit as st
import xarray as xr
from cards import attempt, card, chart
from controls import PageContext
from streamlit.delta_generator import DeltaGenerator

from attnres_lens import plot
from attnres_lens.analysis.evaluation import LOGGED
from attnres_lens.analysis.selection import logged
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section
from views import parts

PANELS_AT_ONCE = 9


def show(view: PageContext, bar: DeltaGenerator) -> None:
    """Show the scalars whose names hold the filter's text, a few at a time. Controls go into `bar`."""
    by_run = {name: attempt(partial(_with_values, run))[0] or [] for name, run in view.runs.items()}
    # Names with the same prefix, such as `train/`, stay together.
    known = sorted({scalar for scalars in by_run.values() for scalar in scalars}, key=lambda name: ("/" in name, name))
    if not known:
        caption = "None of the chosen runs logged one. This line logs any numbers."
        parts.how_to("scalars", Section(sections.SCALARS.title, caption), python="rec.log(step, loss=loss, lr=lr)")
        return
    with bar:
        in_url = address.bound("filter", address.read("filter") or "", lambda text: text or None)
        wanted = st.text_input("Filter", placeholder="part of a name", width=220, **in_url)
        matching = [scalar for scalar in known if wanted.strip().casefold() in scalar.casefold()]
        shown = parts.in_sets("Scalars", matching, PANELS_AT_ONCE)
        log = address.segments("Scale", "scale", parts.SCALES, "linear") == "log"
        along = address.segments("Along", "along", parts.ALONG)
    has_bands = len(view.leading) < len(view.runs)
    with card("scalars", sections.SCALARS.adding(sections.BANDS if has_bands else "")):
        if not shown:
            markup.note(f"None of the {len(known)} names has “{wanted}” in it.")
            return
        runs = {name: run for name, run in view.runs.items() if set(by_run[name]) & set(shown)}
        names = [LOGGED + scalar for scalar in shown]
        draw = partial(plot.history, runs, names, along=along, log=log, **view.look)
        chart("scalars", draw, partial(tables.over_steps, runs, names, {}))


def _with_values(run: xr.DataTree) -> list[str]:
    """Return the names of a run's scalars, without those that were only ever logged as NaN."""
    return [name for name, values in logged(run).items() if not np.isnan(values.values).all()]
