"""The runs in a folder: opened only when they are needed, and again only when they change."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import streamlit as st
import xarray as xr

from attnres_lens import store
from attnres_lens.analysis.selection import oldest_first, with_all_labels
from attnres_lens.store.root import read_root

POLL_SECONDS = 6  # each refresh takes a second or two of a core that the training may need
OPEN_RUNS = 128

LastCommit = tuple[int, int] | None
LastCommits = dict[str, tuple[Path, LastCommit]]


@dataclass(frozen=True)
class Folder:
    """The runs of a folder, as of one look at it."""

    path: Path
    stamps: LastCommits
    covers: dict[str, xr.DataTree]
    """Each run's attributes without its arrays, the oldest run first."""
    problems: dict[str, str] = field(default_factory=dict)

    def open(self, names: Iterable[str], labelled: bool = False) -> dict[str, xr.DataTree]:
        """Open runs by name. Those that fail join `problems`. `labelled` reads labels once, not in every figure."""
        runs = {}
        for name in names:
            path, stamp = self.stamps[name]
            try:
                runs[name] = (_labelled if labelled else _open)(str(path), stamp)
            except OSError as error:
                self.problems[name] = str(error)
        return runs


def read_folder(path: Path) -> Folder:
    """Find a folder's runs, and read only their attributes."""
    stamps, covers, problems = _stamps(path), {}, {}
    for name, (run, stamp) in stamps.items():
        try:
            covers[name] = _cover(str(run), stamp)
        except OSError as error:
            problems[name] = str(error)
    return Folder(path, stamps, oldest_first(covers), problems)


@st.fragment(run_every=POLL_SECONDS)
def refresh_on_change(folder: Folder) -> None:
    """Draw the page anew if a run has changed. Only the timer does so, or a busy run would restart it for ever."""
    if st.session_state.get("watched") is not folder:
        st.session_state["watched"] = folder
    elif _stamps(folder.path) != folder.stamps:
        st.rerun()


def _stamps(path: Path) -> LastCommits:
    runs = store.find_runs(path) if path.is_dir() else {}
    return {name: (run, store.last_commit(run)) for name, run in runs.items()}


@st.cache_resource(max_entries=2000, show_spinner=False)
def _cover(path: str, stamp: LastCommit) -> xr.DataTree:
    attrs, _ = read_root(Path(path))
    return xr.DataTree(xr.Dataset(attrs={key: value for key, value in attrs.items() if key != "wiring"}))


@st.cache_resource(max_entries=OPEN_RUNS, show_spinner=False)
def _open(path: str, stamp: LastCommit) -> xr.DataTree:
    run = store.open_run(path)
    run.encoding["stamp"] = stamp
    return run


@st.cache_resource(max_entries=OPEN_RUNS, show_spinner=False)
def _labelled(path: str, stamp: LastCommit) -> xr.DataTree:
    return with_all_labels(_open(path, stamp))
