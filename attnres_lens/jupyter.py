"""Tells IPython to show records and runs by `reporting.notebook_repr`, without importing that until one is shown."""

import sys
from typing import TYPE_CHECKING

from attnres_lens.errors import MissingPackageError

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
    try:
        from attnres_lens.reporting.notebook_repr import to_html
    except MissingPackageError:  # the light install cannot draw, and must not break the view of every dataset
        return data._repr_html_()
    return to_html(data)
