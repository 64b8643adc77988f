"""Finding the updates in which some part's weights moved much further than they usually do."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.spike_rule import LEVEL_WINDOW, UPDATE
from attnres_lens.spike_schema import OTHER

#: One jump stands out from another if it went this many times as far.
CLEAR_LEAD = 4
#: A jump to less than this many times the level is slight. A healthy training has such jumps now and then.
SLIGHT = 8


@dataclass(frozen=True)
class Jump:
    """An update in which a part's weights jumped."""

    step: int
    last_step: int
    """The last of the steps in a row in which that part's updates stayed large."""
    part: str
    """The part that jumped furthest."""
    ratio: float
    """Its update over its level."""
    stood_still: bool
    """Whether it had hardly ever moved. Its level is then that of the parts which had."""
    rivals: list[str]
    """The sources and the head whose updates rose so much with it that it does not stand out."""

    @property
    def is_slight(self) -> bool:
        """Whether it may well be harmless."""
        return self.ratio < SLIGHT


def find_jumps(updates: xr.DataArray, first_step: int) -> list[Jump]:
    """Return the jumps from a step on, in order.

    Args:
        updates: `update_ratio`, by step and part. It should begin well before `first_step`, to show what is usual.
        first_step: The first step to search.
    """
    steps, parts, sizes = updates["step"].values, updates["part"].values.tolist(), updates.values
    jumps = [_jump_at(row, steps, parts, sizes) for row in np.flatnonzero(steps >= first_step).tolist()]
    return [jump for jump in jumps if jump is not None]


def _jump_at(row: int, steps: np.ndarray, parts: list[str], sizes: np.ndarray) -> Jump | None:
    """Return the jump in one row of `sizes`, if it has one.

    An update of 0 says nothing about a part's level. It is that of a skipped step, of a frozen part, or of a sample
    which the batch did not reach.
    """
    now, earlier = sizes[row], sizes[:row]
    is_new_high = now > np.fmax.reduce(earlier[-LEVEL_WINDOW:], initial=0)
    least_move = np.fmin.reduce(np.where(earlier > 0, earlier, np.inf), initial=np.inf)
    may_have_stood_still = (earlier == 0).any(axis=0)
    if not (is_new_high & ((now >= UPDATE.least_ratio * least_move) | may_have_stood_still)).any():
        return None  # this settles most rows, without a look at each part

    moves = [column[np.isfinite(column) & (column > 0)] for column in earlier.T]
    has_level = np.array([len(moved) >= UPDATE.least_history for moved in moves])
    if not has_level.any():
        return None
    levels = np.zeros(len(parts))
    levels[has_level] = [np.median(moves[column][-LEVEL_WINDOW:]) for column in np.flatnonzero(has_level)]
    levels[~has_level] = np.median(levels[has_level])
    ratios = np.where(is_new_high, now / levels, 0)

    def has_jumped(column: int) -> bool:
        if has_level[column] and np.isfinite(now[column]):
            return UPDATE.is_spike(moves[column].tolist(), float(now[column]))
        return bool(may_have_stood_still[column] or np.isinf(now[column]))

    jumped = [column for column in np.flatnonzero(ratios >= UPDATE.least_ratio).tolist() if has_jumped(column)]
    if not jumped:
        return None
    furthest = max(jumped, key=lambda column: ratios[column])
    is_close = (ratios - 1) * CLEAR_LEAD >= ratios[furthest] - 1
    # A sublayer's norm and query count as `other`, so that part jumps a little whenever a whole sublayer does.
    rivals = [parts[column] for column in np.flatnonzero(is_close) if parts[column] not in (parts[furthest], OTHER)]
    stays_large = np.logical_and.accumulate(sizes[row + 1 :, furthest] >= UPDATE.least_ratio * levels[furthest])
    return Jump(
        step=int(steps[row]),
        last_step=int(steps[row + stays_large.sum()]),
        part=parts[furthest],
        ratio=float(ratios[furthest]),
        stood_still=not has_level[furthest],
        rivals=rivals,
    )
