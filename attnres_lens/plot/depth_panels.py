"""One figure that says whether models use their depth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from numpy.typing import ArrayLike

from attnres_lens.analysis.catalog import METRICS
from attnres_lens.analysis.claims import is_standard
from attnres_lens.analysis.effects import by_text, each_lens
from attnres_lens.analysis.evaluation import DOCUMENTS_FOR_A_BAND, at_hand, interval_names
from attnres_lens.analysis.layers import has_final_reader, layer_labels
from attnres_lens.analysis.selection import Data, Run, records
from attnres_lens.errors import InputError
from attnres_lens.plot import scales
from attnres_lens.plot.grid import ROW_GAP, SUBTITLE, PanelGrid, Spec
from attnres_lens.plot.lines import Colors, RunGroups, Seeds, in_rows, with_steps
from attnres_lens.plot.printing import Theme, themed
from attnres_lens.plot.theme import MUTED, heading, literal, scale_axis, subtitle, titled
from attnres_lens.schema import listed

PANEL_HEIGHT = 190
NEEDED = ("block_influence", "write_ratio", "reader_cosine", "final_share", "input_absmax", "look_back")
KINDS = {"attn": "attention", "mlp": "the MLP", "cross": "cross-attention"}
#: Each curve has this name, beside the ends of its interval and its uniform twin.
VALUE = "value"
#: A quantity's values under "", and its siblings under "_low", "_high" and "_uniform".
Ends = dict[str, np.ndarray]
#: The title and the axis of each variable of the logit lens.
OF_LENS = {
    "kl": ("distance from the prediction", "KL (nats)"),
    "agreement": ("already predicts the same token", "share of tokens"),
    "loss": ("loss if the model stopped here", "nats per token"),
}


@dataclass(frozen=True)
class DepthPanel:
    """One question, and each run's answer along relative depth."""

    title: str
    hint: str
    axis: str
    curves: dict[str, xr.Dataset] = field(default_factory=dict)
    log: bool = False
    has_diagonal: bool = False


def depth_use(
    data: Data,
    step: int | None = None,
    *,
    lens: xr.Dataset | Mapping[str, xr.Dataset] | None = None,
    seeds: Seeds = False,
    colors: Colors = None,
    theme: Theme = "screen",
) -> go.Figure:
    """Draw how much each depth changes the stream and adds to the result, for any models on the same axes.

    Bands are 95% intervals over documents. How far readers look back is shown only for models that can choose that.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        lens: Results of `al.logit_lens` under the same names, which add two panels. For one run, its result alone.
            By default, those that the runs store.
        seeds: True draws each group of seeds as its mean and range. A dict of lists names the groups.
        colors: A colour for each run, by its name.
        theme: "screen", or "print" for black on white with a dash for each run.

    Example:
        al.plot.depth_use({name: al.capture(model, texts, batch_size=8) for name, model in models.items()})
    """
    run_groups = RunGroups(data, seeds, colors)
    panels = panels_of_depth_use(run_groups.runs, step, lens)
    grid = _grid(panels, run_groups)
    lacking = [key for key in run_groups.runs if key not in panels[0].curves]
    if lacking:
        blank = {"mode": "markers", "marker": {"symbol": "circle-open", "color": MUTED}}
        grid.explain(f"not measured: {literal(listed(lacking))}", blank)
    return themed(grid.figure(), theme)


def panels_of_depth_use(runs: Mapping[str, Run], step: int | None, lens: Any = None) -> list[DepthPanel]:
    """Return the panels of `depth_use`, with their numbers."""
    names = [*NEEDED, *(end for name in NEEDED for end in interval_names(name))]
    found = records(at_hand(runs, names, step), step)
    measured = {key: record for key, record in found.items() if "reader_cosine" in record}
    if not measured:
        raise InputError("There is no record with reader_cosine here. Older runs lack it: capture the model again.")
    choosing = {key: record for key, record in measured.items() if "alpha" in record or not is_standard(runs[key])}
    lenses = each_lens(runs, step) if lens is None else _by_run(lens, runs)
    return [*_of_stream(measured), *_of_lenses(lenses, found, ("kl", "agreement")), *_of_weights(choosing, measured)]


def stored_lens(data: Data, step: int | None = None, *, seeds: Seeds = False, colors: Colors = None) -> go.Figure:
    """Draw all three variables of the logit lenses that these runs store. The arguments are those of `depth_use`."""
    run_groups = RunGroups(data, seeds, colors)
    return _grid(panels_of_stored_lens(run_groups.runs, step), run_groups, PANEL_HEIGHT + 70).figure()


