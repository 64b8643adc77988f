"""Dilution and gradients: how large things are at each depth, now and over training."""

from functools import partial

import address
import markup
from cards import card, chart
from controls import View, choose_step, toolbar

from attnres_lens import analysis, plot
from attnres_lens.analysis.selection import over_training
from attnres_lens.plot.profiles import DILUTION, DYNAMICS, GRADIENTS
from attnres_lens.reporting import tables

STATISTICS = {"median": "Median", "mean": "Mean", "max": "Max", "first": "First token"}
VIEWS = {"dilution": "Dilution", "gradients": "Gradients", "steps": "Depth by step"}
CAPTIONS = {
    "dilution": "Under PreNorm dilution the stream grows with depth, and each new source counts for less in it.",
    "gradients": "How the learning signal is spread over depth, before clipping. Flat is even.",
    "steps": "Each column is one record's profile, with depth running down. All runs share one scale.",
}


def show(view: View) -> None:
    step, runs = choose_step(view.runs), view.runs
    for caveat in analysis.caveats(runs) if runs else []:
        markup.note(caveat, "warning")
    with toolbar():
        stat = address.segments("Statistic over tokens", "stat", STATISTICS)
        log = address.segments("Scale", "scale", {"log": "Log", "linear": "Linear"}) == "log"
    look = view.look | {"stat": stat, "log": log}
    caption = (
        "The paper's three panels. It claims that AttnRes lowers the loss, bounds outputs and evens out gradients."
    )
    with card("dynamics", "Training dynamics", caption):
        data = partial(tables.at_step, runs, DYNAMICS, step, losses=True)
        chart("dynamics", partial(plot.dynamics, runs, step, **look), data)

    with toolbar():
        shown = address.segments("In detail", "show", VIEWS)
        name = address.select("Quantity", "quantity", (*DILUTION, *GRADIENTS), "block_rms") if shown == "steps" else ""
    with card("depth", VIEWS[shown], CAPTIONS[shown]):
        if shown == "steps":
            runs = over_training(view.leading)
            draw = partial(plot.depth_by_step, runs, name, log=log, stat=stat)
            chart("depth-by-step", draw, partial(tables.over_steps, runs, [name], {"stat": stat}))
        else:
            figure, names = (plot.dilution, DILUTION) if shown == "dilution" else (plot.gradients, GRADIENTS)
            chart(shown, partial(figure, runs, step, **look), partial(tables.at_step, runs, names, step))
