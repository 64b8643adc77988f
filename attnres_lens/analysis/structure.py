"""The rank of each token's mixing matrix, and the geometry of the queries."""

import numpy as np
import xarray as xr

from attnres_lens.analysis.weights import bare, newest_places
from attnres_lens.schema import SIGNIFICANT

#: The relative error of a coefficient that the model reports, by its dtype. Products of many gates round many times.
ROUNDING = {"float64": 1e-13, "float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}


def semiseparable_rank(record: xr.Dataset) -> xr.DataArray:
    """Return, for each token, the largest rank of a submatrix inside its visible triangle."""
    newest = newest_places(record)
    dtypes = (record.attrs.get("model", {}).get("dtype"), record["token_mixing"].dtype.name)
    rounding = max(ROUNDING.get(dtype, ROUNDING["float32"]) for dtype in dtypes)

    def rank(mixing: np.ndarray, error: np.ndarray) -> np.ndarray:
        visible = np.arange(record.sizes["source"]) <= newest[:, None]
        known = (np.isfinite(mixing + error) | ~visible).all(axis=(-2, -1))
        mixing, error = mixing[known].astype(float), error[known].astype(float)
        noise, largest = np.hypot(error, rounding * mixing), np.zeros(len(mixing))
        for corner in np.unique(newest):
            part = np.s_[:, newest >= corner, : corner + 1]
            # Errors move no singular value by more than their own norm.
            floor = SIGNIFICANT * np.linalg.norm(noise[part], axis=(-2, -1))
            largest = np.maximum(largest, (np.linalg.svdvals(mixing[part]) > floor[:, None]).sum(axis=-1))
        ranks = np.full(known.shape, np.nan)
        ranks[known] = largest
        return ranks

    arrays = (bare(record[name]) for name in ("token_mixing", "token_mixing_error"))
    return xr.apply_ufunc(rank, *arrays, input_core_dims=[["reader", "source"]] * 2)


def query_norm(record: xr.Dataset) -> xr.DataArray:
    """Return the L2 norm of each reader's effective query."""
    return (bare(record["query"]).astype(float) ** 2).sum("channel", skipna=False) ** 0.5


def query_similarity(record: xr.Dataset) -> xr.DataArray:
    """Return the cosine between each two readers' effective queries."""
    norm = query_norm(record)
    unit = bare(record["query"]) / norm.where(norm > 0)
    return xr.dot(unit, unit.rename(reader="other_reader"), dim="channel")
