"""Tells IPython to show records and runs by `reporting.notebook_repr`, without importing that until one is shown."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray as xr


def register() -> None:
    """Give records and runs a summary in a running IPython. Other datasets look as they did."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if shell:
        formatter = shell.display_formatter.formatters["text/html"]
        for module, name in (("xarray.core.dataset", "Dataset"), ("xarray.core.datatree", "DataTree")):
            formatter.for_type_by_name(module, name, _to_html)


def _to_html(data: "xr.Dataset | xr.DataTree") -> str:
    from attnres_lens.reporting.notebook_repr import to_html

    return to_html(data)
