"""How the stream and the gradients change with depth, and what the newest source and the embedding add."""

import numpy as np
import xarray as xr

from attnres_lens.analysis.skipped import skipped_sources
from attnres_lens.analysis.weights import bare, newest_places
from attnres_lens.schema import EMBED, FINAL


def newest_contribution(record: xr.Dataset) -> xr.DataArray:
    """Return `contribution` of the latest source that can reach each reader. Dilution makes it fall with depth."""
    return _of_source(record, xr.Variable("reader", newest_places(record)), "contribution of the newest source")


def embedding_contribution(record: xr.Dataset) -> xr.DataArray:
    """Return `contribution` of the embedding to each reader."""
    sources = record["source"].values.tolist()
    return _of_source(record, sources.index(EMBED) if EMBED in sources else 0, "contribution of the embedding")


def _of_source(record: xr.Dataset, place: int | xr.Variable, long_name: str) -> xr.DataArray:
    values = record["contribution"]
    values = values.drop_vars([key for key in values.coords if str(key).startswith("source")])
    return values.isel(source=place).assign_attrs(long_name=long_name)


def headline(record: xr.Dataset) -> dict[str, float]:
    """Return a few numbers of one record, for a logger. Means leave out the readers that see a single block.

    `param_grad_norm` is the norm of the whole model's gradient, as is `model_grad_norm`. An older record has no
    `model_grad_norm`. There `param_grad_norm` covers only the embedding and the sublayers, without an untied head, the
    norms and the queries.

    Args:
        record: One record, as `al.capture` or `record_at` returns it.
    """
    choosing = record["n_visible"] > 1
    median = record.sel(stat="median")
    ran = ~skipped_sources(median["output_rms"].values, record["status"].values, record)
    numbers = {
        "final_input_rms": median["input_rms"].where(record["reader_kind"] == FINAL).isel(reader=-1),
        "max_output_rms": median["output_rms"][ran].max(skipna=False),
        "newest_contribution": newest_contribution(record).where(choosing).mean(),
        "embedding_contribution": embedding_contribution(record).where(choosing).mean(),
        "param_grad_norm": (record["param_grad_norm"] ** 2).sum(min_count=1) ** 0.5,
        "unexplained": record["unexplained"].max(),
    }
    if "model_grad_norm" in record:
        numbers["param_grad_norm"] = numbers["model_grad_norm"] = record["model_grad_norm"]
    if "head_grad_norm" in record:
        numbers["head_grad_norm"] = record["head_grad_norm"]
    if "alpha_entropy" in record:
        numbers["alpha_entropy"] = record["alpha_entropy"].where(choosing).mean()
    return {name: float(value) for name, value in numbers.items()}


def growth(record: xr.Dataset) -> xr.DataArray:
    """Return the slope of ln(input_rms) against ln(sources so far), for every step and summary at once."""
    size = bare(record["input_rms"])
    log_size = xr.ufuncs.log(size.where(size > 0))
    log_depth = xr.DataArray(np.log(record["reader_depth"].values + 1.0), dims="reader")
    centred = log_depth - log_depth.mean()
    return (centred * log_size).sum("reader", skipna=False) / (centred**2).sum()


def block_growth(record: xr.Dataset) -> xr.DataArray:
    """Return the peak of `block_rms` in the later half of the sublayers over its peak in the earlier half."""
    sums = bare(record["block_rms"]).isel(source=slice(1, None))
    half = max(1, sums.sizes["source"] // 2)
    early, late = (sums.isel(source=part).max("source", skipna=False) for part in (slice(half), slice(-half, None)))
    return late / early.where(early > 0)


def gradient_evenness(record: xr.Dataset) -> xr.DataArray:
    """Return mean(g)² / mean(g²) of the sublayers' gradient norms, which is 1 if all are equal."""
    # Kind by kind, since attention and MLPs have different numbers of parameters.
    kinds = record["source_kind"].values[1:]
    scores = []
    for kind in dict.fromkeys(kinds):
        norms = bare(record["param_grad_norm"]).isel(source=1 + np.flatnonzero(kinds == kind))
        squares = (norms**2).mean("source", skipna=False)
        scores.append(norms.mean("source", skipna=False) ** 2 / squares.where(squares > 0))
    return xr.concat(scores, "kind").mean("kind", skipna=False)
