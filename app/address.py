"""Widgets whose value lives in the URL, so that a link holds the view and Back undoes a change.

Streamlit's own binding would put the labels that people read into the URL, and forgets them between pages.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import streamlit as st

#: These go along from page to page.
SHARED = ("run", "seeds", "step", "live")


def enter(page: str) -> None:
    """Streamlit clears the URL's parameters on a change of page."""
    state = st.session_state
    if state.get("page", page) != page and not st.query_params:
        st.query_params.from_dict(state["shared"])
    state["page"] = page
    _keep_shared()


def _keep_shared() -> None:
    st.session_state["shared"] = {it: st.query_params.get_all(it) for it in SHARED if it in st.query_params}


def read(name: str) -> str | None:
    return st.query_params.get(name)


def number(name: str) -> int | None:
    text = read(name) or ""
    return int(text) if text.isdecimal() and len(text) < 19 else None


def write(**values: object) -> None:
    """None takes a parameter out."""
    merged = {it: st.query_params.get_all(it) for it in st.query_params} | values
    st.query_params.from_dict({key: it for key, it in merged.items() if it is not None})  # type: ignore[misc]
    _keep_shared()


def bound(name: str, value: object, spell: Callable[[Any], object]) -> dict[str, Any]:
    """The arguments by which a widget shows `value`, and writes a new one to the URL as `spell` gives it."""
    state = st.session_state
    # On another page the same key is a new widget, which has to be told its value.
    told = state.setdefault("told", {})
    if name not in state or state[name] != value or told.get(name) != state["page"]:
        state[name], told[name] = value, state["page"]
    return {"key": name, "on_change": lambda: write(**{name: spell(state[name])})}


def _one(name: str, options: Iterable[str], default: str | None) -> dict[str, Any]:
    """A value that is not on offer, as in a link to other runs, gives way to the default."""
    names = list(options)
    value = next(it for it in (read(name), default, names[0]) if it in names)
    label = options.__getitem__ if isinstance(options, Mapping) else str
    return {"options": names, "format_func": label} | bound(name, value, str)


def segments(label: str, name: str, options: Mapping[str, str], default: str | None = None) -> Any:
    """Only for our own words, since these options are read as Markdown."""
    return st.segmented_control(label, required=True, **_one(name, options, default))


def select(label: str, name: str, options: Iterable[str], default: str | None = None, width: int = 220) -> Any:
    return st.selectbox(label, width=width, **_one(name, options, default))


def several(label: str, name: str, options: Iterable[str], default: Sequence[str], **style: Any) -> list[str]:
    names, asked = list(options), st.query_params.get_all(name)
    value = [it for it in dict.fromkeys(asked) if it in names]
    value = value if value or asked == [""] else [it for it in default if it in names]
    return st.multiselect(label, names, **bound(name, value, lambda it: it or ""), **style)


def switch(label: str, name: str, about: str) -> bool:
    """On, unless the URL says `off`."""
    return st.toggle(label, help=about, **bound(name, read(name) != "off", lambda it: None if it else "off"))
