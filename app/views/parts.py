"""What several pages need: sentences for runs that lack something, and sets of runs for figures with a panel each."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import address
import markup
import streamlit as st
import xarray as xr
from cards import card, remembered
from controls import PageContext, Runs

from attnres_lens import analysis
from attnres_lens.analysis.effects import text_caveat
from attnres_lens.plot.names import short_names
from attnres_lens.reporting.sections import Section
from attnres_lens.schema import listed

MENU_CHARACTERS = 24
#: The choices that several pages offer, by their names in the URL.
SCALES = {"log": "Log", "linear": "Linear"}
SUMMARIES = {"median": "Median", "mean": "Mean", "max": "Max", "first": "First token"}
BY = {"source": "Sublayer", "block": "Block"}
ALONG = {"step": "Step", "tokens_seen": "Tokens seen"}


def how_to(key: str, section: Section, command: str = "", python: str = "") -> None:
    """Show a card in place of a figure that no chosen run has the numbers for, with the lines that measure them."""
    with card(key, section):
        for code, language in ((command, "bash"), (python, "python")):
            if code:
                st.code(code, language=language, wrap_lines=True)


def having(runs: Runs, name: str) -> Runs:
    """Return the runs whose records store a variable."""
    return {key: run for key, run in runs.items() if "depth" in run.children and name in run["depth"]}


def note_lacking(view: PageContext, shown: Runs, reason: str) -> None:
    """Name the chosen runs that are left out of a figure."""
    lacking = [key for key in view.runs if key not in shown]
    if lacking:
        markup.note(f"{listed(lacking)}.", lead=f"Left out, {reason}:")


def note_other_texts(results: partial[dict[str, xr.Dataset]]) -> None:
    """Warn if the ablations or lenses that this call returns were made on different texts."""
    with suppress(OSError):  # the chart names a damaged run
        caveat = text_caveat(remembered(results))
        if caveat:
            markup.note(caveat, "warning")


def choose_run(label: str, name: str, runs: Iterable[str], default: str | None) -> str:
    """Show a menu of runs, in which long names are cut to what tells them apart, and return the choice."""
    return address.select(label, name, short_names(tuple(runs), MENU_CHARACTERS), default)


def in_sets(label: str, names: Sequence[str], at_once: int) -> Sequence[str]:
    """Return the chosen set of names. If there are more than fit into one figure, show a menu of their sets."""
    count = math.ceil(len(names) / at_once)
    if count < 2:
        return names
    size = math.ceil(len(names) / count)
    starts = range(0, len(names), size)
    sets = {
        str(number): f"{start + 1}–{min(len(names), start + size)} of {len(names)}"
        for number, start in enumerate(starts, 1)
    }
    start = starts[int(address.select(label, "set", sets, width=150)) - 1]
    return names[start : start + size]


def side_by_side(view: PageContext, runs: Runs, at_once: int) -> tuple[Runs, Callable[[], None]]:
    """Return the runs that get a panel each, and a function that names the later seeds, which get none."""
    leading = view.first_seeds(runs)
    later_seeds = [key for key in runs if key not in leading]

    def note_later_seeds() -> None:
        if later_seeds:
            markup.note(f"{listed(later_seeds)}. Turn off Group seeds to see them.", lead="Later seeds are not shown:")

    return {key: runs[key] for key in in_sets("Runs", list(leading), at_once)}, note_later_seeds


def open_ended(runs: Runs, step: int | None) -> int | None:
    """Return the step, or None at the slider's right end. An ablation or a lens may come after the last record."""
    return None if step is None or step >= analysis.steps(runs)[-1] else step
