"""Overview: the runs, their losses, what is wrong with them, and the paper's claims."""

from functools import partial

import markup
import plotly.graph_objects as go
import streamlit as st
import xarray as xr
from cards import attempt, card, chart, remembered
from controls import PageContext, Runs
from markup import Cell

from attnres_lens import analysis, plot
from attnres_lens.analysis.claims import FAILS, HOLDS
from attnres_lens.reporting import overview, sections, tables
from attnres_lens.reporting.sections import Section

#: A run that was killed cannot say so. After this long without a write, it is no longer called live.
QUIET_SECONDS = 15 * 60


def show(view: PageContext) -> None:
    """Show the page."""
    listing = card("runs", Section("Runs", "Every run in the folder, with the settings in which they differ."))
    # The chart comes first in time, since the table has to open every run.
    runs = view.folder.open(view.names)
    with card("loss", sections.LOSS.adding(sections.BANDS)):
        trained = {name: run for name, run in runs.items() if "scalars" in run.children} or runs
        if trained:
            chart("loss", partial(plot.loss, trained, **view.look), partial(tables.of_losses, trained))
    with listing:
        _runs(view)
    if view.runs:
        with card("findings", Section("Findings", "What looks wrong in the chosen runs.")):
            _findings(view)
        with card("claims", sections.CLAIMS):
            _claims(view)


def _runs(view: PageContext) -> None:
    rows, folder = {}, view.folder
    for name, run in folder.open(dict.fromkeys([*view.names, *folder.covers])).items():
        try:
            rows[name] = _described(run.encoding["source"], run.encoding["stamp"], run)
        except OSError as error:
            folder.problems[name] = str(error)
    shown = []
    for name, row in overview.table(rows, folder.covers).items():
        cells: dict[str, Cell | str] = dict(row)
        cells["run"] = Cell(name, style="strong" if name in view.names else "faint", dot=view.colors[name])
        cells["state"] = _state(row.get("state", ""), folder.quiet_seconds(name))
        if "loss" in row:
            cells["loss"] = Cell(row["loss"], small=str(cells.pop("kind of loss")))
        shown.append(cells)
    if shown:
        markup.records("runs", shown)


@st.cache_data(max_entries=2000, show_spinner=False)
def _described(path: str, stamp: object, _run: xr.DataTree) -> dict[str, str]:
    return overview.describe(_run)


def _state(state: str, quiet: float) -> Cell:
    if state != "running":
        return Cell(state, style="" if state == "finished" else "bad")
    if quiet < QUIET_SECONDS:
        return Cell("live", style="good")
    how_long = f"{quiet / 60:.0f} min" if quiet < 7200 else f"{quiet / 3600:,.0f} h"
    return Cell(f"silent for {how_long}", style="neutral")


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
    return plot.scorecard(remembered(partial(analysis.scorecard, runs)), colors=colors)


def _scores(runs: Runs) -> str:
    return tables.to_csv(analysis.scorecard(runs))
