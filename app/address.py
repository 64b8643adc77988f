"""Widgets whose value lives in the URL, so that a link holds the view and Back undoes a change.

Streamlit's own binding would put the labels that people read into the URL, and forgets them between pages.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import streamlit as st

#: These go along from page to page.
SHARED = ("run", "seeds", "step", "live")


def enter(page: str) -> None:
    """Note the page, and put back the shared parameters, which Streamlit clears on a change of page."""
    state = st.session_state
    if state.get("page", page) != page and not st.query_params:
        st.query_params.from_dict(state["shared"])
    state["page"] = page
    _keep_shared()


def _keep_shared() -> None:
    st.session_state["shared"] = {name: st.query_params.get_all(name) for name in SHARED if name in st.query_params}


def read(name: str) -> str | None:
    """Return one parameter of the URL, or None."""
    return st.query_params.get(name)


def number(name: str) -> int | None:
    """Return a parameter as a whole number, or None if it is not one."""
    text = read(name) or ""
    return int(text) if text.isdecimal() and len(text) < 19 else None


def write(**values: object) -> None:
    """Change parameters of the URL. None takes one out."""
    merged = {name: st.query_params.get_all(name) for name in st.query_params} | values
    st.query_params.from_dict({key: value for key, value in merged.items() if value is not None})  # type: ignore[misc]
    _keep_shared()


def bound(name: str, value: object, spell: Callable[[Any], object]) -> dict[str, Any]:
    """Return the arguments by which a widget shows `value`, and writes a new one to the URL as `spell` gives it."""
    state = st.session_state
    # On another page the same key is a new widget, which has to be told its value.
    told = state.setdefault("told", {})
    if name not in state or state[name] != value or told.get(name) != state["page"]:
        state[name], told[name] = value, state["page"]
    return {"key": name, "on_change": lambda: write(**{name: spell(state[name])})}


def _one(name: str, options: Iterable[str], default: str | None) -> dict[str, Any]:
    """Return the arguments for a choice of one. A value that is not on offer gives way to the default."""
    names = list(options)
    value = next(choice for choice in (read(name), default, names[0]) if choice in names)
    label = options.__getitem__ if isinstance(options, Mapping) else str
    return {"options": names, "format_func": label} | bound(name, value, str)


def segments(label: str, name: str, options: Mapping[str, str], default: str | None = None) -> Any:
    """Show a row of buttons, and return the choice. Options are read as Markdown, so never pass a user's text."""
    return st.segmented_control(label, required=True, **_one(name, options, default))


def select(label: str, name: str, options: Iterable[str], default: str | None = None, width: int = 220) -> Any:
    """Show a menu, and return the choice."""
    return st.selectbox(label, width=width, **_one(name, options, default))


def several(label: str, name: str, options: Iterable[str], default: Sequence[str], **style: Any) -> list[str]:
    """Show a menu from which any number can be chosen, and return them."""
    names, asked = list(options), st.query_params.get_all(name)
    value = [choice for choice in dict.fromkeys(asked) if choice in names]
    value = value if value or asked == [""] else [choice for choice in default if choice in names]
    return st.multiselect(label, names, **bound(name, value, lambda chosen: chosen or ""), **style)


def switch(label: str, name: str, about: str) -> bool:
    """Show a toggle, which is on unless the URL says `off`."""
    return st.toggle(label, help=about, **bound(name, read(name) != "off", lambda is_on: None if is_on else "off"))
