"""Overview: the runs, their losses, what is wrong with them, and the paper's claims."""

from functools import partial

import address
import markup
import plotly.graph_objects as go
import run_table
import streamlit as st
from cards import attempt, card, chart, remembered
from controls import PageContext, Runs
from markup import Cell

from attnres_lens import analysis, plot
from attnres_lens.analysis.claims import FAILS, HOLDS
from attnres_lens.plot.names import short_names
from attnres_lens.reporting import overview, sections, tables
from attnres_lens.reporting.sections import Section
from views import spikes


def show(view: PageContext) -> None:
    """Show the page."""
    caption = "Every run in the folder, with the settings in which they differ. Tick the runs to show on all pages."
    listing = card("runs", Section("Runs", caption))
    if view.names:
        _loss(view)  # it comes first in time, since the table has to open every run
    with listing:
        is_filling = run_table.show(view)
    if view.runs:
        with card("findings", Section("Findings", "What looks wrong in the chosen runs.")):
            _findings(view)
        with card("claims", sections.CLAIMS):
            _claims(view)
    if is_filling:
        with st.container(key="hidden-filler"):
            _go_on_filling(object())


@st.fragment(run_every=0.2)
def _go_on_filling(drawing: object) -> None:
    """Draw the page again for the table's next rows. Only the timer does so, so that this drawing ends first."""
    if st.session_state.get("filling") is drawing and address.is_as_drawn():
        st.rerun()
    st.session_state["filling"] = drawing


def _loss(view: PageContext) -> None:
    runs = view.folder.open(view.names)
    with card("loss", sections.MARKED_LOSS.adding(sections.BANDS)):
        trained = {name: run for name, run in runs.items() if "scalars" in run.children} or runs
        if trained:
            spikes.loss_chart(view, trained)
    spikes.show_clicked(view)


def _findings(view: PageContext) -> None:
    is_healthy = True
    for name, run in view.runs.items():  # one at a time, so that a live run does not make the others be read again
        found, _ = attempt(partial(analysis.findings, {name: run}))
        is_healthy &= found is not None and not found.sizes["finding"]
        for text in found["text"].values.tolist() if found is not None else []:
            markup.note(text, "warning", lead=Cell(name, dot=view.colors[name]))
    if is_healthy:
        markup.note(sections.NO_FINDINGS)


def _claims(view: PageContext) -> None:
    scores, lost = attempt(partial(analysis.scorecard, view.runs))
    if scores is None:
        return
    runs = {name: run for name, run in view.runs.items() if name not in lost}
    colors = {label: view.colors[names[0]] for label, names in analysis.group_seeds(runs).items()}
    cells = overview.claims(scores)
    head = [Cell(column["model"], column["against"], dot=colors.get(column["model"], "")) for column in cells["models"]]
    styles = {HOLDS: "good", FAILS: "bad"}
    rows = [
        [Cell(row[0]["claim"], row[0]["rule"], "strong")]
        + [Cell(cell["verdict"], cell["evidence"], styles.get(cell["verdict"], "neutral")) for cell in row]
        for row in cells["claims"]
    ]
    if scores["value"].count():
        chart("scorecard", partial(_scorecard, runs, colors), partial(_scores, runs))
    markup.table("claims", ["claim and rule", *head], rows)


def _scorecard(runs: Runs, colors: dict[str, str]) -> go.Figure:
    scores, labels = remembered(partial(analysis.scorecard, runs)), short_names(tuple(colors))
    scores = scores.assign_coords(model=[labels.get(model, model) for model in scores["model"].values.tolist()])
    return plot.scorecard(scores, colors={labels[model]: color for model, color in colors.items()})


def _scores(runs: Runs) -> str:
    return tables.to_csv(analysis.scorecard(runs))
