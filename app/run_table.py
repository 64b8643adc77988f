"""The table of all runs in the folder, from which runs are chosen."""

import time
from dataclasses import asdict
from typing import Any

import address
import components
import streamlit as st
from controls import PageContext
from folder import LIVE, Folder, LastCommit
from markup import Cell

from attnres_lens import store
from attnres_lens.plot.names import short_names
from attnres_lens.reporting import overview

#: A row needs its run opened. After this long the table is shown as far as it is known, and filled in by later passes.
READING_SECONDS = 1.0
NAME_CHARACTERS = 40

#: By run, the commit that was last described, and its row. All open pages share these.
_descriptions: dict[store.Location, tuple[LastCommit, dict[str, str]]] = {}


def show(view: PageContext) -> bool:
    """Show the table, and return whether some of its rows have yet to be read."""
    folder = view.folder
    is_filling = _describe(folder, view.names)
    known = {name: _descriptions.get(folder.stamps[name][0], (None, {}))[1] for name in folder.covers}
    blank = {column: "" for row in known.values() for column in row}
    described = {name: blank | row for name, row in reversed(known.items())}  # the newest run comes first
    labels = short_names(tuple(folder.covers), NAME_CHARACTERS)
    rows: list[dict[str, Any]] = []
    for name, row in overview.table(described, folder.covers).items():
        cells = {column: Cell(text) for column, text in row.items() if column != "kind of loss"}
        cells["run"] = Cell(labels[name], dot=view.colors[name])
        cells["state"] = _state(folder, name)
        if "loss" in row:
            cells["loss"] = Cell(row["loss"], small=row["kind of loss"])
        rows.append({"name": name, "cells": {column: asdict(cell) for column, cell in cells.items()}})

    def chosen() -> None:
        names = st.session_state["run-table"].get("choice")
        if names is not None:
            address.choose_runs(names)

    message = {"columns": list(rows[0]["cells"]), "rows": rows, "chosen": view.names, "is_filling": is_filling}
    components.run_table(key="run-table", data=message, on_choice_change=chosen)
    return is_filling


def _describe(folder: Folder, chosen: list[str]) -> bool:
    """Describe the runs that have changed, and return whether time ran out with some never described."""
    deadline = time.monotonic() + READING_SECONDS
    for name in dict.fromkeys([*chosen, *reversed(folder.covers)]):
        path, stamp = folder.stamps[name]
        if path in _descriptions and _descriptions[path][0] == stamp:
            continue
        if path not in _descriptions and time.monotonic() > deadline:
            continue
        try:
            # A run that is not chosen is not kept open, or it would push the chosen ones out of the cache.
            run = folder.open([name]).get(name) if name in chosen else None
            row = overview.describe(store.open_run(path) if run is None else run)
        except store.UnreachableError as error:
            folder.problems[name] = str(error)
            return False
        except OSError as error:
            folder.problems[name] = str(error)
            # It is tried again next time. A run that is still being copied here becomes whole without a new commit.
            _descriptions[path] = None, {}
        else:
            _descriptions[path] = stamp, row
    return any(folder.stamps[name][0] not in _descriptions for name in folder.covers)


def _state(folder: Folder, name: str) -> Cell:
    if name in folder.problems:
        return Cell("damaged", style="bad")
    if name in folder.activity:
        return Cell(folder.activity[name], style="good" if folder.activity[name] == LIVE else "neutral")
    state = folder.covers[name].attrs.get("state", "")
    return Cell(state, style="" if state in ("finished", "") else "bad")
