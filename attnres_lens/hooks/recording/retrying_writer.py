"""Getting records and scalars into a run, without ever stopping the training for the sake of a disk or a store."""

import threading
import time
from collections.abc import Callable, Mapping

import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.schema import listed
from attnres_lens.store import RunWriter, UnreachableError, expect_write
from attnres_lens.store.spikes import WaitingSpikes

#: At most this many records and this many logged values wait in memory, besides as many that are being written.
MAX_WAITING = 16
MAX_WAITING_VALUES = 1_000_000

#: A store that has failed is tried again after this long.
RETRY_SECONDS = 5.0
#: `close` gives up on a store that has taken nothing for this long.
CLOSE_SECONDS = 60.0

Records = dict[int, xr.Dataset]
Scalars = dict[int, dict[str, float]]


class RetryingWriter:
    """Keeps what cannot be written for the next try. If too much is waiting, the oldest is given up.

    A run on a disk is written by the caller of `send`. A run at a URL is written by a thread of its own, since a
    store can take minutes to answer.

    Args:
        writer: The open run.
        tell: Called as `tell(topic, message)`, on any thread, to warn the user.
    """

    def __init__(self, writer: RunWriter, tell: Callable[[str, str], None]) -> None:
        self.writer = writer
        self.spikes = WaitingSpikes()
        """What `spikes=True` has for the run. It goes with the next write."""
        self._tell = tell
        self._queue_lock = threading.RLock()  # never held while the run is written
        self._records: Records = {}
        self._scalars: Scalars = {}
        self._missing_steps: list[int] = []
        self._missing_scalars: list[int] = []  # the first and the last step that lost any
        self._being_written: tuple[Records, Scalars] = {}, {}
        self._steps_in_doubt: set[int] = set()  # a commit can succeed and still report an error
        self._rewind_to: int | None = None
        self._last_write_failed = False
        self._awaits_replacement = False
        self._record_was_refused = False

        self._has_work = threading.Event()
        self._promises: list[Callable[[], None]] = []
        self._last_progress = time.monotonic()
        self._is_closing = False
        self._final_state: str | None = None
        self._thread = None
        if writer.is_remote:
            self._thread = threading.Thread(target=self._write_until_closed, name="attnres-lens-store", daemon=True)
            self._thread.start()

    def replace_from(self, step: int) -> None:
        """Rewind the run to this step, but not before the loop has something valid to put in its place."""
        if self.writer.holds_from(step):
            self._awaits_replacement = True
            self._rewind_to = step

    def take_back(self, step: int) -> None:
        """Set aside what this writer was given for its latest step, since the loop has tried that step again."""
        with self._queue_lock:
            self._records.pop(step, None)
            self._rewind_to = step if self._rewind_to is None else min(step, self._rewind_to)

    def add_record(self, step: int, record: xr.Dataset) -> None:
        """Queue a record. One that does not fit the run is an `InputError`, and nothing more is written after it."""
        try:
            self.writer.require_fitting(step, record)
        except InputError:
            self._record_was_refused = True
            raise
        with self._queue_lock:
            self._awaits_replacement = False
            self._records[step] = record
            self._drop_oldest_records()

    def add_scalars(self, scalars: Mapping[int, Mapping[str, float]]) -> None:
        """Queue scalars, by step and name."""
        with self._queue_lock:
            for step, values in scalars.items():
                self._scalars.setdefault(step, {}).update(values)

    def mark_missing(self, step: int) -> None:
        """List a step among those whose record was lost."""
        with self._queue_lock:
            self._records.pop(step, None)
            self._missing_steps.append(step)

    def send(self) -> None:
        """Have all that is queued written and committed. If that fails, warn and keep it."""
        if self._thread is None:
            self._try_writing()
            return
        with self._queue_lock:
            self._drop_oldest_scalars()
            if not self._promises:
                self._promises.append(expect_write(self.writer.path))
            self._has_work.set()

    def close(self, state: str | None) -> None:
        """Try to write what is queued, warn of what is lost, and mark the run with `state`."""
        if self._scalars or self.spikes:
            self._awaits_replacement = False
        self._final_state = state
        if self._thread is None:
            if self._scalars or self._records or self.spikes:
                self._try_writing()
            self._end_run()
            return
        self._last_progress = time.monotonic()
        self._is_closing = True
        self._has_work.set()
        while self._thread.is_alive() and time.monotonic() < self._last_progress + CLOSE_SECONDS:
            self._thread.join(CLOSE_SECONDS / 100)
        if self._thread.is_alive():
            self._warn_of_loss()
        for keep in self._promises:
            keep()

    @property
    def _must_leave_run_alone(self) -> bool:
        return self._awaits_replacement or self._record_was_refused

    def _write_until_closed(self) -> None:
        while not self._is_closing:
            self._has_work.wait(RETRY_SECONDS if self._last_write_failed else None)
            with self._queue_lock:
                self._has_work.clear()
                promises, self._promises = self._promises, []
            try:
                if not self._is_closing:
                    self._try_writing()
            finally:
                for keep in promises:
                    keep()
        last_try = time.monotonic() + CLOSE_SECONDS / 2  # the other half is for marking the run
        while (self._scalars or self._records or self.spikes) and not self._must_leave_run_alone:
            is_worth_retrying = self._try_writing()
            if not is_worth_retrying or time.monotonic() > last_try:
                break
            time.sleep(RETRY_SECONDS)
        self._end_run()

    def _try_writing(self) -> bool:
        """Write what is queued, or else put it back. Return whether it failed only because a store is unreachable."""
        with self._queue_lock:
            if self._must_leave_run_alone:
                return False
            records, scalars = self._being_written = self._records, self._scalars
            self._records, self._scalars = {}, {}
        is_written = False
        try:
            self._write(records, scalars)
            is_written = True
        except (OSError, ValueError, RuntimeError) as error:
            path = self.writer.path
            self._tell("disk", f"Cannot write to {path} ({error}). Training goes on, and the write is retried.")
            return isinstance(error, UnreachableError)
        finally:
            with self._queue_lock:
                self._last_write_failed = not is_written
                self._being_written = {}, {}
                if not is_written:
                    self._put_back(records, scalars)
        return False

    def _write(self, records: Records, scalars: Scalars) -> None:
        writer = self.writer
        if self._last_write_failed:
            self._roll_back()
        if self._rewind_to is not None:
            writer.rewind(self._rewind_to)
            self._rewind_to = None
        for step, record in records.items():
            if step > writer.last_step:
                writer.append(step, record)
                self._steps_in_doubt.add(step)
                self._last_progress = time.monotonic()
        forget_spikes = self.spikes.write(writer)
        too_late = writer.log(scalars)
        if too_late:
            left_out = f"{too_late[0]}: {scalars[too_late[0]]}"
            self._tell("late", f"Scalars of a new step before the last stored one are left out (step {left_out}).")
        self._note_what_is_missing()
        writer.attrs["state"] = "running"
        writer.commit()
        forget_spikes()
        self._steps_in_doubt.clear()
        self._last_progress = time.monotonic()

    def _roll_back(self) -> None:
        """Go back to the last commit. A record that was given up is not missing if that commit has it after all."""
        self.writer.roll_back()
        stored = {step for step in self._steps_in_doubt if step <= self.writer.last_step}
        self._steps_in_doubt.clear()
        with self._queue_lock:
            self._missing_steps = [step for step in self._missing_steps if step not in stored]

    def _put_back(self, records: Records, scalars: Scalars) -> None:
        self._records = records | self._records
        newer_scalars, self._scalars = self._scalars, scalars
        self.add_scalars(newer_scalars)
        self._drop_oldest_records()
        self._drop_oldest_scalars()

    def _drop_oldest_records(self) -> None:
        while len(self._records) > MAX_WAITING:
            step = min(self._records)
            self.mark_missing(step)
            self._tell("behind", f"Too many records wait for {self.writer.path}; from step {step} on, some are lost.")

    def _drop_oldest_scalars(self) -> None:
        """Keep a disk that stays full, or a run that is gone, from using up the training's memory."""
        n_values = sum(map(len, self._scalars.values()))
        for step in sorted(self._scalars):
            if n_values <= MAX_WAITING_VALUES:
                return
            n_values -= len(self._scalars.pop(step))
            self._mark_scalars_missing(step)
            self._tell("dropped", f"Too many scalars wait for {self.writer.path}; from step {step} on, some are lost.")

    def _mark_scalars_missing(self, step: int) -> None:
        steps = [*self._missing_scalars, step]
        self._missing_scalars = [min(steps), max(steps)]

    def _note_what_is_missing(self) -> None:
        attrs = self.writer.attrs
        with self._queue_lock:
            if self._missing_steps:
                attrs["missing_steps"] = sorted({*attrs.get("missing_steps", []), *self._missing_steps})
            if self._missing_scalars:
                attrs["missing_scalars"] = [*attrs.get("missing_scalars", []), self._missing_scalars]
            self._missing_steps, self._missing_scalars = [], []

    def _end_run(self) -> None:
        state = self._final_state
        self._missing_steps += self._records
        if self._last_write_failed:
            self._warn_of_loss()
            for step in self._scalars:
                self._mark_scalars_missing(step)
        self._note_what_is_missing()
        if self._must_leave_run_alone:
            state = None
        elif self._last_write_failed and state is not None:
            state = "interrupted"
        try:
            self.writer.close(state)
        except OSError as error:
            self._tell("lost", f"Cannot mark {self.writer.path} as ended ({error}).")

    def _warn_of_loss(self) -> None:
        with self._queue_lock:
            records, scalars = self._being_written
            steps = sorted({*records, *self._records, *self._missing_steps})
            lost = f"{len(steps)} records and the scalars of {len({*scalars, *self._scalars})} steps"
        which = f" The records are those of steps {listed(steps)}." if steps else ""
        self._tell("lost", f"{self.writer.path} could not be written to the end: {lost} are missing from it.{which}")
