"""Writes that this process has promised and not yet made, for which its readers wait."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from attnres_lens.files import PathLike
from attnres_lens.store.locations import run_location
from attnres_lens.store.remote import RemotePath

#: A store may hang, so its readers then take the last commit as it is.
REMOTE_WAIT_SECONDS = 30.0


@dataclass(eq=False)
class PendingWrite:
    """One promised write to the run at `real_path`."""

    real_path: str
    promiser: threading.Thread = field(default_factory=threading.current_thread)
    process: int = field(default_factory=os.getpid)  # a forked child has no thread that would make the write
    done: threading.Event = field(default_factory=threading.Event)


_pending: set[PendingWrite] = set()
_writing_threads: WeakValueDictionary[str, threading.Thread] = WeakValueDictionary()


def expect_write(path: PathLike) -> Callable[[], None]:
    """Make `open_run` of this path wait, in this process, until the returned function is called.

    A program that flushes its recorder and opens the run then sees what it logged, although another thread writes it.
    Call the returned function also if the write fails. Calling it twice does no harm.
    """
    write = PendingWrite(_real_path(path))
    _pending.add(write)

    def finish() -> None:
        _pending.discard(write)
        write.done.set()

    return finish


def note_writing_thread(path: PathLike) -> None:
    """Remember that the calling thread writes this run, so that it never waits for itself."""
    _writing_threads[_real_path(path)] = threading.current_thread()


def wait_for_writes(path: PathLike) -> None:
    """Return once the writes to this run that have been promised so far are made."""
    real_path = _real_path(path)
    thread = threading.current_thread()
    for write in _pending.copy():
        if write.real_path != real_path or write.process != os.getpid():
            continue
        # The training thread may write records itself, and still hand its flushes to another thread.
        if thread is write.promiser or thread is not _writing_threads.get(real_path):
            write.done.wait(REMOTE_WAIT_SECONDS if isinstance(path, RemotePath) else None)


def _real_path(path: PathLike) -> str:
    location = run_location(path)
    return str(location) if isinstance(location, RemotePath) else os.path.realpath(location)
