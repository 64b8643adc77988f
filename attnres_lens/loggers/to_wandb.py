"""Records in Weights & Biases.

W&B keeps one row for each of its steps, and drops whatever is logged to an earlier one. Records come late, so they
carry their own step as a value, which their charts use as the x-axis.

Ending a row moves W&B's step on, after which the loop's own `log(..., step=n)` could be dropped. So a record is added
to the row that is open, and the loop ends it. A row holds one record, and further ones wait for the next rows.
"""

import atexit
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import xarray as xr

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.loggers.contents import PER_SUBLAYER, PREFIX, Contents, checked_variables

STEP = f"{PREFIX}/step"
#: With this many records waiting, the loop logs too rarely to carry them.
MANY_WAITING = 16


class WandbLogger:
    """Shows each record in W&B, along `depth/step`: headline numbers, values per sublayer, and heatmaps.

        al.Recorder(model, "runs/mine.zarr", loggers=[al.WandbLogger()])

    It leaves W&B's own step alone, so each record goes out with a row that your loop logs. Those that are still
    waiting go out when the W&B run finishes.

    Args:
        run: What `wandb.init` returned. By default, the run that is active when the first record comes.
        variables: Those of the record to log for each sublayer. Of a statistic, the median over tokens is logged.
        own_rows: Send each record at once, as a row of its own, which adds 1 to W&B's step. This suits a loop that
            never passes `step=` to W&B, and one that logs nothing.
    """

    def __init__(self, run: Any = None, *, variables: Sequence[str] = PER_SUBLAYER, own_rows: bool = False) -> None:
        import wandb

        self._wandb, self._run, self._own_rows = wandb, run, own_rows
        self._variables = checked_variables(variables)
        self._defined: set[str] = set()
        self._waiting: deque[Contents] = deque()
        self._row_in_use: int | None = None
        """W&B's step of the latest row that holds a record."""

    def log_record(self, step: int, record: xr.Dataset) -> None:
        """Log one record. The recorder calls this, and so can you with a record from `al.capture`.

        Args:
            step: The step that the record is of, however late it comes.
            record: One record.
        """
        if self._run is None:
            self._run = self._wandb.run
        if self._run is None:
            raise InputError("No W&B run is active. Call wandb.init() first, on the rank that writes the run.")
        if self._run.disabled:
            return
        contents = Contents.of(step, record, self._variables)
        if self._own_rows:
            self._run.log(self._row(contents))
            return
        if self._row_in_use is None:
            self._send_rest_at_finish()
        self._waiting.append(contents)
        if self._run.step != self._row_in_use:
            self._add_to_open_row()
        elif len(self._waiting) == MANY_WAITING:
            message = (
                f"{MANY_WAITING} records are waiting for your loop to log to W&B, and will be sent when its run "
                "finishes. If the loop never passes step= to W&B, use WandbLogger(own_rows=True) to see them at once."
            )
            warnings.warn(message, LensWarning, stacklevel=2)

    def _add_to_open_row(self) -> None:
        self._run.log(self._row(self._waiting.popleft()), commit=False)
        self._row_in_use = self._run.step

    def _row(self, contents: Contents) -> dict[str, Any]:
        """Return what to log, and tell W&B the x-axis of each name that is new."""
        images = {name: self._wandb.Image(image) for name, image in contents.heatmaps().items()}
        row = contents.numbers | images
        if not self._defined:
            self._run.define_metric(STEP, hidden=True)
        for name in row:
            if name not in self._defined:  # one by one, since a pattern could lose to the trainers' "*"
                self._run.define_metric(name, step_metric=STEP)
                self._defined.add(name)
        return row | {STEP: contents.step}

    def _send_rest_at_finish(self) -> None:
        """Arrange for the waiting records to go out when the run finishes, or else when the process ends."""
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        self._run._teardown_hooks.append(TeardownHook(self._send_rest, TeardownStage.EARLY))
        atexit.register(self._send_rest)

    def _send_rest(self) -> None:
        """The loop has logged its last, so rows can be ended freely."""
        atexit.unregister(self._send_rest)
        while self._waiting:
            if self._run.step == self._row_in_use:
                self._run.log({}, commit=True)
            self._add_to_open_row()
