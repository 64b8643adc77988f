"""Taking a record, a run or several runs alike."""

from collections.abc import Mapping
from pathlib import PurePath

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError

Run = xr.Dataset | xr.DataTree
Data = Run | Mapping[str, Run]


def by_name(data: Data) -> dict[str, Run]:
    """One entry per run. A lone run is named after its folder, and a lone record after its model."""
    if isinstance(data, xr.Dataset | xr.DataTree):
        data = data.root if isinstance(data, xr.DataTree) else data
        model = data.attrs.get("model", {})
        source = PurePath(data.encoding.get("source", "")).name.removesuffix(".zarr")
        return {source or model.get("name") or model.get("class") or "run": data}
    if not isinstance(data, Mapping) or not data or not all(isinstance(it, Run) for it in data.values()):
        raise InputError(f"Expected a record, a run, or at least one of them by name in a dict; got {data!r:.60}.")
    return {str(name): run for name, run in data.items() if isinstance(run, Run)}


def _depth(run: Run) -> xr.Dataset | None:
    if isinstance(run, xr.Dataset):
        return run
    return run.root["depth"].to_dataset() if "depth" in run.root.children else None


def steps(data: Data) -> list[int]:
    """Every step at which any of the runs has a record."""
    depths = [_depth(run) for run in by_name(data).values()]
    return sorted(
        {int(step) for it in depths if it is not None and "step" in it.coords for step in np.atleast_1d(it["step"])}
    )


def record_at(run: Run, step: int | None = None) -> xr.Dataset | None:
    """The latest record at or before `step`, or the first if all come later; None if there is none. Still lazy."""
    depth = _depth(run)
    if depth is None or "step" not in depth.dims:
        return depth
    if not depth.sizes["step"]:
        return None
    if depth["step"].values.tolist() == [0] and "train_grad_norm" not in depth:
        return depth.isel(step=0, drop=True)  # one look at a model, which "step 0" would call untrained
    index = -1 if step is None else max(0, int(np.searchsorted(depth["step"], step, side="right")) - 1)
    return depth.isel(step=index)


def records(data: Data, step: int | None = None) -> dict[str, xr.Dataset]:
    """`record_at` of each run that has a record."""
    return {name: record for name, run in by_name(data).items() if (record := record_at(run, step)) is not None}
