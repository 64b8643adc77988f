"""What a record or a run looks like in a notebook: a summary, with xarray's own view folded away below it."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray as xr


def register() -> None:
    """Only in a running IPython, and without importing xarray. Other datasets look as they did."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        formatter = shell.display_formatter.formatters["text/html"]
        for module, name in (("xarray.core.dataset", "Dataset"), ("xarray.core.datatree", "DataTree")):
            formatter.for_type_by_name(module, name, to_html)


def to_html(data: "xr.Dataset | xr.DataTree") -> str:
    from attnres_lens.reporting.notebook_repr import notebook_repr

    own = data._repr_html_()
    try:
        return f"{notebook_repr(data)}<details><summary>All variables</summary>{own}</details>"
    except (KeyError, ValueError, TypeError, IndexError, OSError):  # somebody else's data, or a slice of ours
        return own
