"""The recorder's way to its run: reports and scalars go in on the training thread, and are written on another."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import xarray as xr

from attnres_lens.analysis import headline
from attnres_lens.errors import LensWarning
from attnres_lens.hooks.recording.jobs import Jobs
from attnres_lens.hooks.recording.logbook import Logbook
from attnres_lens.hooks.recording.lost_step import OtherRankFailed
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.meeting import Meeting, WholeStep
from attnres_lens.hooks.recording.ranks import Ranks
from attnres_lens.hooks.recording.record_builder import RecordBuilder
from attnres_lens.hooks.recording.step_order import StepPlace
from attnres_lens.hooks.recording.step_report import StepReport
from attnres_lens.store import expect_write
from attnres_lens.store.spikes import StepRow

OnRecord = Callable[[int, dict[str, float]], Any]
ScalarArrival = Callable[[], Mapping[int, Mapping[str, float]]]
#: Scalars on their way to the host, and what to call once they are written.
Flush = tuple[ScalarArrival, Callable[[], None]]


class RunFeed:
    """Gathers the ranks' reports and has the writing rank store them. Every rank makes one.

    Args:
        ranks: The processes that record together.
        meeting: How their reports become one.
        open_run: Makes the record builder on the writing rank, given a way to warn. Its refusal is raised on all.
        background: Do not wait for records to be written.
        on_record: The user's callback.
        loggers: Each gets every whole record.
    """

    def __init__(
        self,
        ranks: Ranks,
        meeting: Meeting,
        open_run: Callable[[Callable[[str, str], None]], RecordBuilder],
        background: bool,
        on_record: OnRecord | None,
        loggers: Sequence[Any] = (),
    ) -> None:
        self._ranks, self._on_record, self._loggers = ranks, on_record, list(loggers)
        self._meeting, self._jobs = meeting, Jobs(background)
        self._logbook = Logbook()
        self._told: set[str] = set()
        self._has_begun = False
        self._queued_flushes: list[Flush] | None = None
        self._lock = threading.Lock()
        self._builder: RecordBuilder | None = None

        def open_on_writer() -> None:
            if ranks.writes:
                self._builder = open_run(self.tell)

        try:
            ranks.each(open_on_writer)
        except BaseException:
            self._jobs.drain()
            raise

    def begin(self, step: int) -> None:
        """Note the loop's first step."""
        if self._builder is not None:
            self._submit(partial(self._begin, self._builder, step))

    def add_report(self, place: StepPlace, report: StepReport, conversation: Conversation) -> None:
        """Send this rank's report of a step to meet the others' in this conversation."""
        self._submit(partial(self._write, place, report.leave_device(), conversation, self._logbook.take()))

    def log(self, step: int, scalars: Mapping[str, Any]) -> None:
        """Keep scalars, and send them on when it is time."""
        self._logbook.add(step, scalars, keep=self._ranks.writes)
        if self._logbook.is_due:
            self.flush(but_newest=True)  # the newest step waits, so that the one before it can still be logged

    def add_step(self, row: StepRow) -> None:
        """On the writing rank, keep a step's row. It is written with the scalars."""
        assert self._builder is not None
        self._builder.writer.spikes.rows.append(row)
        if self._logbook.is_due:
            self.flush(but_newest=True)

    def add_spike(self, step: int, record: xr.Dataset) -> None:
        """On the writing rank, have the record of a spike written now, since the training may not last."""
        assert self._builder is not None
        self._builder.writer.spikes.records[step] = record
        self.flush(but_newest=True)

    def flush(self, but_newest: bool = False) -> None:
        """Hand the waiting scalars to the writing thread, and never wait for it."""
        if self._builder is None:
            return
        written = (lambda: None) if self._jobs.background else expect_write(self._builder.run.path)
        flush = self._logbook.take(but_newest), written
        with self._lock:
            if self._queued_flushes is not None:  # a job is waiting already, and takes these too
                self._queued_flushes.append(flush)
                return
            flushes = self._queued_flushes = [flush]
        self._jobs.submit(partial(self._write_flushes, self._builder, flushes), wait=False)

    def _submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._queued_flushes = None  # later scalars must not overtake this job
        self._jobs.submit(job)

    def tell(self, topic: str, message: str) -> None:
        """From any thread, warn once of each kind of trouble. The warning comes with the next `deliver`."""
        if topic not in self._told:
            self._told.add(topic)
            self._jobs.reply(partial(warnings.warn, message, LensWarning, stacklevel=2))

    def deliver(self) -> None:
        """On the training thread, raise the warnings and errors that are waiting, and call `on_record`."""
        self._jobs.deliver()

    def close(self, state: str, unfinished_step: int | None, attrs: Mapping[str, Any]) -> None:
        """Write all that is waiting, with these further attributes, and end the run in this state."""
        self._ranks.leave(has_failed=state != "finished")
        if self._builder is not None:
            scalars = self._logbook.take()
            self._jobs.submit(partial(self._add_last, self._builder, scalars, unfinished_step, attrs))
            self._jobs.submit(partial(self._builder.writer.close, state))
        self._jobs.drain()
        self._ranks.close()
        self._jobs.deliver()

    def _show_to_loggers(self, step: int, record: xr.Dataset) -> None:
        for number, logger in enumerate(self._loggers):
            try:
                logger.log_record(step, record)
            except Exception as error:
                message = f"{type(logger).__name__} could not log step {step} ({type(error).__name__}: {error})."
                self.tell(f"logger {number}", f"{message} Training and recording go on.")

    # The methods below run on the writing thread.

    def _begin(self, builder: RecordBuilder, step: int) -> None:
        self._has_begun = True
        builder.begin(step)

    def _meet(self, report: StepReport, conversation: Conversation) -> WholeStep | str | None:
        """Return the whole step on the writing rank, or on any rank the reason why there is none."""
        fault: Exception | str | None = OtherRankFailed(report.fault) if report.is_fault_of_another else report.fault
        try:
            if fault is None:
                return self._meeting.hold(conversation, report)
        except Exception as error:
            fault = error
        finally:
            conversation.end(fault)
        return conversation.describe(fault)

    def _write(
        self, place: StepPlace, arrival: Callable[[], StepReport], conversation: Conversation, scalars: ScalarArrival
    ) -> None:
        outcome = self._meet(arrival(), conversation)
        if self._builder is None or outcome is None:
            return
        record = None
        if isinstance(outcome, str):
            self._builder.lose(place.step, outcome)
        else:
            record = self._builder.add(place, outcome)
        self._builder.writer.add_scalars(scalars())
        self._builder.writer.send()
        if record is not None and self._loggers:
            self._jobs.reply(partial(self._show_to_loggers, place.step, record))
        if record is not None and self._on_record is not None:
            self._jobs.reply(partial(self._on_record, place.step, headline(record)))

    def _write_flushes(self, builder: RecordBuilder, flushes: list[Flush]) -> None:
        with self._lock:
            if self._queued_flushes is flushes:
                self._queued_flushes = None
        try:
            for arrival, _ in flushes:
                builder.writer.add_scalars(arrival())
            # Before the loop's first step, a resumed run does not know yet which of its rows will be replaced.
            if self._has_begun or not builder.run.resumed:
                builder.writer.send()
        finally:
            for _, written in flushes:
                written()

    def _add_last(
        self, builder: RecordBuilder, scalars: ScalarArrival, unfinished_step: int | None, attrs: Mapping[str, Any]
    ) -> None:
        if unfinished_step is not None:
            builder.writer.mark_missing(unfinished_step)
        builder.run.attrs |= attrs
        builder.writer.add_scalars(scalars())
