"""Spikes: marked on the loss, and opened by a click into their evidence and their batch."""

import html
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import address
import markup
import plotly.graph_objects as go
import streamlit as st
import xarray as xr
from cards import attempt, card, chart, remembered
from controls import PageContext, Runs, toolbar
from markup import Cell

from attnres_lens import analysis, plot
from attnres_lens.analysis import incidents
from attnres_lens.analysis.incidents import Incident, LossMark
from attnres_lens.analysis.spelling import on_one_line
from attnres_lens.analysis.step_history import watched_steps
from attnres_lens.plot import spikes as spike_figures
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section
from views import parts
from views.screen import reveal_card

#: In the menu of a run's spikes, this stands for all its steps.
WHOLE_RUN = "all"
AROUND = 30
WATCH = """with al.Recorder(model, "runs/mine.zarr", spikes=True) as rec: ..."""


def loss_chart(view: PageContext, runs: Runs) -> None:
    """Show the losses with their spikes marked. A click on one writes it to the URL."""
    draw = partial(_marked_loss, runs, **view.look)
    chart("loss", draw, partial(tables.of_losses, runs), on_click=partial(_choose, runs))


def _marks(run: xr.DataTree) -> list[LossMark]:
    return remembered(partial(incidents.loss_marks, run))


def _marked_loss(runs: Runs, **look: Any) -> go.Figure:
    return spike_figures.marked_loss(runs, {name: _marks(run) for name, run in runs.items()}, **look)


def _choose(runs: Runs, point: Mapping[str, Any]) -> None:
    """Write the spike at a clicked point to the URL. The point may be the mark's, or that of a line below it."""
    step, loss, clicked_run = point.get("x"), point.get("y"), html.unescape(point.get("name") or "")
    if not isinstance(step, int | float) or not isinstance(loss, int | float):
        return
    here = [
        (name != clicked_run, abs(mark.point[1] - loss), name, mark.step)
        for name, run in runs.items()
        for mark in _marks_or_none(run)
        if min(mark.step, mark.point[0]) <= step <= mark.last_step
    ]
    if here:
        *_, name, spike_step = min(here)
        address.write(of=name, spike=spike_step)
        st.session_state["click on a spike"] = uuid.uuid4().hex


def show_clicked(view: PageContext) -> None:
    """Show the spike that the URL names, if it names one, with a button that closes it."""
    name, step = address.read("of"), address.number("spike")
    if name is None or step is None or name not in view.runs:
        return
    found = {incident.step: incident for incident in _incidents(name, view.runs[name])}
    if step in found:
        _incident(view, name, found[step], can_close=True)
    else:
        markup.note(f"It has no spike at step {step:,}.", lead=name)


def show(view: PageContext) -> None:
    """Show the losses, and below them one spike of one run: by default, the largest of all."""
    runs = {name: run for name, run in view.runs.items() if {"scalars", "steps"} & set(run.children)}
    if not runs:
        caption = "None of the chosen runs logged a loss. Either of these lines watches every step of a training."
        parts.how_to("loss", Section("Spikes", caption), "attnres-lens train corpus/ --spikes", WATCH)
        return
    with card("loss", sections.MARKED_LOSS):
        loss_chart(view, runs)
    marks = {name: _marks_or_none(run) for name, run in runs.items()}
    with toolbar():
        worst = max(runs, key=lambda key: marks[key][0].ratio if marks[key] else "steps" in runs[key].children)
        name = parts.choose_run("Run", "of", runs, worst)
        found = {str(incident.step): incident for incident in _incidents(name, runs[name])}
        options = {step: _label(incident) for step, incident in found.items()}
        options |= {WHOLE_RUN: "every step"} if "steps" in runs[name].children else {}
        largest = str(marks[name][0].step) if marks[name] else None
        chosen = address.select("Spike", "spike", options, largest, width=340) if options else None
    if chosen in found:
        _incident(view, name, found[chosen], can_close=False)
    elif chosen == WHOLE_RUN:
        with card("every-step", sections.EVERY_STEP):
            if not found:
                markup.note("It has no spike.", lead=Cell(name, dot=view.colors[name]))
            run = {name: runs[name]}
            chart("every-step", partial(plot.every_step, run), partial(tables.of_every_step, run))
    else:
        caption = "This run has none. To learn where a later one begins, watch every step with either of these lines."
        parts.how_to("spike", Section("No spike", caption), "attnres-lens train corpus/ --spikes", WATCH)


