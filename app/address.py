"""Widgets whose value lives in the URL, so that a link holds the view and Back undoes a change.

Streamlit's own binding would put the labels that people read into the URL, and forgets them between pages.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import components
import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

#: These go along from page to page.
SHARED = ("run", "seeds", "step", "live")
#: What the navigation opens a page with at first. A link without these keeps the defaults that it always had.
#: The mixing matrix of a standard model is 1 everywhere, whereas contributions tell any runs apart.
OPENINGS = {"mixing": "show=contribution"}


def enter(page: str) -> None:
    """Note the page. A playback ends with the page on which it was started."""
    state = st.session_state
    if state.get("page") != page:
        state["frame"] = None
    state["page"] = page


def named_runs() -> list[str] | None:
    """Return the runs that the user or a link has chosen, or None if the choice is still left to the dashboard."""
    named = list(dict.fromkeys(st.query_params.get_all("run")))
    if not named or named in st.session_state.get("suggestions", []):
        return None
    return [name for name in named if name]


def choose_runs(names: Sequence[str]) -> None:
    """Make these the user's own choice of runs."""
    st.session_state["suggestions"], st.session_state["suggested"] = [], None
    write(run=list(names) or "")


def suggest_runs(names: list[str] | None) -> None:
    """Name in the URL the runs that were chosen for the user, so that a copied link shows the same ones later.

    The open page still counts them as left to the dashboard, and so goes on to show new runs. None names nothing.
    """
    state = st.session_state
    suggestions = state.setdefault("suggestions", [])
    if names and names not in suggestions:
        suggestions.append(names)
    state["suggested"] = names or None
    message = {"shared": SHARED, "openings": OPENINGS, "runs": state["suggested"], "replaces": [[], *suggestions]}
    components.address(key="hidden-address", data=message | {"named": st.query_params.get_all("run")})


def read(name: str) -> str | None:
    """Return one parameter of the URL, or None."""
    return st.query_params.get(name)


def number(name: str) -> int | None:
    """Return a parameter as a whole number, or None if it is not one."""
    text = read(name) or ""
    return int(text) if text.isdecimal() and len(text) < 19 else None


def write(**values: object) -> None:
    """Change parameters of the URL. None takes one out."""
    merged: dict[str, object] = {name: st.query_params.get_all(name) for name in st.query_params}
    if st.session_state.get("suggested"):
        merged.pop("run", None)
        merged = {"run": st.session_state["suggested"]} | merged
    merged |= values
    st.query_params.from_dict({key: value for key, value in merged.items() if value is not None})  # type: ignore[misc]


def note_drawn() -> None:
    """Note which URL the page is drawn for."""
    st.session_state["drawn for"] = _view()


def is_as_drawn() -> bool:
    """Return whether a timer's request has the URL of the last drawing.

    One that left the browser before that drawing came has the earlier URL. Drawing for it would undo the user's choice.
    """
    return _view() == st.session_state.get("drawn for")


def _view() -> dict[str, object]:
    return {name: st.query_params.get_all(name) for name in st.query_params} | {"run": named_runs()}


def bound(name: str, value: object, spell: Callable[[Any], object]) -> dict[str, Any]:
    """Return the arguments by which a widget shows `value`, and writes a new one to the URL as `spell` gives it."""
    return showing(name, value, lambda chosen: write(**{name: spell(chosen)}))


def showing(name: str, value: object, choose: Callable[[Any], None]) -> dict[str, Any]:
    """Return the arguments by which a widget shows `value`, and hands `choose` another that the user gives it."""
    state = st.session_state
    # On another page the same key is a new widget, which has to be told its value.
    told = state.setdefault("told", {})
    if name not in state or state[name] != value or told.get(name) != state["page"]:
        state[name], told[name] = value, state["page"]

    def changed() -> None:
        # A timer's request holds every widget's value too. One from before the last drawing is not the user's choice.
        run = get_script_run_ctx()
        if run and run.fragment_ids_this_run:
            state[name] = value
        else:
            choose(state[name])

    return {"key": name, "on_change": changed}


def _one(name: str, options: Iterable[str], default: str | None) -> dict[str, Any]:
    """Return the arguments for a choice of one. A value that is not on offer gives way to the default."""
    names = list(options)
    value = next(choice for choice in (read(name), default, names[0]) if choice in names)
    label = options.__getitem__ if isinstance(options, Mapping) else str
    return {"options": names, "format_func": label} | bound(name, value, str)


def segments(label: str, name: str, options: Mapping[str, str], default: str | None = None) -> Any:
    """Show a row of buttons, and return the choice. Options are read as Markdown, so never pass a user's text."""
    return st.segmented_control(label, required=True, wrap=True, **_one(name, options, default))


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
