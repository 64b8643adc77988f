"""Taking a record, a run or several runs alike."""

from collections.abc import Container, Hashable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, require_count

Run = xr.Dataset | xr.DataTree
Data = Run | Mapping[str, Run]
SameRun = TypeVar("SameRun", bound=Run)


def by_name(data: Data) -> dict[str, Run]:
    """Return a dict with one entry per run. A lone run is named after its folder, and a lone record after its model.

    Args:
        data: A record, a run, or a dict of them by name.
    """
    if isinstance(data, xr.Dataset | xr.DataTree):
        data = data.root if isinstance(data, xr.DataTree) else data
        model = data.attrs.get("model", {})
        source = PurePath(data.encoding.get("source", "")).name.removesuffix(".zarr")
        return {source or model.get("name") or model.get("class") or "run": data}
    if not isinstance(data, Mapping) or not data or not all(isinstance(run, Run) for run in data.values()):
        raise InputError(f"Expected a record, a run, or at least one of them by name in a dict; got {data!r:.60}.")
    return {str(name): run for name, run in data.items() if isinstance(run, Run)}


def is_lone(data: Data) -> bool:
    """Return whether this is one record or run, and not a dict of them."""
    return isinstance(data, xr.Dataset | xr.DataTree)


def attributes(run: Run) -> dict[Any, Any]:
    """Return the attributes of a record, or of a run's root."""
    return (run.root if isinstance(run, xr.DataTree) else run).attrs


def oldest_first(runs: Mapping[str, SameRun]) -> dict[str, SameRun]:
    """Sort runs by age. Colours are dealt in this order, so that a new run takes none from the others."""
    return {
        name: runs[name]
        for name in sorted(runs, key=lambda name: (str(attributes(runs[name]).get("created", "")), name))
    }


def group(run: Run, name: str) -> xr.Dataset | None:
    """Return one of a run's groups, with the run's attributes. A record is its own `depth`."""
    if isinstance(run, xr.Dataset):
        return run if name == "depth" else None
    root = run.root
    if name not in root.children:
        return None
    # The result is a new Dataset. Inheriting and `assign_attrs` would each go through all of its variables again.
    found = root.children[name].to_dataset(inherit=bool(root.coords))
    found.attrs = found.attrs | root.attrs
    return found


def logged(run: Run) -> dict[str, xr.DataArray]:
    """Return the run's scalars, still lazy, by the names that they were logged under."""
    scalars = group(run, "scalars") or xr.Dataset()
    return {str(values.attrs.get("long_name", key)): values for key, values in scalars.items()}


def with_labels(part: xr.Dataset) -> xr.Dataset:
    """Read the coordinates into memory, with text as in a fresh record: xarray cannot pad or join a store's."""
    return _replaced(part, part.coords)


def with_all_labels(run: xr.DataTree) -> xr.DataTree:
    """Read every group's coordinates, and the scalars, once. This suits a run that will be drawn many times."""
    groups = {
        name: (load if name == "scalars" else with_labels)(child.to_dataset()) for name, child in run.children.items()
    }
    ready = xr.DataTree.from_dict({"/": xr.Dataset(attrs=run.attrs), **groups})
    ready.encoding = run.encoding
    return ready


def load(part: xr.Dataset) -> xr.Dataset:
    """Read all variables and coordinates into memory."""
    return _replaced(part, part.variables)


def _replaced(part: xr.Dataset, names: Container[Hashable]) -> xr.Dataset:
    """Return the dataset with the variables of these names in memory."""
    has_unread_labels = any(part.variables[key].dtype.kind in "TO" for key in part.coords)
    if not has_unread_labels:  # building a Dataset takes milliseconds, so it is avoided where it can be
        wanted = {key: part.variables[key] for key in part.data_vars if key in names}
        if all(_is_plain(variable) for variable in wanted.values()):
            return part
        loaded = part.copy(data={key: _plain(variable).data for key, variable in wanted.items()})
        loaded.encoding = {}
        for variable in loaded.variables.values():
            variable.encoding = {}
        return loaded
    variables = {key: _plain(variable) if key in names else variable for key, variable in part.variables.items()}
    data_vars = {key: variables[key] for key in part.data_vars}
    coords = {key: variables[key] for key in part.coords}
    return xr.Dataset(data_vars, coords, part.attrs)


