"""What zarr's local store lacks: writes that reach the disk, and reads that notice a lost or replaced chunk."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import google_crc32c
from zarr.abc.buffer import Buffer
from zarr.storage import LocalStore, WrapperStore

from attnres_lens.errors import StoreError

METADATA = "zarr.json"


def replace_file(path: Path, content: bytes, synced: bool = True) -> None:
    """The file has its old content or its new one whenever the process dies, or if `synced` the machine."""
    draft = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.write(content)
            if synced:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if synced:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    if os.name != "nt":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class SyncedStore(WrapperStore[LocalStore]):
    """Chunks are synced. An array's own metadata is not, since the root's copy of it is the one that counts."""

    async def set(self, key: str, value: Buffer) -> None:
        self.set_sync(key, value)

    def set_sync(self, key: str, value: Buffer) -> None:
        replace_file(self._store.root / key, value.to_bytes(), synced=not key.endswith(METADATA))


class CheckedStore(WrapperStore[LocalStore]):
    """zarr reads a missing chunk as NaN, so that "lost" looks like "diverged". `check` runs after each read."""

    def __init__(self, store: LocalStore, check: Callable[[], None]) -> None:
        super().__init__(store)
        self._check = check

    def _with_store(self, store: LocalStore) -> Self:
        return type(self)(store, self._check)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Buffer | None:
        return await asyncio.to_thread(self.get_sync, key, prototype=prototype, byte_range=byte_range)

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Buffer | None:
        value = self._store.get_sync(key, prototype=prototype, byte_range=byte_range)
        if key.rpartition("/")[2].partition(".")[0] == "c":
            self._check()
            if value is None:
                raise StoreError(f"{self._store.root} is damaged: the chunk {key} is missing.")
            content = value.to_bytes()
            # zarr checks this too, but its error does not say which file of which run is at fault.
            if byte_range is None and google_crc32c.value(content[:-4]) != int.from_bytes(content[-4:], "little"):
                raise StoreError(f"{self._store.root} is damaged: the chunk {key} fails its checksum.")
        return value
