"""Logged scalars in a run: one array for each name, with a row for each step at which anything was logged."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from attnres_lens.errors import InputError
from attnres_lens.store.root import METADATA
from attnres_lens.store.table import Column, Table

ScalarsByStep = Mapping[int, Mapping[str, float]]

FORBIDDEN_IN_A_PATH = re.compile(r'[/\\:*?"<>|\x00-\x1f]')
MAX_NAME_BYTES = 200


def scalar_key(name: str) -> str:
    """Return the name of a scalar's array: slashes and other signs that a path cannot hold become dots."""
    key = FORBIDDEN_IN_A_PATH.sub(".", name)
    if not key.strip(". ") or key in ("step", METADATA) or key.startswith("__") or len(key.encode()) > MAX_NAME_BYTES:
        raise InputError(f"{name!r} cannot be a scalar's name in a run. Choose another.")
    return key


def write_scalars(table: Table, scalars: ScalarsByStep) -> list[int]:
    """Write scalars into their steps' rows, and return the steps that came too late to get a row.

    A row cannot go between stored ones, since moving those would not be atomic.
    """
    last_step = table.last_step
    row_of_step = table.find_rows([step for step in scalars if step <= last_step])
    too_late = [step for step in scalars if step <= last_step and step not in row_of_step]
    new_steps = sorted(step for step in scalars if step > last_step)
    new_rows = np.arange(table.length, table.length + len(new_steps))
    row_of_step.update(zip(new_steps, new_rows.tolist(), strict=True))

    cells_by_name: dict[str, dict[int, float]] = defaultdict(dict)
    for step, row in row_of_step.items():
        for name, value in scalars[step].items():
            cells_by_name[name][row] = value
    if not cells_by_name:
        return too_late

    columns = {}
    for name, cells in cells_by_name.items():
        rows, values = np.fromiter(cells, np.int64), np.fromiter(cells.values(), np.float64)
        columns[scalar_key(name)] = Column(rows, values, ("step",), {"long_name": name})
    columns["step"] = Column(new_rows, np.array(new_steps, np.int64), ("step",), {})
    table.put(columns, table.length + len(new_steps))
    return too_late


def first_nan_steps(scalars: ScalarsByStep) -> dict[str, int]:
    """Return the first step at which each name is NaN. In its array, that looks as if nothing had been logged."""
    first: dict[str, int] = {}
    for step in sorted(scalars):
        for name, value in scalars[step].items():
            if math.isnan(value):
                first.setdefault(name, int(step))
    return first
