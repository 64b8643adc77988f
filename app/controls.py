"""The sidebar: which runs, which step, which statistic."""

from dataclasses import dataclass

import streamlit as st
import xarray as xr

from attnres_lens import analysis, plot
from attnres_lens.schema import STATS, Stat

SHOWN_AT_FIRST = 6


@dataclass(frozen=True)
class View:
    runs: dict[str, xr.DataTree]
    colors: dict[str, str]
    step: int | None
    stat: Stat
    log: bool


def choose(runs: dict[str, xr.DataTree]) -> View:
    with st.sidebar:
        chosen = {name: runs[name] for name in _choose_runs(runs)}
        step = _choose_step(analysis.steps(chosen) if chosen else [])
        about = "Of magnitudes and gradients, over tokens. *first* is each sequence's first token, often an outlier."
        stat = st.selectbox("Statistic", STATS, index=STATS.index("median"), help=about)
        log = st.toggle("Log scale", value=True)
    return View(chosen, plot.run_colors(st.session_state["seen"]), step, stat, log)


def _choose_runs(runs: dict[str, xr.DataTree]) -> list[str]:
    """A run that appears is shown, while there is room. Runs keep the order, and so the colour, of their arrival."""
    state = st.session_state
    seen = state.setdefault("seen", [])
    new = sorted(runs.keys() - set(seen), key=lambda name: (runs[name].attrs.get("created", ""), name))
    seen += new
    kept = [name for name in state.get("runs", []) if name in runs]
    chosen = kept + new[: max(0, SHOWN_AT_FIRST - len(kept))]
    if chosen != state.get("runs"):
        state["runs"] = chosen
    return st.multiselect("Runs", [name for name in seen if name in runs], key="runs", wrap=True)


def _choose_step(steps: list[int]) -> int | None:
    """At its right end, the slider follows the training."""
    state = st.session_state
    if len(steps) < 2:
        return None

    def hold() -> None:
        state["held"] = None if state["step"] == steps[-1] else state["step"]

    held = state.get("held")
    state["step"] = steps[-1] if held is None else min(steps, key=lambda it: abs(it - held))
    about = "Each run shows its latest record up to this step. At the right end, the slider follows the training."
    return st.select_slider("Step", steps, key="step", on_change=hold, help=about)
