"""Remembering what was computed from runs, and computing ahead what the slider will ask for next."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import streamlit as st
import xarray as xr

from attnres_lens import LensError
from attnres_lens.plot.grid import unchecked

KEPT_RESULTS = 128


@dataclass
class _Slot:
    """The place of one result. Whoever holds the lock computes it, and any other thread that wants it waits."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    is_filled: bool = False
    result: Any = None


@lru_cache(maxsize=KEPT_RESULTS)
def _slot(identity: str, finish: Callable | None) -> _Slot:
    return _Slot()


def computed(call: partial, finish: Callable | None = None) -> Any:
    """Return a call's result, after `finish`. It is computed anew only when its arguments or its runs have changed."""
    slot = _slot(repr(_identity(call)), finish)
    with slot.lock:
        if not slot.is_filled:
            with unchecked():
                slot.result = finish(call()) if finish else call()
            slot.is_filled = True
    return slot.result


def _identity(value: Any) -> Any:
    """Return what a result is remembered by. A run is known by its path and its last commit."""
    if isinstance(value, xr.DataTree):
        return value.encoding["source"], value.encoding["stamp"]
    if isinstance(value, partial):
        return value.func.__module__, value.func.__qualname__, _identity(_bound(value).arguments)
    if isinstance(value, dict):
        return {key: _identity(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_identity(member) for member in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"A result cannot be remembered by a {type(value).__name__}.")
    return value


def step_of(call: partial) -> int | None:
    """Return a call's argument `step`, or None if it has none."""
    return _bound(call).arguments.get("step")


def _bound(call: partial) -> inspect.BoundArguments:
    return inspect.signature(call.func).bind_partial(*call.args, **call.keywords)


@dataclass
class LookAhead:
    """The calls of one drawing of a page, to be made again for the step that will probably come next."""

    next_step: int | None = None
    calls: list[tuple[str | None, partial]] = field(default_factory=list)
    """Each with the key of its chart, if it gives a figure."""

    def add(self, call: partial, finish: Callable | None, chart: str | None = None) -> None:
        """Note a call that the page has made, if it depends on the step."""
        if self.next_step is not None and step_of(call) is not None:
            bound = _bound(call)
            bound.arguments["step"] = self.next_step
            self.calls.append((chart, partial(computed, partial(call.func, *bound.args, **bound.kwargs), finish)))

    def figures(self) -> Iterator[tuple[str, Any]]:
        """Make the calls, and yield each chart's key and figure. A failure is left for the page to report."""
        for chart, call in self.calls:
            with suppress(LensError, OSError):
                result = call()
                if chart:
                    yield chart, result


def begin_drawing() -> None:
    """Forget the calls of the last drawing."""
    st.session_state["look ahead"] = LookAhead()


def look_ahead() -> LookAhead:
    """Return that of the present drawing."""
    return st.session_state["look ahead"]
