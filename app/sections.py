"""The page's figures, each with what to look for."""

from collections.abc import Callable
from functools import partial

import plotly.graph_objects as go
import streamlit as st
from controls import View

from attnres_lens import LensError, plot

HEATMAPS = {
    "Mixing": (
        plot.mixing,
        "Each row is a reader, each column an earlier source, and the colour its mean coefficient. "
        "A standard residual is 1 everywhere. Lines mark blocks; blank cells come later than the reader.",
    ),
    "Alpha": (plot.alpha, "The mean softmax weight on each block, in the runs that have one. Each row sums to 1."),
    "Contribution": (
        plot.contribution,
        "Weight times size: how long each source's part is, beside the reader's whole input.",
    ),
}

PROFILES = {
    "Dilution": (
        plot.dilution,
        "Under PreNorm dilution the stream grows with depth, and each new source counts for less in it.",
    ),
    "Gradients": (plot.gradients, "How the learning signal is spread over depth, before clipping."),
}


def show_all(view: View) -> None:
    with st.container(horizontal=True, vertical_alignment="center", horizontal_alignment="distribute"):
        st.subheader("Depth mixing", anchor=False, width="content")
        kind = st.segmented_control(
            "Show", list(HEATMAPS), default="Mixing", required=True, label_visibility="collapsed"
        )
    heatmaps, caption = HEATMAPS[kind or "Mixing"]
    _show("heatmaps", caption, partial(heatmaps, view.runs, view.step))

    for title, (profile, caption) in PROFILES.items():
        st.subheader(title, anchor=False)
        draw = partial(profile, view.runs, view.step, stat=view.stat, log=view.log, colors=view.colors)
        _show(title.lower(), caption, draw)
    st.subheader("Loss", anchor=False)
    caption = "Losses compare only between runs on the same text and tokenizer."
    _show("loss", caption, partial(plot.loss, view.runs, colors=view.colors))


def _show(key: str, caption: str, draw: Callable[[], go.Figure]) -> None:
    st.caption(caption)
    try:
        figure = draw()
    except (LensError, OSError) as error:
        st.text(str(error))  # not st.warning, which would render Markdown in a run's name
    else:
        st.plotly_chart(
            figure, key=key, config={"displaylogo": False, "toImageButtonOptions": {"format": "svg", "filename": key}}
        )
