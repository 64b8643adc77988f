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

#: Settings that do not change the weights.
PACING = ("every", "checkpoint_every")
_SEED = re.compile(r"(^|[._])seed$")


def settings(run: Run) -> dict[str, Any]:
    """The model's and the training's settings in one flat dict, with the training's `config` on top."""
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
    return {key: value for key, value in settings(run).items() if not _SEED.search(key)}


def seeds_of(run: Run) -> list[Any]:
    return [value for key, value in sorted(settings(run).items()) if _SEED.search(key) and value is not None]


def group_seeds(data: Data) -> dict[str, list[str]]:
    """The runs' names, by group. Runs share a group if their stored settings differ in `seed` and in nothing else.

    A run whose `config` names no seed, or repeats another's, stays alone under its own name.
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
    for members in (list(it.values()) for it in groups.values()):
        label = members[0] if len(members) == 1 else _shared_name(members)
        is_taken = label in named or (label in runs and label not in members)
        named[members[0] if is_taken else label] = members
    return named


def _shared_name(names: Sequence[str]) -> str:
    """`block-seed0` and `block-seed1` give `block`."""
    start = os.path.commonprefix(names)  # noqa: RUF071
    rests = [it[len(start) :][::-1] for it in names]
    end = os.path.commonprefix(rests)[::-1].lstrip("0123456789")  # noqa: RUF071
    start = re.sub(r"(?:[-_/,. ]?seed|[-_/,. ]s)?[-_/,.= ]?\d*$", "", start)
    return (start + end).rstrip("-_/,.= ").lstrip("" if start else "-_/,.= ") or names[0]


def seed_band(values: xr.DataArray, groups: Groups) -> xr.Dataset:
    """Values along `run` become each group's `mean`, its least and greatest (`low`, `high`), and `n_seeds`.

    Where one seed has no value the group has none, so that a run that diverged or stopped cannot improve the mean.
    """
    if not isinstance(values, xr.DataArray) or "run" not in values.dims:
        raise InputError("seed_band takes a DataArray with a run dimension.")
    if not groups or not all(groups.values()):
        raise InputError("seed_band needs at least one group, and a run in each.")
    if absent := [name for members in groups.values() for name in members if name not in values["run"].values]:
        raise InputError(f"The groups name runs that the values lack: {', '.join(absent)}.")
    bands = []
    for members in groups.values():
        part = values.sel(run=list(members))
        ends = {"mean": part.mean, "low": part.min, "high": part.max}
        bands.append(xr.Dataset({key: it("run", skipna=False) for key, it in ends.items()} | {"n_seeds": len(members)}))
    band = xr.concat(bands, "group", data_vars="all", coords="minimal", compat="override", join="exact")
    return band.assign_coords(group=list(groups)).assign_attrs(values.attrs)
