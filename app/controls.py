"""What all pages share: which runs, in which colours, and at which step."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import address
import markup
import results
import streamlit as st
import xarray as xr
from folder import Folder

from attnres_lens import analysis, plot
from attnres_lens.plot.names import short_names
from attnres_lens.plot.theme import RUN_COLORS

#: Until the user chooses, the newest models are shown, each with all its seeds, as far as these allow.
MODELS_AT_FIRST, RUNS_AT_FIRST = 6, 12
FRAMES, FRAME_SECONDS = 40, 0.6
SIDEBAR_CHARACTERS = 22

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


def choose(folder: Folder, is_own: bool) -> PageContext:
    """Show the sidebar's choice of runs, and return what was chosen. `is_own` is false for the examples."""
    groups = _seed_groups(folder)
    named = address.named_runs()
    chosen = [name for name in named or [] if name in folder.covers]
    gone = [name for name in named or [] if name not in folder.covers and name not in folder.problems]
    is_replaced = bool(named) and not chosen
    if named is None or is_replaced:
        chosen = _newest(groups, folder)
    colors = distinct_colors(groups, chosen)
    if gone:
        lead = f"{', '.join(gone)} {'is' if len(gone) == 1 else 'are'} not in this folder."
        text = "The link names what has been deleted, moved or not yet written."
        markup.note(text + " The newest runs are shown instead." * is_replaced, "warning", lead=lead)
    address.suggest_runs(chosen if named is None and is_own else None)
    with st.sidebar:
        widget = address.showing("run", chosen, address.choose_runs)
        labels = short_names(tuple(folder.covers), SIDEBAR_CHARACTERS)
        st.multiselect("Runs", list(labels), format_func=labels.__getitem__, wrap=True, **widget)
        markup.color_chips([colors[name] for name in chosen])
        about = "Runs that differ only in their seed become a mean and a band. Heatmaps show the first seed."
        seeds = address.switch("Group seeds", "seeds", about)
    return PageContext(folder, chosen, colors, seeds)


def _seed_groups(folder: Folder) -> dict[str, list[str]]:
    """Group all runs that this page has seen. A deleted run keeps its place, so that the others keep their colours."""
    seen, groups = st.session_state.get(f"seen in {folder.path}", ({}, {}))
    if any(seen.get(name) is not cover for name, cover in folder.covers.items()):
        seen = seen | folder.covers
        groups = analysis.group_seeds(seen)
        st.session_state[f"seen in {folder.path}"] = seen, groups
    return groups


def distinct_colors(groups: dict[str, list[str]], chosen: list[str]) -> dict[str, str]:
    """Return each run's colour, so that the chosen models differ in hue for as long as there are hues.

    Hues are dealt to the models in turn. One that would repeat the hue of a model chosen before it changes places with
    a model whose hue is free.
    """
    models, n_hues = list(groups), len(RUN_COLORS)
    model_of = {name: model for model, names in groups.items() for name in names}
    free_hues = list(range(n_hues))
    for model in list(dict.fromkeys(model_of[name] for name in chosen))[:n_hues]:
        place = models.index(model)
        hue = place % n_hues
        if hue not in free_hues:
            hue = free_hues[0]
            models[place], models[hue] = models[hue], model
        free_hues.remove(hue)
    return plot.seed_colors({model: groups[model] for model in models})


def _newest(groups: dict[str, list[str]], folder: Folder) -> list[str]:
    newest: list[str] = []
    present = [[name for name in names if name in folder.covers] for names in groups.values()]
    models = [names for names in present if names]
    for names in reversed(models[-MODELS_AT_FIRST:]):
        if newest and len(newest) + len(names) > RUNS_AT_FIRST:
            break
        newest = names[:RUNS_AT_FIRST] + newest
    return newest


def choose_step(runs: Runs) -> int | None:
    """Show a slider with playback, and return its step. At its right end, it follows the training."""
    steps, state = analysis.steps(runs) if runs else [], st.session_state
    if len(steps) < 2:
        return None
    frame = state.get("frame")
    asked = address.number("step") if frame is None else frame
    step = steps[-1] if asked is None else max((earlier for earlier in steps if earlier <= asked), default=steps[0])

    _expect_next(steps, step, is_playing=frame is not None, is_following=asked is None)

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
    # The container is there even when empty, or Play and Pause would shift every chart below it.
    with st.container(key="hidden-player"):
        if frame is not None:
            _advance(steps, steps.index(step), object())
    return step


def _expect_next(steps: list[int], step: int, is_playing: bool, is_following: bool) -> None:
    """Say which step to prepare: the playback's next frame, or the next record for a user who goes one by one.

    After a jump nobody can tell, and a page that is only left open must take no more of the machine than it needs.
    """
    before, st.session_state["last step"] = st.session_state.get("last step", step), step
    place = steps.index(step)
    moved = place - bisect_left(steps, before)
    if is_playing:
        results.look_ahead().next_step = steps[min(place + _frame_stride(steps), len(steps) - 1)]
    elif abs(moved) == 1 and not is_following and 0 <= place + moved < len(steps):
        results.look_ahead().next_step = steps[place + moved]


def _frame_stride(steps: list[int]) -> int:
    return math.ceil(len(steps) / FRAMES)


@st.fragment(run_every=FRAME_SECONDS)
def _advance(steps: list[int], place: int, drawing: object) -> None:
    """Move the playback on by a frame. It does so only on its own timer, so that each frame is drawn whole."""
    state = st.session_state
    if state.get("drawing") is not drawing:
        state["drawing"] = drawing
    elif state.get("frame") is not None and address.is_as_drawn():
        place += _frame_stride(steps)
        state["frame"] = steps[place] if place < len(steps) - 1 else None
        if state["frame"] is None:
            address.write(step=None)
        st.rerun()


def toolbar() -> Any:
    """Return a row for controls."""
    return st.container(horizontal=True, vertical_alignment="bottom", gap="medium")
