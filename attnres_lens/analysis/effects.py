"""Ablations, as `ablate` returned them or as a run stores them."""

from collections.abc import Mapping

import xarray as xr

from attnres_lens.analysis.evaluation import DOCUMENTS_FOR_A_BAND
from attnres_lens.analysis.joining import against_each_other
from attnres_lens.analysis.selection import Data, Run, by_name, group, is_one_look, load, record_at
from attnres_lens.errors import InputError
from attnres_lens.schema import ABLATION_PREFIX, listed

ORDER = ("source", "block", "edge", "alpha")
#: A logit lens is stored as an ablation of this kind. It has figures of its own, so `kinds` leaves it out.
LENS = "lens"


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


def has_lens(run: Run) -> bool:
    """Return whether a run stores a logit lens."""
    return isinstance(run, xr.DataTree) and ABLATION_PREFIX + LENS in run.root.children


def each_lens(data: Data, step: int | None) -> dict[str, xr.Dataset]:
    """Return the stored logit lens of each run that has one: its latest up to the step, or else its first."""
    lenses = {key: _read(run, LENS, step) for key, run in by_name(data).items() if has_lens(run)}
    for key, lens in lenses.items():
        if lens["n_sequences"] < DOCUMENTS_FOR_A_BAND:
            lenses[key] = lens.drop_vars([name for name in lens.data_vars if str(name).endswith(("_low", "_high"))])
    return lenses


def by_text(results: Mapping[str, xr.Dataset]) -> list[list[str]]:
    """Return the names of ablations or lenses, in groups that were made on the same tokens."""
    groups: dict[str | None, list[str]] = {}
    for key, result in results.items():
        groups.setdefault(result.attrs.get("data", {}).get("digest"), []).append(key)
    return list(groups.values())


def text_caveat(results: Mapping[str, xr.Dataset]) -> str:
    """Return a sentence if these ablations or lenses were made on different tokens, and otherwise an empty text."""
    groups = by_text(results)
    if len(groups) < 2:
        return ""
    sides = against_each_other(groups)
    return f"These were made on different texts, or with different tokenizers, so their sizes do not compare: {sides}."
