"""Two things that only the browser can do for a card: measure it, and scroll to it."""

import streamlit as st

#: Widths are rounded down to a multiple of this, so that resizing a window draws few figures.
WIDTH_STEP = 20

_MEASURE = """
export default function ({ parentElement, data: { known, step }, setStateValue }) {
  let timer;
  const observer = new ResizeObserver(([{ contentRect }]) => {
    const width = Math.floor(contentRect.width / step) * step;
    clearTimeout(timer);
    if (width > 0 && width !== known) timer = setTimeout(() => setStateValue("width", width), 100);
  });
  observer.observe(parentElement.closest("[class*='st-key-card-']"));
  return () => { observer.disconnect(); clearTimeout(timer); };
}
"""
_SCROLL = """
export default function ({ parentElement, data: occasion }) {
  if (window.lensScrolledFor === occasion) return;
  window.lensScrolledFor = occasion;
  const head = parentElement.closest("[class*='st-key-card-']").querySelector("[class*='st-key-head-']");
  head.style.scrollMarginBottom = "20rem";
  head.scrollIntoView({ block: "nearest" });
}
"""
_RULER = st.components.v2.component("ruler", js=_MEASURE, isolate_styles=False)
_SCROLLER = st.components.v2.component("scroller", js=_SCROLL, isolate_styles=False)


def card_width(default: int) -> int:
    """Return the inner width in pixels of the card that is being filled, or `default` until the browser tells."""
    state = st.session_state
    told = (state.get("ruler") or {}).get("width")
    if isinstance(told, int) and 0 < told < 10_000:
        state["card width"] = told  # a widget's own state goes with its page
    with st.container(key="hidden-ruler"):
        _RULER(key="ruler", data={"known": state.get("card width"), "step": WIDTH_STEP}, on_width_change=lambda: None)
    return state.get("card width", default)


def reveal_card(occasion: str) -> None:
    """Scroll until the top of the card that is being filled can be seen. That happens once for each occasion."""
    with st.container(key="hidden-scroller"):
        _SCROLLER(key="scroller", data=occasion)
