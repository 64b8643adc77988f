"""Reading what a run knows of each step: its loss, and with `spikes=True` its gradients and updates."""

import math
from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.losses import is_held_out, loss_names
from attnres_lens.analysis.selection import Run, group, logged
from attnres_lens.analysis.spike_rule import LOSS
from attnres_lens.errors import InputError
from attnres_lens.spike_schema import PEAKS, SPIKES, STEPS, STRETCH

#: The loss that the recorder saw at every step is preferred if it has this share of the logged loss's values.
NEARLY_ALL = 0.9
#: Where this many steps in a row were not watched, the logged loss fills the gap.
LONG_GAP = 32

#: The first and the last of some steps that were not watched. None leaves an end open.
Gap = tuple[float | None, float | None]


@dataclass(frozen=True)
class LossCurve:
    """A run's loss at the steps at which it is known."""

    name: str
    steps: np.ndarray
    values: np.ndarray
    seams: tuple[int, ...] = ()
    """The places at which a loss of another kind begins, as where the mean of 10 steps gives way to that of each.

    Its level and its noise may be different, so spikes are looked for on each side apart.
    """

    def pieces(self) -> list["LossCurve"]:
        """Return the stretches between the seams."""
        steps, values = np.split(self.steps, self.seams), np.split(self.values, self.seams)
        return [LossCurve(self.name, *piece) for piece in zip(steps, values, strict=True)]


def spike_records(run: Run) -> xr.Dataset:
    """Return the records that `spikes=True` took of spikes, along `step`.

    Each has the variables of any record, and the sequences and tokens whose loss was highest.

    Args:
        run: A run.

    Example:
        al.analysis.spike_records(run)["worst_sequence_text"].sel(step=41_237)
    """
    if not isinstance(run, Run):
        raise InputError(f"Expected one run; got {run!r:.60}.")
    records = group(run, SPIKES)
    if records is None or not records.sizes["step"]:
        raise InputError("This run has no record of a spike. They are taken under Recorder(spikes=True).")
    return records


def between(rows: xr.Dataset, first: float | None, last: float | None) -> xr.Dataset:
    """Return the rows from one step to another, both included and still lazy. None leaves an end open."""
    steps = rows["step"].values
    start = 0 if first is None else np.searchsorted(steps, first)
    stop = len(steps) if last is None else np.searchsorted(steps, last, side="right")
    return rows.isel(step=slice(start, stop))


def watched_steps(run: Run, first: float | None = None, last: float | None = None) -> xr.Dataset | None:
    """Return the rows of `spikes=True` from one step to another, or None if there are none."""
    rows = group(run, STEPS)
    rows = None if rows is None else between(rows, first, last)
    return rows if rows is not None and rows.sizes["step"] else None


def steps_that_may_exceed(
    run: Run, names: list[str], limit: float, first: float | None, last: float | None
) -> xr.Dataset | None:
    """Return what `watched_steps` does, but from the first stretch on in which one of these variables is over a limit.

    The stored peaks show which stretch that is, so the calm start of a long run need not be read.
    """
    stored = group(run, PEAKS)
    if stored is not None and set(names) <= set(stored.data_vars):
        is_over = np.any([stored[name].values > limit for name in names], axis=0)
        calm_until = stored["step"].values[~np.logical_or.accumulate(is_over)]
        if calm_until.size:
            first = max(first or 0, calm_until[-1] + 1)
    return watched_steps(run, first, last)


def loss_curve(run: Run, first: float | None = None, last: float | None = None) -> LossCurve | None:
    """Return the run's training loss between two steps, or else a held-out one or that of its records.

    Where the steps were watched, it is the loss that the recorder saw, unless the logged one has more values there.
    """
    logged_losses, rows = _logged_losses(run), watched_steps(run, first, last)
    if rows is not None:
        watched = _curve("loss", rows["loss"], None, None)
        if len(watched.steps) and _is_dense_enough(watched, logged_losses):
            return _with_gaps_filled(watched, logged_losses, _gaps(rows["step"].values, first, last))
    depth = group(run, "depth")
    if not logged_losses and depth is not None and "step" in depth.dims:
        logged_losses = {"loss of the records": depth["loss"]}
    return _densest(logged_losses, first, last)


def _logged_losses(run: Run) -> dict[str, xr.DataArray]:
    """Return the logged training losses by name, still lazy, or the held-out ones if there is none."""
    scalars, names = logged(run), loss_names(run)
    of_training = [name for name in names if not is_held_out(name)]
    return {name: scalars[name] for name in of_training or names}


def _densest(losses: dict[str, xr.DataArray], first: float | None, last: float | None) -> LossCurve | None:
    curves = [_curve(name, values, first, last) for name, values in losses.items()]
    densest = max(curves, key=lambda curve: len(curve.steps), default=None)
    return densest if densest is not None and len(densest.steps) else None


