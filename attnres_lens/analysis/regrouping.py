"""The same values by source, by block, or by kind of sublayer."""

from typing import Literal, get_args

import numpy as np
import xarray as xr

from attnres_lens.analysis.catalog import is_sibling
from attnres_lens.analysis.weights import bare, block_numbers, mean
from attnres_lens.errors import InputError

Regrouping = Literal["source", "block", "kind"]

#: A block has the sum of its sources' values of these, and the mean of all others.
ADDITIVE: tuple[str, ...] = ("share", "contribution", "token_contribution", "token_logit_share")
ADDITIVE += ("signed_share", "final_share", "position_contribution")
ALL = "all"


def visible(record: xr.Dataset) -> xr.DataArray:
    """Return which sources come before each reader."""
    before = np.arange(record.sizes["source"]) <= record["reader_depth"].values[:, None]
    return xr.DataArray(before, dims=("reader", "source"))


def has_blocks(record: xr.Dataset) -> bool:
    """Return whether the model's sources are summed in blocks."""
    return bool((record["source_block"] != "").all())


def regroup(part: xr.Dataset, by: Regrouping | None) -> xr.Dataset:
    """Regroup a dataset that has all of a record's coordinates. Variables that `by` does not concern are kept."""
    if by is None:
        return part
    if by not in get_args(Regrouping):
        raise InputError(f"by must be one of {', '.join(get_args(Regrouping))}; got {by!r}.")
    if "source" not in part.coords or (by == "block" and not has_blocks(part)):
        return part
    for name in part.data_vars:
        if by != "source" and is_sibling(str(name)) and {"source", "reader"} & set(part[name].dims):
            raise InputError(f"{name} cannot be taken by {by}: a sum or a mean of such values has no meaning.")
    change = {"source": _by_source, "block": _by_block, "kind": _by_kind}[by]
    changed = part.assign(
        {name: change(part, values).assign_attrs(values.attrs) for name, values in part.data_vars.items()}
    )
    if by == "block":
        return changed.assign_coords(block=list(dict.fromkeys(part["source_block"].values.tolist())))
    return changed.drop_vars("block", errors="ignore")


def _by_source(part: xr.Dataset, values: xr.DataArray) -> xr.DataArray:
    if "block" not in values.dims:
        return values
    repeated = bare(values).isel(block=xr.Variable("source", block_numbers(part)))
    return repeated.where(visible(part)) if "reader" in values.dims else repeated


def _by_block(part: xr.Dataset, values: xr.DataArray) -> xr.DataArray:
    if "source" not in values.dims:
        return values
    if values.name == "status":
        raise InputError("status holds codes, which cannot be taken by block.")
    starts = np.flatnonzero(np.diff(block_numbers(part), prepend=-1))

    def add(cells: xr.DataArray) -> xr.DataArray:
        dims = {"input_core_dims": [["source"]], "output_core_dims": [["block"]]}
        return xr.apply_ufunc(lambda array: np.add.reduceat(array.astype(float), starts, axis=-1), cells, **dims)  # type: ignore[arg-type]

    seen = visible(part) if "reader" in values.dims else xr.ones_like(bare(part["source"]), bool)
    sums, counts = add(bare(values).where(seen, 0)), add(seen)
    is_additive = str(values.name).removesuffix("_uniform") in ADDITIVE
    return sums.where(counts > 0) if is_additive else sums / counts.where(counts > 0)


def _by_kind(part: xr.Dataset, values: xr.DataArray) -> xr.DataArray:
    along = [str(name) for name in values.dims if name in ("reader", "other_reader", "source", "other_source", "block")]
    if not along:
        return values
    if along not in (["reader"], ["source"]):
        raise InputError(f"{values.name} is a matrix, so it has no mean by kind. Choose its {' and '.join(along)}.")
    (dim,) = along
    kinds = bare(part[f"{dim}_kind"])
    counted = bare(part["n_visible"]) > 1 if dim == "reader" else kinds != kinds[0]
    # A metric that has no value under uniform weights is not defined there, which is not the same as unknown.
    uniform = str(values.name).removesuffix("_uniform") + "_uniform"
    if uniform in part:
        counted = bare(part[uniform]).notnull()
    names = list(dict.fromkeys(kinds.values.tolist()))
    chosen = xr.concat([counted, *(counted & (kinds == kind) for kind in names)], "kind")
    return xr.DataArray(mean(values.variable, chosen.variable, dim)).assign_coords(kind=[ALL, *names])
