"""The zarr store through which a run is read: one commit of it, with every chunk checked."""

import asyncio
from typing import Any, Self

from zarr.abc.buffer import Buffer
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, WrapperStore

from attnres_lens.errors import StoreError
from attnres_lens.store.array import committed_arrays
from attnres_lens.store.locations import Location
from attnres_lens.store.root import METADATA, Snapshot, last_commit, read_snapshot


class CheckedStore(WrapperStore[MemoryStore]):
    """Serves a run as of `snapshot`, and raises a `StoreError` for a chunk that does not belong to that commit.

    It reads every file itself. The store that it wraps is empty, and only refuses writes.
    """

    def __init__(self, store: MemoryStore, snapshot: Snapshot, commit_time: object) -> None:
        super().__init__(store)
        self._snapshot = snapshot
        self._commit_time = commit_time
        self._arrays = committed_arrays(snapshot)

    @classmethod
    def at(cls, path: Location) -> Self:
        """Return the store of a run's last commit."""
        commit_time = last_commit(path)
        return cls(MemoryStore(read_only=True), read_snapshot(path), commit_time)

    def _with_store(self, store: MemoryStore) -> Self:
        return type(self)(store, self._snapshot, self._commit_time)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Buffer | None:
        return await asyncio.to_thread(self.get_sync, key, prototype=prototype, byte_range=byte_range)

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Buffer | None:
        buffer = (prototype or default_buffer_prototype()).buffer
        if key == METADATA:
            return buffer.from_bytes(self._snapshot.content)
        node, _, file_name = key.rpartition("/")
        if node not in self._arrays or file_name.partition(".")[0] != "c":
            return self._unchecked(key, prototype or default_buffer_prototype(), byte_range)
        chunk = 0 if file_name == "c" else int(file_name.split(".")[1])
        try:
            content = self._arrays[node].checked_bytes(chunk)
        finally:
            self._require_same_history()  # if this fails too, it is the reason
        return None if content is None else buffer.from_bytes(content)

    def _unchecked(self, key: str, prototype: Any, byte_range: Any) -> Buffer | None:
        """Return a file that is no chunk of ours, such as one of an array that another program has rewritten."""
        if key.startswith(".z"):  # zarr looks for the files of its version 2 as well
            return None
        try:
            content = prototype.buffer.from_bytes((self._snapshot.path / key).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        return MemoryStore({key: content}).get_sync(key, prototype=prototype, byte_range=byte_range)

    def _require_same_history(self) -> None:
        """Appending leaves an open run's rows as they are. Rewinding, or another run at the same path, does not."""
        opened = self._snapshot
        commit_time = last_commit(opened.path)
        if commit_time == self._commit_time:
            return
        now = read_snapshot(opened.path)
        if (now.attrs.get("id"), now.rewinds) != (opened.attrs.get("id"), opened.rewinds):
            raise StoreError(f"{opened.path} was rewound or replaced after it was opened. Open it again.")
        self._commit_time = commit_time
