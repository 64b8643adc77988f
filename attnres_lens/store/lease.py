"""The lock of a run in a store, where no operating system frees it when its holder dies.

The holder rewrites the lock file every few seconds. A file that has stopped changing may be taken over, and its old
holder, if it is alive after all, finds that out before it writes again.
"""

import threading
import time
import uuid
from contextlib import suppress

from attnres_lens.errors import OccupiedError, StoreError
from attnres_lens.store.remote import RemotePath

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0


class Lease:
    """Takes the lock file, or raises an `OccupiedError`. A dead writer's lease is waited out."""

    def __init__(self, file: RemotePath) -> None:
        self._file = file
        self._holder = uuid.uuid4().hex
        self._released = threading.Event()
        is_free = self._wait_until_free()
        if is_free:
            self._write()
        if not is_free or not self._is_held():  # of two writers that start together, the later one's file stays
            raise OccupiedError(f"Another writer is recording to {file.parent}. Wait for it, or choose another path.")
        self._renewer = threading.Thread(target=self._renew, name="attnres-lens-lease", daemon=True)
        self._renewer.start()

    def require_held(self) -> None:
        """Raise a `StoreError` if the lock is no longer this writer's."""
        if not self._is_held():
            raise StoreError(
                f"The run at {self._file.parent} was moved, deleted or taken over while it was being written."
            )

    def release(self) -> None:
        """Give up the lock. If the store is down, the lease runs out by itself."""
        self._released.set()
        self._renewer.join()
        with suppress(OSError):
            if self._is_held():
                self._file.unlink()

    def _wait_until_free(self) -> bool:
        """Watch the lock file until it is gone or has run out. Return False as soon as its holder renews it."""
        first_seen = self._read()
        if first_seen is None:
            return True
        try:
            age = max(0.0, time.time() - float(first_seen.partition(" ")[2]))
        except ValueError:  # the empty lock file of a run that was copied from a disk
            return True
        # However old the file looks, it is watched for one renewal, since its holder's clock may be wrong.
        deadline = time.monotonic() + max(EXPIRY_SECONDS - age, 1.5 * RENEW_SECONDS)
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 10)
            seen = self._read()
            if seen != first_seen:
                return seen is None
        return True

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):  # the writer reports an outage
                if self._is_held():
                    self._write()

    def _is_held(self) -> bool:
        return (self._read() or "").startswith(self._holder)

    def _write(self) -> None:
        self._file.write_bytes(f"{self._holder} {time.time()}".encode())

    def _read(self) -> str | None:
        try:
            return self._file.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return None