def panels_of_stored_lens(runs: Mapping[str, Run], step: int | None) -> list[DepthPanel]:
    """Return the panels of `stored_lens`, with their numbers."""
    lenses = each_lens(runs, step)
    if not lenses:
        raise InputError("None of these runs stores a logit lens.")
    return list(_of_lenses(lenses, lenses, tuple(OF_LENS)))


def _grid(panels: Sequence[DepthPanel], run_groups: RunGroups, height: int = PANEL_HEIGHT) -> PanelGrid:
    grid = PanelGrid(in_rows(len(panels)), height, row_gap=ROW_GAP + SUBTITLE)
    in_legend: set[str] = set()
    for number, panel in enumerate(panels):
        _draw(grid, number, panel, run_groups, in_legend)
    return grid


def _by_run(lens: Any, runs: Mapping[str, Run]) -> Mapping[str, xr.Dataset]:
    if isinstance(lens, xr.Dataset) and len(runs) == 1:
        lens = dict.fromkeys(runs, lens)
    is_by_name = isinstance(lens, Mapping) and all(key in runs for key in lens)
    if not is_by_name or not all(isinstance(result, xr.Dataset) and "kl" in result for result in lens.values()):
        raise InputError(f"lens must be a dict of results of al.logit_lens, under the runs' names: {listed(runs)}.")
    return lens


def _curve(record: xr.Dataset, values: Ends, labels: ArrayLike, depth: np.ndarray) -> xr.Dataset:
    """Return a quantity of one dimension along `depth`, with its siblings, the names of its points and its step."""
    coords: dict[str, Any] = {"depth": depth, "label": ("depth", np.asarray(labels))}
    if "step" in record.coords:
        coords["step"] = record.variables["step"]
    return xr.Dataset({VALUE + end: ("depth", column) for end, column in values.items()}, coords)


def _read(record: xr.Dataset, name: str) -> Ends:
    """Return a quantity of a record that is in memory, with its siblings.

    This does without `at_step`, whose datasets take most of the time of a figure of many runs.
    """
    has_band = record.attrs.get("data", {}).get("sequences", 0) >= DOCUMENTS_FOR_A_BAND
    found = {}
    for key in (name, *(interval_names(name) if has_band else ())):
        if key in record:
            found[key.removeprefix(name)] = record.variables[key].values
        elif key in METRICS and any(all(needed in record for needed in needs) for needs in METRICS[key].needs):
            computed = METRICS[key].formula(record)
            if isinstance(computed, tuple):
                computed, found["_uniform"] = computed[0], computed[1].values
            found[key.removeprefix(name)] = computed.values
    return found


def _at(values: Ends, places: Any) -> Ends:
    return {end: column[places] for end, column in values.items()}


def _of_readers(record: xr.Dataset, values: Ends) -> xr.Dataset:
    return _curve(record, values, scales.names(record["reader"]), _reader_depths(record))


def _reader_depths(part: xr.Dataset) -> np.ndarray:
    return part["reader_depth"].values / max(1, part["reader_depth"].values[-1])


def _of_stream(measured: Mapping[str, xr.Dataset]) -> Iterator[DepthPanel]:
    turning = DepthPanel(
        "how far each layer turns the stream", "near 0: it changes little", "block influence", log=True
    )
    writes: dict[str, DepthPanel] = {}
    settling = DepthPanel("likeness to the final state", "early near 1: little is left to do", "cosine")
    built = DepthPanel(
        "share of the final state so far", "dotted: all depths add alike", "Σ signed share", has_diagonal=True
    )
    largest = DepthPanel(
        "largest value in the stream", "a plateau: a massive activation", "input_absmax (max)", log=True
    )
    for key, record in measured.items():
        layers = [f"layer {layer}" for layer in layer_labels(record)["layer"]]
        middles = (np.arange(len(layers)) + 0.5) / len(layers)
        turning.curves[key] = _curve(record, _read(record, "block_influence"), layers, middles)
        sources, kinds = np.array(scales.names(record["source"])), record["source_kind"].values
        source_depths, ratios = np.linspace(0, 1, len(sources)), _read(record, "write_ratio")
        for kind in dict.fromkeys(kinds[1:].tolist()):
            group = kind if kind in KINDS else "others"
            title = f"what {KINDS[kind]} writes" if kind in KINDS else "what other sublayers write"
            writes.setdefault(group, DepthPanel(title, "relative to its own input", "‖v‖ / ‖h‖", log=True))
            members = kinds == kind if kind in KINDS else ~np.isin(kinds, [kinds[0], *KINDS])
            writes[group].curves[key] = _curve(record, _at(ratios, members), sources[members], source_depths[members])
        cosines = _of_readers(record, _at(_read(record, "reader_cosine"), np.s_[:, -1]))
        settling.curves[key] = cosines if has_final_reader(record) else cosines * np.nan
        shares = _read(record, "final_share")[""]
        # A source that was skipped, or is too faint to be solved for, adds next to nothing.
        so_far = np.where(np.isnan(shares), np.nan, np.nancumsum(shares))
        built.curves[key] = _curve(record, {"": so_far}, sources, source_depths)
        maximum = record["stat"].values.tolist().index("max")
        largest.curves[key] = _of_readers(record, _at(_read(record, "input_absmax"), np.s_[:, maximum]))
    yield from (turning, *writes.values(), settling, built, largest)


