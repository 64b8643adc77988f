"""Reading what a run knows of each step: its loss, and with `spikes=True` its gradients and updates."""

import math
from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.losses import is_held_out, loss_names
from attnres_lens.analysis.selection import Run, group, logged
from attnres_lens.errors import InputError
from attnres_lens.spike_schema import PEAKS, SPIKES, STEPS, STRETCH

#: The loss that the recorder saw at every step is preferred if it has this share of the logged loss's values.
NEARLY_ALL = 0.9


@dataclass(frozen=True)
class LossCurve:
    """A run's loss at the steps at which it is known."""

    name: str
    steps: np.ndarray
    values: np.ndarray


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


def loss_curve(run: Run, first: float | None = None, last: float | None = None) -> LossCurve | None:
    """Return the densest training loss that the run has between two steps, or else a held-out one or its records'."""
    scalars, names, rows = logged(run), loss_names(run), watched_steps(run, first, last)
    names = [name for name in names if not is_held_out(name)] or names
    watched = None if rows is None else _curve("loss", rows["loss"], None, None)
    if watched is not None and all(
        len(watched.steps) >= NEARLY_ALL * _count(scalars[name], first, last) for name in names
    ):
        return watched if len(watched.steps) else None
    curves = [_curve(name, scalars[name], first, last) for name in names]
    depth = group(run, "depth")
    if not curves and depth is not None and "step" in depth.dims:
        curves = [_curve("loss of the records", depth["loss"], first, last)]
    densest = max(curves, key=lambda curve: len(curve.steps), default=None)
    if watched is not None and densest is not None and len(watched.steps) >= NEARLY_ALL * len(densest.steps):
        densest = watched
    return densest if densest is not None and len(densest.steps) else None


def _count(values: xr.DataArray, first: float | None, last: float | None) -> int:
    """Return the most values that a scalar can have between two steps, without reading it."""
    return between(values.to_dataset(name="loss"), first, last).sizes["step"]


def _curve(name: str, values: xr.DataArray, first: float | None, last: float | None) -> LossCurve:
    rows = between(values.to_dataset(name="loss"), first, last)
    losses = rows["loss"].values
    known = ~np.isnan(losses)
    return LossCurve(name, rows["step"].values[known], losses[known])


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
