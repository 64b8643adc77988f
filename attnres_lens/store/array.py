"""One zarr array of a run, read and written a chunk at a time.

The chunks are written here and not by zarr, whose resizing and writing take milliseconds of Python for each array.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from attnres_lens.errors import StoreError
from attnres_lens.store import chunks
from attnres_lens.store.chunks import NEVER_WRITTEN, UNSTAMPED, ChunkVersion, ChunkVersions, Stamp
from attnres_lens.store.locations import listing, remove, sync, write_file
from attnres_lens.store.remote import RemotePath, UnreachableError
from attnres_lens.store.root import METADATA, Snapshot, plain

KEY_ENCODING = {"name": "default", "configuration": {"separator": "."}}
COMPRESSORS = [{"name": "zstd", "configuration": {"level": chunks.ZSTD_LEVEL, "checksum": False}}, {"name": "crc32c"}]

COPY_ADVICE = "If the run was copied while it was being written, copy it again."


def blank(dtype: np.dtype) -> Any:
    """Return what stands in an array of this type where there is no value."""
    return {"f": math.nan, "i": -1, "u": 0, "b": False}.get(dtype.kind, "")


def is_text(dtype: np.dtype) -> bool:
    """Return whether this is one of numpy's types for text."""
    return dtype.kind in "OUT"


