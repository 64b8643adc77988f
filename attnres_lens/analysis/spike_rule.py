"""What counts as a spike in a series of numbers. The findings and the recorder go by the same rule.

A value is a spike if it lies far above its *level*, the median of the few values before it. How far is far depends on
the *noise*, which is taken from the differences between neighbours, so that a trend hardly adds to it. Both are of the
values' logarithms, and neither is moved by a few wild values.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

#: How many earlier values the level is taken from, and how many the noise.
LEVEL_WINDOW, NOISE_WINDOW = 15, 128
#: A steady rise over this many values is allowed for.
TREND_WINDOW = 64
#: In a long series, the noise is taken anew after this many values.
NOISE_STRIDE = 32
#: The upper quartile of the distance between two standard normal values.
QUARTILE_OF_DISTANCES = 1.627
#: The noise of n values is uncertain, so it counts 1 + this / n times.
DOUBT = 8
#: A series has recovered when it is within this many deviations of its level before the spike.
RECOVERED = 2
#: That is looked for among this many values at a time, so that a spike does not cost a pass over a long series.
SEARCHED_AT_ONCE = 4096


@dataclass(frozen=True)
class SpikeRule:
    """How far a value must rise to be a spike."""

    least_ratio: float
    """To its level, however little noise there is."""
    least_history: int
    """With fewer values before it, no value is a spike."""
    calm: int
    """A spike is over when this many values in a row are back, going by their first and their median."""
    deviations: float = 6

    def is_spike(self, earlier: Sequence[float], value: float) -> bool:
        """Return whether a finite value is a spike after the `earlier` ones, which are finite too."""
        if len(earlier) < self.least_history:
            return False
        level = statistics.median(earlier[-LEVEL_WINDOW:])
        if level > 0 and value < level * self.least_ratio:  # this settles most steps of a training in microseconds
            return False
        series = np.array([*earlier[-NOISE_WINDOW:], value])
        heights = _heights(series[series != 0])
        if value == 0 or len(heights) <= self.least_history:
            return False
        rise = heights[-1] - np.median(heights[-LEVEL_WINDOW - 1 : -1])
        return bool(rise > self.least_rise(_noise(heights[:-1])))

    def least_rise(self, noise: np.ndarray) -> np.ndarray:
        """Return how far above its level a logarithm must lie, at this noise."""
        return np.maximum(self.deviations * noise, math.log(self.least_ratio))


LOSS = SpikeRule(least_ratio=1.05, least_history=10, calm=5)
#: For `JUMP_STEPS` steps after an update that was `JUMP` times as large as the last few, less evidence is enough.
LOSS_AFTER_JUMP = replace(LOSS, deviations=2.5)
JUMP, JUMP_STEPS = 5, 3
GRADIENT = SpikeRule(least_ratio=4, least_history=5, calm=2)
UPDATE = SpikeRule(least_ratio=3, least_history=8, calm=1)


@dataclass(frozen=True)
class Spike:
    """One spike of a series."""

    step: int
    """Where it began."""
    step_before: int
    """Of the last value before that."""
    level: float
    peak: float
    peak_step: int
    recovered_step: int | None
    """None if the series had not come back by its end."""
    last_step: int
    """Of the last value that was far above its level."""
    is_lone: bool | None
    """Whether the next steps were well again. None if the series does not have the steps around it."""

    @property
    def ratio(self) -> float:
        """The peak over the level. For a level below 0, it is 1 plus the rise over the level's size."""
        return 1 + (self.peak - self.level) / abs(self.level) if self.level else math.inf