def _of_lenses(
    lenses: Mapping[str, xr.Dataset], found: Mapping[str, xr.Dataset], names: Sequence[str]
) -> Iterator[DepthPanel]:
    """Yield a panel for each of `names`. A lens that has no step of its own gets that of its run's record."""
    if not lenses:
        return
    dated = {}
    for key, lens in lenses.items():
        lacks_step = "step" not in lens.coords and key in found and "step" in found[key].coords
        is_stored = "n_sequences" in lens
        dated[key] = lens.assign_coords(step=found[key]["step"]) if lacks_step and not is_stored else lens
    steps = sorted({int(lens["step"]) for lens in dated.values() if "step" in lens.coords})
    hint = "logit lens"
    if steps:
        hint += f" · step {steps[0]:,}" if len(steps) == 1 else f" · steps {steps[0]:,} to {steps[-1]:,}"
    if len(by_text(lenses)) > 1:
        hint += " · on different tokens"
    for name in names:
        title, axis = OF_LENS[name]
        curves = {
            key: _of_readers(
                lens, {end: lens[name + end].values for end in ("", "_low", "_high") if name + end in lens}
            )
            for key, lens in dated.items()
        }
        yield DepthPanel(title, hint, axis, curves, log=name == "kl")


def _of_weights(choosing: Mapping[str, xr.Dataset], measured: Mapping[str, xr.Dataset]) -> Iterator[DepthPanel]:
    if choosing:
        curves = {key: _of_readers(record, _read(record, "look_back")) for key, record in choosing.items()}
        hint = "left out: standard residuals cannot choose" if len(choosing) < len(measured) else "weighted by share"
        yield DepthPanel("how far readers look back", hint, "sublayers", curves)


def _draw(grid: PanelGrid, number: int, panel: DepthPanel, run_groups: RunGroups, in_legend: set[str]) -> None:
    lines = list(run_groups.lines(panel.curves, VALUE))
    shown = np.concatenate([line.values["mean"].values for line in lines])
    is_log = panel.log and not (shown < 0).any() and bool((shown > 0).any())
    for line in lines:
        curve = line.parts[0]
        style: Spec = {
            "name": with_steps(line),
            "text": curve["label"].values,
            "mode": "lines+markers" if curve.sizes["depth"] <= 16 else "lines",
            "marker": {"size": 4},
            "hovertemplate": "%{text}: %{y:.3g}",
        }
        if line.label in in_legend:  # a lens of another step gets no second entry: its panel's hint has the step
            style["showlegend"] = False
        in_legend.add(line.label)
        if is_log:  # the lens ends at 0, which would be drawn as a plunge
            line = replace(line, values=line.values.where(line.values["mean"] > 0)).above_zero()
        line.draw(grid, number, curve["depth"].values, style)
    if panel.has_diagonal:
        x, y = grid.refs(number)
        diagonal = {"type": "line", "xref": x, "yref": y, "x0": 0, "y0": 0, "x1": 1, "y1": 1}
        grid.layout["shapes"].append(diagonal | {"line": {"color": MUTED, "width": 1.2, "dash": "dot"}})
    xaxis = titled("relative depth") | {"range": [-0.02, 1.02], "tickvals": [0, 0.25, 0.5, 0.75, 1]}
    grid.frame(
        number, heading(panel.title) + subtitle(panel.hint), xaxis, scale_axis(is_log, shown) | titled(panel.axis)
    )
    if not np.isfinite(shown).any():
        grid.note(number, "no values")
