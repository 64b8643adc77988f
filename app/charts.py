"""The server's side of a chart: sending the browser only the pieces of a figure that it lacks, and its CSV."""

import hashlib
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import components
import markup
import plotly.graph_objects as go
import streamlit as st
from plotly.io.json import to_json_plotly

from attnres_lens import LensError

Click = Callable[[Mapping[str, Any]], None]


@dataclass(frozen=True)
class EncodedFigure:
    """A figure as JSON, in pieces: its layout, and then each trace."""

    digests: list[str]
    pieces: dict[str, str]
    """By digest."""


def encode(figure: go.Figure) -> EncodedFigure:
    """Return a figure in the form in which it is sent."""
    whole = figure.to_dict()
    texts = [to_json_plotly(piece) for piece in (whole["layout"], *whole["data"])]
    digests = [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]
    return EncodedFigure(digests, dict(zip(digests, texts, strict=True)))


def send(key: str, figure: EncodedFigure, table: Callable[[], str], on_click: Click | None, height: int | None) -> None:
    """Show a figure in the chart `key`, which stays in the browser from one figure to the next."""
    state = st.session_state
    sent = state.setdefault("sent pieces", {})
    message = _message(key, figure) | {"height": height, "is_clickable": on_click is not None}

    def clicked() -> None:
        point = state[key].get("click")
        if point and on_click:
            on_click(point)

    components.chart(
        key=key,
        data={"library": components.PLOTLY_URL, "show": message},
        on_click_change=clicked,
        on_csv_change=lambda: _make_csv(key, table),
        on_lost_change=lambda: sent.pop(key, None),  # Streamlit drops the messages of a run that it cuts short
    )
    sent[key] = set(figure.digests)


def _message(key: str, figure: EncodedFigure) -> dict[str, Any]:
    known = st.session_state["sent pieces"].get(key, ())
    fresh = {digest: text for digest, text in figure.pieces.items() if digest not in known}
    return {"key": key, "digests": figure.digests, "fresh": fresh}


def send_ahead(figures: Iterable[tuple[str, EncodedFigure]]) -> None:
    """Send the next step's figures, by their chart's key, for the browser to draw out of sight.

    This comes last on a page. If the user moves on meanwhile, Streamlit stops it after the figure at hand.
    """
    messages = [_message(key, figure) for key, figure in figures]
    if messages:
        components.chart(key="hidden-next-step", data={"library": components.PLOTLY_URL, "ahead": messages})
    for message in messages:
        st.session_state["sent pieces"].setdefault(message["key"], set()).update(message["digests"])


def _make_csv(key: str, table: Callable[[], str]) -> None:
    """Make the CSV of the figure that is on the screen, before the page takes another look at the folder."""
    try:
        st.session_state["csv"] = f"{key}.csv\n{table()}".encode()
    except (LensError, OSError) as error:
        st.session_state["csv problem"] = str(error)


def deliver_csv() -> None:
    """Hand the browser the CSV that was asked for, or say why there is none. Its chart may be gone by now."""
    state = st.session_state
    if "csv" in state:
        components.saving(key=f"hidden-saving-{uuid.uuid4().hex}", data=state.pop("csv"))
    if "csv problem" in state:
        markup.note(state.pop("csv problem"), "warning", lead="The CSV could not be made.")
        st.toast("The CSV could not be made, because a run in it is gone or damaged.", duration="long")
