"""Dilution and gradients: how large things are at each depth, now and over training."""

from functools import partial
from typing import Any

import address
import markup
from cards import card, chart, remembered
from controls import PageContext, Runs, choose_step, toolbar

from attnres_lens import analysis, plot
from attnres_lens.analysis.catalog import statistics_of
from attnres_lens.analysis.evaluation import inputs
from attnres_lens.analysis.selection import over_training
from attnres_lens.plot.profiles import DILUTION, DYNAMICS, GRADIENTS, WHOLE_GRADIENTS
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section
from views import parts

#: By their name in the URL.
DETAILS = {
    "dilution": sections.DILUTION,
    "gradients": sections.GRADIENTS,
    "statistic": sections.STATISTIC.adding("Add your own with `statistics=`, in `capture` or in the recorder."),
    "steps": Section(
        "Depth by step", "Each column is one record's profile, with depth running down. All runs share one scale."
    ),
}
#: A chart cannot have the key of a menu.
CHART_KEYS = {"steps": "depth-by-step", "statistic": "statistic-by-depth"}


def show(view: PageContext) -> None:
    """Show the page."""
    step, runs = choose_step(view.runs), view.runs
    if not runs:
        return
    for caveat in analysis.caveats(runs):
        markup.note(caveat, "warning")
    with toolbar():
        stat = address.segments("Summary over tokens", "stat", parts.SUMMARIES)
        log = address.segments("Scale", "scale", parts.SCALES) == "log"
    look = view.look | {"stat": stat, "log": log}
    with card("dynamics", sections.DYNAMICS):
        data = partial(tables.at_step, runs, DYNAMICS, step, losses=True)
        chart("dynamics", partial(plot.dynamics, runs, step, **look), data)
    _in_detail(view, step, look)


def _in_detail(view: PageContext, step: int | None, look: dict[str, Any]) -> None:
    runs = view.runs
    statistics = remembered(partial(statistics_of, runs))
    offered = {key: section.title for key, section in DETAILS.items() if key != "statistic" or statistics}
    with toolbar():
        shown = address.segments("In detail", "show", offered)
        if shown == "steps":
            further = [name for variables in statistics.values() for name in variables]
            name = address.select("Quantity", "quantity", (*DILUTION, *GRADIENTS, *further), "block_rms")
            runs = _having(view, name)
            draw = partial(plot.depth_by_step, runs, name, log=look["log"], stat=look["stat"])
            data = partial(tables.over_steps, runs, [name], {"stat": look["stat"]})
        elif shown == "statistic":
            names = list(statistics[address.select("Statistic", "statistic", list(statistics))])
            draw, data = partial(plot.profile, runs, names, step, **look), partial(tables.at_step, runs, names, step)
        elif shown == "gradients":
            draw, data = partial(plot.gradients, runs, step, **look), partial(_gradients, runs, step)
        else:
            draw, data = partial(plot.dilution, runs, step, **look), partial(tables.at_step, runs, DILUTION, step)
    with card("depth", DETAILS[shown]):
        chart(CHART_KEYS.get(shown, shown), draw, data)


def _having(view: PageContext, name: str) -> Runs:
    """Return the runs for a heatmap of this quantity. The first seed of a model may be the one that lacks it."""
    having = {key: run for key, run in view.runs.items() if inputs(run, name) is not None}
    return over_training(view.first_seeds(having or view.runs))


def _gradients(runs: Runs, step: int | None) -> str:
    totals = [name for name in WHOLE_GRADIENTS if any(inputs(run, name) is not None for run in runs.values())]
    return tables.at_step(runs, [*GRADIENTS, *totals], step)