def _is_dense_enough(watched: LossCurve, logged_losses: dict[str, xr.DataArray]) -> bool:
    """Return whether the watched loss has nearly as many values as any logged one, over the steps that it spans."""
    first, last = watched.steps[0], watched.steps[-1]
    if len(watched.steps) >= NEARLY_ALL * (last - first + 1):
        return True  # without reading the logged ones
    densest = _densest(logged_losses, first, last)
    return densest is None or len(watched.steps) >= NEARLY_ALL * len(densest.steps)


def _gaps(steps: np.ndarray, first: float | None, last: float | None) -> list[Gap]:
    """Return the stretches from `first` to `last` that lie before, between and after the watched steps."""
    inner = []
    if steps[-1] - steps[0] - len(steps) >= LONG_GAP:
        inner = [(steps[row] + 1, steps[row + 1] - 1) for row in np.flatnonzero(np.diff(steps) > LONG_GAP)]
    return [(first, steps[0] - 1), *inner, (steps[-1] + 1, last)]


def _with_gaps_filled(watched: LossCurve, logged_losses: dict[str, xr.DataArray], gaps: list[Gap]) -> LossCurve:
    """Add the logged loss where the steps were not watched, as before a training was resumed with `spikes=True`."""
    of_training = {name: values for name, values in logged_losses.items() if not is_held_out(name)}
    curves = [_densest(of_training, *gap) for gap in gaps]
    # A few values cannot be judged, and may be a trainer's closing summary.
    fillings = [curve for curve in curves if curve is not None and len(curve.steps) >= LOSS.least_history]
    if not fillings:
        return watched
    steps = np.concatenate([curve.steps for curve in (watched, *fillings)])
    values = np.concatenate([curve.values for curve in (watched, *fillings)])
    order = np.argsort(steps, kind="stable")
    if all(_is_same_loss(watched, of_training[name]) for name in {curve.name for curve in fillings}):
        return LossCurve(watched.name, steps[order], values[order])
    is_watched = order < len(watched.steps)
    seams = np.flatnonzero(is_watched[1:] != is_watched[:-1]) + 1
    return LossCurve(watched.name, steps[order], values[order], tuple(seams.tolist()))


def unwatched_parts(run: Run, logged_loss: xr.DataArray) -> list[LossCurve]:
    """Return a logged loss without the steps at which the watched steps have the same. Those are quicker to search."""
    rows = watched_steps(run)
    gaps: list[Gap] = [(None, None)]
    if rows is not None:
        start = _curve("loss", rows["loss"][: LOSS.least_history], None, None)
        if len(start.steps) and _is_same_loss(start, logged_loss):
            gaps = _gaps(rows["step"].values, None, None)
    return [_curve("loss", logged_loss, *gap) for gap in gaps]


def _is_same_loss(watched: LossCurve, logged_loss: xr.DataArray) -> bool:
    """Return whether the first watched values were also logged."""
    steps, values = watched.steps[: LOSS.least_history], watched.values[: LOSS.least_history]
    also_logged = _curve("", logged_loss, steps[0], steps[-1])
    return np.array_equal(also_logged.steps, steps) and np.allclose(also_logged.values, values, rtol=1e-3)


def _curve(name: str, values: xr.DataArray, first: float | None, last: float | None) -> LossCurve:
    rows = between(values.to_dataset(name="loss"), first, last)
    steps, losses = rows["step"].values, rows["loss"].values
    is_unknown = np.isnan(losses)
    if is_unknown.any():
        steps, losses = steps[~is_unknown], losses[~is_unknown]
    return LossCurve(name, steps, losses)


def peaks(run: Run, name: str, columns: int) -> xr.DataArray:
    """Return the greatest value of each part in each of at most `columns` stretches, which span all watched steps.

    A stretch is labelled with its last step. A long run is read from the peaks that were stored with it.
    """
    rows, stored = watched_steps(run), group(run, PEAKS)
    assert rows is not None
    values, steps = rows[name], rows["step"].values
    if stored is None or stored.sizes["step"] < columns // 8:
        table = values.values
    else:
        rest = between(rows, int(stored["step"][-1]) + 1, None)
        rest_table, rest_steps = _greatest(rest[name].values, rest["step"].values, STRETCH)
        table, steps = np.r_[stored[name].values, rest_table], np.r_[stored["step"].values, rest_steps]
    table, steps = _greatest(table, steps, math.ceil(len(steps) / columns))
    return xr.DataArray(table, {"step": steps, "part": values["part"].values.tolist()}, ("step", "part"))


def _greatest(table: np.ndarray, steps: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the greatest known value in every `width` rows, and the last step of each such stretch."""
    starts = np.arange(0, len(steps), width)
    if not starts.size:
        return table, steps
    return np.fmax.reduceat(table, starts), steps[np.minimum(starts + width, len(steps)) - 1]
