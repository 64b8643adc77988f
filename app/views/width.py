"""The width of a place on the page, for a figure that is laid out on the server and must fit it."""

import streamlit as st

#: Widths are rounded down to a multiple of this, so that resizing a window draws few figures.
STEP = 20

_MEASURE = f"""
export default function ({{ parentElement, data, setStateValue }}) {{
  const holder = parentElement.closest("[class*='st-key-card-']");
  let timer;
  const observer = new ResizeObserver(([{{ contentRect }}]) => {{
    const width = Math.floor(contentRect.width / {STEP}) * {STEP};
    clearTimeout(timer);
    if (width > 0 && width !== data) timer = setTimeout(() => setStateValue("width", width), 100);
  }});
  observer.observe(holder);
  return () => {{ observer.disconnect(); clearTimeout(timer); }};
}}
"""
_RULER = st.components.v2.component("ruler", js=_MEASURE, isolate_styles=False)


def card_width(default: int) -> int:
    """Return the inner width in pixels of the card that is being filled, or `default` until the browser tells."""
    state = st.session_state
    told = (state.get("ruler") or {}).get("width")
    if isinstance(told, int) and 0 < told < 10_000:
        state["card width"] = told  # a widget's own state goes with its page
    with st.container(key="hidden-ruler"):
        _RULER(key="ruler", data=state.get("card width"), on_width_change=lambda: None)
    return state.get("card width", default)
