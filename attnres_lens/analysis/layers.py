"""How far each layer turns the stream, and what each source has left in the end."""

import numpy as np
import xarray as xr


def layer_bounds(record: xr.Dataset) -> np.ndarray:
    """Return how many sublayers come before each layer, and after those the number of all sublayers."""
    numbers, first_sources = np.unique(record["source_layer"].values, return_index=True)
    return np.append(first_sources[numbers >= 0], record.sizes["source"]) - 1


def has_final_reader(record: xr.Dataset) -> bool:
    """Return whether the last reader comes after all sources. In a few models no hook sees the head's input."""
    return record["reader_depth"].values[-1] == record.sizes["source"] - 1


def _cosines(record: xr.Dataset, earlier: xr.Variable, later: xr.Variable) -> xr.Variable:
    """Return the cosines between the first readers at these depths, or NaN where a depth has no reader."""
    depths = record["reader_depth"].values
    rows, columns = (
        ends.copy(data=np.searchsorted(depths, ends).clip(max=len(depths) - 1)) for ends in (earlier, later)
    )
    are_read = earlier.copy(data=np.isin(earlier, depths)) & later.copy(data=np.isin(later, depths))
    return record.variables["reader_cosine"].isel(reader=rows, other_reader=columns).clip(-1, 1).where(are_read)


def block_influence(record: xr.Dataset) -> xr.Variable:
    """Return 1 less the cosine between each layer's input and the next one's (arXiv:2403.03853)."""
    bounds = layer_bounds(record)
    return 1 - _cosines(record, xr.Variable("layer", bounds[:-1]), xr.Variable("layer", bounds[1:]))


def angular_distance(record: xr.Dataset) -> xr.Variable:
    """Return the angle, over π, between each layer's input and the input `span` layers later (arXiv:2403.17887)."""
    bounds = layer_bounds(record)
    layers = np.arange(len(bounds) - 1)
    beyond_the_end = np.full(len(layers), -1)
    ends = xr.Variable(("layer", "span"), np.append(bounds, beyond_the_end)[layers[:, None] + layers + 1])
    return xr.ufuncs.arccos(_cosines(record, xr.Variable("layer", bounds[:-1]), ends)) / np.pi


def layer_labels(record: xr.Dataset) -> dict[str, np.ndarray]:
    """Return the labels of the dimensions that these metrics bring."""
    layers = record["source_layer"].values[layer_bounds(record)[:-1] + 1]
    return {"layer": layers, "span": np.arange(1, len(layers) + 1)}


def final_share(record: xr.Dataset) -> xr.Variable:
    """Return each source's `signed_share` of the final reader's input."""
    return record.variables["signed_share"].isel(reader=-1) * (1 if has_final_reader(record) else np.nan)