def find_spikes(steps: np.ndarray, values: np.ndarray, rule: SpikeRule, jumps: Sequence[int] = ()) -> list[Spike]:
    """Return the spikes of a series, in order. Values that are 0 or not finite are passed over.

    Args:
        steps: The step of each value.
        values: The series.
        rule: What counts as a spike.
        jumps: For a loss: the steps at which the weights jumped.
    """
    known = np.isfinite(values) & (values != 0)
    if not known.all():
        steps, values = steps[known], values[known]
    if len(values) <= rule.least_history:
        return []
    series = _Series(steps, values, rule)
    high = series.high_places(np.add.outer(np.array(jumps, int), np.arange(1, JUMP_STEPS + 1)).ravel())
    spikes, first = [], 0
    while first < len(high):
        start = series.start_of_rise(high[first])
        recovery = series.recovery(start, high[first])
        last = first
        # A series that stays up has a new level after a while, and what stands out from that is another spike.
        while last + 1 < len(high) and high[last + 1] < min(recovery, high[last] + NOISE_WINDOW):
            last += 1
        spikes.append(series.describe(start, high[last], recovery))
        first = last + 1
    return spikes


def _heights(values: np.ndarray) -> np.ndarray:
    """Return the logarithms. A loss that goes below 0 has none, and is measured in units of its usual size."""
    if values.min(initial=1) < 0:
        return values / np.median(abs(values))
    limits = np.finfo(np.float32)  # which is exact enough, and much quicker for a million steps
    return np.log(values.clip(limits.tiny, limits.max), dtype=np.float32)


