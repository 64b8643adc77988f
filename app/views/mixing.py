"""Depth mixing: what each reader takes from each source, and how one cell came to be."""

import html
from collections.abc import Mapping
from functools import partial
from typing import Any

import address
import markup
import plotly.graph_objects as go
import streamlit as st
from cards import card, chart
from controls import PageContext, Runs, choose_step, toolbar

from attnres_lens import analysis, plot
from attnres_lens.analysis.evaluation import inputs
from attnres_lens.analysis.selection import over_training
from attnres_lens.plot.heatmaps import Across
from attnres_lens.plot.names import short_names
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section
from views import parts

RUNS_AT_ONCE = 4
HISTORY_RECORDS = 128
MATRICES = {name: section.title for name, section in sections.MATRICES.items()} | {"mixing": "Mixing"}


def show(view: PageContext) -> None:
    """Show the page."""
    step = choose_step(view.runs)
    with toolbar():
        name = address.segments("Show", "show", MATRICES)
        by = address.segments("By", "by", parts.BY, "block" if name == "alpha" else "source")
        # If none has it, the figure says why.
        having = {key: run for key, run in view.runs.items() if inputs(run, name) is not None} or view.runs
        runs, note_later_seeds = parts.side_by_side(view, having, RUNS_AT_ONCE)
    with card("heatmaps", sections.MATRICES[name].adding("Click a cell for its history.")):
        labels = short_names(tuple(view.runs))
        draw, data = partial(_heatmap, runs, name, step, by, labels), partial(tables.at_step, runs, [name], step, by)
        chart("heatmaps", draw, data, on_click=partial(_choose_cell, runs, by, labels))
        parts.note_lacking(view, having, "since they have no such matrix")
        note_later_seeds()
    _history(view, name)


def _heatmap(runs: Runs, name: str, step: int | None, by: Across, labels: dict[str, str]) -> go.Figure:
    """Draw a set of runs under labels that also tell them from the runs of the other sets."""
    return plot.heatmap({labels[key]: run for key, run in runs.items()}, name, step, by=by)


def _blocks(run: Any) -> list[str]:
    record = analysis.record_at(run)
    return [] if record is None else record["source_block"].values.tolist()


def _choose_cell(runs: Runs, by: str, labels: dict[str, str], point: Mapping[str, Any]) -> None:
    """Write a clicked cell to the URL."""
    reader, column = (html.unescape(str(point[axis])) for axis in "yx")
    owner = next((key for key in runs if labels[key] == html.unescape(point.get("name") or "")), None)
    if by == "block" and owner is not None and column in _blocks(runs[owner]):
        address.write(reader=reader, source=None, block=column, of=owner)
    else:
        address.write(reader=reader, source=column, block=None, of=None)


def _history(view: PageContext, name: str) -> None:
    labels: dict[str, Any] = {dim: address.read(dim) for dim in ("reader", "source", "block") if address.read(dim)}
    if "reader" not in labels or len(labels) != 2:
        return
    runs = over_training(view.runs)
    owner = address.read("of")
    if "block" in labels and owner in view.runs:  # elsewhere that name means other sources
        runs = {key: run for key, run in runs.items() if _blocks(run) == _blocks(view.runs[owner])}
    caption = f"The chosen cell over training, from up to {HISTORY_RECORDS} records of each run that has it."
    with st.bottom, card("history", Section("History of a cell", caption)):
        nothing = dict.fromkeys(("reader", "source", "block", "of"))
        st.button("Close", "close", on_click=lambda: address.write(**nothing), type="tertiary", icon=":material/close:")
        if not runs:
            markup.note("The run of this cell is one look at a model, so it has no history.")
            return
        draw = partial(plot.history, runs, name, limit=HISTORY_RECORDS, **view.look, **labels)
        chart("history", draw, partial(tables.over_steps, runs, [name], labels, HISTORY_RECORDS), height=260)
