"""Writing a file or a folder whole, or not at all."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]

DRAFT_SUFFIX = ".partial"

#: Seconds to wait before each further try of a rename that Windows refused.
RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)

#: Windows' codes for "access denied" and "in use by another process".
WINDOWS_BUSY = (5, 32)

#: How file systems say that they cannot sync a folder. Windows cannot even open one.
CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, which takes the place of `path` when the block ends.

    If the block fails, the draft is removed and `path` stays as it was.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    try:
        yield draft
        _rename(draft, path)
    except BaseException:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)
        raise


def write_synced(path: Path, content: bytes) -> None:
    """Replace a file, so that it has its old content or its new one even if the machine loses power.

    Only `sync_folder` makes sure that it is the new one.
    """
    with atomic_write(path) as draft, draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Wait until the names in a folder have reached the disk, where the file system can promise that."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in CANNOT_SYNC:
            raise


def _rename(draft: Path, path: Path) -> None:
    """Put the draft in its place. Windows refuses that for as long as a reader or a virus scanner has the file open."""
    for pause in RENAME_PAUSES:
        try:
            draft.replace(path)
        except OSError as error:
            if getattr(error, "winerror", None) not in WINDOWS_BUSY:
                raise
            time.sleep(pause)
        else:
            return
    draft.replace(path)
