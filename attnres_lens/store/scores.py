"""Keeping downstream scores with the run whose model earned them."""

import re
from collections.abc import Mapping
from typing import Any

import xarray as xr

from attnres_lens.errors import InputError, OccupiedError, require_count
from attnres_lens.files import PathLike
from attnres_lens.schema import listed
from attnres_lens.score_schema import SCORES_PREFIX, are_scores, by_task
from attnres_lens.store.fingerprints import is_same_model, latest_matching_step, steps_with_weights
from attnres_lens.store.locations import Location, StorageOptions, reached
from attnres_lens.store.reading import open_committed
from attnres_lens.store.root import read_snapshot
from attnres_lens.store.writer import RunWriter


def save_scores(
    scores: xr.Dataset,
    path: PathLike,
    step: int | None = None,
    *,
    replace: bool = False,
    storage_options: StorageOptions = None,
) -> Location:
    """Add scores to the run of the model that earned them, and return the run's path.

    Scores of weights that the run never held are refused. A run can hold one task under several settings.

        al.save_scores(al.evaluate(model, "hellaswag"), "runs/block.zarr")

    Args:
        scores: What `evaluate` returned.
        path: An existing run that nobody is writing.
        step: The step whose weights were scored. By default it is the latest recorded step that has those weights, or
            else the end of the training.
        replace: Store them even if the run has scores of the same questions at that step. The old ones are first
            copied to the folder `.set-aside` beside the run.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.
    """
    if not are_scores(scores):
        raise InputError(f"save_scores takes what evaluate returns; got {type(scores).__name__}.")
    path = reached(path, storage_options)
    read_snapshot(path)  # a writer would create a run that is not there
    writer = RunWriter(path, resume=True)
    try:
        run = open_committed(path)
        step = step_of_model(scores.attrs, run, step)
        new_rows = {_group_of(row): row for row in by_task(scores)}
        stored = {group: _rows_from(run, group, step) for group in new_rows}
        taken = [row["task"].item() for group, row in new_rows.items() if step in stored[group]]
        if taken and not replace:
            raise already_scored(path, taken, step)
        if any(stored.values()):  # rows are in the order of their steps, so later ones are taken out and put back
            writer.rewind(step, list(new_rows))
        for group, row in new_rows.items():
            rows = stored[group] | {step: row}
            for row_step in sorted(rows):
                writer.extend(group, row_step, rows[row_step])
        writer.commit()
    finally:
        writer.close(None)
    return path


def scored_at(run: xr.DataTree, step: int) -> set[tuple[str, str]]:
    """Return the name and the digest of each task of which an open run has scores at this very step."""
    groups = [run[name].to_dataset() for name in run.children if name.startswith(SCORES_PREFIX)]
    rows = [group.sel(step=step) for group in groups if step in group["step"].values]
    return {(row["task"].values.item(), row["digest"].values.item()) for row in rows}


def already_scored(path: object, tasks: list[str], step: int) -> OccupiedError:
    """Return the error for scores that would take the place of stored ones."""
    return OccupiedError(
        f"{path} has scores of {listed(tasks)} at step {step} already. To replace them, pass replace=True (--replace)."
    )


def step_of_model(about: Mapping[str, Any], run: xr.DataTree, step: int | None) -> int:
    """Return the step at which a run had a model's weights, or raise an `InputError` if it is not known to have.

    Args:
        about: The model's description and fingerprints, as in the attributes of its scores.
        run: An open run.
        step: The step to check. By default the latest that fits is taken.
    """
    path = run.encoding["source"]
    if step is not None:
        require_count("The step", step, least=0)
    has_weights = steps_with_weights(run, about)
    if not has_weights:
        raise InputError(f"{path} has no record that scores could belong to.")
    if not is_same_model(about["model"], run.attrs["model"]):
        raise InputError(f"The scored model is another than that of {path}.")
    best = latest_matching_step(run, has_weights)
    if step is None and best is not None:
        return best
    if step is not None and has_weights.get(step, False) is not False:
        return step
    if best is not None:
        raise InputError(f"The scored weights are not those of step {step} of {path}, but of step {best}.")
    if None in has_weights.values():
        unknown = sorted(candidate for candidate, verdict in has_weights.items() if verdict is None)
        raise InputError(f"{path} has no fingerprints to find the step by. Give it (--step): one of {listed(unknown)}.")
    raise InputError(
        f"{path} is not known to have had the scored weights at any step. Score the model as it was at a recorded "
        "step or at the end of its training, in the same dtype; or capture it into a run of its own."
    )


def _group_of(row: xr.Dataset) -> str:
    plain_name = re.sub(r"[^A-Za-z0-9_]+", "_", row["task"].item())[:60]
    return f"{SCORES_PREFIX}{plain_name}-{row['digest'].item()}"


def _rows_from(run: xr.DataTree, group: str, first_step: int) -> dict[int, xr.Dataset]:
    """Read a group's rows from `first_step` on, by step."""
    if group not in run.children:
        return {}
    stored = run[group].to_dataset()
    steps = [step for step in stored["step"].values.tolist() if step >= first_step]
    return {step: stored.sel(step=step, drop=True).load() for step in steps}
