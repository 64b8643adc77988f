"""Work that runs in order on a thread of its own, and reports back to the training thread."""

import concurrent.futures.thread  # noqa: F401  (see at_exit)
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

MAX_QUEUED = 4


def at_exit(action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` when this process ends, unless the returned function is called first.

    `atexit` is too late, since the thread pools that zarr needs are shut down before it. This runs before they are.
    """
    pending = {os.getpid(): action}  # a forked data loader ends too, and must leave the run alone
    threading._register_atexit(lambda: pending.pop(os.getpid(), lambda: None)())  # type: ignore[attr-defined]
    return pending.clear


class Jobs:
    """Jobs always run on a thread, so that Ctrl-C cannot cut a write short.

    Unless they are in the `background`, `submit` waits for each. With a full queue it waits too: memory stays
    bounded, and nothing is dropped.
    """

    def __init__(self, background: bool) -> None:
        self.background = background
        self._replies: deque[Callable[[], None]] = deque()
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue(MAX_QUEUED)
        self._thread = threading.Thread(target=self._work, name="attnres-lens", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None], wait: bool = True) -> None:
        """Queue a job. With `wait` off, it is not waited for even when jobs are not in the background."""
        self._queue.put(job)
        if wait and not self.background:
            self._queue.join()

    def reply(self, action: Callable[[], None]) -> None:
        """From a job: have the training thread do this, so that warnings and errors appear where they are handled."""
        self._replies.append(action)

    def deliver(self) -> None:
        """On the training thread: do what the jobs have asked for."""
        while self._replies:
            self._replies.popleft()()

    def drain(self) -> None:
        """Wait for all jobs, and end the thread."""
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        for job in iter(self._queue.get, None):
            self._run(job)
            del job  # it holds a step's tensors
            self._queue.task_done()

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self.reply(partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error
