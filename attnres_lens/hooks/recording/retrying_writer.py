"""Getting records and scalars into a run, without ever stopping the training for the disk's sake."""

from collections.abc import Callable, Mapping

import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.store import RunWriter

#: While writes fail, at most this many records and this many logged values wait in memory.
MAX_WAITING = 16
MAX_WAITING_VALUES = 1_000_000


class RetryingWriter:
    """Keeps what cannot be written for the next try. If too much is waiting, the oldest is given up.

    Args:
        writer: The open run.
        tell: Called as `tell(topic, message)` to warn the user.
    """

    def __init__(self, writer: RunWriter, tell: Callable[[str, str], None]) -> None:
        self.writer = writer
        self._tell = tell
        self._records: dict[int, xr.Dataset] = {}
        self._scalars: dict[int, dict[str, float]] = {}
        self._missing_steps: list[int] = []
        self._rewind_to: int | None = None
        self._last_write_failed = False
        self._awaits_replacement = False
        self._record_was_refused = False

    def replace_from(self, step: int) -> None:
        """Rewind the run to this step, but not before the loop has something valid to put in its place."""
        if self.writer.holds_from(step):
            self._rewind_to = step
            self._awaits_replacement = True

    def add_record(self, step: int, record: xr.Dataset) -> None:
        """Queue a record. One that does not fit the run is an `InputError`, and nothing more is written after it."""
        try:
            self.writer.require_fitting(step, record)
        except InputError:
            self._record_was_refused = True
            raise
        self._awaits_replacement = False
        self._records[step] = record
        if len(self._records) > MAX_WAITING:
            self.mark_missing(min(self._records))

    def add_scalars(self, scalars: Mapping[int, Mapping[str, float]]) -> None:
        """Queue scalars, by step and name."""
        for step, values in scalars.items():
            self._scalars.setdefault(step, {}).update(values)

    def mark_missing(self, step: int) -> None:
        """List a step among those whose record was lost."""
        self._records.pop(step, None)
        self._missing_steps.append(step)

    def send(self) -> None:
        """Write and commit all that is queued. If that fails, warn and keep it."""
        if self._must_leave_run_alone:
            return
        try:
            self._write_queued()
        except (OSError, ValueError, RuntimeError) as error:
            self._last_write_failed = True
            path = self.writer.path
            self._tell("disk", f"Cannot write to {path} ({error}). Training goes on, and the write is retried.")
            self._drop_oldest_scalars()
        else:
            self._last_write_failed = False
            self._records.clear()
            self._scalars.clear()

    def close(self, state: str | None) -> None:
        """Try once more to write what is queued, warn of what is lost, and mark the run with `state`."""
        if self._scalars:
            self._awaits_replacement = False
        if self._scalars or self._records:
            self.send()
        if self._last_write_failed:
            lost = f"{len(self._records)} records and the scalars of {len(self._scalars)} steps"
            self._tell("lost", f"{self.writer.path} could not be written to the end: {lost} are missing from it.")
        self._missing_steps += self._records
        self._note_missing_steps()
        if self._must_leave_run_alone:
            state = None
        elif self._last_write_failed and state is not None:
            state = "interrupted"
        try:
            self.writer.close(state)
        except OSError as error:
            self._tell("lost", f"Cannot mark {self.writer.path} as ended ({error}).")

    @property
    def _must_leave_run_alone(self) -> bool:
        return self._awaits_replacement or self._record_was_refused

    def _write_queued(self) -> None:
        writer = self.writer
        if self._last_write_failed:
            writer.roll_back()
        if self._rewind_to is not None:
            writer.rewind(self._rewind_to)
            self._rewind_to = None
        for step, record in self._records.items():
            if step > writer.last_step:  # a commit can succeed and still report an error
                writer.append(step, record)
        too_late = writer.log(self._scalars)
        if too_late:
            left_out = f"{too_late[0]}: {self._scalars[too_late[0]]}"
            self._tell("late", f"Scalars of a new step before the last stored one are left out (step {left_out}).")
        self._note_missing_steps()
        writer.attrs["state"] = "running"
        writer.commit()

    def _drop_oldest_scalars(self) -> None:
        """Keep a disk that stays full, or a run that is gone, from using up the training's memory."""
        n_values = sum(map(len, self._scalars.values()))
        for step in sorted(self._scalars):
            if n_values <= MAX_WAITING_VALUES:
                return
            n_values -= len(self._scalars.pop(step))
            self._tell("dropped", f"Too many scalars wait for {self.writer.path}; from step {step} on, some are lost.")

    def _note_missing_steps(self) -> None:
        if self._missing_steps:
            noted = self.writer.attrs.get("missing_steps", [])
            self.writer.attrs["missing_steps"] = sorted({*noted, *self._missing_steps})
            self._missing_steps.clear()
