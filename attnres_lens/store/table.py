"""One group of a run: arrays that grow together along `step`."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore

from attnres_lens.store.disk import METADATA, SyncedStore, replace_file, sync_folder
from attnres_lens.store.root import plain

# Small chunks make a long run slow to open, and large ones make each append rewrite much.
CHUNK_BYTES = 2**18
CHUNK_ROWS = 4096
CONFIG: Any = {"write_empty_chunks": True}  # so that a missing chunk is a lost one, and not one of NaNs
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


class Table:
    """Nothing written here is visible to readers before the next commit."""

    def __init__(self, run: Path, name: str, committed: Mapping[str, Any]) -> None:
        """Open the group as `committed` has it, and undo all that a writer left unfinished in it."""
        self.name = name
        self._folder = run / name
        self._arrays: dict[str, zarr.Array] = {}
        kept = {node.partition("/")[2]: it for node, it in committed.items() if node.startswith(f"{name}/")}
        replace_file(self._folder / METADATA, json.dumps(GROUP).encode())
        for entry in self._folder.iterdir():
            if entry.is_dir() and entry.name not in kept:
                shutil.rmtree(entry)
        for draft in self._folder.rglob("*.partial"):
            if draft.is_file():
                draft.unlink()
        for array, metadata in kept.items():
            replace_file(self._folder / array / METADATA, json.dumps(metadata).encode(), synced=False)
            self._arrays[array] = zarr.open_array(self._store(array), mode="r+").with_config(CONFIG)

    @property
    def length(self) -> int:
        return self._arrays["step"].shape[0] if "step" in self._arrays else 0

    def nodes(self) -> dict[str, Any]:
        """The metadata that a commit must publish."""
        arrays = {f"{self.name}/{it}": json.loads((self._folder / it / METADATA).read_bytes()) for it in self._arrays}
        return {self.name: GROUP, **arrays} if arrays else {}

    def write(self, rows: xr.Dataset, start: int) -> None:
        """Put `rows` at `start`, as the table's last rows. A variable that is new is blank in earlier rows."""
        stop = start + rows.sizes["step"]
        for name, variable in rows.variables.items():
            is_new = name not in self._arrays
            array = self._create(str(name), variable, rows) if is_new else self._arrays[str(name)]
            if "step" in variable.dims:
                array.resize((stop, *array.shape[1:]))
                if is_new and start:
                    array[:start] = array.fill_value
                array[start:stop] = variable.values
            elif is_new:
                array[...] = variable.values
            self._arrays[str(name)] = array
        sync_folder(self._folder)

    def read(self, start: int = 0, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Arrays from row `start` on."""
        return {name: np.asarray(self._arrays[name][start:]) for name in names or self._arrays if name in self._arrays}

    def _store(self, array: str) -> SyncedStore:
        return SyncedStore(LocalStore(self._folder / array))

    def _create(self, name: str, variable: xr.Variable, rows: xr.Dataset) -> zarr.Array:
        is_text = variable.dtype.kind in "OUT"
        chunks = variable.shape
        if "step" in variable.dims:
            row_bytes = 8 * math.prod(variable.shape[1:])
            chunks = (max(1, min(CHUNK_ROWS, CHUNK_BYTES // row_bytes)), *variable.shape[1:])
        return zarr.create_array(
            self._store(name),
            shape=variable.shape,
            dtype=str if is_text else variable.dtype,
            chunks=chunks,
            chunk_key_encoding={"name": "default", "separator": "."},
            compressors=[ZstdCodec(level=1), Crc32cCodec()],  # the checksum catches flipped bits
            config=CONFIG,
            fill_value=blank(variable.dtype),
            dimension_names=[str(dim) for dim in variable.dims],
            attributes=plain(_attributes(name, rows)),
            overwrite=True,
        )


def blank(dtype: np.dtype) -> Any:
    """What stands where there is no value."""
    return {"f": math.nan, "i": -1, "u": 0, "b": False}.get(dtype.kind, "")


def _attributes(name: str, rows: xr.Dataset) -> Mapping[str, Any]:
    """A variable's attributes, with the one by which xarray knows its coordinates."""
    labels = [str(coord) for coord in rows[name].coords if coord not in rows.dims]
    if labels and name in rows.data_vars:
        return rows[name].attrs | {"coordinates": " ".join(labels)}
    return rows[name].attrs
