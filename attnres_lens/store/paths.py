"""Who may write where: one writer to a run, and nothing overwritten."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.files import DRAFT_SUFFIX, PathLike
from attnres_lens.store import root

SHELF = ".set-aside"
LOCK_FILE = ".writer.lock"

#: `Path` turns `s3://bucket` into `s3:/bucket`. A single letter is a Windows drive. fsspec chains schemes with `::`.
URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+:([/\\]|$)")


def local_path(path: PathLike) -> Path:
    """Return the absolute path of a run or of a folder of runs, with `~` expanded.

    A URL is refused. It would become a local folder called `s3:`, which is lost with the machine.
    """
    if URL.match(os.fspath(path)):
        raise InputError(
            f"{path} is a URL, but runs can only be kept on a file system. Give a local or mounted folder, and copy "
            "the runs to or from there."
        )
    return Path(path).expanduser().absolute()


def run_location(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Path:
    """Return where a run or a folder of runs is, in a form that can be compared."""
    return local_path(path)


def lock(path: Path) -> FileLock:
    """Become a run's only writer. The system frees the lock if the process dies, where it has `flock`."""
    held = FileLock(path / LOCK_FILE, thread_local=False)
    try:
        held.acquire(blocking=False)
    except Timeout:
        raise OccupiedError(
            f"Another writer is recording to {path}. Wait for it, or choose another path. On a file system without "
            f"flock, a killed writer can leave {LOCK_FILE} behind; delete that file if nobody is writing."
        ) from None
    return held


def require_free(path: Path) -> None:
    """Refuse a path where anything would be overwritten."""
    path = local_path(path)
    if not path.exists() or (path.is_dir() and all(map(_is_leftover, path.iterdir()))):
        return
    what = "already holds a run" if root.is_run(path) else "exists and is not a run"
    raise OccupiedError(f"{path} {what}; it is never overwritten. Choose another path, or move it away.")


def _is_leftover(entry: Path) -> bool:
    """Return whether this is a file that a writer leaves if it is killed before its first commit."""
    is_draft = entry.name.endswith(DRAFT_SUFFIX) and entry.name.startswith((".", root.METADATA))
    return entry.name == LOCK_FILE or (is_draft and entry.is_file())


def shelf_for(path: Path) -> Path:
    """Return a new path for what a run sets aside, in a hidden folder beside it where `find_runs` does not look."""
    shelf = path.parent / SHELF
    shelf.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{path.stem}-", dir=shelf)) / path.name


def set_aside(path: Path) -> Path:
    """Move a run that nobody is writing out of the way, and return its new path."""
    lock(path).release()
    return path.rename(shelf_for(path))
