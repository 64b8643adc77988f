"""Who may write where: one writer to a run, and nothing overwritten."""

import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.files import DRAFT_SUFFIX, PathLike
from attnres_lens.store import root
from attnres_lens.store.lease import Lease
from attnres_lens.store.locations import Location, listing, run_location
from attnres_lens.store.remote import RemotePath

SHELF = ".set-aside"
LOCK_FILE = ".writer.lock"


def lock(path: Location) -> BaseFileLock | Lease:
    """Become a run's only writer. On a disk with `flock`, the system frees the lock if the process dies."""
    if isinstance(path, RemotePath):
        if path.connection.is_chained:
            raise InputError(f"{path} cannot be written through a cache or an archive. Give the store's own URL.")
        return Lease(path / LOCK_FILE)
    path.mkdir(parents=True, exist_ok=True)
    held = FileLock(path / LOCK_FILE, thread_local=False)
    try:
        held.acquire(blocking=False)
    except Timeout:
        raise OccupiedError(
            f"Another writer is recording to {path}. Wait for it, or choose another path. On a file system without "
            f"flock, a killed writer can leave {LOCK_FILE} behind; delete that file if nobody is writing."
        ) from None
    return held


def require_free(path: PathLike) -> None:
    """Refuse a path where anything would be overwritten."""
    path = run_location(path)
    if not path.exists() or (path.is_dir() and all(_is_leftover(path / name) for name in listing(path))):
        return
    what = "already holds a run" if root.is_run(path) else "exists and is not a run"
    raise OccupiedError(f"{path} {what}; it is never overwritten. Choose another path, or move it away.")


def _is_leftover(entry: Location) -> bool:
    """Return whether this is a file that a writer leaves if it is killed before its first commit."""
    is_draft = entry.name.endswith(DRAFT_SUFFIX) and entry.name.startswith((".", root.METADATA))
    is_emptied_folder = isinstance(entry, RemotePath) and not entry.exists()
    return entry.name == LOCK_FILE or (is_draft and entry.is_file()) or is_emptied_folder


def shelf_for(path: Location) -> str:
    """Return a new place for what a run sets aside, seen from the run's parent. `find_runs` does not look there."""
    return f"{SHELF}/{path.stem}-{uuid.uuid4().hex[:8]}/{path.name}"


def set_aside(path: Path) -> Path:
    """Move a run on a disk that nobody is writing out of the way, and return its new path."""
    lock(path).release()
    shelf = path.parent / shelf_for(path)
    shelf.parent.mkdir(parents=True)
    return path.rename(shelf)
