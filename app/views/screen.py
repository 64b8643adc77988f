"""Two things that only the browser can do for a card: measure it, and scroll to it."""

import components
import streamlit as st

#: Widths are rounded down to a multiple of this, so that resizing a window draws few figures.
WIDTH_STEP = 20


def card_width(default: int) -> int:
    """Return the inner width in pixels of the card that is being filled, or `default` until the browser tells."""
    state = st.session_state
    told = (state.get("ruler") or {}).get("width")
    if isinstance(told, int) and 0 < told < 10_000:
        state["card width"] = told  # a widget's own state goes with its page
    with st.container(key="hidden-ruler"):
        message = {"known": state.get("card width"), "step": WIDTH_STEP}
        components.ruler(key="ruler", data=message, on_width_change=lambda: None)
    return state.get("card width", default)


def reveal_card(occasion: str) -> None:
    """Scroll until the top of the card that is being filled can be seen. That happens once for each occasion."""
    with st.container(key="hidden-scroller"):
        components.scroller(key="scroller", data=occasion)
