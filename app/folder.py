"""The runs in a folder, opened again only when they change."""

from dataclasses import dataclass
from pathlib import Path

import streamlit as st
import xarray as xr

from attnres_lens import store

POLL_SECONDS = 6  # each refresh takes a second or two of a core that the training may need

Stamps = dict[str, tuple[Path, tuple[int, int] | None]]


@dataclass(frozen=True)
class Folder:
    path: Path
    stamps: Stamps
    runs: dict[str, xr.DataTree]
    problems: list[str]


def read_folder(path: Path) -> Folder:
    stamps = _stamps(path)
    runs, problems = {}, []
    for name, (run, stamp) in stamps.items():
        try:
            runs[name] = _open(str(run), stamp)
        except OSError as error:
            problems.append(str(error))
    return Folder(path, stamps, runs, problems)


@st.fragment(run_every=POLL_SECONDS)
def refresh_on_change(folder: Folder) -> None:
    """Only on its own timer: while the page is being drawn, a busy run would restart it for ever."""
    if st.session_state.get("watched") is not folder:
        st.session_state["watched"] = folder
    elif _stamps(folder.path) != folder.stamps:
        st.rerun()


def _stamps(path: Path) -> Stamps:
    runs = store.find_runs(path) if path.is_dir() else {}
    return {name: (run, store.last_commit(run)) for name, run in runs.items()}


@st.cache_resource(max_entries=200, show_spinner=False)
def _open(path: str, stamp: tuple[int, int] | None) -> xr.DataTree:
    return store.open_run(path)
