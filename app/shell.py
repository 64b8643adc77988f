"""What surrounds every page: the folder or the examples, the sidebar, and the runs that cannot be opened."""

import sys
import warnings
from html import escape
from importlib import import_module

import address
import cards
import markup
import streamlit as st
from controls import choose
from folder import locate, read_folder, refresh_on_change

from attnres_lens import LensWarning
from attnres_lens.cli import launch

FIRST_STEPS = """attnres-lens demo                            # train three small models
attnres-lens capture openai-community/gpt2   # or measure a pretrained one"""


def show(page: str) -> None:
    """Show one page, with all that surrounds it."""
    warnings.simplefilter("ignore", LensWarning)  # the pages say how runs were not measured alike
    address.enter(page)
    cards.bridge()
    own = folder = read_folder(locate(sys.argv[1] if len(sys.argv) > 1 else launch.runs_folder_as_given()))
    notices = st.container(key="notices", gap="xsmall")
    if own.outage:
        with notices:
            markup.note(own.outage, "warning", lead="The runs cannot be read now.")
    elif not own.covers:
        folder = read_folder(launch.example_runs())
        with notices:
            text = f"Yours take their place as soon as they are written to {own.path}"
            markup.note(text, "info", lead="These are example runs.")
            st.code(FIRST_STEPS, language="bash")
    view = choose(folder) if folder.covers else None
    with st.sidebar:
        is_live = address.switch("Refresh live", "live", "Turn it off to keep a zoom while runs are training.")
        st.html(f"<p class='lens-folder'>{escape(str(own.path)) if folder is own else 'Example runs'}</p>")
        if is_live:
            with st.container(key="hidden-watcher"):
                refresh_on_change(own)
    if view and (view.names or page == "studies"):
        import_module(f"views.{page}").show(view)
    elif view:
        markup.note("Choose one or more runs in the sidebar.")
    with notices:
        for name, problem in (own.problems | folder.problems).items():
            markup.note(problem, "warning", lead=f"{name} is left out.")
