"""Keeping an ablation with the run whose model it was made on."""

import xarray as xr

from attnres_lens.errors import InputError, OccupiedError, require_count
from attnres_lens.files import PathLike
from attnres_lens.schema import ABLATION_PREFIX, listed
from attnres_lens.store.fingerprints import is_same_model, latest_matching_step, steps_with_weights
from attnres_lens.store.layout import RunLayout
from attnres_lens.store.locations import Location, StorageOptions, reached
from attnres_lens.store.reading import open_committed
from attnres_lens.store.root import read_snapshot
from attnres_lens.store.writer import RunWriter


def save_ablation(
    result: xr.Dataset,
    path: PathLike,
    step: int | None = None,
    *,
    replace: bool = False,
    storage_options: StorageOptions = None,
) -> Location:
    """Add an ablation to the run of the model that it was made on, and return the run's path.

    An ablation of weights that the run never held is refused.

        al.save_ablation(al.ablate(model, text), "runs/full.zarr")

    Args:
        result: What `ablate` returned.
        path: An existing run that nobody is writing.
        step: The step whose weights were ablated. By default it is the latest recorded step that has those weights,
            or else the end of the training. Without fingerprints to tell by, it is the last recorded step.
        replace: Store it even if the run has this kind of ablation at that step or a later one. The old ones are
            first copied to the folder `.set-aside` beside the run.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.
    """
    if not isinstance(result, xr.Dataset) or "loss_change" not in result or "by" not in result.attrs:
        raise InputError(f"save_ablation takes what ablate returns; got {type(result).__name__}.")
    if step is not None:
        require_count("The step", step, least=0)
    path = reached(path, storage_options)
    read_snapshot(path)  # a writer would create a run that is not there
    writer = RunWriter(path, resume=True)
    try:
        run = open_committed(path)
        step = _step_of(result, run, step, path)
        group = ABLATION_PREFIX + "-".join(filter(None, (result.attrs["by"], result.attrs["how"])))
        row = result.drop_attrs(deep=False).assign(digest=result.attrs["data"]["digest"])
        later_rows = _make_room(writer, run, group, step, row, replace) if group in run.children else {}
        for row_step, values in {step: row, **later_rows}.items():
            writer.extend(group, row_step, values)
        writer.commit()
    finally:
        writer.close(None)
    return path


def _step_of(result: xr.Dataset, run: xr.DataTree, step: int | None, path: Location) -> int:
    """Return the step at which to store the ablation, after checking that the run had its weights then."""
    has_weights = steps_with_weights(run, result.attrs)
    if not has_weights:
        raise InputError(f"{path} has no record that an ablation could belong to.")
    if step is not None and step not in has_weights:
        raise InputError(f"{path} has no record at step {step}; its steps are {listed(sorted(has_weights))}.")
    _require_same_model(result, run, path)
    best = latest_matching_step(run, has_weights)
    if step is None:
        step = max(has_weights) if best is None else best
    if has_weights[step] is not False:
        return step
    if best is not None:
        raise InputError(
            f"This ablation is of other weights than {path} has at step {step}. They are those of step {best}."
        )
    raise InputError(
        f"This ablation is of other weights than {path} is known to have at any step. Ablate the model as it was at "
        "a recorded step or at the end of its training, in the same dtype; or capture it into a run of its own."
    )


def _require_same_model(result: xr.Dataset, run: xr.DataTree, path: Location) -> None:
    is_same = is_same_model(result.attrs["model"], run.attrs["model"])
    if "depth" in run.children:
        is_same &= result.attrs["blocks"] == run["depth"].coords["source_block"].values.tolist()
    if not is_same:
        raise InputError(f"This ablation is of another model than {path}.")


def _make_room(
    writer: RunWriter, run: xr.DataTree, group: str, step: int, row: xr.Dataset, replace: bool
) -> dict[int, xr.Dataset]:
    """Set aside the group's rows from `step` on, and return those that must be put back after the new one."""
    stored = run[group].to_dataset()
    stored_steps = stored["step"].values.tolist()
    if not replace and step <= max(stored_steps, default=-1):
        raise OccupiedError(
            f"{writer.path} has {group} at step {stored_steps[-1]} already. Only later steps can be added, unless "
            "you pass replace=True."
        )
    differing = writer.layout_of(group).differences(RunLayout.of_record(row))
    if differing and stored_steps != [step]:
        raise InputError(f"This ablation differs from the {group} in {writer.path} in {', '.join(differing)}.")
    later_rows = {later: stored.sel(step=later, drop=True).load() for later in stored_steps if later > step}
    writer.rewind(step, [group])
    return later_rows
