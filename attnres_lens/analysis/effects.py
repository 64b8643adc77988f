"""Ablations, as `ablate` returned them or as a run stores them."""

import xarray as xr

from attnres_lens.analysis.selection import Data, Run, by_name, group, load, record_at
from attnres_lens.errors import InputError
from attnres_lens.schema import ABLATION_PREFIX, listed

ORDER = ("source", "block", "edge", "alpha")


def ablations(run: Run, step: int | None = None) -> dict[str, xr.Dataset]:
    """A run's stored ablations by kind, as in `source-zero` or `alpha`, each like a result of `ablate`.

    Of each kind, the latest up to `step`, or the first if all come later. Its coordinate `step` says which.
    """
    if not isinstance(run, Run):
        raise InputError(f"Expected one run; got {run!r:.60}.")
    return {kind: _read(run, kind, step) for kind in kinds(run)}


def kinds(run: Run) -> list[str]:
    if isinstance(run, xr.Dataset):
        is_result = "loss_change" in run and "by" in run.attrs
        return ["-".join(filter(None, (run.attrs["by"], run.attrs.get("how"))))] if is_result else []
    found = [it.removeprefix(ABLATION_PREFIX) for it in run.root.children if it.startswith(ABLATION_PREFIX)]
    return [kind for by in ORDER for kind in sorted(found, reverse=True) if kind.partition("-")[0] == by]


def _read(run: Run, kind: str, step: int | None) -> xr.Dataset:
    if isinstance(run, xr.Dataset):
        return run
    stored = group(run, ABLATION_PREFIX + kind)
    assert stored is not None
    # Step 0 of a run with later records is a step like any other, and not one look at a model.
    first = stored.isel(step=0) if (latest := record_at(run)) is not None and "step" in latest.coords else None
    row = first if first is not None and stored.sizes["step"] == 1 else record_at(stored, step)
    assert row is not None
    by, _, how = kind.partition("-")
    row = load(row)
    about = {"model": row.attrs.get("model", {}), "data": {"digest": row["digest"].item()}, "by": by, "how": how}
    return row.drop_vars("digest").drop_attrs(deep=False).assign_attrs(about)


def each_ablation(data: Data, kind: str | None, step: int | None) -> dict[str, xr.Dataset]:
    """One kind of ablation, of the runs that have it. Without a `kind`, the first that any has."""
    runs = by_name(data)
    known = list(dict.fromkeys(it for run in runs.values() for it in kinds(run)))
    if not known:
        raise InputError("There is no ablation here. Make one with al.ablate, and store it with al.save_ablation.")
    kind = known[0] if kind is None else kind
    if kind not in known:
        raise InputError(f"There is no ablation of the kind {kind!r} here, only {listed(known)}.")
    return {key: _read(run, kind, step) for key, run in runs.items() if kind in kinds(run)}
