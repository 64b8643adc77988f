"""What all pages share: which runs, in which colours, and at which step."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import address
import markup
import streamlit as st
import xarray as xr
from folder import Folder

from attnres_lens import analysis, plot

#: Until the user chooses, the newest models are shown, each with all its seeds, as far as these allow.
MODELS_AT_FIRST, RUNS_AT_FIRST = 6, 12
FRAMES, FRAME_SECONDS = 40, 0.6

Runs = dict[str, xr.DataTree]


@dataclass(frozen=True)
class PageContext:
    """What the sidebar gives every page: the folder, the chosen runs, their colours, and whether seeds are grouped."""

    folder: Folder
    names: list[str]
    colors: dict[str, str]
    seeds: bool

    @cached_property
    def runs(self) -> Runs:
        """The chosen runs that can be opened."""
        return self.folder.open(self.names, labelled=True)

    @property
    def look(self) -> dict[str, Any]:
        """The arguments that give a line figure its seeds and its colours."""
        return {"seeds": self.seeds, "colors": self.colors}

    @cached_property
    def leading(self) -> Runs:
        """The runs for figures that cannot draw a band: while seeds are grouped, the first of each model."""
        return self.first_seeds(self.runs)

    def first_seeds(self, runs: Runs) -> Runs:
        """Return the first of each model among these runs while seeds are grouped, and otherwise all."""
        if not self.seeds or not runs:
            return runs
        return {names[0]: runs[names[0]] for names in analysis.group_seeds(runs).values()}


def choose(folder: Folder) -> PageContext:
    """Show the sidebar's choice of runs, and return what was chosen."""
    # A run that is deleted keeps its place, so that the others keep their colours.
    seen = st.session_state.setdefault(f"seen in {folder.path}", {})
    seen |= folder.covers
    groups = analysis.group_seeds(seen)
    colors = plot.seed_colors(groups)
    newest: list[str] = []
    present = [[name for name in names if name in folder.covers] for names in groups.values()]
    models = [names for names in present if names]
    for names in reversed(models[-MODELS_AT_FIRST:]):
        if newest and len(newest) + len(names) > RUNS_AT_FIRST:
            break
        newest = names[:RUNS_AT_FIRST] + newest
    with st.sidebar:
        chosen = address.several("Runs", "run", list(folder.covers), newest, wrap=True)
        markup.color_chips([colors[name] for name in chosen])
        about = "Runs that differ only in their seed become a mean and a band. Heatmaps show the first seed."
        seeds = address.switch("Group seeds", "seeds", about)
    return PageContext(folder, chosen, colors, seeds)


def choose_step(runs: Runs) -> int | None:
    """Show a slider with playback, and return its step. At its right end, it follows the training."""
    steps, state = analysis.steps(runs) if runs else [], st.session_state
    if len(steps) < 2:
        return None
    frame = state.get("frame")
    asked = address.number("step") if frame is None else frame
    step = steps[-1] if asked is None else max((earlier for earlier in steps if earlier <= asked), default=steps[0])

    def stop_at(step: int) -> int | None:
        state["frame"] = None
        return None if step == steps[-1] else step

    def play_or_pause() -> None:
        if frame is None:
            state["frame"] = steps[0] if step == steps[-1] else step
        else:
            address.write(step=stop_at(step))

    with st.container(horizontal=True, vertical_alignment="center", key="timeline", gap="medium", wrap=False):
        label, icon = ("Play", ":material/play_arrow:") if frame is None else ("Pause", ":material/pause:")
        st.button(label, icon=icon, on_click=play_or_pause, key="play", width=100)
        look: dict[str, Any] = {"format_func": "step {:,}".format, "label_visibility": "collapsed"}
        st.select_slider("Step", steps, **look, **address.bound("step", step, stop_at))
    if frame is not None:
        with st.container(key="hidden-player"):
            _advance(steps, steps.index(step), object())
    return step


@st.fragment(run_every=FRAME_SECONDS)
def _advance(steps: list[int], place: int, drawing: object) -> None:
    """Move the playback on by a frame. It does so only on its own timer, so that each frame is drawn whole."""
    state = st.session_state
    if state.get("drawing") is not drawing:
        state["drawing"] = drawing
    elif state.get("frame") is not None:
        place += math.ceil(len(steps) / FRAMES)
        state["frame"] = steps[place] if place < len(steps) - 1 else None
        if state["frame"] is None:
            address.write(step=None)
        st.rerun()


def toolbar() -> Any:
    """Return a row for controls."""
    return st.container(horizontal=True, vertical_alignment="bottom", gap="medium")
