"""Token ids that stay on disk, and the windows that are cut from them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

SCAN_TOKENS = 2**18


@dataclass(frozen=True)
class TokenShard:
    """This stands for `count` ids in one file, from byte `offset` on."""

    file: Path | IO[bytes]
    dtype: np.dtype
    offset: int
    count: int

    def cut(self, start: int, stop: int) -> "TokenShard":
        """Return the shard of the ids from `start` up to `stop`, or up to the end if that comes first."""
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=min(stop, self.count) - start)

    def read(self) -> np.ndarray:
        """Read the ids into memory."""
        # The file is mapped anew for each read, since a lasting map would gather every page that it ever touched.
        return np.array(np.memmap(self.file, self.dtype, "r", self.offset, self.count))


class TokenSequence:
    """This joins the ids of some shards end to end. Slicing it reads nothing."""

    def __init__(self, shards: Iterable[TokenShard]) -> None:
        self._shards = [shard for shard in shards if shard.count]
        self._starts = [0, *accumulate(shard.count for shard in self._shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> "TokenSequence":
        start, stop, _ = span.indices(len(self))
        first_shard = bisect_right(self._starts, start) - 1
        last_shard = bisect_right(self._starts, stop - 1) - 1
        parts = []
        for index in range(first_shard, last_shard + 1):
            shard_start = self._starts[index]
            parts.append(self._shards[index].cut(max(start - shard_start, 0), stop - shard_start))
        return TokenSequence(parts)

    def read(self) -> np.ndarray:
        """Read all the ids into memory."""
        return np.concatenate([shard.read() for shard in self._shards])

    def scan(self) -> Iterator[np.ndarray]:
        """Yield all the ids, in pieces of bounded size."""
        for start in range(0, len(self), SCAN_TOKENS):
            yield self[start : start + SCAN_TOKENS].read()

    def random_windows(self, count: int, length: int, seed: int, step: int) -> np.ndarray:
        """Return a batch of `count` windows of `length` ids, from random places.

        The places depend on `seed` and `step` alone, so a step's batch is the same for every arm and after a resume.
        """
        generator = np.random.default_rng([seed, step])
        return self._windows(generator.integers(len(self) - length + 1, size=count), length)

    def spread_windows(self, count: int, length: int) -> np.ndarray:
        """Return up to `count` evenly spaced windows of `length` ids, which do not overlap."""
        count = min(count, len(self) // length)
        return self._windows(np.linspace(0, len(self) - length, count).astype(int), length)

    def _windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        windows = [self[start : start + length].read() for start in starts.tolist()]
        return np.stack(windows).astype(np.int64)