def _marks_or_none(run: xr.DataTree) -> list[LossMark]:
    try:
        return _marks(run)
    except OSError:  # the chart of the losses names the damaged run
        return []


def _incidents(name: str, run: xr.DataTree) -> list[Incident]:
    return attempt(partial(_read_incidents, {name: run}))[0] or []


def _read_incidents(run: Runs) -> list[Incident]:
    (only,) = run.values()
    return incidents.incidents(remembered(partial(analysis.findings, run)), _marks(only))


def _label(incident: Incident) -> str:
    return " · ".join(filter(None, (f"step {incident.step:,}", incidents.KINDS[incident.kind], incident.where)))


def _incident(view: PageContext, name: str, incident: Incident, can_close: bool) -> None:
    run = view.runs[name]
    is_watched = watched_steps(run, incident.step, incident.step) is not None
    with card("spike", sections.EVIDENCE if is_watched else sections.EVIDENCE_OF_LOSS):
        if "click on a spike" in st.session_state:  # the card may lie below the window's edge
            reveal_card(st.session_state["click on a spike"])
        if can_close:
            close = partial(address.write, of=None, spike=None)
            st.button("Close", "close", on_click=close, type="tertiary", icon=":material/close:")
        markup.note(" ".join(incident.sentences), "warning", lead=Cell(name, dot=view.colors[name]))
        data = partial(tables.around_step, {name: run}, incident.step, AROUND)
        # Each spike has a chart of its own, or it would open with the zoom of the one before.
        chart(f"spike-{incident.step}", partial(_evidence, {name: run}, incident.step, view.colors[name]), data)
    if is_watched:
        with card("batch", sections.BATCH):
            _batch(run, incident)


def _evidence(run: Runs, middle: int, color: str) -> go.Figure:
    """Draw a spike. Unlike the slider's `step`, its middle may come before the run's first record."""
    return plot.spike(run, middle, around=AROUND).update_traces(line={"color": color}, selector={"type": "scatter"})


def _batch(run: xr.DataTree, incident: Incident) -> None:
    found, _ = attempt(partial(_batch_records, run, incident.step, incident.last_step))
    if found is None:
        return
    if not found:
        markup.note(
            "No record was taken of it. That needs the loss before the optimizer moves, and a model that can be run "
            "again in one piece. A recorder takes at most 16."
        )
        return
    (record,) = found
    if record["worst_sequence"].values[0] < 0:
        markup.note("Its record has no loss for each token, so it has no worst sequences.")
        return
    sequences = _rows(record, "worst_sequence", "worst_sequence_loss", "worst_sequence_text")
    head = [f"row at step {int(record['step']):,}", "mean loss", "text"]
    markup.table("batch", head, [[str(row), f"{loss:.3g}", _quoted(text)] for row, loss, text in sequences])
    tokens = _rows(record, "worst_token_sequence", "worst_token_position", "worst_token_loss", "worst_token_text")
    rows: list[tuple[Cell | str, ...]] = [
        (str(row), str(position), f"{loss:.3g}", _quoted(text)) for row, position, loss, text in tokens
    ]
    with st.expander(f"The {len(rows)} tokens with the highest loss"):
        markup.table("batch", ["row", "after position", "loss", "token"], rows)


def _batch_records(run: xr.DataTree, first_step: int, last_step: int) -> list[xr.Dataset]:
    """Return the batch's record in a list, so that none can be told from one that cannot be read."""
    record = incidents.batch_record(run, first_step, last_step)
    return [] if record is None else [record]


def _rows(record: xr.Dataset, *names: str) -> list[tuple]:
    """Return these variables row by row, without the unused slots, in which the first of them is −1."""
    return [row for row in zip(*(record[name].values.tolist() for name in names), strict=True) if row[0] >= 0]


def _quoted(text: str) -> Cell:
    return Cell(on_one_line(text), style="quoted") if text else Cell("not kept", style="faint")
