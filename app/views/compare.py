"""Compare: any runs on shared scales, the difference of two, and metrics over training."""

from functools import partial

import address
import markup
from cards import card, chart, late_runs, remembered
from controls import PageContext, Runs, choose_step, toolbar

from attnres_lens import analysis, plot
from attnres_lens.analysis.catalog import quantities_of
from attnres_lens.analysis.evaluation import LIMIT, LOGGED, inputs, logged
from attnres_lens.analysis.selection import over_training
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section
from views import parts

#: What can be drawn over training, beside the quantities by depth and the logged scalars.
SINGLE_NUMBERS = ("growth", "block_growth", "gradient_evenness", "loss", "model_grad_norm", "head_grad_norm")
DIFFERENCES = {
    "share": "Share",
    "contribution": "Contribution",
    "mixing": "Mixing",
    "ratio_to_uniform": "Ratio to uniform",
}


def show(view: PageContext) -> None:
    """Show the page."""
    step, runs = choose_step(view.runs), view.runs
    if not runs:
        return
    for caveat in analysis.caveats(runs):
        markup.note(caveat, "warning")
    with card("profiles", sections.METRICS_BY_DEPTH.adding(sections.BANDS)):
        default = ("locality", "embedding_weight", "look_back")
        offered = remembered(partial(_offered, runs))
        names = address.several("Metrics", "metric", offered, default, label_visibility="collapsed")
        if names:
            draw = partial(plot.profile, runs, names, step, **view.look)
            chart("profiles", draw, partial(tables.at_step, runs, names, step))
    caption = "Blue where the first run has more, orange where the second has. Share is a weight over its row's sum."
    with card("difference", Section("Difference of two runs", caption)):
        _difference(view, step)
    with card("training", sections.OVER_TRAINING.adding(f"Up to {LIMIT} records of each run are read.")):
        _training(view, over_training(runs))


def _offered(runs: Runs, further: tuple[str, ...] = ()) -> list[str]:
    """Return the quantities with one value at each depth, and the further ones, that any of the runs has."""
    quantities = quantities_of(runs)
    by_depth = [name for name, about in quantities.items() if set(about.dims) - {"stat"} in ({"reader"}, {"source"})]
    return [name for name in [*by_depth, *further] if any(inputs(run, name) is not None for run in runs.values())]


def _difference(view: PageContext, step: int | None) -> None:
    if len(view.runs) < 2:
        markup.note("Choose a second run in the sidebar.")
        return
    # Two models that learn their weights differ in more telling ways than two seeds do.
    likely = sorted(view.runs, key=lambda key: (key not in view.leading, inputs(view.runs[key], "alpha") is None))
    with toolbar():
        first = parts.choose_run("First", "first", view.runs, likely[0])
        others = [key for key in likely if key != first]
        second = parts.choose_run("Minus", "second", [key for key in view.runs if key != first], others[0])
        pair = {first: view.runs[first], second: view.runs[second]}
        depths = {record.sizes["source"] for record in analysis.records(pair).values()}
        offered = DIFFERENCES if len(depths) < 2 else {key: DIFFERENCES[key] for key in ("ratio_to_uniform", "mixing")}
        name, by = address.segments("Of", "show", offered), address.segments("By", "by", parts.BY)
    late = late_runs(pair, step)
    if late:
        markup.note(f"The difference begins at step {max(late.values()):,}, when both runs have a record.")
        return
    draw = partial(plot.difference, pair, name, step, by=by)
    chart("difference", draw, partial(tables.of_difference, pair, name, step, by))


def _training(view: PageContext, runs: Runs) -> None:
    scalars = dict.fromkeys(LOGGED + scalar for run in runs.values() for scalar in logged(run))
    default = ("growth", "block_growth", "gradient_evenness")
    with toolbar():
        options = [*remembered(partial(_offered, runs, SINGLE_NUMBERS)), *scalars]
        names = address.several("Metrics", "curve", options, default)
        along = address.segments("Along", "along", parts.ALONG)
    if names:
        draw = partial(plot.history, runs, names, along=along, **view.look)
        chart("training", draw, partial(tables.over_steps, runs, names, {"stat": "median"}))
