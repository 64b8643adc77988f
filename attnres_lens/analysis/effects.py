"""Ablations, as `ablate` returned them or as a run stores them."""

import xarray as xr

from attnres_lens.analysis.selection import Data, Run, by_name, group, is_one_look, load, record_at
from attnres_lens.errors import InputError
from attnres_lens.schema import ABLATION_PREFIX, listed

ORDER = ("source", "block", "edge", "alpha")


def ablations(run: Run, step: int | None = None) -> dict[str, xr.Dataset]:
    """Return a run's stored ablations by kind, such as `source-zero` or `alpha`, each like a result of `ablate`.

    Args:
        run: One run.
        step: Of each kind, the latest up to this step is taken, or the first if all come later. The result's coordinate
            `step` says which.
    """
    if not isinstance(run, Run):
        raise InputError(f"Expected one run; got {run!r:.60}.")
    return {kind: _read(run, kind, step) for kind in kinds(run)}


def kinds(run: Run) -> list[str]:
    """Return the kinds of ablation that a run stores, or the kind of a result of `ablate`."""
    if isinstance(run, xr.Dataset):
        is_result = "loss_change" in run and "by" in run.attrs
        return ["-".join(filter(None, (run.attrs["by"], run.attrs.get("how"))))] if is_result else []
    found = [name.removeprefix(ABLATION_PREFIX) for name in run.root.children if name.startswith(ABLATION_PREFIX)]
    return [kind for by in ORDER for kind in sorted(found, reverse=True) if kind.partition("-")[0] == by]


def _read(run: Run, kind: str, step: int | None) -> xr.Dataset:
    """Read one stored ablation, in the form that `ablate` returns. Its step need not be that of a record."""
    if isinstance(run, xr.Dataset):
        return run
    stored = group(run, ABLATION_PREFIX + kind)
    assert stored is not None
    # Step 0 of a run with later records is a step like any other, and not one look at a model.
    keeps_step = stored.sizes["step"] == 1 and not is_one_look(run)
    row = stored.isel(step=0) if keeps_step else record_at(stored, step)
    assert row is not None
    by, _, how = kind.partition("-")
    row = load(row)
    about = {"model": row.attrs.get("model", {}), "data": {"digest": row["digest"].item()}, "by": by, "how": how}
    return row.drop_vars("digest").drop_attrs(deep=False).assign_attrs(about)


def each_ablation(data: Data, kind: str | None, step: int | None) -> dict[str, xr.Dataset]:
    """Return one kind of ablation, of the runs that have it. Without a `kind`, the first that any has."""
    runs = by_name(data)
    known = list(dict.fromkeys(found for run in runs.values() for found in kinds(run)))
    if not known:
        raise InputError("There is no ablation here. Make one with al.ablate, and store it with al.save_ablation.")
    kind = known[0] if kind is None else kind
    if kind not in known:
        raise InputError(f"There is no ablation of the kind {kind!r} here, only {listed(known)}.")
    return {key: _read(run, kind, step) for key, run in runs.items() if kind in kinds(run)}
