"""Blocks: runs of neighbouring sources that are summed and weighed as one."""

from collections.abc import Hashable, Sequence
from itertools import groupby

from torch import Tensor


def spans(blocks: Sequence[str]) -> list[slice]:
    """Return the sources of each block, given each source's block."""
    found, start = [], 0
    for _, members in groupby(blocks):
        stop = start + len(list(members))
        found.append(slice(start, stop))
        start = stop
    return found


class BlockSums:
    """Sums sources as they arrive, and starts afresh whenever the block changes."""

    def __init__(self) -> None:
        self._block: Hashable = None
        self._sum: Tensor | None = None

    def add(self, block: Hashable, source: Tensor) -> Tensor:
        """Return the running sum of `block` with this source added. Nothing is changed in place."""
        if self._sum is None or block != self._block:
            self._block, self._sum = block, source
        else:
            self._sum = self._sum + source
        return self._sum


def running_sums(sources: Sequence[Tensor], blocks: Sequence[str]) -> list[Tensor]:
    """Return, for each source, the sum of its block up to and including it."""
    sums = BlockSums()
    return [sums.add(block, source) for block, source in zip(blocks, sources, strict=True)]
