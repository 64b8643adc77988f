"""Taking a record, a run or several runs alike."""

from collections.abc import Container, Hashable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, require_count

Run = xr.Dataset | xr.DataTree
Data = Run | Mapping[str, Run]
R = TypeVar("R", bound=Run)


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


def is_lone(data: Data) -> bool:
    return isinstance(data, xr.Dataset | xr.DataTree)


def attributes(run: Run) -> dict[Any, Any]:
    return (run.root if isinstance(run, xr.DataTree) else run).attrs


def oldest_first(runs: Mapping[str, R]) -> dict[str, R]:
    """Colours are dealt in this order, so that a new run takes none from the others."""
    return {it: runs[it] for it in sorted(runs, key=lambda it: (str(attributes(runs[it]).get("created", "")), it))}


def group(run: Run, name: str) -> xr.Dataset | None:
    """One of a run's groups, with the run's attributes. A record is its own `depth`."""
    if isinstance(run, xr.Dataset):
        return run if name == "depth" else None
    return run.root[name].to_dataset().assign_attrs(run.root.attrs) if name in run.root.children else None


def with_labels(part: xr.Dataset) -> xr.Dataset:
    """With its coordinates in memory, and their text as in a fresh record: xarray cannot pad or join a store's."""
    return _replaced(part, part.coords)


def with_all_labels(run: xr.DataTree) -> xr.DataTree:
    """For a run that will be drawn many times: every group's coordinates, and the scalars, are read once."""
    groups = {name: (load if name == "scalars" else with_labels)(it.to_dataset()) for name, it in run.children.items()}
    ready = xr.DataTree.from_dict({"/": xr.Dataset(attrs=run.attrs), **groups})
    ready.encoding = run.encoding
    return ready


def load(part: xr.Dataset) -> xr.Dataset:
    return _replaced(part, part.variables)


def _replaced(part: xr.Dataset, names: Container[Hashable]) -> xr.Dataset:
    # Building a Dataset takes milliseconds, so labels that have been read already are left as they are.
    if not any(part.variables[it].dtype.kind in "TO" for it in part.coords):
        data = {key: _plain(part.variables[key]).data for key in part.data_vars if key in names}
        return part.copy(data=data).drop_encoding() if data else part
    found = {key: _plain(it) if key in names else it for key, it in part.variables.items()}
    return xr.Dataset({it: found[it] for it in part.data_vars}, {it: found[it] for it in part.coords}, part.attrs)


def _plain(variable: xr.Variable) -> xr.Variable:
    values = variable.values
    return xr.Variable(
        variable.dims, np.array(values.tolist(), str) if values.dtype.kind == "T" else values, variable.attrs
    )


def steps(data: Data) -> list[int]:
    """Every step at which any of the runs has a record."""
    depths = [group(run, "depth") for run in by_name(data).values()]
    found = (np.atleast_1d(it["step"].values).tolist() for it in depths if it is not None and "step" in it.coords)
    return sorted(map(int, set().union(*found)))


def over_training(runs: Mapping[str, R]) -> dict[str, R]:
    """Without single looks at a model, which have no place on an axis of steps, unless there is nothing else."""
    return {name: run for name, run in runs.items() if not is_one_look(run)} or dict(runs)


def is_one_look(run: Run) -> bool:
    """Whether the run is one measurement of a model, and no part of its training."""
    depth = group(run, "depth")
    if depth is None or "step" not in depth.dims:
        return depth is not None and "step" not in depth.coords
    is_recorded = "train_grad_norm" in depth or "every" in depth.attrs.get("measurement", {})
    return depth.sizes["step"] == 1 and depth["step"].item() == 0 and not is_recorded


def record_at(run: Run, step: int | None = None) -> xr.Dataset | None:
    """The latest record at or before `step`, or the first if all come later; None if there is none. Still lazy."""
    if step is not None:
        require_count("step", step, least=0)
    depth = group(run, "depth")
    if depth is None or "step" not in depth.dims:
        return depth
    if not depth.sizes["step"]:
        return None
    if is_one_look(depth):
        return depth.isel(step=0, drop=True)  # "step 0" would call the model untrained
    index = -1 if step is None else max(0, int(np.searchsorted(depth["step"], step, side="right")) - 1)
    return depth.isel(step=index)


def records(data: Data, step: int | None = None) -> dict[str, xr.Dataset]:
    """`record_at` of each run that has a record."""
    return {name: record for name, run in by_name(data).items() if (record := record_at(run, step)) is not None}
