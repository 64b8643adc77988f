"""Diagnostics: a run's spikes, all that it logged, and how its model is built."""

import address
from controls import PageContext, toolbar

from views import audit, scalars, spikes

VIEWS = {"spikes": "Spikes", "scalars": "Logged scalars", "audit": "Audit and wiring"}


def show(view: PageContext) -> None:
    """Show the page. Only the chosen view is drawn."""
    if not view.runs:
        return
    bar = toolbar()
    with bar:
        shown = address.segments("Show", "show", VIEWS)
    if shown == "spikes":
        spikes.show(view)
    elif shown == "scalars":
        scalars.show(view, bar)
    else:
        audit.show(view, bar)
