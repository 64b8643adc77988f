"""Where a reader's weight goes.

The weights are alpha, per block. A run without alpha has each source's share of `|M|`, and each source is a block.
A reader with one block has no choice, so its metrics are NaN. The arrays are Variables, whose arithmetic skips the
comparison of coordinates that would take most of the time.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

#: A far skip goes to a block at least this many behind the reader's newest.
FAR = 2


@dataclass(frozen=True)
class ReaderWeights:
    """Each reader's weights by source, so that runs with different blocks compare. A source has its block's weight."""

    value: xr.Variable
    members: xr.Variable
    """How many sources of this one's block reach the reader; NaN if this one does not."""
    blocks_back: xr.Variable
    """0 for the reader's newest block."""
    sources_back: xr.Variable
    """1 for the reader's newest source."""

    @classmethod
    def of(cls, record: xr.Dataset) -> "ReaderWeights":
        """Take the weights from a record, or from records along `step`."""
        place = np.arange(record.sizes["source"])
        block = block_numbers(record) if "alpha" in record else place
        newest = newest_places(record)[:, None]
        first, last = np.searchsorted(block, block), np.searchsorted(block, block, side="right") - 1
        members, blocks_back, sources_back = (
            xr.Variable(("reader", "source"), np.where(place <= newest, counts, np.nan))
            for counts in (np.minimum(last, newest) - first + 1, block[newest] - block, newest - place + 1)
        )
        seen = members.notnull()
        if "alpha" in record:
            value = record.variables["alpha"].isel(block=xr.Variable("source", block)).astype(float)
        else:
            value = abs(record.variables["mixing"]).astype(float)
            value = value / total(value, seen)
        return cls(only(value, seen), members, blocks_back, sources_back)

    @cached_property
    def seen(self) -> xr.Variable:
        return self.members.notnull()

    @cached_property
    def n_blocks(self) -> xr.Variable:
        return self.blocks_back.reduce(np.fmax.reduce, "source") + 1

    def uniform(self) -> "ReaderWeights":
        """Return the weights that the same readers would have with no preference."""
        return replace(self, value=only(1 / self.n_blocks, self.seen))

    def on(self, sources: xr.Variable) -> xr.Variable:
        """Return the weight on the blocks of these sources."""
        return self.choosing(total(self.value / self.members, sources & self.seen))

    def choosing(self, values: xr.Variable) -> xr.Variable:
        """Blank the readers that see a single block, since they have no choice."""
        return only(values, self.n_blocks > 1)

    @property
    def is_embedding(self) -> xr.Variable:
        return self.sources_back == self.sources_back.reduce(np.fmax.reduce, "source")


def bare(values: xr.DataArray) -> xr.DataArray:
    """Drop the coordinates, which every operation would compare. Callers put them back on the result."""
    return xr.DataArray(values.variable.to_base_variable().data, dims=values.dims)


def newest_places(record: xr.Dataset) -> np.ndarray:
    """Return the number of the latest source that can reach each reader."""
    places = {name: place for place, name in enumerate(record["source"].values.tolist())}
    return np.array([places[source] for source in record["reader_newest"].values.tolist()])


def block_numbers(record: xr.Dataset) -> np.ndarray:
    """Return each source's block, counted from 0. Without blocks, each source is one."""
    names = record["source_block"].values
    return np.cumsum(np.r_[False, (names[1:] != names[:-1]) | (names[1:] == "")])


def only(values: xr.Variable, where: xr.Variable, other: float = np.nan) -> xr.Variable:
    """Do what `values.where` does, in a fraction of its time."""
    dims = list(dict.fromkeys([*values.dims, *where.dims]))
    kept, known = (array.set_dims(dims).data for array in (where, values))
    return xr.Variable(dims, np.where(kept, known, other))


def total(values: xr.Variable, where: xr.Variable, dim: str = "source") -> xr.Variable:
    """Return the sum over the chosen cells, which is NaN if one of those is."""
    return only(values, where, 0).reduce(np.sum, dim)


def mean(values: xr.Variable, where: xr.Variable, dim: str) -> xr.Variable:
    """Return the mean over the chosen cells, which is NaN if one of those is, or if none is chosen."""
    count = where.sum(dim)
    return total(values, where, dim) / count.where(count > 0)


# The formulas of the metrics. `catalog.METRICS` has the definition of each.


def share(weights: ReaderWeights) -> xr.Variable:
    return weights.value / total(weights.value, weights.seen)


def ratio_to_uniform(weights: ReaderWeights) -> xr.Variable:
    return weights.value * weights.n_blocks


def locality(weights: ReaderWeights) -> xr.Variable:
    return weights.on(weights.blocks_back == 0)


def embedding_weight(weights: ReaderWeights) -> xr.Variable:
    return weights.on(weights.is_embedding)


def far_skips(weights: ReaderWeights) -> xr.Variable:
    return weights.on((weights.blocks_back >= FAR) & ~weights.is_embedding)


def look_back(weights: ReaderWeights) -> xr.Variable:
    return weights.choosing(total(share(weights) * weights.sources_back, weights.seen))


def preference(weights: ReaderWeights) -> xr.Variable:
    gaps = abs(weights.value - 1 / weights.n_blocks) / weights.members
    return weights.choosing(total(gaps, weights.seen) / 2)


def sink(weights: ReaderWeights) -> xr.Variable:
    return mean(ratio_to_uniform(weights), weights.blocks_back > 0, "reader")


def entropy(record: xr.Dataset) -> tuple[xr.Variable, xr.Variable]:
    weights = ReaderWeights.of(record)
    return weights.choosing(record.variables["alpha_entropy"]), weights.choosing(xr.ufuncs.log(weights.n_blocks))


def token_entropy(record: xr.Dataset) -> xr.Variable:
    alpha, n_blocks = record.variables["token_alpha"].clip(min=0), record.variables["n_visible"]
    seen = xr.Variable("block", np.arange(record.sizes["block"])) < n_blocks
    return total(-alpha * xr.ufuncs.log(alpha.where(alpha != 0, 1)), seen, "block").where(n_blocks > 1)


def effective_blocks(record: xr.Dataset) -> tuple[xr.Variable, ...]:
    return tuple(xr.ufuncs.exp(nats) for nats in entropy(record))


def token_dependence(record: xr.Dataset) -> tuple[xr.Variable, xr.Variable]:
    weights = ReaderWeights.of(record)
    if "alpha" in record:
        seen = xr.Variable("block", np.arange(record.sizes["block"])) < weights.n_blocks
        ratio = total(record.variables["alpha_std"], seen, "block")
    else:
        seen = weights.seen
        ratio = total(record.variables["mixing_std"], seen) / total(abs(record.variables["mixing"]), seen)
    return weights.choosing(ratio), weights.choosing(0 * weights.n_blocks)
