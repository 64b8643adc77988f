"""What surrounds every page: the folder or the examples, the sidebar, and the runs that cannot be opened."""

import sys
import warnings
from html import escape
from importlib import import_module

import address
import charts
import markup
import results
import streamlit as st
from controls import choose
from folder import Folder, locate, read_folder, refresh_on_change

from attnres_lens import LensWarning
from attnres_lens.cli import launch


def show(page: str) -> None:
    """Show one page, with all that surrounds it."""
    warnings.simplefilter("ignore", LensWarning)  # the pages say how runs were not measured alike
    address.enter(page)
    results.begin_drawing()
    own = folder = read_folder(locate(sys.argv[1] if len(sys.argv) > 1 else launch.runs_folder_as_given()))
    notices = st.container(key="notices", gap="xsmall")
    with notices:
        if own.outage:
            markup.note(own.outage, "warning", lead="The runs cannot be read now.")
        elif not own.covers:
            folder = read_folder(launch.example_runs())
            markup.examples_banner(str(own.path))
        if own.covers and st.session_state.get("shows examples"):
            _leave_examples(own)
        st.session_state["shows examples"] = folder is not own
        view = choose(folder, is_own=folder is own) if folder.covers else None
        if view is None:
            address.suggest_runs(None)
        charts.deliver_csv()
    address.note_drawn()
    with st.sidebar:
        is_live = address.switch("Refresh live", "live", "Look for new records and new runs every few seconds.")
        st.html(f"<p class='lens-folder'>{escape(str(own.path)) if folder is own else 'Example runs'}</p>")
        if is_live:
            with st.container(key="hidden-watcher"):
                refresh_on_change(own)
    if view and (view.names or page in ("overview", "studies")):
        import_module(f"views.{page}").show(view)
    elif view:
        markup.note("Choose one or more runs in the sidebar.")
    with notices:
        for name, problem in (own.problems | folder.problems).items():
            markup.note(problem, "warning", lead=f"{name} is left out.")
    charts.send_ahead(results.look_ahead().figures())


def _leave_examples(own: Folder) -> None:
    """Forget the runs and the step that were chosen among the examples. A link to the user's own runs stays."""
    if not own.covers.keys() & set(address.named_runs() or []):
        st.session_state["frame"] = None
        address.write(run=None, step=None)
