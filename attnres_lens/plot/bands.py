"""From several seeds' values to one mean and range, also where the seeds have values at different steps."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError


def stack_seeds(label: str, by_run: Mapping[str, xr.DataArray]) -> xr.DataArray:
    """Join the seeds of one model along `run`. What is not finite becomes NaN.

    Curves get every step that any seed has. Between two of its own points a seed follows the straight line that
    would be drawn for it alone. Before its first point and after its last, it has no value.
    """
    arrays = [values.astype(float).where(np.isfinite(values)) for values in by_run.values()]
    if arrays[0].dims == ("step",):
        steps = np.unique(np.concatenate([values["step"].values for values in arrays]))
        arrays = [_at_steps(values, steps) for values in arrays]
    try:
        return xr.concat(arrays, "run", join="exact").assign_coords(run=list(by_run))
    except ValueError as error:
        raise InputError(f"The runs of {label} differ in shape, so they are not seeds of one model.") from error


def _at_steps(curve: xr.DataArray, steps: np.ndarray) -> xr.DataArray:
    values = np.interp(steps, curve["step"].values, curve.values, left=np.nan, right=np.nan)
    return xr.DataArray(values, {"step": steps}, "step")


def mean_and_range(stacked: xr.DataArray) -> xr.Dataset:
    """Return the `mean`, `low` and `high` of the seeds that have a value. `gaps` says which ones do not."""
    count = stacked.count("run")
    mean = stacked.sum("run") / count.where(count > 0)
    low, high = (stacked.reduce(extreme.reduce, "run") for extreme in (np.fmin, np.fmax))
    return xr.Dataset({"mean": mean, "low": low, "high": high})


def gaps(stacked: xr.DataArray) -> list[str]:
    """Return a phrase for each seed that lacks values which others have.

    A mean that has lost a seed may look better than the model is, so a figure must say so.
    """
    known = stacked.notnull().values.reshape(stacked.sizes["run"], -1)
    phrases = []
    for name, has_value in zip(stacked["run"].values, known, strict=True):
        lacking = np.flatnonzero(known.any(axis=0) & ~has_value)
        having = np.flatnonzero(has_value)
        if not lacking.size:
            continue
        if not having.size:
            phrases.append(f"{name} has no value, and is left out of the mean")
        elif "step" in stacked.dims and lacking[-1] > having[-1]:
            phrases.append(
                f"{name} has no value after step {stacked['step'].values[having[-1]]:,}, and leaves the mean"
            )
        else:
            phrases.append(f"{name} lacks some values, and is left out of the mean there")
    return phrases
