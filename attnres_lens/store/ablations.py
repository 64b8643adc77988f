"""Keeping an ablation with the run whose model it was made on."""

import os
from pathlib import Path

import xarray as xr

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.schema import ABLATION_PREFIX, listed
from attnres_lens.store.reading import open_run
from attnres_lens.store.writer import Layout, RunWriter


def save_ablation(result: xr.Dataset, path: str | os.PathLike[str], step: int | None = None) -> Path:
    """Add what `ablate` returned to an existing run, as of a recorded step: by default the last."""
    if not isinstance(result, xr.Dataset) or "loss_change" not in result or "by" not in result.attrs:
        raise InputError(f"save_ablation takes what ablate returns; got {type(result).__name__}.")
    open_run(path)  # a writer would create a run that is not there
    writer = RunWriter(path, resume=True)
    try:
        run = open_run(path)
        step = writer.last_step if step is None else step
        group = ABLATION_PREFIX + "-".join(filter(None, (result.attrs["by"], result.attrs["how"])))
        _require_same_model(result, run, step, writer.path)
        row = result.drop_attrs(deep=False).assign(digest=result.attrs["data"]["digest"])
        if group in run.children:
            stored = run[group].to_dataset()
            if step <= (last := int(stored["step"][-1])):
                raise OccupiedError(f"{path} has {group} at step {last} already. Only later steps can be added.")
            if differing := Layout.of(stored).differences(Layout.of(row)):
                raise InputError(f"This ablation differs from the {group} in {path} in {', '.join(differing)}.")
        writer.extend(group, step, row)
        writer.commit()
    finally:
        writer.close(None)
    return writer.path


def _require_same_model(result: xr.Dataset, run: xr.DataTree, step: int, path: Path) -> None:
    depth = run["depth"].to_dataset() if "depth" in run.children else xr.Dataset(coords={"step": []})
    if step not in depth["step"].values:
        raise InputError(
            f"{path} has no record at step {step}; its steps are {listed(depth['step'].values) or 'none'}."
        )
    ours, theirs = result.attrs["model"], run.attrs["model"]
    # Schemes may share their parameters' shapes. Other people's configurations change in ways that do not matter.
    compared = ["architecture", *["config"] * ("residual" in ours["config"])]
    if (
        any(ours[it] != theirs[it] for it in compared)
        or result.attrs["blocks"] != depth["source_block"].values.tolist()
    ):
        raise InputError(f"This ablation is of another model than {path}.")
    if "fingerprint" in depth and depth["fingerprint"].sel(step=step).values.tolist() != result.attrs["fingerprint"]:
        raise InputError(f"This ablation is of other weights than {path} has at step {step}. Give their step.")
