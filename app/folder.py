"""The runs in a folder: opened only when they are needed, and again only when they change."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import address
import streamlit as st
import xarray as xr

from attnres_lens import NotFoundError, store
from attnres_lens.analysis.selection import oldest_first, with_all_labels
from attnres_lens.store.root import read_snapshot

POLL_SECONDS = 6  # each refresh takes a second or two of a core that the training may need
OPEN_RUNS = 128
#: A run that was killed cannot say so. After this long without a write, it is no longer called live.
QUIET_SECONDS = 15 * 60
LIVE = "live"

LastCommit = tuple[int, int] | str | None
LastCommits = dict[str, tuple[store.Location, LastCommit]]


@dataclass(frozen=True)
class Folder:
    """The runs of a folder, as of one look at it."""

    path: store.Location
    stamps: LastCommits
    covers: dict[str, xr.DataTree]
    """Each run's attributes without its arrays, the oldest run first."""
    problems: dict[str, str] = field(default_factory=dict)
    outage: str | None = None
    """Why the store could not be read, if it could not."""
    activity: dict[str, str] = field(default_factory=dict)
    """Of each run that has not ended: that it is live, or for how long it has been silent."""

    def open(self, names: Iterable[str], labelled: bool = False) -> dict[str, xr.DataTree]:
        """Open runs by name. Those that fail join `problems`. `labelled` reads labels once, not in every figure."""
        runs = {}
        for name in names:
            path, stamp = self.stamps[name]
            try:
                runs[name] = (_labelled if labelled else _open)(path, stamp)
            except OSError as error:
                self.problems[name] = str(error)
        return runs


@st.cache_resource(show_spinner=False)
def locate(path: str) -> store.Location:
    """Return where the runs are. All pages share it, and with it one connection to a store."""
    return store.run_location(path)


def read_folder(path: store.Location) -> Folder:
    """Find a folder's runs, and read only their attributes."""
    try:
        stamps = _stamps(path)
    except store.UnreachableError as error:
        return Folder(path, {}, {}, outage=str(error))
    covers, problems = {}, {}
    for name, (run, stamp) in stamps.items():
        try:
            covers[name] = _cover(run, stamp)
        except OSError as error:
            problems[name] = str(error)
    return Folder(path, stamps, oldest_first(covers), problems, activity=_activity(stamps, covers))


def _activity(stamps: LastCommits, covers: dict[str, xr.DataTree]) -> dict[str, str]:
    activity = {}
    for name, cover in covers.items():
        if cover.attrs.get("state") != "running":
            continue
        stamp = stamps[name][1]
        # A store's stamp holds no time, so there the writer's own note counts.
        written = stamp[0] / 1e9 if isinstance(stamp, tuple) else cover.encoding["written"]
        quiet = time.time() - written if written else 0
        how_long = f"{quiet / 60:.0f} min" if quiet < 7200 else f"{quiet / 3600:,.0f} h"
        activity[name] = LIVE if quiet < QUIET_SECONDS else f"silent for {how_long}"
    return activity


@st.fragment(run_every=POLL_SECONDS)
def refresh_on_change(folder: Folder) -> None:
    """Draw the page anew if a run has changed or fallen silent.

    Only the timer does so, or a busy run would restart the page for ever.
    """
    if st.session_state.get("watched") is not folder:
        st.session_state["watched"] = folder
        return
    try:
        has_changed = _stamps(folder.path) != folder.stamps or folder.outage is not None
    except store.UnreachableError:
        return  # the page stays as it is until the store is back
    if (has_changed or _activity(folder.stamps, folder.covers) != folder.activity) and address.is_as_drawn():
        st.rerun()


def _stamps(path: store.Location) -> LastCommits:
    try:
        runs = store.find_runs(path)
    except NotFoundError:
        return {}
    return {name: (run, store.last_commit(run)) for name, run in runs.items()}


# These are asked for every run at every move of the slider, and Streamlit's caches take far longer to answer.
@lru_cache(maxsize=4096)
def _cover(path: store.Location, stamp: LastCommit) -> xr.DataTree:
    snapshot = read_snapshot(path)
    cover = xr.DataTree(xr.Dataset(attrs={key: value for key, value in snapshot.attrs.items() if key != "wiring"}))
    cover.encoding["written"] = snapshot.ledger.get("time")
    return cover


@lru_cache(maxsize=OPEN_RUNS)
def _open(path: store.Location, stamp: LastCommit) -> xr.DataTree:
    run = store.open_run(path)
    run.encoding["stamp"] = stamp
    return run


@lru_cache(maxsize=OPEN_RUNS)
def _labelled(path: store.Location, stamp: LastCommit) -> xr.DataTree:
    return with_all_labels(_open(path, stamp))
