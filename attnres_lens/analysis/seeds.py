"""Which runs differ only in their seed, and their mean and band."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import xarray as xr

from attnres_lens.analysis.selection import Data, Run, attributes, by_name
from attnres_lens.errors import InputError

Groups = Mapping[str, Sequence[str]]

#: Settings that say how a training is watched or saved. They do not change the weights, so seeds may differ in them.
PACING = ("every", "checkpoint_every", "per_token", "spikes")
_SEED = re.compile(r"(^|[._])seed$")


def settings(run: Run) -> dict[str, Any]:
    """Return the model's and the training's settings in one flat dict, with the training's `config` on top.

    Args:
        run: A record or a run.
    """
    attrs = attributes(run)
    model = attrs.get("model", {})
    about = {f"model.{key}": model[key] for key in ("class", "name", "architecture") if model.get(key)}
    return about | dict(_flat(model.get("config", {}))) | dict(_flat(attrs.get("config", {})))


def _flat(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items() if isinstance(config, Mapping) else ():
        if key == "design" and "study" in config:
            continue  # of the whole study, which may have gained seeds or arms between two runs
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif key not in PACING:
            yield f"{prefix}{key}", value


def without_seeds(run: Run) -> dict[str, Any]:
    """Return a run's settings other than its seeds."""
    return {key: value for key, value in settings(run).items() if not _SEED.search(key)}


def seeds_of(run: Run) -> list[Any]:
    """Return the seeds that a run's settings name."""
    return [value for key, value in sorted(settings(run).items()) if _SEED.search(key) and value is not None]


def group_seeds(data: Data) -> dict[str, list[str]]:
    """Return the runs' names, by group. Runs share a group if their stored settings differ only in `seed`.

    How a run was watched (`every`, `per_token`) does not count. A run whose `config` names no seed, or repeats
    another's, stays alone under its own name.

    Args:
        data: A record, a run, or a dict of them by name.
    """
    runs = by_name(data)
    groups: dict[str, dict[str, str]] = {}
    for name, run in runs.items():
        seeds = seeds_of(run)
        key = json.dumps(without_seeds(run), sort_keys=True, default=str)
        if not seeds or repr(seeds) in groups.get(key, {}):
            key = f"alone {name}"
        groups.setdefault(key, {})[repr(seeds)] = name
    named: dict[str, list[str]] = {}
    for members in (list(by_seed.values()) for by_seed in groups.values()):
        label = members[0] if len(members) == 1 else _shared_name(members)
        is_taken = label in named or (label in runs and label not in members)
        named[members[0] if is_taken else label] = members
    return named


def _shared_name(names: Sequence[str]) -> str:
    """Return what the names have in common: `block-seed0` and `block-seed1` give `block`."""
    start = os.path.commonprefix(names)  # noqa: RUF071
    rests = [name[len(start) :][::-1] for name in names]
    end = os.path.commonprefix(rests)[::-1].lstrip("0123456789")  # noqa: RUF071
    start = re.sub(r"(?:[-_/,. ]?seed|[-_/,. ]s)?[-_/,.= ]?\d*$", "", start)
    return (start + end).rstrip("-_/,.= ").lstrip("" if start else "-_/,.= ") or names[0]


def seed_band(values: xr.DataArray, groups: Groups) -> xr.Dataset:
    """Return each group's `mean`, its least and greatest value (`low`, `high`), and `n_seeds`.

    Where one seed has no value the group has none, so that a run that diverged or stopped cannot improve the mean.

    Args:
        values: Values along `run`, as `measure` and `history` return them.
        groups: The runs' names by group, as `group_seeds` returns them.
    """
    if not isinstance(values, xr.DataArray) or "run" not in values.dims:
        raise InputError("seed_band takes a DataArray with a run dimension.")
    if not groups or not all(groups.values()):
        raise InputError("seed_band needs at least one group, and a run in each.")
    absent = [name for members in groups.values() for name in members if name not in values["run"].values]
    if absent:
        raise InputError(f"The groups name runs that the values lack: {', '.join(absent)}.")
    bands = []
    for members in groups.values():
        part = values.sel(run=list(members))
        reductions = {"mean": part.mean, "low": part.min, "high": part.max}
        reduced = {key: reduce("run", skipna=False) for key, reduce in reductions.items()}
        bands.append(xr.Dataset(reduced | {"n_seeds": len(members)}))
    band = xr.concat(bands, "group", data_vars="all", coords="minimal", compat="override", join="exact")
    return band.assign_coords(group=list(groups)).assign_attrs(values.attrs)
