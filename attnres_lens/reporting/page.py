"""The report: findings, the scorecard and the figures, on one page that needs no network."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
import xarray as xr

from attnres_lens import analysis, plot
from attnres_lens.analysis import effects
from attnres_lens.analysis.selection import Data, Run, by_name, oldest_first
from attnres_lens.errors import InputError, LensWarning
from attnres_lens.reporting import files, overview

#: Heatmaps show one seed of each model, and no more models than this.
MAX_HEATMAPS = 9
OF_WEIGHTS = ("locality", "embedding_weight", "far_skips", "look_back", "effective_blocks", "token_dependence")


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    draw: Callable[[], go.Figure]


def report(data: Data, path: str | os.PathLike[str], step: int | None = None) -> Path:
    """Write one self-contained HTML page about a record or any runs, each at its latest record up to `step`."""
    return files.write(path, ".html", _page(by_name(data), step))


def _page(runs: Mapping[str, Run], step: int | None) -> Iterator[str]:
    import jinja2
    from plotly.offline import get_plotlyjs

    records = analysis.records(runs, step)
    if not records:
        raise InputError("There is no record to report yet.")
    groups = analysis.group_seeds(runs)
    colors = plot.seed_colors(analysis.group_seeds(oldest_first(runs)))
    has_alpha = any("alpha" in it for it in records.values())
    card = analysis.scorecard(runs, step) if has_alpha else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LensWarning)  # the page lists the caveats itself
        figures = [(it, it.draw().to_json()) for it in _sections(runs, records, groups, step, colors, card)]
    template = package_files("attnres_lens.reporting").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    yield from environment.from_string(template).generate(
        title=", ".join(list(groups)[:4]) + (f" and {len(groups) - 4} more" if len(groups) > 4 else ""),
        runs=list(overview.table({name: overview.describe(it, step) for name, it in runs.items()}, runs).values()),
        colors=colors,
        caveats=analysis.caveats(runs),
        findings=analysis.findings(runs, step).to_dataframe().to_dict("records"),
        card=None if card is None else overview.claims(card),
        figures=figures,
        plotly=get_plotlyjs(),
    )


def _sections(
    runs: Mapping[str, Run],
    records: Mapping[str, xr.Dataset],
    groups: Mapping[str, list[str]],
    step: int | None,
    colors: Mapping[str, str],
    card: xr.Dataset | None,
) -> Iterator[Section]:
    look: dict[str, Any] = {"seeds": groups, "colors": colors}
    firsts = [names[0] for it in groups.values() if (names := [name for name in it if name in records])]
    shown = {name: runs[name] for name in firsts[:MAX_HEATMAPS]}
    some = f" Shown: {len(shown)} of the {len(runs)} runs." if len(shown) < len(runs) else ""
    bands = " A band is the range over seeds." if len(groups) < len(runs) else ""
    learning = {name: run for name, run in shown.items() if "alpha" in records[name]}
    has_steps = any(len(analysis.steps(it)) > 1 for it in runs.values())
    weighing = {name: runs[name] for name, record in records.items() if "alpha" in record}
    own = {label: [it for it in names if it in weighing] for label, names in groups.items()}

    if card is not None and card["value"].count():
        by_group = {label: colors[members[0]] for label, members in groups.items()}
        caption = "A claim holds if its whole bar is right of 0, and does not if all of it is left."
        yield Section("The claims, to scale", caption, lambda: plot.scorecard(card, colors=by_group))
    if has_steps:
        caption = f"The paper's three panels. Losses compare only on the same text and tokenizer.{bands}"
        yield Section("Training dynamics", caption, lambda: plot.dynamics(runs, step, **look))
    caption = "Each row is a reader, each column an earlier source, and the colour its mean coefficient."
    yield Section("Depth mixing", f"{caption} A standard residual is 1.{some}", lambda: plot.mixing(shown, step))
    if learning:
        caption = "Each block's weight over what it would get with no preference. Blue is sought, orange is avoided."
        yield Section("Preferences", caption, lambda: plot.heatmap(learning, "ratio_to_uniform", step, by="block"))
    caption = "Weight times size: what each source really adds. It compares across schemes, and is not causal."
    yield Section("Contribution", caption, lambda: plot.contribution(shown, step))
    if card is not None:
        caption = f"Read each line against its dotted twin: a reader with more blocks has smaller weights.{bands}"
        yield Section(
            "Where the weight goes", caption, lambda: plot.profile(weighing, OF_WEIGHTS, step, seeds=own, colors=colors)
        )
    caption = f"Under PreNorm dilution the stream grows with depth, and each new source counts for less in it.{bands}"
    yield Section("Dilution", caption, lambda: plot.dilution(runs, step, **look))
    caption = "How the learning signal is spread over depth, before clipping."
    yield Section("Gradients", caption, lambda: plot.gradients(runs, step, **look))
    if has_steps:
        trained = {name: runs[name] for name, record in records.items() if "step" in record.coords}
        together = {label: [it for it in members if it in trained] for label, members in groups.items()}
        names = ["growth", "block_growth", "gradient_evenness"]
        names += ["preference", "locality", "token_dependence"] if card is not None else []
        caption = "Growth is the exponent of the stream's size against depth. An evenness of 1 is a flat gradient."
        yield Section("Over training", caption, lambda: plot.history(trained, names, seeds=together, colors=colors))
    if has_steps and any(len(analysis.steps(it)) > 1 for it in learning.values()):
        caption = "How far the mixing has moved, and from when it stays near its last state."
        yield Section("Drift", caption, lambda: plot.drift(runs, **look))
    yield from _ablations(runs, step, colors)


def _ablations(runs: Mapping[str, Run], step: int | None, colors: Mapping[str, str]) -> Iterator[Section]:
    for kind in dict.fromkeys(it for run in runs.values() for it in effects.kinds(run)):
        having = [name for name, run in runs.items() if kind in effects.kinds(run)]
        shown = {name: runs[name] for name in having[:MAX_HEATMAPS]}
        caption = "The change in loss under each edit, with a 95% interval over sequences. Below rounding it is noise."
        caption += f" Shown: {len(shown)} of {len(having)} runs." if len(shown) < len(having) else ""
        yield Section(f"Ablation: {kind}", caption, partial(plot.ablation, shown, kind, step, colors=colors))
        if kind != "alpha":
            draw = partial(plot.weight_against_effect, shown, kind, step, colors=colors)
            yield Section(
                f"Weight against effect: {kind}", "A large weight need not matter, and a small one may.", draw
            )