def with_variables(part: xr.Dataset, variables: Mapping[Any, Any]) -> xr.Dataset:
    """Return a dataset with the coordinates of `part`, and these variables in place of its own.

    They must have no coordinates themselves. Nothing is then aligned, which takes most of the time of `assign`.
    """
    return xr.Dataset(variables, part.coords, part.attrs)


def _is_plain(variable: xr.Variable) -> bool:
    """Return whether `_plain` has nothing to do. What comes from a store has an encoding until it is read here."""
    return not variable.encoding and variable.dtype.kind != "T" and variable.chunks is None


def _plain(variable: xr.Variable) -> xr.Variable:
    values = variable.values
    return xr.Variable(
        variable.dims, np.array(values.tolist(), str) if values.dtype.kind == "T" else values, variable.attrs
    )


def steps(data: Data) -> list[int]:
    """Return every step at which any of the runs has a record, in order.

    Args:
        data: A record, a run, or a dict of them by name.
    """
    found: set[int] = set()
    for run in by_name(data).values():
        depth = group(run, "depth")
        if depth is not None and "step" in depth.coords:
            found.update(np.atleast_1d(depth.variables["step"].values).astype(int).tolist())
    return sorted(found)


def first_step(run: Run) -> int | None:
    """Return the step of a run's first record, or None if it has none or is a single look at a model."""
    depth = group(run, "depth")
    if depth is None or not depth.sizes.get("step") or is_one_look(depth):
        return None
    return int(depth.variables["step"].values[0])


def over_training(runs: Mapping[str, SameRun]) -> dict[str, SameRun]:
    """Leave out single looks at a model, which have no place on an axis of steps, unless there is nothing else."""
    return {name: run for name, run in runs.items() if not is_one_look(run)} or dict(runs)


def is_one_look(run: Run) -> bool:
    """Return whether the run is one measurement of a model, and no part of its training."""
    depth = group(run, "depth")
    if depth is None or "step" not in depth.dims:
        return depth is not None and "step" not in depth.coords
    is_recorded = "train_grad_norm" in depth or "every" in depth.attrs.get("measurement", {})
    return depth.sizes["step"] == 1 and depth["step"].item() == 0 and not is_recorded


def record_at(run: Run, step: int | None = None) -> xr.Dataset | None:
    """Return one record of a run, still lazy, or None if the run has no record yet.

    Args:
        run: A record or a run.
        step: The latest record up to this step is taken, or the first if all come later. By default, the last.
    """
    return part_of_record(run, None, step)


def part_of_record(run: Run, names: Container[Hashable] | None, step: int | None) -> xr.Dataset | None:
    """Return `record_at` with only these variables, or with all. Each one takes time to index, even if unread."""
    if step is not None:
        require_count("step", step, least=0)
    depth = group(run, "depth")
    if depth is None:
        return None
    part = depth if names is None else depth.drop_vars([name for name in depth.data_vars if name not in names])
    if "step" not in depth.dims:
        return part
    if not depth.sizes["step"]:
        return None
    if is_one_look(depth):
        return part.isel(step=0, drop=True)  # "step 0" would call the model untrained
    index = -1 if step is None else max(0, int(np.searchsorted(depth.variables["step"].values, step, side="right")) - 1)
    return part.isel(step=index)


def records(data: Data, step: int | None = None) -> dict[str, xr.Dataset]:
    """Return `record_at` of each run that has a record, by the run's name.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
    """
    found = {name: record_at(run, step) for name, run in by_name(data).items()}
    return {name: record for name, record in found.items() if record is not None}
