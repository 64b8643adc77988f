"""The dashboard's own components, whose scripts are in browser/. They need no build step."""

from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import streamlit as st
from streamlit.components.v1 import declare_component

SCRIPTS = Path(__file__).with_name("browser")


def _component(name: str, *scripts: str) -> Callable[..., Any]:
    """Register a component whose script is these files, one after the other. The page's styles reach into it."""
    source = "\n".join((SCRIPTS / script).read_text(encoding="utf-8") for script in scripts)
    return st.components.v2.component(name, js=source, isolate_styles=False)


def _serve_plotly() -> str:
    """Serve the plotly.js that comes with plotly's Python package, and return its URL relative to any page."""
    package = find_spec("plotly")
    assert package is not None and package.origin is not None
    # Only a component of the older kind can serve a folder outside the app.
    folder = declare_component("plotly", path=Path(package.origin).with_name("package_data"))
    return f"component/{folder.name}/plotly.min.js?version={version('plotly')}"


PLOTLY_URL = _serve_plotly()
chart = _component("chart", "element.js", "mount.js", "fitting.js", "sheet.js", "chart.js")
run_table = _component("run_table", "element.js", "mount.js", "run_table.js")
address = _component("address", "address.js")
saving = _component("saving", "saving.js")
ruler = _component("ruler", "ruler.js")
scroller = _component("scroller", "scroller.js")
