"""Putting runs on shared axes, and saying when they should not be."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.analysis.regrouping import regroup
from attnres_lens.analysis.selection import Data, Run, attributes, by_name
from attnres_lens.errors import InputError, LensWarning
from attnres_lens.schema import listed

OTHER_TEXT = "on different text"
MOST_NAMED = 4


def _text(attrs: Mapping[str, Any]) -> Any:
    data = attrs.get("data", {})
    return data.get("digest") or attrs.get("config", {}).get("text_digest") or data.get("kind")


_WAYS: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    OTHER_TEXT: _text,
    "on different samples of tokens": lambda attrs: [attrs["measurement"].get(key) for key in ("tokens", "seed")],
    "in different dtypes": lambda attrs: attrs.get("model", {}).get("dtype"),
    # The digest of a fixed input covers its real tokens only, so there a mask that matters shows as other text.
    "with and without a padding mask": lambda attrs: None if attrs.get("data", {}).get("digest") else attrs.get("mask"),
    "with and without TransformerLens's compatibility mode": lambda attrs: bool(
        attrs.get("model", {}).get("compatibility_mode")
    ),
}


def caveats(data: Data) -> list[str]:
    """Return a sentence for each way in which these runs were not measured alike, by replay, or on cut documents.

    Args:
        data: A record, a run, or a dict of them by name.
    """
    runs = by_name(data)
    return [*_unlike(runs), *_replayed(runs), *_cut(runs)]


def _unlike(runs: Mapping[str, Run]) -> Iterator[str]:
    measured = {name: attributes(run) for name, run in runs.items() if "measurement" in attributes(run)}
    for way, read in _WAYS.items():
        sides: dict[str, list[str]] = {}
        for name, attrs in measured.items():
            if read(attrs) is not None:
                sides.setdefault(repr(read(attrs)), []).append(name)
        if len(sides) > 1 and not (way == OTHER_TEXT and _compare_corpora(measured.values())):
            yield f"These runs were measured {way}: {against_each_other(list(sides.values()))}."


def against_each_other(sides: Sequence[Sequence[str]]) -> str:
    """Return groups of runs for a sentence. A large group that outnumbers the others is the norm, so it is counted."""
    largest = max(sides, key=len)
    is_norm = len(largest) > MOST_NAMED and sum(len(side) == len(largest) for side in sides) == 1
    counted = f"{largest[0]} and {len(largest) - 1} others"
    return " against ".join(counted if is_norm and side is largest else listed(side) for side in sides)


def _compare_corpora(measured: Collection[Mapping[str, Any]]) -> bool:
    """Return whether these are corpora, and every model was measured on all of them. Then they differ on purpose."""
    if not all(attrs.get("data", {}).get("kind") == "corpus" for attrs in measured):
        return False
    pairs = {(repr(attrs.get("model")), attrs["data"].get("text") or _text(attrs)) for attrs in measured}
    models, corpora = (set(side) for side in zip(*pairs, strict=True))
    return len(pairs) == len(models) * len(corpora) and (len(corpora) > 1 or len(models) == 1)


def _cut(runs: Mapping[str, Run]) -> Iterator[str]:
    for name, run in runs.items():
        data = attributes(run).get("data", {})
        if data.get("cut"):
            yield (
                f"In {name}, {data['cut']:,} of the {data['sequences']:,} documents were cut to their first "
                f"{data['max_length']:,} tokens."
            )


def _replayed(runs: Mapping[str, Run]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for name, run in runs.items():
        reason = attributes(run).get("replayed")
        if reason:
            by_reason.setdefault(str(reason).rstrip("."), []).append(name)
    for reason, names in by_reason.items():
        yield (
            f"Records of {listed(names)} were taken by replay: the step's inputs were run again in eval mode, "
            f"so without dropout. The reason: {reason}."
        )


def warn_if_unlike(data: Data) -> None:
    """Warn of each way in which these runs were not measured alike."""
    for caveat in _unlike(by_name(data)):
        warnings.warn(caveat, LensWarning, stacklevel=3)


def on_shared_axes(parts: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Turn differing blocks into sources, and stretch shallower runs to the deepest."""
    shared = dict(parts)
    blockings = {tuple(part["source_block"].values.flat) for part in shared.values() if _uses(part, "block")}
    if len(blockings) > 1 or any(_differ(shared, dim) for dim in ("reader", "source")):
        shared = {name: regroup(part, "source") for name, part in shared.items()}
    for dim in ("reader", "other_reader", "source", "other_source"):
        if _differ(shared, dim):
            target = max((part[dim].values for part in shared.values() if dim in part.dims), key=len)
            shared = {
                name: _stretched(part, dim, target) if dim in part.dims else part for name, part in shared.items()
            }
    return shared


def _uses(part: xr.Dataset, dim: str) -> bool:
    return any(dim in values.dims for values in part.data_vars.values())


def _differ(parts: Mapping[str, xr.Dataset], dim: str) -> bool:
    return len({(*part[dim].values,) for part in parts.values() if dim in part.dims}) > 1


def _stretched(part: xr.Dataset, dim: str, target: np.ndarray) -> xr.Dataset:
    """Fill each label of `target` from the same relative depth: from the same kind, if the kinds agree."""
    own = part[dim].values
    kinds, wanted = (np.array([re.sub(r"\d+", "", label) for label in labels]) for labels in (own, target))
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
    """Join runs along `run`, in the order of `names`. What a run lacks is NaN, and differing labels gain `run`."""
    shared = [part.drop_attrs(deep=False) for part in on_shared_axes(parts).values()]
    used = {dim for part in shared for values in part.data_vars.values() for dim in values.dims}
    shared = [part.drop_dims([dim for dim in part.dims if dim not in used]) for part in shared]
    for dim in used & {"channel", "token"}:
        sizes = {part.sizes[dim] for part in shared if dim in part.dims}
        if len(sizes) > 1:
            raise InputError(f"These runs differ along {dim} ({listed(sorted(sizes))}). Take them one at a time.")
    for key in {key for part in shared for key in part.coords}:
        shared = _agreeing_on(str(key), shared)
    joined = xr.concat(shared, "run", data_vars="all", coords="different", compat="equals", join="outer")
    return joined.assign_coords(run=list(parts)).reindex(run=names)


def _agreeing_on(key: str, parts: list[xr.Dataset]) -> list[xr.Dataset]:
    """Give every part a coordinate, or take it from all, so that xarray can join them."""
    having = [part[key].variable for part in parts if key in part.coords]
    is_lacking = len(having) < len(parts)
    if is_lacking and not having[0].dims:
        blank = np.nan if having[0].dtype.kind in "if" else ""
        return [part if key in part.coords else part.assign_coords({key: blank}) for part in parts]
    if key in having[0].dims and key != "step":  # an outer join would sort the labels
        order = {key: list(dict.fromkeys(label for labels in having for label in labels.values.tolist()))}
        return [part.reindex(order) if key in part.coords else part.assign_coords(order) for part in parts]
    return [part.drop_vars([key], errors="ignore") for part in parts] if is_lacking else parts
