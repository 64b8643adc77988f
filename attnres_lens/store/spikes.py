"""What `spikes=True` stores: a row for every step, the peaks of each stretch of those, and the records of spikes."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.spike_schema import OF_STEPS, PART, PEAKS, SPIKES, STEPS, STRETCH
from attnres_lens.store.table import Table
from attnres_lens.store.writer import RunWriter

#: While writes fail, the rows of at most this many steps wait in memory.
MAX_WAITING_ROWS = 50_000


@dataclass
class StepRow:
    """What is known of one step. The fields after `parts` are the variables of `OF_STEPS`."""

    step: int
    parts: Sequence[str]
    loss: float
    grad_norm: np.ndarray
    model_grad_norm: float
    update_ratio: np.ndarray
    update_jump: float = math.nan


def append_steps(writer: RunWriter, rows: Sequence[StepRow]) -> None:
    """Add rows in one write. Those whose step does not come after all earlier ones are left out."""
    if not rows:
        return
    new_rows, last_step = [], writer._table(STEPS).last_step
    for row in rows:
        if row.step > last_step:
            new_rows.append(row)
            last_step = row.step
    if new_rows:
        values = {name: [getattr(row, name) for row in new_rows] for name in OF_STEPS}
        append_table(writer, step_table([row.step for row in new_rows], new_rows[0].parts, values))


def append_table(writer: RunWriter, rows: xr.Dataset) -> None:
    """Add what `step_table` has made of some later steps."""
    steps = writer._table(STEPS)
    steps.write(rows, steps.length)
    _add_peaks(steps, writer._table(PEAKS), rows["part"].values.tolist())


def step_table(steps: Sequence[int] | np.ndarray, parts: Sequence[str], values: dict) -> xr.Dataset:
    """Give arrays of `OF_STEPS` their dimensions and definitions."""
    with np.errstate(over="ignore"):
        arrays = {name: np.asarray(array, np.float32) for name, array in values.items()}
    variables = {name: (("step", *OF_STEPS[name].dims), array, OF_STEPS[name].attrs) for name, array in arrays.items()}
    return xr.Dataset(variables, {"step": np.array(steps, np.int64), "part": ("part", list(parts), PART.attrs)})


def _add_peaks(steps: Table, peaks: Table, parts: Sequence[str]) -> None:
    """Store the greatest values of each stretch that has become whole, so that a long run is read from few rows.

    A stretch goes under its last step. A rewind therefore takes it out whenever it takes any of its rows.
    """
    start, stop = peaks.length * STRETCH, steps.length // STRETCH * STRETCH
    if start >= stop:
        return
    starts = np.arange(0, stop - start, STRETCH)
    greatest = {name: np.fmax.reduceat(steps.arrays[name].read(start, stop), starts) for name in OF_STEPS}
    last_steps = steps.arrays["step"].read(start, stop)[STRETCH - 1 :: STRETCH]
    peaks.write(step_table(last_steps, parts, greatest), peaks.length)


class WaitingSpikes:
    """Rows and records that wait to be written. One thread may add to them while another writes."""

    def __init__(self) -> None:
        self.rows: deque[StepRow] = deque(maxlen=MAX_WAITING_ROWS)
        self.records: dict[int, xr.Dataset] = {}

    def __bool__(self) -> bool:
        return bool(self.rows or self.records)

    def write(self, writer: RunWriter) -> Callable[[], None]:
        """Write all that waits. It goes on waiting until the returned function is called, after the commit."""
        rows, records = list(self.rows), dict(self.records)
        append_steps(writer, rows)
        for step, record in records.items():
            if step > writer._table(SPIKES).last_step:
                writer.extend(SPIKES, step, record)

        def forget() -> None:
            written = set(map(id, rows))
            while self.rows and id(self.rows[0]) in written:
                self.rows.popleft()
            for step in records:
                del self.records[step]

        return forget
