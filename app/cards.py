"""A figure with its caption and downloads. What it cannot show becomes a sentence, never a traceback."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import markup
import plotly.graph_objects as go
import streamlit as st
import xarray as xr

from attnres_lens import LensError
from attnres_lens.plot.grid import unchecked
from attnres_lens.reporting.sections import Section

T = TypeVar("T")
Click = Callable[[Mapping[str, Any]], None]

KEPT_RESULTS = 128
BUTTONS = [["zoom2d", "pan2d", "resetScale2d", "toImage"]]
_BRIDGE = st.components.v2.component("bridge", js=Path(__file__).with_name("bridge.js").read_text(encoding="utf-8"))


def card(key: str, section: Section) -> Any:
    """Return a frame for controls and a `chart`. Its title and caption are Markdown, so never a user's text."""
    frame = st.container(border=True, key=f"card-{key}")
    with frame.container(key=f"head-{key}", gap=None):
        st.subheader(section.title, anchor=False)
        st.caption(section.caption)
    return frame


def chart(
    key: str, draw: partial[go.Figure], data: partial[str], on_click: Click | None = None, height: int | None = None
) -> None:
    """Show a figure with its downloads. `data` gives its numbers as CSV, and is called only for a download."""
    with st.container(key=f"figure-{key}", gap=None):
        spot, said = st.container(gap=None), st.container()
        with said:
            figure, lost = attempt(draw)
        if figure is None:
            return
        image = {"format": "svg", "filename": key, "width": None, "height": None}
        config = {"displaylogo": False, "modeBarButtons": BUTTONS, "toImageButtonOptions": image}
        spot.plotly_chart(figure, key=key, config=config, height=height or "content")
        with st.container(horizontal=True, key=f"downloads-{key}", width="content", gap="small", wrap=False):
            quiet: dict[str, Any] = {"type": "tertiary", "icon": ":material/download:"}
            st.button("SVG", key=f"svg-{key}", **quiet)  # bridge.js takes its click
            table = _without(data, lost)
            st.download_button("CSV", table, f"{key}.csv", "text/csv", key=f"csv-{key}", on_click="ignore", **quiet)
    if on_click:
        st.session_state["clicks"][key] = on_click


def bridge() -> None:
    """Pass clicks on to the charts' handlers, since Streamlit reports none on a heatmap. Call it before any chart."""
    state = st.session_state
    state["clicks"] = {}

    def clicked() -> None:
        point = state["bridge"].get("click")
        if point and point["chart"] in state["clicks"]:
            state["clicks"][point["chart"]](point)

    with st.container(key="hidden-bridge"):
        _BRIDGE(key="bridge", on_click_change=clicked)


def attempt(call: partial[T]) -> tuple[T | None, list[str]]:
    """Return a call's remembered result, and the runs that were left out of it because they are damaged or gone."""
    lost: list[str] = []
    while True:
        reduced = _without(call, lost)
        try:
            return remembered(reduced), lost
        except (LensError, OSError) as error:
            runs = reduced.args[0] if _is_of_runs(reduced) else {}
            blamed = [name for name, run in runs.items() if run.encoding["source"] in str(error)]
            markup.note(str(error), "warning" if isinstance(error, OSError) else "quiet")
            if not 0 < len(blamed) < len(runs):
                return None, lost
            lost += blamed


def remembered(call: partial[T]) -> T:
    """Return a call's result, computed anew only when its arguments or its runs have changed."""
    return _remembered(repr(_identity(call)), call)


def _is_of_runs(call: partial) -> bool:
    first = call.args[0]
    return isinstance(first, dict) and all(isinstance(run, xr.DataTree) for run in first.values())


def _without(call: partial[T], lost: list[str]) -> partial[T]:
    if not lost or not _is_of_runs(call):
        return call
    runs = {name: run for name, run in call.args[0].items() if name not in lost}
    return partial(call.func, runs, *call.args[1:], **call.keywords)


def _identity(value: Any) -> Any:
    """Return what a result is remembered by. A run is known by its path and its last commit."""
    if isinstance(value, xr.DataTree):
        return value.encoding["source"], value.encoding["stamp"]
    if isinstance(value, partial):
        return value.func.__module__, value.func.__qualname__, _identity(value.args), _identity(value.keywords)
    if isinstance(value, dict):
        return {key: _identity(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_identity(member) for member in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"A result cannot be remembered by a {type(value).__name__}.")
    return value


@st.cache_resource(max_entries=KEPT_RESULTS, show_spinner="Reading the runs…")
def _remembered(identity: str, _call: Callable[[], T]) -> T:
    with unchecked():
        return _call()
