"""Depth use: whether the models use their depth, by geometry, outliers, the logit lens and position."""

from functools import partial

import address
import markup
import xarray as xr
from cards import attempt, card, chart, late_runs
from controls import PageContext, Runs, choose_step, toolbar
from markup import Cell
from streamlit.delta_generator import DeltaGenerator

from attnres_lens import analysis, plot
from attnres_lens.analysis import effects
from attnres_lens.analysis.evaluation import DOCUMENTS_FOR_A_BAND
from attnres_lens.analysis.massive import massive_activation
from attnres_lens.analysis.run_history import RunHistory
from attnres_lens.plot import depth_panels
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section
from views import parts

VIEWS = {
    "summary": "Summary",
    "directions": "Directions",
    "outliers": "Outliers",
    "lens": "Logit lens",
    "positions": "Positions",
}
PANELS_AT_ONCE = 6
WRITES = ("write_ratio", "write_cosine", "final_share")
OUTLIERS = tuple(
    f"{site}_{statistic}" for statistic in ("absmax", "kurtosis") for site in ("input", "output", "output_grad")
)
BY_POSITION = {
    "input_rms": "RMS of the input",
    "output_rms": "RMS of the output",
    "input_absmax": "Largest input value",
    "output_absmax": "Largest output value",
    "write_ratio": "Size of the write",
    "contribution": "Contribution",
    "alpha": "Alpha",
}

CAPTURE = "attnres-lens capture MODEL --corpus corpus/"
OLDER = "from before this was measured"
NEW_RUN = "The chosen runs are from before this was measured. Any new run has it, from the recorder or from this line."
NO_INTERVALS = f"For 95% intervals over documents around these means, measure on a corpus: {CAPTURE}"
ADD_LENS = """al.add_lens(model, documents, "runs/mine.zarr")  # after the recorder has closed"""


def show(view: PageContext) -> None:
    """Show the page. Only the chosen view is drawn."""
    step = choose_step(view.runs)
    if not view.runs:
        return
    bar = toolbar()
    with bar:
        shown = address.segments("Show", "show", VIEWS)
    if shown != "lens":  # which has a text of its own
        for caveat in analysis.caveats(view.runs):
            markup.note(caveat, "warning")
    if shown == "summary":
        _summary(view, step)
    elif shown == "directions":
        _directions(view, step)
    elif shown == "outliers":
        _outliers(view, step, bar)
    elif shown == "lens":
        _lens(view, step)
    else:
        _positions(view, step, bar)


def _bands(view: PageContext, runs: Runs) -> str:
    """Return what the bands of a line figure mean."""
    sentences = []
    if any(map(_has_intervals, runs.values())):
        sentences.append("A band around one run is a 95% interval over documents.")
    if len(view.first_seeds(runs)) < len(runs):
        sentences.append("A band around several seeds is their range.")
    return " ".join(sentences)


def _has_intervals(run: xr.DataTree) -> bool:
    is_of_enough = run.attrs.get("data", {}).get("sequences", 0) >= DOCUMENTS_FOR_A_BAND
    return is_of_enough and "depth" in run.children and "write_ratio_low" in run["depth"]


def _summary(view: PageContext, step: int | None) -> None:
    runs = parts.having(view.runs, "reader_cosine")
    if not runs:
        parts.how_to("depth-use", Section(sections.DEPTH_USE.title, NEW_RUN), CAPTURE)
        return
    step = parts.open_ended(view.runs, step)
    with card("depth-use", sections.DEPTH_USE.adding(_bands(view, runs))):
        chart("depth-use", partial(plot.depth_use, runs, step, **view.look), partial(_summary_table, runs, step))
        parts.note_lacking(view, runs, OLDER)
        if not any(map(_has_intervals, runs.values())):
            markup.note(NO_INTERVALS)


def _summary_table(runs: Runs, step: int | None) -> str:
    return tables.of_panels(depth_panels.panels_of_depth_use(runs, step))


