"""The dashboard: `streamlit run app/dashboard.py -- RUNS_FOLDER`, or `attnres-lens dashboard RUNS_FOLDER`."""

from functools import partial
from pathlib import Path

import components
import streamlit as st

HERE = Path(__file__).parent
#: By their path in the URL, which is also their file in views/.
PAGES = {
    "overview": "Overview",
    "mixing": "Depth mixing",
    "dilution": "Dilution and gradients",
    "depth": "Depth use",
    "compare": "Compare",
    "tokens": "Tokens",
    "diagnostics": "Diagnostics",
    "studies": "Studies",
}


def page(path: str) -> None:
    # A chart without a figure makes the browser load plotly while the server imports xarray and opens the runs.
    components.chart(key="hidden-early", data={"library": components.PLOTLY_URL})
    import shell

    shell.show(path)


def main() -> None:
    icon = str(HERE / "icon.svg")
    st.set_page_config(layout="wide", initial_sidebar_state=240, page_icon=icon)
    st.logo(str(HERE / "logo.svg"))
    st.html(HERE / "style.css")
    pages = [st.Page(partial(page, path), title=title, url_path=path) for path, title in PAGES.items()]
    chosen = st.navigation(pages, position="top")
    st.set_page_config(page_title=f"{chosen.title} · attnres-lens")
    chosen.run()


main()