def _noise(heights: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the noise in each row."""
    return _noise_of_distances(abs(np.diff(heights)))


def _noise_of_distances(distances: np.ndarray) -> np.ndarray:
    count = distances.shape[-1]
    quartile = (3 * count - 1) // 4
    return np.partition(distances, quartile)[..., quartile] / QUARTILE_OF_DISTANCES * (1 + DOUBT / count)


class _Series:
    """A series with the noise before each of its values. Methods take places, which count the values from 0."""

    def __init__(self, steps: np.ndarray, values: np.ndarray, rule: SpikeRule) -> None:
        self._steps, self._values, self._rule = steps, values, rule
        self._heights = heights = _heights(values)
        self._noise = np.full_like(heights, np.inf)
        distances = abs(np.diff(heights))
        for place in range(rule.least_history, min(NOISE_WINDOW, len(heights))):
            self._noise[place] = _noise_of_distances(distances[: place - 1])
        if len(heights) > NOISE_WINDOW:
            windows = sliding_window_view(distances[:-1], NOISE_WINDOW - 1)[::NOISE_STRIDE]
            repeated = np.repeat(_noise_of_distances(windows), NOISE_STRIDE)
            self._noise[NOISE_WINDOW:] = repeated[: len(heights) - NOISE_WINDOW]

    def high_places(self, steps_after_jumps: np.ndarray) -> list[int]:
        """Return the places of all values that are far above their level, alone or together with the next.

        Tests follow each other. Each is stricter and slower than the one before, and gets only what that one passed.
        """
        places = np.searchsorted(self._steps, steps_after_jumps).clip(max=len(self._steps) - 1)
        after_jumps = places[self._steps[places] == steps_after_jumps]
        floor = self._floor()
        # Of the two values of a high pair, one is at least as high as their mean.
        higher = np.append(np.maximum(self._heights[:-1], self._heights[1:]), self._heights[-1])
        is_suspect = higher - floor > self._rule.least_rise(self._noise / math.sqrt(2))
        is_suspect[after_jumps] = True
        places = np.flatnonzero(is_suspect)
        places = places[self._is_high(places, floor[places], after_jumps)]
        places = places[self._is_high(places, self._levels(places), after_jumps)]
        expected = self._levels(places) + [self._steady_rise(place) for place in places.tolist()]
        return places[self._is_high(places, expected, after_jumps)].tolist()

    def _floor(self) -> np.ndarray:
        """Return the least of the 16 values before each. No level is below it, and it is much quicker to find."""
        floor = np.concatenate([np.full(16, np.inf, self._heights.dtype), self._heights[:-1]])
        for width in (1, 2, 4, 8):  # each pass doubles the window
            floor = np.minimum(floor[width:], floor[:-width])
        return floor

    def _is_high(self, places: np.ndarray, levels: np.ndarray, after_jumps: np.ndarray) -> np.ndarray:
        """Return which of the values at these places are far enough above these levels."""
        heights, noise = self._heights, self._noise[places]
        least_rise = self._rule.least_rise(noise)
        least_alone = np.where(np.isin(places, after_jumps), LOSS_AFTER_JUMP.least_rise(noise), least_rise)
        has_next = places + 1 < len(heights)
        rise, next_rise = heights[places] - levels, heights[places + has_next] - levels
        # The mean of two values has less noise than one. Each must be halfway up, so that one cannot carry the other.
        has_high_mean = (rise + next_rise) / 2 > self._rule.least_rise(noise / math.sqrt(2))
        are_both_up = np.minimum(rise, next_rise) > least_rise / 2
        return (rise > least_alone) | (has_next & has_high_mean & are_both_up)

    def _levels(self, places: np.ndarray) -> np.ndarray:
        """Return the level at each of these places, which are in order."""
        n_early = np.searchsorted(places, LEVEL_WINDOW)
        windows = self._heights[places[n_early:, None] + np.arange(-LEVEL_WINDOW, 0)]
        return np.concatenate([[self._level(place) for place in places[:n_early]], np.median(windows, axis=1)])

    def start_of_rise(self, place: int) -> int:
        """Return where the rise to a high value began: at the first value that was half as far up as a spike."""
        halfway = self._level(place) + self._rule.least_rise(self._noise[place]) / 2
        earliest = max(self._rule.least_history, place - LEVEL_WINDOW // 2)
        while place > earliest and self._heights[place - 1] > halfway:
            place -= 1
        return place

    def recovery(self, start: int, high: int) -> int:
        """Return where the series is back at the level that it had at `start`, or its length if it never is."""
        heights, calm = self._heights, self._rule.calm
        limit = self._level(start) + max(RECOVERED * self._noise[start], math.log(self._rule.least_ratio) / 2)
        for first in range(high + 1, len(heights), SEARCHED_AT_ONCE):
            for place in first + np.flatnonzero(heights[first : first + SEARCHED_AT_ONCE] <= limit):
                if np.median(heights[place : place + calm]) <= limit:
                    return int(place)
        return len(heights)

    def describe(self, start: int, last: int, recovery: int) -> Spike:
        """Return the spike that begins at `start`, and whose last high value is at `last`."""
        steps, values = self._steps, self._values
        peak = start + int(values[start : min(recovery, last + LEVEL_WINDOW)].argmax())
        return Spike(
            step=int(steps[start]),
            step_before=int(steps[start - 1]),
            level=float(np.median(values[max(0, start - LEVEL_WINDOW) : start])),
            peak=float(values[peak]),
            peak_step=int(steps[peak]),
            recovered_step=int(steps[recovery]) if recovery < len(steps) else None,
            last_step=int(steps[last]),
            is_lone=self._is_lone(start),
        )

    def _level(self, place: int) -> float:
        return statistics.median(self._heights[max(0, place - LEVEL_WINDOW) : place].tolist())

    def _steady_rise(self, place: int) -> float:
        """Return how far the level lags behind a series that has long been rising, as while a term is warmed up."""
        half = min(place, TREND_WINDOW) // 2
        earlier, later = np.median(self._heights[place - 2 * half : place].reshape(2, half), axis=1)
        return max(0.0, (later - earlier) / half) * (min(place, LEVEL_WINDOW) + 1) / 2

    def _is_lone(self, start: int) -> bool | None:
        """The next three steps are well if none of them keeps a third of the rise, or more than noise explains."""
        around = self._steps[start - 1 : start + 4]
        if len(around) < 5 or around[-1] - around[0] != 4:
            return None
        rises = self._heights[start : start + 4] - self._level(start)
        return bool(rises[1:].max() < max(rises[0] / 3, 3 * self._noise[start]))