def _directions(view: PageContext, step: int | None) -> None:
    runs = parts.having(view.runs, "reader_cosine")
    if not runs:
        parts.how_to("writes", Section("Directions", NEW_RUN), CAPTURE)
        return
    with card("writes", sections.WRITES.adding(_bands(view, runs))):
        draw = partial(plot.profile, runs, WRITES, step, **view.look)
        chart("writes", draw, partial(tables.at_step, runs, WRITES, step))
        parts.note_lacking(view, runs, OLDER)
    with toolbar():
        name = address.select("Matrix", "matrix", {key: about.title for key, about in sections.GEOMETRY.items()})
        shown, note_later_seeds = parts.side_by_side(view, runs, PANELS_AT_ONCE)
    with card("geometry", sections.GEOMETRY[name]):
        chart("geometry", partial(plot.heatmap, shown, name, step), partial(tables.at_step, shown, [name], step))
        note_later_seeds()


def _outliers(view: PageContext, step: int | None, bar: DeltaGenerator) -> None:
    runs = parts.having(view.runs, "input_absmax")
    if not runs:
        parts.how_to("outliers", Section(sections.OUTLIERS.title, NEW_RUN), CAPTURE)
        return
    with bar:
        stat = address.segments("Summary over tokens", "stat", parts.SUMMARIES, "max")
        log = address.segments("Scale", "scale", parts.SCALES) == "log"
    with card("outliers", sections.OUTLIERS):
        draw = partial(plot.profile, runs, OUTLIERS, step, stat=stat, log=log, **view.look)
        chart("outliers", draw, partial(tables.at_step, runs, OUTLIERS, step))
        parts.note_lacking(view, runs, OLDER)
    with card("massive", sections.MASSIVE):
        begun = [name for name in runs if name not in late_runs(runs, step)]  # the chart has named the others
        found = {name: attempt(partial(_massive, runs[name], step))[0] for name in begun}
        for name, sentences in found.items():
            for sentence in sentences or []:
                markup.note(sentence, "info", lead=Cell(name, dot=view.colors[name]))
        if all(sentences == [] for sentences in found.values()):
            markup.note("None of these runs has one at this step.")


def _massive(run: xr.DataTree, step: int | None) -> list[str]:
    history = RunHistory.of(run, step)
    return [] if history is None else [finding.text for finding in massive_activation(history)]


def _lens(view: PageContext, step: int | None) -> None:
    runs = {name: run for name, run in view.runs.items() if effects.has_lens(run)}
    if not runs:
        caption = "None of the chosen runs stores one. A new capture does, and one call adds it to a recorded run."
        parts.how_to("lens", Section(sections.LENS.title, caption), CAPTURE, ADD_LENS)
        return
    step = parts.open_ended(view.runs, step)
    with card("lens", sections.LENS):
        chart("lens", partial(depth_panels.stored_lens, runs, step, **view.look), partial(_lens_table, runs, step))
        parts.note_other_texts(partial(effects.each_lens, runs, step))
        parts.note_lacking(view, runs, "since they store no lens")


def _lens_table(runs: Runs, step: int | None) -> str:
    return tables.of_panels(depth_panels.panels_of_stored_lens(runs, step))


def _positions(view: PageContext, step: int | None, bar: DeltaGenerator) -> None:
    measured = parts.having(view.runs, "position_input_rms")
    if not measured:
        caption = "Profiles by position come from a capture. The recorder stores none, and nor do older runs."
        parts.how_to("positions", Section(sections.POSITIONS.title, caption), CAPTURE)
        return
    with bar:
        offered = {name: label for name, label in BY_POSITION.items() if parts.having(measured, f"position_{name}")}
        name = address.select("Quantity", "quantity", offered)
        runs = parts.having(measured, f"position_{name}")
        shown, note_later_seeds = parts.side_by_side(view, runs, PANELS_AT_ONCE)
        labels = _reader(shown) if name in ("contribution", "alpha") else {}
        log = address.segments("Scale", "scale", parts.SCALES) == "log"
    with card("positions", sections.POSITIONS):
        draw = partial(plot.by_position, shown, name, step, log=log, **labels)
        chart("positions", draw, partial(tables.at_step, shown, [f"position_{name}"], step))
        note_later_seeds()
        parts.note_lacking(view, runs, "since they have no such profile")


def _reader(runs: Runs) -> dict[str, str]:
    """Show a menu of the readers that all these runs have, and return the choice as a figure's label."""
    first, *others = (run["depth"].coords["reader"].values.tolist() for run in runs.values())
    shared = [reader for reader in first if all(reader in readers for readers in others)] or first
    return {"reader": address.select("Reader", "reader", shared, shared[-1], width=140)}
