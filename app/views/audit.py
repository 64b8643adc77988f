"""A run's audit and wiring: how its model is built, and where it was measured."""

import math
from functools import partial

import markup
import streamlit as st
import xarray as xr
from cards import attempt, card
from controls import PageContext
from markup import Cell
from streamlit.delta_generator import DeltaGenerator

from attnres_lens.hooks.audit.report import Audit
from attnres_lens.reporting import model_facts, sections
from attnres_lens.reporting.model_facts import WiringRow
from views import parts

ADD_AUDIT = """al.add_audit(model, "Some text.", "runs/mine.zarr")  # after the recorder has closed"""
NO_AUDIT = "It stores no audit. A new attnres-lens capture does, and one call adds it to any other run."


def show(view: PageContext, bar: DeltaGenerator) -> None:
    """Show a line for each stored audit, and one run's departures and wiring. The menu of runs goes into `bar`."""
    audits = {name: model_facts.stored_audit(run) for name, run in view.runs.items()}
    audited = {name: audit for name, audit in audits.items() if audit is not None}
    most_telling = min(audited, key=lambda name: audited[name].ok, default=None)
    with bar:
        name = parts.choose_run("Run", "of", view.runs, most_telling)
    with card("audit", sections.AUDIT):
        rows: list[list[Cell | str]] = [
            [
                Cell(key, style="strong" if key == name else "", dot=view.colors[key]),
                _verdict(audit),
                model_facts.scheme_in_words(audit),
            ]
            for key, audit in audited.items()
        ]
        if rows:
            markup.table("audits", ["run", "audit", "scheme"], rows)
        _in_detail(Cell(name, dot=view.colors[name]), audits[name])
    with card("wiring", sections.WIRING):
        _wiring(view.runs[name])


def _verdict(audit: Audit) -> Cell:
    count = len(audit.departures)
    if count:
        return Cell(f"{count} departure{'s' * (count > 1)}", style="bad")
    if audit.scheme in ("full", "block"):
        return Cell("as in the paper", style="good")
    return Cell("a baseline", style="neutral")


def _in_detail(run: Cell, audit: Audit | None) -> None:
    if audit is None:
        markup.note(NO_AUDIT, lead=run)
        st.code(ADD_AUDIT, language="python", wrap_lines=True)
        return
    for departure in audit.departures:
        markup.note(f"{departure.name}: {departure.summary} {departure.evidence}", "warning", lead=run)
    for note in audit.notes:
        markup.note(note, lead=run)


def _wiring(run: xr.DataTree) -> None:
    rows, _ = attempt(partial(model_facts.wiring_rows, run))
    if rows is None:
        return
    if not rows:
        markup.note("This run has no record yet, so its wiring is not known.")
        return
    cells: list[list[Cell | str]] = [
        [Cell(row.name, row.role, row.role), _fit(row), Cell(row.place, style="code"), ", ".join(row.remarks)]
        for row in rows
    ]
    markup.table("wiring", ["name", "unexplained", "seen at the", "remarks"], cells)
    with st.expander("As code, to edit and to pass as a wiring"):
        st.code(repr(model_facts.stored_wiring(run)), language="python", height=360)


def _fit(row: WiringRow) -> Cell:
    if row.role == "source":
        return Cell("")
    if math.isnan(row.unexplained):
        return Cell("unknown", style="neutral")
    if row.is_explained:
        return Cell(f"{row.unexplained:.1g}", style="good")
    return Cell(f"{row.unexplained:.2g}", "more than rounding", "bad")
