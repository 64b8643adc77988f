"""Compare: any runs on shared scales, the difference of two, and metrics over training."""

from functools import partial

import address
import markup
from cards import card, chart, remembered
from controls import Runs, View, choose_step, toolbar

from attnres_lens import analysis, plot
from attnres_lens.analysis import QUANTITIES
from attnres_lens.analysis.evaluation import LIMIT, LOGGED, inputs, logged
from attnres_lens.analysis.regrouping import By
from attnres_lens.analysis.selection import over_training
from attnres_lens.reporting import tables
from views.mixing import BY

BY_DEPTH = [name for name, it in QUANTITIES.items() if set(it.dims) - {"stat"} in ({"reader"}, {"source"})]
OVER_STEPS = [*BY_DEPTH, "growth", "block_growth", "gradient_evenness", "loss"]
DIFFERENCES = {
    "share": "Share",
    "contribution": "Contribution",
    "mixing": "Mixing",
    "ratio_to_uniform": "Ratio to uniform",
}


def show(view: View) -> None:
    step, runs = choose_step(view.runs), view.runs
    if not runs:
        return
    for caveat in analysis.caveats(runs):
        markup.note(caveat, "warning")
    caption = "Read each line against its dotted twin, the value with no preference. A band is the range over seeds."
    with card("profiles", "Metrics by depth", caption):
        default = ("locality", "embedding_weight", "look_back")
        if names := address.several(
            "Metrics", "metric", remembered(partial(_known, runs, BY_DEPTH)), default, label_visibility="collapsed"
        ):
            draw = partial(plot.profile, runs, names, step, **view.look)
            chart("profiles", draw, partial(tables.at_step, runs, names, step))
    caption = "Blue where the first run has more, orange where the second has. Share is a weight over its row's sum."
    with card("difference", "Difference of two runs", caption):
        _difference(view, step)
    caption = f"Metrics with a value at each depth are averaged over it, in up to {LIMIT} records of each run."
    with card("training", "Metrics over training", caption):
        _training(view, over_training(runs))


def _known(runs: Runs, names: list[str]) -> list[str]:
    return [name for name in names if any(inputs(run, name) is not None for run in runs.values())]


def _difference(view: View, step: int | None) -> None:
    if len(view.runs) < 2:
        markup.note("Choose a second run in the sidebar.")
        return
    # Two models that learn their weights differ in more telling ways than two seeds do.
    likely = sorted(view.runs, key=lambda it: (it not in view.leading, inputs(view.runs[it], "alpha") is None))
    with toolbar():
        first = address.select("First", "first", list(view.runs), likely[0], width=180)
        others = [it for it in likely if it != first]
        second = address.select("Minus", "second", [it for it in view.runs if it != first], others[0], width=180)
        depths = {it.sizes["source"] for it in analysis.records({it: view.runs[it] for it in (first, second)}).values()}
        offered = DIFFERENCES if len(depths) < 2 else {it: DIFFERENCES[it] for it in ("ratio_to_uniform", "mixing")}
        name, by = address.segments("Of", "show", offered), address.segments("By", "by", BY)
    pair = {it: view.runs[it] for it in (first, second)}
    chart("difference", partial(plot.difference, pair, name, step, by=by), partial(_gaps, pair, name, step, by))


def _gaps(pair: Runs, name: str, step: int | None, by: By) -> str:
    return tables.to_csv(analysis.difference(pair, name, step, by=by))


def _training(view: View, runs: Runs) -> None:
    scalars = dict.fromkeys(LOGGED + it for run in runs.values() for it in logged(run))
    default = ("growth", "block_growth", "gradient_evenness")
    with toolbar():
        options = [*remembered(partial(_known, runs, OVER_STEPS)), *scalars]
        names = address.several("Metrics", "curve", options, default)
        along = address.segments("Along", "along", {"step": "Step", "tokens_seen": "Tokens seen"})
    if names:
        draw = partial(plot.history, runs, names, along=along, **view.look)
        chart("training", draw, partial(tables.over_steps, runs, names, {"stat": "median"}))
