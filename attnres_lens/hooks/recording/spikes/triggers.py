"""Deciding, while the training runs, which steps get a record of their batch."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from attnres_lens.analysis import spike_rule

LOSS, GRADIENT, NON_FINITE = "loss", "gradient", "non_finite"

#: The most records that one recorder takes for each reason, so that a diverging run cannot fill the disk.
MAX_RECORDS = {LOSS: 16, GRADIENT: 8, NON_FINITE: 1}

#: These are a little quicker than the findings' rules, since a batch that is passed over cannot be had again.
RULES = {
    LOSS: replace(spike_rule.LOSS, deviations=5),
    GRADIENT: replace(spike_rule.GRADIENT, deviations=5, calm=5),
}


class Triggers:
    """Follows the loss and the gradient's norm. Only the first step of a spike sets a record off."""

    def __init__(self) -> None:
        self._earlier: dict[str, list[float]] = defaultdict(list)
        self._last_high: dict[str, int] = {}
        self._n_records: Counter[str] = Counter()
        self._last_jump = -math.inf

    def see_update(self, step: int, jump: float) -> None:
        """Take a step's `update_jump`."""
        if jump > spike_rule.JUMP:
            self._last_jump = step

    def see(self, step: int, series: str, kind: str, value: float) -> str | None:
        """Take a step's value, and return the trigger that it sets off, if any.

        Args:
            step: Its step.
            series: What it is a value of. The logged loss and the returned one are judged apart.
            kind: `LOSS` or `GRADIENT`.
            value: NaN if it is not known, and infinite if it was not finite.
        """
        if not math.isfinite(value):
            return NON_FINITE if math.isinf(value) else None
        earlier, rule = self._earlier[series], RULES[kind]
        if kind == LOSS and step - self._last_jump <= spike_rule.JUMP_STEPS:
            rule = spike_rule.LOSS_AFTER_JUMP
        is_high = rule.is_spike(earlier, value)
        earlier.append(value)
        del earlier[: -spike_rule.NOISE_WINDOW]
        if not is_high:
            return None
        goes_on = step - self._last_high.get(series, -math.inf) <= rule.calm
        self._last_high[series] = step
        return None if goes_on else kind

    def choose(self, triggers: list[str | None]) -> str | None:
        """Return the weightiest of a step's triggers that has a record left."""
        allowed = [kind for kind in (NON_FINITE, LOSS, GRADIENT) if self._n_records[kind] < MAX_RECORDS[kind]]
        return next((kind for kind in allowed if kind in triggers), None)

    def count(self, trigger: str) -> None:
        """Note that a record is taken, or at least tried."""
        self._n_records[trigger] += 1
