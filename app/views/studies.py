"""Studies: the tables and fits of the sweeps in the folder."""

from functools import partial

import address
import markup
import plotly.graph_objects as go
import streamlit as st
from cards import attempt, card, chart, remembered
from controls import PageContext, Runs

from attnres_lens import studies
from attnres_lens.reporting import tables
from attnres_lens.reporting.sections import Section
from attnres_lens.studies.figures import drawn_against, figure_caveats
from attnres_lens.studies.writing import BLANK

NO_STUDY = """attnres-lens sweep schemes     # or block-size, scaling, depth-width, or a STUDY.toml of your own"""
FIGURES = {
    "arm": Section(
        "Loss by arm",
        "Each arm's held-out loss, and its change from the baseline. A bar across 0 cannot tell.",
    ),
    "compute": Section(
        "Scaling", "A power law through each arm's mean losses. A lower line gets more from the same compute."
    ),
    "aspect": Section("Depth against width", "Held-out loss by the model's shape. Left is deep and narrow."),
}
COLUMNS = "Held-out loss in nats per token, and its change from the first arm, seed by seed, with 95% intervals."


def show(view: PageContext) -> None:
    """Show the page."""
    found = studies.find(view.folder.covers)
    if not found:
        with card(
            "study", Section("Studies", "There is no study in this folder. This line trains one, with its seeds.")
        ):
            st.code(NO_STUDY, language="bash")
        return
    name = address.select("Study", "study", list(found), width=320)
    runs = view.folder.open(found[name])
    table, lost = attempt(partial(studies.table, runs))
    if table is None:
        return
    runs = {key: run for key, run in runs.items() if key not in lost}
    for caveat in [*table.attrs["caveats"], *figure_caveats(table)]:
        markup.note(caveat, "warning")
    # Over a grid, an arm is several models, so the colour of none: two arms could even get the same one.
    colors = {run.attrs["config"]["arm"]: view.colors[key] for key, run in reversed(runs.items())}
    colors = colors if table.sizes["point"] == 1 else {}
    with card("study", FIGURES[drawn_against(table)]):
        chart("study-figure", partial(_figure, runs, colors), partial(_data, runs))
    with card("results", Section("Results", COLUMNS)):
        for frame in reversed(studies.frames(table)):
            if (frame.drop(columns="arm") != BLANK).any(axis=None):  # the table of fits is empty until there is one
                markup.table("results", list(frame), frame.to_numpy().tolist())
        markup.note(str(table.attrs["text"]), lead="Trained on")


def _figure(runs: Runs, colors: dict[str, str]) -> go.Figure:
    return studies.figure(remembered(partial(studies.table, runs)), colors=colors)


def _data(runs: Runs) -> str:
    return tables.to_csv(studies.table(runs))
