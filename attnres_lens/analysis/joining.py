"""Putting runs on shared axes, and saying when they should not be."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.analysis.regrouping import regroup
from attnres_lens.analysis.selection import Data, attributes, by_name
from attnres_lens.errors import InputError, LensWarning
from attnres_lens.schema import listed

OTHER_TEXT = "on different text"


def _text(attrs: Mapping[str, Any]) -> Any:
    data = attrs.get("data", {})
    return data.get("digest") or attrs.get("config", {}).get("text_digest") or data.get("kind")


_WAYS: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    OTHER_TEXT: _text,
    "on different samples of tokens": lambda it: [it["measurement"].get(key) for key in ("tokens", "seed")],
    "in different dtypes": lambda it: it.get("model", {}).get("dtype"),
    # The digest of a fixed input covers its real tokens only, so there a mask that matters shows as other text.
    "with and without a padding mask": lambda it: None if it.get("data", {}).get("digest") else it.get("mask"),
    "with and without TransformerLens's compatibility mode": lambda it: bool(
        it.get("model", {}).get("compatibility_mode")
    ),
}


def caveats(data: Data) -> list[str]:
    """A sentence for each way in which these runs were not measured alike."""
    runs, found = by_name(data), []
    for way, read in _WAYS.items():
        sides: dict[str, list[str]] = {}
        for name, run in runs.items():
            if "measurement" in (attrs := attributes(run)) and (value := read(attrs)) is not None:
                sides.setdefault(repr(value), []).append(name)
        if len(sides) > 1:
            found.append(f"These runs were measured {way}: {' against '.join(map(listed, sides.values()))}.")
    return found


def warn_if_unlike(data: Data) -> None:
    for caveat in caveats(data):
        warnings.warn(caveat, LensWarning, stacklevel=3)


def on_shared_axes(parts: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Differing blocks become sources, and shallower runs are stretched to the deepest."""
    shared = dict(parts)
    blocked = [it for it in shared.values() if any({"block", "source"} & set(v.dims) for v in it.data_vars.values())]
    blockings = {(*it["source_block"].values.flat,) for it in blocked if _uses(it, "block")}
    if len(blockings) > 1 or any(_differ(shared, dim) for dim in ("reader", "source")):
        shared = {name: regroup(it, "source") for name, it in shared.items()}
    for dim in ("reader", "other_reader", "source"):
        if _differ(shared, dim):
            target = max((it[dim].values for it in shared.values() if dim in it.dims), key=len)
            shared = {name: _stretched(it, dim, target) if dim in it.dims else it for name, it in shared.items()}
    return shared


def _uses(part: xr.Dataset, dim: str) -> bool:
    return any(dim in it.dims for it in part.data_vars.values())


def _differ(parts: Mapping[str, xr.Dataset], dim: str) -> bool:
    return len({(*it[dim].values,) for it in parts.values() if dim in it.dims}) > 1


def _stretched(part: xr.Dataset, dim: str, target: np.ndarray) -> xr.Dataset:
    """Each label of `target` takes the value at the same relative depth: of the same kind, if the kinds agree."""
    own = part[dim].values
    kinds, wanted = (np.array([re.sub(r"\d+", "", it) for it in labels]) for labels in (own, target))
    if set(kinds) != set(wanted):
        kinds, wanted = np.zeros(len(own)), np.zeros(len(target))
    places = np.empty(len(target), int)
    for kind in set(wanted):
        have, need = np.flatnonzero(kinds == kind), np.flatnonzero(wanted == kind)
        places[need] = have[((np.arange(len(need)) + 0.5) * len(have) / len(need)).astype(int)]
    relative = np.linspace(0, 1, len(target))
    labels = {dim: target, f"{dim}_label": (dim, own[places]), f"{dim}_relative_depth": (dim, relative)}
    return part.isel({dim: places}).assign_coords(labels)


def join(parts: Mapping[str, xr.Dataset], names: list[str]) -> xr.Dataset:
    """Along `run`, in the order of `names`. What a run lacks is NaN. Coordinates that differ get that dimension too."""
    shared = [it.drop_attrs(deep=False) for it in on_shared_axes(parts).values()]
    used = {dim for it in shared for values in it.data_vars.values() for dim in values.dims}
    shared = [it.drop_dims([dim for dim in it.dims if dim not in used]) for it in shared]
    for dim in used & {"channel", "token"}:
        if len(sizes := {it.sizes[dim] for it in shared if dim in it.dims}) > 1:
            raise InputError(f"These runs differ along {dim} ({listed(sorted(sizes))}). Take them one at a time.")
    for key in {key for it in shared for key in it.coords}:
        having = [it[key].variable for it in shared if key in it.coords]
        if not having[0].dims and len(having) < len(shared):
            blank = np.nan if having[0].dtype.kind in "if" else ""
            shared = [it if key in it.coords else it.assign_coords({key: blank}) for it in shared]
        elif key in having[0].dims and key != "step":  # an outer join would sort the labels
            order = list(dict.fromkeys(label for it in having for label in it.values.tolist()))
            shared = [it.reindex({key: order}) if key in it.coords else it.assign_coords({key: order}) for it in shared]
        elif len(having) < len(shared):
            shared = [it.drop_vars([key], errors="ignore") for it in shared]
    joined = xr.concat(shared, "run", data_vars="all", coords="different", compat="equals", join="outer")
    return joined.assign_coords(run=list(parts)).reindex(run=names)
