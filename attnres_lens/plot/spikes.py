"""The steps of a run under `spikes=True`: the loss, with the gradients and the updates by depth below it."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from attnres_lens.analysis.incidents import LossMark
from attnres_lens.analysis.selection import Data, Run, by_name
from attnres_lens.analysis.spike_rule import LEVEL_WINDOW
from attnres_lens.analysis.spike_verdict import LOOK_BACK, first_non_finite, part_text, place_spike
from attnres_lens.analysis.spikes import loss_spikes
from attnres_lens.analysis.step_history import LossCurve, loss_curve, peaks, watched_steps
from attnres_lens.errors import InputError, require_count
from attnres_lens.plot import scales, theme
from attnres_lens.plot.curves import MAX_POINTS, loss_grid, thinned
from attnres_lens.plot.grid import PanelGrid, Spec
from attnres_lens.plot.lines import Colors, RunGroups, Seeds
from attnres_lens.spike_schema import BATCH

#: A panel is higher where its parts would have less than `PART_HEIGHT` pixels each.
PANEL_HEIGHT, PART_HEIGHT, ROW_GAP = 190, 3, 58
#: The most columns of a heatmap, and the most steps on either side of a spike.
COLUMNS, MAX_AROUND = 200, 1000
#: A spike's size and its recovery are judged on this many steps to either side.
JUDGED_STEPS = 2000
TITLES = {"grad_norm": "Gradient", "update_ratio": "Update"}


def spike(data: Data, step: int | None = None, *, around: int = 30) -> go.Figure:
    """Draw the steps around a loss spike: the loss, then each part's gradient and update against its recent level.

    A run that was recorded without `spikes=True` has only the loss.

    Args:
        data: One run, alone or in a dict.
        step: The step to put in the middle. By default the largest spike's, or else the first that is not finite.
        around: How many steps to show on either side.

    Example:
        al.plot.spike(al.open_run("runs/full.zarr"), 41_237)
    """
    name, run = _only_run(data)
    require_count("around", around)
    if around > MAX_AROUND:
        raise InputError(f"around must be at most {MAX_AROUND:,}; got {around:,}. every_step draws the whole run.")
    if step is None:
        step = _step_of_largest_spike(run)
    require_count("step", step, least=0)
    first, last = step - around, step + around
    curve = loss_curve(run, step - JUDGED_STEPS, step + JUDGED_STEPS)
    # The level is taken before a fault can have begun, so that the spike does not raise it.
    calm = watched_steps(run, step - LOOK_BACK - 2 * LEVEL_WINDOW, step - LOOK_BACK - 1)
    rows = watched_steps(run, first, last)
    if rows is None and (curve is None or not curve.steps[0] <= step <= curve.steps[-1]):
        raise InputError(f"{name} has no loss and no watched step around step {step:,}.")
    panels = {}
    if rows is not None:
        usual = rows if calm is None else calm
        panels = {key: _over_level(rows[key].load(), usual[key].values.T) for key in TITLES}
    where = _origin(run, curve, step)
    title = theme.heading("loss") + f" · {theme.literal(name)} · step {step:,}{_verdict_note(where)}"
    grid = _draw(title, None if curve is None else _cut(curve, first, last), panels, "over its level before")
    _mark(grid, step, where, panels)
    return _finish(grid, panels)


def every_step(data: Data) -> go.Figure:
    """Draw all steps of a run under `spikes=True`: the loss, then each part's gradient and update.

    A column is the greatest value in a stretch of steps, over the median of the columns before it. So a single wild
    step shows, however long the run is.

    Args:
        data: One run, alone or in a dict.
    """
    name, run = _only_run(data)
    if watched_steps(run) is None:
        raise InputError(f"{name} was not recorded with spikes=True, so it has no gradients and updates of every step.")
    panels = {key: _over_moving_level(peaks(run, key, COLUMNS)) for key in TITLES}
    title = theme.heading("loss") + f" · {theme.literal(name)}"
    return _finish(_draw(title, loss_curve(run), panels, "over its recent level"), panels)


def marked_loss(
    data: Data, marks: Mapping[str, Sequence[LossMark]], *, seeds: Seeds = False, colors: Colors = None
) -> go.Figure:
    """Draw `loss`, with a ring around each run's spikes and a cross where its loss ceased to be finite.

    A ring lies at its own run's value, so it stands above a mean over seeds.
    """
    run_groups = RunGroups(data, seeds, colors)
    grid = loss_grid(run_groups)
    for members in run_groups.groups.values():
        for name in members:
            _draw_marks(grid, name, marks.get(name, ()), run_groups.colors.get(name, run_groups.colors[members[0]]))
    heights = [mark.point[1] for name in run_groups.runs for mark in marks.get(name, ())]
    yaxis = grid.layout["yaxis"]
    if heights and "range" in yaxis:
        low, high = yaxis["range"]
        yaxis["range"] = [low, max(high, max(heights) + 0.08 * (max(heights) - low))]
    return grid.figure()


def _draw_marks(grid: PanelGrid, name: str, marks: Sequence[LossMark], color: str) -> None:
    looks = {True: ("loss spike", "circle-open", 15), False: ("not finite after this", "x-open", 12)}
    for is_finite, (label, symbol, size) in looks.items():
        alike = [mark for mark in marks if np.isfinite(mark.ratio) == is_finite]
        if not alike:
            continue
        sizes = [f", {mark.ratio:.3g}× its level" if is_finite else "" for mark in alike]
        marker = {"symbol": symbol, "size": size, "line": {"width": 2}}
        trace = {
            "x": [mark.point[0] for mark in alike],
            "y": [mark.point[1] for mark in alike],
            "text": [f"step {mark.step:,}{times}" for mark, times in zip(alike, sizes, strict=True)],
            "hovertemplate": ("spike" if is_finite else "not finite") + " at %{text}",
            "mode": "markers",
            "marker": marker | {"color": color},
            "cliponaxis": False,
        }
        grid.add(0, trace | {"name": theme.literal(name), "showlegend": False, "legendgroup": label})
        grid.explain(label, {"mode": "markers", "legendgroup": label, "marker": marker | {"color": theme.MUTED}})


def _only_run(data: Data) -> tuple[str, Run]:
    runs = by_name(data)
    if len(runs) > 1:
        raise InputError(f"This figure shows one run; got {len(runs)}. Choose one, as in runs[{next(iter(runs))!r}].")
    return runs.popitem()


def _step_of_largest_spike(run: Run) -> int:
    curve = loss_curve(run)
    spikes = [] if curve is None else loss_spikes(run, curve)
    if spikes:
        return max(spikes, key=lambda found: found.ratio).step
    non_finite = first_non_finite(run, None)
    if non_finite is None:
        raise InputError("This run's loss has no spike. Give step= to see the steps around any other.")
    return int(non_finite.step)


def _origin(run: Run, curve: LossCurve | None, step: int) -> str:
    """Return where the spike or the first value that is not finite began, if one is at this step and that is known."""
    spikes = [] if curve is None else loss_spikes(run, curve)
    found = next((spike for spike in spikes if spike.step == step), None)
    if found is not None:
        return place_spike(run, found, None).where
    non_finite = first_non_finite(run, step)
    return non_finite.where if non_finite is not None and non_finite.step == step else ""


def _verdict_note(where: str) -> str:
    if not where:
        return ""
    return " · it came from the batch" if where == BATCH else f" · it began in {theme.literal(part_text(where))}"


def _cut(curve: LossCurve, first: int, last: int) -> LossCurve:
    """Keep the values between two steps. A loss that is seldom logged keeps its nearest values beyond them."""
    start = max(0, int(np.searchsorted(curve.steps, first, side="right")) - 1)
    stop = int(np.searchsorted(curve.steps, last)) + 1
    return LossCurve(curve.name, curve.steps[start:stop], curve.values[start:stop])


def _median_of_known(table: np.ndarray) -> np.ndarray:
    """Return the median along the last dimension. NaN is passed over, and is the result where all are NaN."""
    n_known = (~np.isnan(table)).sum(axis=-1, keepdims=True)
    return np.take_along_axis(np.sort(table), np.maximum(n_known - 1, 0) // 2, -1)[..., 0]


def _over_level(values: xr.DataArray, usual: np.ndarray) -> xr.DataArray:
    """Divide by the median of `usual`, as [..., part, step], without its zeros.

    As in the verdict, a part that stood still throughout is measured against the level of the others.
    """
    level = _median_of_known(np.where(usual > 0, usual, np.nan))
    stood_still = (usual == 0).all(axis=-1)
    level = np.where(stood_still, _median_of_known(level)[..., None], level)
    with np.errstate(all="ignore"):
        return values.copy(data=values.values / level)


def _over_moving_level(values: xr.DataArray) -> xr.DataArray:
    padded = np.pad(values.values[:-1], ((LEVEL_WINDOW, 0), (0, 0)), constant_values=np.nan)
    earlier = np.lib.stride_tricks.sliding_window_view(padded, LEVEL_WINDOW, axis=0)
    return _over_level(values, earlier)


def _scale() -> scales.ColorScale:
    """Return one fixed scale, so that a calm run looks calm."""
    return scales.ratio(np.array([scales.MAX_RATIO]))


def _panel_height(panels: dict[str, xr.DataArray]) -> int:
    return max([PANEL_HEIGHT, *(PART_HEIGHT * ratios.sizes["part"] for ratios in panels.values())])


def _draw(title: str, curve: LossCurve | None, panels: dict[str, xr.DataArray], against: str) -> PanelGrid:
    grid = PanelGrid([1] * (1 + len(panels)), _panel_height(panels), row_gap=ROW_GAP)
    if curve is None:
        grid.note(0, "no loss was logged")
    else:
        _draw_loss(grid, curve)
    xaxis: Spec = {"tickformat": ",d", "showgrid": False}
    if panels:
        steps = panels["grad_norm"]["step"].values
        margin = max(1, np.ptp(steps) / len(steps)) / 2
        xaxis["range"] = [steps[0] - margin, steps[-1] + margin]
    grid.frame(0, title, xaxis | ({} if panels else theme.titled("step")), theme.titled("loss"))
    scale = _scale()
    for panel, (key, ratios) in enumerate(panels.items(), start=1):
        cells = {
            "type": "heatmap",
            "x": ratios["step"].values,
            "y": scales.names(ratios["part"]),
            "name": TITLES[key],
            "coloraxis": "coloraxis",
            "hoverongaps": False,
            "hovertemplate": f"step %{{x:,}}<br>%{{y}}<br>{scale.shown}× its level",
        }
        colours = scale.cells(np.minimum(ratios.values.T, scales.MAX_RATIO))
        grid.add(panel, cells | colours | {"customdata": ratios.values.T})
        below = theme.titled("step") if panel == len(panels) else {}
        yaxis = scales.labelled(ratios["part"], True, ticks=12)
        grid.frame(panel, f"<b>{TITLES[key]}</b> · {against}", xaxis | below | {"matches": "x"}, yaxis)
    return grid


def _draw_loss(grid: PanelGrid, curve: LossCurve) -> None:
    is_finite = np.isfinite(curve.values)
    steps, values = curve.steps[is_finite], curve.values[is_finite]
    shown = thinned(values, MAX_POINTS)
    line = {
        "x": steps[shown],
        "y": values[shown],
        "name": theme.literal(curve.name),
        "showlegend": False,
        "mode": "lines+markers" if len(shown) < 100 else "lines",
        "marker": {"size": 4},
        "line": {"color": theme.RUN_COLORS[0], "width": 1.5},
        "hovertemplate": "step %{x:,}: %{y:.4g}",
    }
    grid.add(0, line)
    if not is_finite.all():
        text = f"first not finite at step {curve.steps[~is_finite][0]:,}"
        grid.note(0, text, x=1, y=1, xanchor="right", yanchor="top", font={"color": theme.ALERT})


def _mark(grid: PanelGrid, step: int, where: str, panels: dict[str, xr.DataArray]) -> None:
    """Draw a line at the step through the loss, and frame the updates of the part in which the spike began."""
    line = {"color": theme.ALERT, "width": 1}
    at_step = {"x0": step, "x1": step, "y0": 0, "y1": 1, "xref": "x", "yref": "y domain"}
    grid.layout["shapes"].append({"type": "line", "line": line | {"dash": "dot"}} | at_step)
    parts = panels["update_ratio"]["part"].values.tolist() if panels else []
    if where in parts:
        x, y = grid.refs(len(panels))
        row = parts.index(where)
        place = {"x0": 0, "x1": 1, "y0": row - 0.5, "y1": row + 0.5, "xref": f"{x} domain", "yref": y}
        grid.layout["shapes"].append({"type": "rect", "line": line} | place)


def _finish(grid: PanelGrid, panels: dict[str, xr.DataArray]) -> go.Figure:
    if not panels:
        return grid.figure()
    axis = _scale().axis("times its level", 2 * _panel_height(panels) + ROW_GAP)
    axis["colorbar"] |= {"y": 0, "yanchor": "bottom"}
    return grid.figure(coloraxis=axis)
