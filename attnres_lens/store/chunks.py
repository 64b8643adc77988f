"""The bytes of a chunk, and the stamp in them that tells whether it belongs to a commit.

A chunk is rewritten under one name as it fills. A copy of a live run can therefore pair a root with an older chunk,
whose checksum is good and whose last rows are blank. So each chunk is stamped with a version, and the root lists the
version that it needs. The stamp is a skippable frame of zstd, which every other reader passes over.
"""

import struct
from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import NamedTuple

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, Zstd  # type: ignore[import-untyped]

ZSTD_LEVEL = 1
CHECKSUM_BYTES = 4

STAMP_FIELDS = struct.Struct("<IIqq")
STAMP_HEADER = struct.pack("<II", 0x184D2A5A, STAMP_FIELDS.size)  # a skippable frame's magic number, and its length


class ChunkVersion(NamedTuple):
    """Versions compare as tuples: a chunk that was written later has a greater one."""

    #: Grows whenever a writer starts again from the last commit.
    era: int
    #: How many rows were put into the chunk during that era.
    rows_written: int


#: No value was ever put into the chunk, so it has no file.
NEVER_WRITTEN = ChunkVersion(0, 0)
#: The chunk was written by version 0.1, which made no stamps.
UNSTAMPED = ChunkVersion(0, 1)


class Stamp(NamedTuple):
    """Which run a chunk was written for, after how many of its rewinds, and in which version."""

    run_tag: int
    rewinds: int
    version: ChunkVersion


class ChunkVersions:
    """The version of each chunk of one array.

    `changes` has an entry `(chunk, era, rows_written)` only where a chunk's version differs from the one before it.
    The full chunks of one era have the same version, so the list stays short however long the run is.
    """

    def __init__(self, changes: list[list[int]]) -> None:
        self.changes = list(changes)

    def __getitem__(self, chunk: int) -> ChunkVersion:
        position = bisect_right(self.changes, chunk, key=itemgetter(0))
        return ChunkVersion(*self.changes[position - 1][1:]) if position else NEVER_WRITTEN

    def __setitem__(self, chunk: int, version: ChunkVersion) -> None:
        following = self[chunk + 1]
        entries = []
        if version != self[chunk - 1]:
            entries.append([chunk, *version])
        if following != version:
            entries.append([chunk + 1, *following])
        start = bisect_left(self.changes, chunk, key=itemgetter(0))
        stop = bisect_right(self.changes, chunk + 1, key=itemgetter(0))
        self.changes[start:stop] = entries

    def forget_from(self, chunk: int) -> None:
        """Mark this chunk and all later ones as never written."""
        del self.changes[bisect_left(self.changes, chunk, key=itemgetter(0)) :]
        if self[chunk] != NEVER_WRITTEN:
            self.changes.append([chunk, *NEVER_WRITTEN])


def encode(values: np.ndarray, stamp: Stamp) -> bytes:
    """Return a chunk's file: the compressed values, the stamp, and a checksum of both."""
    raw = VLenUTF8().encode(values) if values.dtype == object else values.tobytes()
    fields = STAMP_FIELDS.pack(stamp.run_tag, stamp.rewinds, *stamp.version)
    body = Zstd(level=ZSTD_LEVEL).encode(raw) + STAMP_HEADER + fields
    return body + google_crc32c.value(body).to_bytes(CHECKSUM_BYTES, "little")


def decode(content: bytes, dtype: np.dtype) -> np.ndarray:
    """Return a chunk's values as a flat array that may be changed."""
    raw = Zstd().decode(content[:-CHECKSUM_BYTES])
    return VLenUTF8().decode(raw) if dtype.kind == "O" else np.frombuffer(raw, dtype).copy()


def has_good_checksum(content: bytes) -> bool:
    """Return whether a chunk's file is whole. An empty one is not, although its checksum would match."""
    body, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
    return bool(body) and google_crc32c.value(body) == int.from_bytes(checksum, "little")


def read_stamp(content: bytes) -> Stamp | None:
    """Return a chunk's stamp, or None if it has none."""
    frame = content[-CHECKSUM_BYTES - STAMP_FIELDS.size - len(STAMP_HEADER) : -CHECKSUM_BYTES]
    if not frame.startswith(STAMP_HEADER):
        return None
    run_tag, rewinds, era, rows_written = STAMP_FIELDS.unpack(frame[len(STAMP_HEADER) :])
    return Stamp(run_tag, rewinds, ChunkVersion(era, rows_written))
