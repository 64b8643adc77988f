"""One group of a run: arrays that grow together along `step`, and their labels."""

import json
import math
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.spike_schema import STEPS
from attnres_lens.store.array import StoredArray, array_metadata, is_text
from attnres_lens.store.locations import listing, remove, sync, write_file
from attnres_lens.store.remote import RemotePath
from attnres_lens.store.root import METADATA, Snapshot

# Small chunks make a long run slow to open, and large ones make each append rewrite much.
CHUNK_BYTES = 2**18
CHUNK_ROWS = 4096
#: What has a row for every step is written many rows at a time, so its chunks are larger.
LONG_CHUNK_BYTES, LONG_CHUNK_ROWS = 2**20, 2**16
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}

#: Asking a store before each array whether the run is still ours would double the requests of a write.
REMOTE_CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Column:
    """Values for some rows of one array."""

    rows: np.ndarray
    values: np.ndarray
    dims: tuple[str, ...]
    attrs: Mapping[str, Any]


class Table:
    """A group that is open for writing. No new row is visible to readers before the next commit.

    Args:
        snapshot: The commit to start from.
        name: The group's name.
        arrays: The arrays that the group has in that commit, by name.
        era: The era of the chunks that will be written.
        require_own_run: Called before an array's files are changed. It raises if another run has taken the path.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        name: str,
        arrays: dict[str, StoredArray],
        era: int,
        require_own_run: Callable[[], None],
    ) -> None:
        self.name, self.arrays = name, arrays
        self._snapshot, self._era, self._require_own_run = snapshot, era, require_own_run
        self._folder = snapshot.path / name
        self._is_repaired = False

    @property
    def length(self) -> int:
        return self.arrays["step"].length if "step" in self.arrays else 0

    @property
    def last_step(self) -> int:
        """The step of the last row, or -1 if there is none."""
        return int(self.arrays["step"].read(self.length - 1)[0]) if self.length else -1

    def find_rows(self, steps: Sequence[int]) -> dict[int, int]:
        """Return the row of each of these steps that the table has. Only the chunks that they span are read."""
        if not steps or not self.length:
            return {}
        stored = self.arrays["step"]
        chunk_starts = range(0, self.length, stored.chunk_rows)

        def start_of_chunk_with(step: int) -> int:
            position = bisect_right(chunk_starts, step, key=lambda row: stored.read(row, row + 1)[0])
            return chunk_starts[max(0, position - 1)]

        start = start_of_chunk_with(min(steps))
        stored_steps = stored.read(start, start_of_chunk_with(max(steps)) + stored.chunk_rows)
        found, positions, _ = np.intersect1d(stored_steps, steps, return_indices=True)
        return dict(zip(found.tolist(), (start + positions).tolist(), strict=True))

    def nodes(self) -> dict[str, Any]:
        """Return the metadata that a commit must publish."""
        arrays = {array.node: array.metadata for array in self.arrays.values()}
        return {self.name: GROUP, **arrays} if arrays else {}

    def write(self, rows: xr.Dataset, start: int) -> None:
        """Put `rows` at `start`, as the table's last rows.

        A variable that is new is blank in the earlier rows, and one that `rows` lacks is blank in these.
        """
        stop = start + rows.sizes["step"]
        brings_new_names = not rows.variables.keys() <= self.arrays.keys()
        columns = {}
        for name, variable in rows.variables.items():
            dims = tuple(map(str, variable.dims))
            attrs = _attributes(str(name), rows) if brings_new_names else {}
            if "step" in dims:
                columns[str(name)] = Column(np.arange(start, stop), variable.values, dims, attrs)
            elif name not in self.arrays:
                labels = np.atleast_1d(variable.values)
                columns[str(name)] = Column(np.arange(len(labels)), labels, dims, attrs)
            if name in self.arrays and "coordinates" in attrs:
                _add_coordinates(self.arrays[str(name)], attrs["coordinates"])
        self.put(columns, stop)

    def put(self, columns: Mapping[str, Column], length: int) -> None:
        """Grow the table to `length` rows, and write these values. No other chunk is touched."""
        self._repair()
        new_arrays = {name: self._create(name, column) for name, column in columns.items() if name not in self.arrays}
        self.arrays |= new_arrays
        self.resize(length)
        between_checks = REMOTE_CHECK_SECONDS if isinstance(self._folder, RemotePath) else 0.0
        next_check = -math.inf
        for name, column in columns.items():
            if time.monotonic() >= next_check:
                self._require_own_run()
                next_check = time.monotonic() + between_checks
            self.arrays[name].put(column.rows, column.values, self._era)
        if new_arrays:
            sync(self._folder)

    def resize(self, length: int) -> None:
        """Set the number of rows, without changing any file."""
        for array in self.arrays.values():
            if "step" in array.dims and array.length != length:
                array.resize(length)

    def save_metadata(self) -> None:
        """Bring each array's own `zarr.json` up to date, for programs that open a group without the root."""
        if self._is_repaired:  # otherwise nothing was written
            for array in self.arrays.values():
                array.save_metadata()

    def _repair(self) -> None:
        """Before the first write, undo all that a killed writer or a rewind left in the group's folder."""
        if self._is_repaired:
            return
        self._require_own_run()
        write_file(self._folder / METADATA, json.dumps(GROUP).encode(), synced=False)
        for name in listing(self._folder).keys() - {METADATA}:
            if name in self.arrays:
                self._require_own_run()
                self.arrays[name].repair(self._era)
            else:
                remove(self._folder / name)
        self._is_repaired = True

    def _create(self, name: str, column: Column) -> StoredArray:
        dtype, shape = column.values.dtype, column.values.shape[: len(column.dims)]
        chunk_shape = shape
        if "step" in column.dims:
            row_bytes = max(1, 8 * math.prod(shape[1:]))
            # Opening a run reads all its steps, so those of a watched run's scalars are kept in few chunks too.
            is_read_at_opening = (self.name, name) == ("scalars", "step") and self._snapshot.attrs.get("spikes")
            is_long = self.name == STEPS or is_read_at_opening
            most_rows, most_bytes = (LONG_CHUNK_ROWS, LONG_CHUNK_BYTES) if is_long else (CHUNK_ROWS, CHUNK_BYTES)
            chunk_shape = (min(most_rows, most_bytes // row_bytes), *shape[1:])
            if self.length and not is_text(dtype) and dtype.kind != "f":
                dtype = np.dtype(float)  # the earlier rows must read as NaN, and not as -1 or False
        metadata = array_metadata(dtype, dict(zip(column.dims, shape, strict=True)), chunk_shape, column.attrs)
        return StoredArray(self._snapshot, f"{self.name}/{name}", metadata)


def _attributes(name: str, rows: xr.Dataset) -> dict[str, Any]:
    """Return a variable's attributes, with the one by which xarray knows its coordinates."""
    variable = rows.variables[name]
    labels = [
        str(label)
        for label in rows.coords
        if label not in rows.dims and set(rows.variables[label].dims) <= set(variable.dims)
    ]
    if labels and name not in rows.coords:
        return variable.attrs | {"coordinates": " ".join(labels)}
    return variable.attrs


def _add_coordinates(array: StoredArray, coordinates: str) -> None:
    """Name new coordinates in an array's attributes. xarray takes one that no array names for a variable."""
    attrs = array.metadata["attributes"]
    names = dict.fromkeys([*attrs.get("coordinates", "").split(), *coordinates.split()])
    array.metadata["attributes"] = attrs | {"coordinates": " ".join(names)}
