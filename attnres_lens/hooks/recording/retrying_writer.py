"""Getting records and scalars into a run, without ever stopping the training for the disk's sake."""

from collections.abc import Callable, Mapping

import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.store import RunWriter

MAX_WAITING = 16


class RetryingWriter:
    """What cannot be written waits for the next try. Of too many waiting records, the oldest are marked missing."""

    def __init__(self, writer: RunWriter, tell: Callable[[str, str], None]) -> None:
        self.writer = writer
        self._rewind_to: int | None = None
        self._tell = tell
        self._records: dict[int, xr.Dataset] = {}
        self._scalars: dict[int, dict[str, float]] = {}
        self._missing: list[int] = []
        self._failed = self._held = self._refused = False

    def replace_from(self, step: int) -> None:
        """Rewind the run, but not before the loop has something valid to put in its place."""
        if self.writer.holds_from(step):
            self._rewind_to, self._held = step, True

    def add_record(self, step: int, record: xr.Dataset) -> None:
        try:
            self.writer.require_fitting(step, record)
        except InputError:
            self._refused = True
            raise
        self._held = False
        self._records[step] = record
        if len(self._records) > MAX_WAITING:
            self.mark_missing(min(self._records))

    def add_scalars(self, scalars: Mapping[int, Mapping[str, float]]) -> None:
        for step, values in scalars.items():
            self._scalars.setdefault(step, {}).update(values)

    def mark_missing(self, step: int) -> None:
        self._records.pop(step, None)
        self._missing.append(step)

    def send(self) -> None:
        writer = self.writer
        if self._held or self._refused:
            return
        try:
            if self._failed:
                writer.roll_back()
            if self._rewind_to is not None:
                if shelf := writer.rewind(self._rewind_to):
                    writer.attrs.setdefault("set_aside", []).append(shelf.relative_to(writer.path.parent).as_posix())
                self._rewind_to = None
            for step, record in self._records.items():
                if step > writer.last_step:  # a commit can succeed and still report an error
                    writer.append(step, record)
            if late := writer.log(self._scalars):
                left_out = f"{late[0]}: {self._scalars[late[0]]}"
                self._tell("late", f"Scalars of a new step before the last stored one are left out (step {left_out}).")
            self._note_missing()
            writer.attrs["state"] = "running"
            writer.commit()
        except (OSError, ValueError, RuntimeError) as error:
            self._failed = True
            self._tell("disk", f"Cannot write to {writer.path} ({error}). Training goes on, and the write is retried.")
        else:
            self._failed = False
            self._records.clear()
            self._scalars.clear()

    def close(self, state: str | None) -> None:
        self._held &= not self._scalars
        if self._scalars or self._records:
            self.send()
        if self._held or self._refused:  # the run is as it was found
            state = None
        lost = f"{len(self._records)} records and the scalars of {len(self._scalars)} steps"
        if self._failed:
            self._tell("lost", f"{self.writer.path} could not be written to the end: {lost} are missing from it.")
        self._missing += self._records
        self._note_missing()
        try:
            self.writer.close("interrupted" if self._failed and state else state)
        except OSError as error:
            self._tell("lost", f"Cannot mark {self.writer.path} as ended ({error}).")

    def _note_missing(self) -> None:
        if self._missing:
            self.writer.attrs["missing_steps"] = sorted({*self.writer.attrs.get("missing_steps", []), *self._missing})
            self._missing.clear()
