"""The dashboard: `streamlit run app/dashboard.py -- RUNS_FOLDER`, or `attnres-lens dashboard RUNS_FOLDER`."""

import sys
from pathlib import Path

import streamlit as st
from controls import choose
from folder import read_folder, refresh_on_change
from sections import show_all

from attnres_lens.launch import runs_folder

FIRST_STEPS = """attnres-lens demo                            # train three small models
attnres-lens capture openai-community/gpt2   # or measure a pretrained one"""


def main() -> None:
    st.set_page_config(page_title="attnres-lens", layout="wide")
    st.html("<style>.stMainBlockContainer { padding: 4rem 2.5rem; }</style>")
    folder = read_folder(Path(sys.argv[1]).expanduser() if len(sys.argv) > 1 else runs_folder())
    st.sidebar.title("attnres-lens")
    view = choose(folder.runs) if folder.runs else None
    if st.sidebar.toggle("Refresh live", value=True, help="Turn it off to keep a zoom while runs are training."):
        refresh_on_change(folder)
    for problem in folder.problems:
        st.warning("A run cannot be opened.")
        st.text(problem)
    if view is None:
        st.header("No runs yet")
        st.text(f"Runs appear here as soon as they are written to {folder.path}")
        st.code(FIRST_STEPS, language="bash")
    elif not view.runs:
        st.info("Choose one or more runs in the sidebar.")
    else:
        show_all(view)


main()
