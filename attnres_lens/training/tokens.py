"""Token ids that stay on disk, and the windows that are cut from them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

from attnres_lens.errors import InputError

SCAN_TOKENS = 2**18

#: llm.c and modded-nanogpt begin a .bin file with 256 int32: one of these numbers, a version, and the count of tokens.
HEADER_DTYPES = {20240520: "<u2", 20240801: "<u4"}
HEADER_BYTES = 1024


@dataclass(frozen=True)
class Shard:
    """`count` ids in one file, from byte `offset` on."""

    file: Path | IO[bytes]
    dtype: np.dtype
    offset: int
    count: int

    def cut(self, start: int, stop: int) -> "Shard":
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=stop - start)

    def read(self) -> np.ndarray:
        # Mapped anew for each read: a lasting map would gather every page that it ever touched.
        return np.array(np.memmap(self.file, self.dtype, "r", self.offset, self.count))


class Tokens:
    """The ids of some shards, end to end. Slicing reads nothing."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self._shards = [it for it in shards if it.count]
        self._starts = [0, *accumulate(it.count for it in self._shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> "Tokens":
        start, stop, _ = span.indices(len(self))
        touched = range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1))
        return Tokens(
            self._shards[n].cut(max(start - self._starts[n], 0), min(stop, self._starts[n + 1]) - self._starts[n])
            for n in touched
        )

    def read(self) -> np.ndarray:
        return np.concatenate([it.read() for it in self._shards])

    def scan(self) -> Iterator[np.ndarray]:
        """All the ids, in pieces of bounded size."""
        return (self[start : start + SCAN_TOKENS].read() for start in range(0, len(self), SCAN_TOKENS))

    def random_windows(self, count: int, length: int, seed: int, step: int) -> np.ndarray:
        """A step's batch depends on the seed and the step alone: it is the same for every arm, and after a resume."""
        return self._windows(np.random.default_rng([seed, step]).integers(len(self) - length + 1, size=count), length)

    def spread_windows(self, count: int, length: int) -> np.ndarray:
        """Up to `count` evenly spaced windows that do not overlap."""
        return self._windows(np.linspace(0, len(self) - length, min(count, len(self) // length)).astype(int), length)

    def _windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return np.stack([self[start : start + length].read() for start in starts.tolist()]).astype(np.int64)


def npy_shard(path: Path) -> Shard:
    """An array of ids. Its rows, if it has several, follow each other."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of plain numbers: {error}") from error
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype}, but token ids are whole numbers.")
    if not array.flags.c_contiguous:
        raise InputError(f"{path} is stored by columns. Save np.ascontiguousarray of it.")
    return Shard(path, array.dtype, array.offset, array.size)


def bin_shard(path: Path, token_dtype: str | None) -> Shard:
    """Bare little-endian ids, or those after llm.c's header."""
    size, header = path.stat().st_size, np.fromfile(path, "<i4", count=3).tolist()
    if len(header) == 3 and header[0] in HEADER_DTYPES:
        shard = Shard(path, np.dtype(HEADER_DTYPES[header[0]]), HEADER_BYTES, header[2])
        if size != HEADER_BYTES + shard.count * shard.dtype.itemsize:
            raise InputError(f"The header of {path} promises {shard.count:,} tokens, which its {size:,} bytes are not.")
        return shard
    if token_dtype is None:
        raise InputError(f"{path} does not say how wide its ids are. Pass --token-dtype; nanoGPT writes uint16.")
    dtype = np.dtype(token_dtype).newbyteorder("<")
    if size % dtype.itemsize:
        raise InputError(f"{path} has {size:,} bytes, which is no whole number of {token_dtype}. Check --token-dtype.")
    shard = Shard(path, dtype, 0, size // dtype.itemsize)
    if shard.count >= 64 and not shard.cut(0, min(shard.count, SCAN_TOKENS)).read()[1::2].any():
        raise InputError(f"Read as {token_dtype}, every second id of {path} is 0. Pass a wider --token-dtype.")
    return shard