def array_metadata(
    dtype: np.dtype, sizes: Mapping[str, int], chunk_shape: Sequence[int], attrs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the zarr metadata of a new array, whose dimensions have these sizes."""
    numbers = {"name": "bytes", "configuration": {"endian": "little"}}
    text = {"name": "vlen-utf8", "configuration": {}}
    return {
        "shape": list(sizes.values()),
        "data_type": "string" if is_text(dtype) else dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(1, size) for size in chunk_shape]}},
        "chunk_key_encoding": KEY_ENCODING,
        "fill_value": "NaN" if dtype.kind == "f" else blank(dtype),
        "codecs": [text if is_text(dtype) else numbers, *COMPRESSORS],
        "attributes": plain(attrs),
        "dimension_names": list(sizes),
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }


class StoredArray:
    """An array whose chunks divide only its first dimension. An array without dimensions counts as one row."""

    def __init__(self, snapshot: Snapshot, node: str, metadata: Mapping[str, Any]) -> None:
        self.node = node
        self.metadata = dict(metadata)
        self.dims = tuple(metadata.get("dimension_names") or ())
        self.dtype = np.dtype(object if metadata["data_type"] == "string" else metadata["data_type"]).newbyteorder("<")
        self._run, self._run_tag, self._rewinds = snapshot.path, snapshot.run_tag, snapshot.rewinds
        self._folder = snapshot.path / node
        self._chunk_shape = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"]) or (1,)
        self.chunk_rows = self._chunk_shape[0]
        self._saved_metadata: dict[str, Any] | None = None

        unlisted = [[0, *UNSTAMPED], [self.n_chunks, *NEVER_WRITTEN]] if node in snapshot.nodes else []
        self.versions = ChunkVersions(snapshot.ledger.get("versions", {}).get(node, unlisted))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.metadata["shape"])

    @property
    def length(self) -> int:
        return self.shape[0] if self.dims else 1

    @property
    def n_chunks(self) -> int:
        return math.ceil(self.length / self.chunk_rows)

    def resize(self, length: int) -> None:
        """Set the number of rows. No file changes: new rows are blank, and `repair` clears the ones cut off."""
        self.metadata["shape"] = [length, *self.metadata["shape"][1:]]
        self.versions.forget_from(self.n_chunks)

    def checked_bytes(self, chunk: int) -> bytes | None:
        """Return a chunk's file, or None if the chunk was never written.

        zarr would read a lost or outdated chunk as NaN, which looks like a training that diverged.
        """
        needed = self.versions[chunk]
        if needed == NEVER_WRITTEN:
            return None
        try:
            content = (self._folder / self._file_name(chunk)).read_bytes()
        except FileNotFoundError:
            raise self._damaged(chunk, "is missing.") from None
        except UnreachableError:
            raise
        except OSError as error:
            raise self._damaged(chunk, f"cannot be read ({error.strerror}).") from error
        if not chunks.has_good_checksum(content):
            raise self._damaged(chunk, "fails its checksum.")
        stamp = self._stamp_of(content)
        if stamp.run_tag != self._run_tag:
            raise self._damaged(chunk, "belongs to another run.")
        if stamp.rewinds > self._rewinds:
            raise self._damaged(chunk, f"was written after a rewind that {METADATA} does not have. {COPY_ADVICE}")
        if stamp.version < needed:
            raise self._damaged(chunk, f"is older than {METADATA}. {COPY_ADVICE}")
        return content

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the rows from `start` up to `stop`, by default all."""
        stop = self.length if stop is None else min(stop, self.length)
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        first, last = start // self.chunk_rows, (stop - 1) // self.chunk_rows
        values = np.concatenate([self._decoded(self.checked_bytes(chunk)) for chunk in range(first, last + 1)])
        offset = first * self.chunk_rows
        return values[start - offset : stop - offset]

    def put(self, rows: np.ndarray, values: np.ndarray, era: int) -> None:
        """Write values into these rows, and touch no chunk but theirs."""
        if not values.size:
            return
        chunk_of_row = rows // self.chunk_rows
        for chunk in dict.fromkeys(chunk_of_row.tolist()):
            inside = chunk_of_row == chunk
            stored = self._decoded(self.checked_bytes(chunk))
            stored[rows[inside] % self.chunk_rows] = values[inside]
            self._write_chunk(chunk, stored, era, int(np.count_nonzero(inside)))
        if self._saved_metadata is None or not isinstance(self._folder, RemotePath):  # a store's waits until the end
            self.save_metadata()
        sync(self._folder)

    def repair(self, era: int) -> None:
        """Remove all that lies beyond the array's rows, which would come back when the array grows."""
        written = {self._file_name(chunk) for chunk in range(self.n_chunks) if self.versions[chunk] != NEVER_WRITTEN}
        for name in listing(self._folder).keys() - written - {METADATA}:
            remove(self._folder / name)
        chunk, rows_in_use = divmod(self.length, self.chunk_rows)
        content = self.checked_bytes(chunk) if rows_in_use else None
        if content is not None:
            stored, cleared = self._decoded(content), self._decoded(None)
            cleared[:rows_in_use] = stored[:rows_in_use]
            is_clear = np.array_equal(stored, cleared, equal_nan=self.dtype.kind == "f")
            if not is_clear or self._stamp_of(content).version != self.versions[chunk]:
                self._write_chunk(chunk, cleared, era, rows_in_use)
        self.save_metadata()
        sync(self._folder)

    def save_metadata(self) -> None:
        """Bring the array's own `zarr.json` up to date. It is not synced, since the root's copy is what counts."""
        if self.metadata != self._saved_metadata:
            write_file(self._folder / METADATA, json.dumps(self.metadata).encode(), synced=False)
            self._saved_metadata = dict(self.metadata)

    def _write_chunk(self, chunk: int, values: np.ndarray, era: int, n_rows: int) -> None:
        before = self.versions[chunk]
        version = ChunkVersion(era, n_rows + (before.rows_written if before.era == era else 0))
        content = chunks.encode(values, Stamp(self._run_tag, self._rewinds, version))
        write_file(self._folder / self._file_name(chunk), content)
        self.versions[chunk] = version

    def _decoded(self, content: bytes | None) -> np.ndarray:
        if content is None:
            return np.full(self._chunk_shape, blank(self.dtype), self.dtype)
        return chunks.decode(content, self.dtype).reshape(self._chunk_shape)

    def _stamp_of(self, content: bytes) -> Stamp:
        return chunks.read_stamp(content) or Stamp(self._run_tag, 0, UNSTAMPED)

    def _file_name(self, chunk: int) -> str:
        return f"c.{chunk}" + ".0" * (len(self.dims) - 1) if self.dims else "c"

    def _damaged(self, chunk: int, fault: str) -> StoreError:
        return StoreError(f"{self._run} is damaged: the chunk {self.node}/{self._file_name(chunk)} {fault}")


def committed_arrays(snapshot: Snapshot) -> dict[str, StoredArray]:
    """Return a commit's arrays by path. Those that another program has rewritten in its own way are left out."""
    try:
        return {
            node: StoredArray(snapshot, node, metadata)
            for node, metadata in snapshot.nodes.items()
            if metadata.get("chunk_key_encoding") == KEY_ENCODING
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StoreError(f"{snapshot.path} is damaged: its {METADATA} cannot be read ({error!r}).") from error
