"""A figure with its caption and downloads. What it cannot show becomes a sentence, never a traceback."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import charts
import markup
import plotly.graph_objects as go
import results
import streamlit as st
import xarray as xr
from charts import Click

from attnres_lens import LensError
from attnres_lens.analysis.selection import first_step
from attnres_lens.reporting.sections import Section

T = TypeVar("T")


def card(key: str, section: Section) -> Any:
    """Return a frame for controls and a `chart`."""
    frame = st.container(border=True, key=f"card-{key}")
    with frame:
        markup.heading(section.title, section.caption)
    return frame


def chart(
    key: str, draw: partial[go.Figure], data: partial[str], on_click: Click | None = None, height: int | None = None
) -> None:
    """Show a figure with its downloads.

    Args:
        key: Names the chart. Its zoom and its hidden lines last for as long as figures come under this key.
        draw: Makes the figure, as for `attempt`.
        data: Gives its numbers as CSV. It is called only for a download.
        on_click: Takes a clicked point: its `x`, `y` and `customdata`, the `first` of that, and its trace's `name`.
        height: In pixels, in place of the figure's own.
    """
    figure, left_out, notes = _try(draw, key)
    if figure is not None:
        charts.send(key, figure, _without(data, left_out), on_click, height)
    for text, tone in notes:
        markup.note(text, tone)


def attempt(call: partial[T]) -> tuple[T | None, list[str]]:
    """Return a call's remembered result, or None, and the runs that were left out of it. A note says why.

    If the first argument is a dict of runs, those are left out that are damaged or gone, or begin after its `step`.
    """
    result, left_out, notes = _try(call)
    for text, tone in notes:
        markup.note(text, tone)
    return result, left_out


def _try(call: partial, chart: str | None = None) -> tuple[Any, list[str], list[tuple[str, markup.Tone]]]:
    """Return what `attempt` does, and its notes. For a `chart`, which is a key, the result is an encoded figure."""
    finish = charts.encode if chart else None
    late = late_runs(call.args[0], results.step_of(call)) if _is_of_runs(call) else {}
    left_out = list(late)
    notes: list[tuple[str, markup.Tone]] = []
    if late:
        beginnings = ", ".join(f"{name} begins at step {step:,}" for name, step in late.items())
        notes.append((f"Left out until its first record: {beginnings}.", "quiet"))
    while not left_out or len(left_out) < len(call.args[0]):
        reduced = _without(call, left_out)
        try:
            result = results.computed(reduced, finish)
        except (LensError, OSError) as error:
            notes.append((str(error), "warning" if isinstance(error, OSError) else "quiet"))
            runs = reduced.args[0] if _is_of_runs(reduced) else {}
            blamed = [name for name, run in runs.items() if run.encoding["source"] in str(error)]
            if not blamed:
                break
            left_out += blamed
        else:
            results.look_ahead().add(reduced, finish, chart)
            return result, left_out, notes
    return None, left_out, notes


def late_runs(runs: Mapping[str, xr.DataTree], step: int | None) -> dict[str, int]:
    """Return the first step of each run that begins after `step`, for which its first record would stand in."""
    if step is None:
        return {}
    firsts = {name: first_step(run) for name, run in runs.items()}
    return {name: first for name, first in firsts.items() if first is not None and first > step}


def remembered(call: partial[T]) -> T:
    """Return a call's result, computed anew only when its arguments or its runs have changed."""
    return results.computed(call)


def _is_of_runs(call: partial) -> bool:
    first = call.args[0]
    return isinstance(first, dict) and all(isinstance(run, xr.DataTree) for run in first.values())


def _without(call: partial[T], lost: list[str]) -> partial[T]:
    if not lost or not _is_of_runs(call):
        return call
    runs = {name: run for name, run in call.args[0].items() if name not in lost}
    return partial(call.func, runs, *call.args[1:], **call.keywords)
