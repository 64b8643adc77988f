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


def show_all(view: View) -> None:
    with st.container(horizontal=True, vertical_alignment="center", horizontal_alignment="distribute"):
        st.subheader("Depth mixing", anchor=False, width="content")
        kind = st.segmented_control(
            "Show", list(HEATMAPS), default="Mixing", required=True, label_visibility="collapsed"
        )
    draw, caption = HEATMAPS[kind or "Mixing"]
    _show("heatmaps", caption, partial(draw, view.runs, view.step))

    profile = {"step": view.step, "stat": view.stat, "log": view.log, "colors": view.colors}
    st.subheader("Dilution", anchor=False)
    caption = "Under PreNorm dilution the stream grows with depth, and each new source counts for less in what the next one reads."
    _show("dilution", caption, partial(plot.dilution, view.runs, **profile))  # type: ignore[arg-type]
    st.subheader("Gradients", anchor=False)
    caption = "How the learning signal is spread over depth, before clipping."
    _show("gradients", caption, partial(plot.gradients, view.runs, **profile))  # type: ignore[arg-type]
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
