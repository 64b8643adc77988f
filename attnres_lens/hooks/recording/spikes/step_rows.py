"""On the writing rank: each step's row from the ranks' shares, and whether that step needs a record."""

import math
from collections import deque

import numpy as np

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.recording.run_feed import RunFeed
from attnres_lens.hooks.recording.spikes.parts import part_names
from attnres_lens.hooks.recording.spikes.shares import StepShare
from attnres_lens.hooks.recording.spikes.stored_loss import LossChooser
from attnres_lens.hooks.recording.spikes.triggers import GRADIENT, LOSS, NON_FINITE, Triggers
from attnres_lens.schema import listed
from attnres_lens.spike_schema import HEAD
from attnres_lens.store.spikes import StepRow

#: The two ways in which a step's loss can become known.
LOGGED, RETURNED = "logged loss", "returned loss"
#: `update_jump` compares an update with this many before it.
RECENT_UPDATES = 8


class StepRows:
    """Makes the rows. Each waits for the next step, which shows how far the optimizer moved the weights.

    Args:
        wiring: The whole model's.
        is_pipeline: Whether the model is split into stages.
        feed: Takes the finished rows.
    """

    def __init__(self, wiring: Wiring, is_pipeline: bool, feed: RunFeed) -> None:
        self.triggers = Triggers()
        self.loss_follows_in_time = False
        """Whether the loop logs its loss after the step and before the weights move."""
        self._parts, self._feed = part_names(wiring), feed
        self._is_tied_across_stages = is_pipeline and wiring.sources[0].tied
        self._open: StepRow | None = None
        self._open_losses: dict[str, float] = {}
        """What is known so far of the loss of the row that waits, under `LOGGED` and `RETURNED`."""
        self._loss_chooser = LossChooser()
        self._last_logged_late: int | None = None
        self._recent_updates: deque[np.ndarray] = deque(maxlen=RECENT_UPDATES)

    def add(self, step: int, whole: StepShare, is_scaled: bool) -> str | None:
        """Begin a step's row, end the one before, and return the trigger of a record if the step needs one."""
        n_parts = len(self._parts)
        if self._open is not None and self._open.step == step - 1:
            self._add_update(self._open, whole.update_ratios(n_parts))
        if self._open is not None and self._open.step != step:  # the same step again takes the place of its first try
            self.close()
        by_part, of_model = self._gradient_norms(whole, is_scaled)
        self._open = StepRow(step, self._parts, math.nan, by_part, of_model, np.full(n_parts, np.nan))
        self._open_losses = {series: _stored(total / count) for series, (total, count) in whole.losses.items()}
        triggers = [self.triggers.see(step, series, LOSS, value) for series, value in self._open_losses.items()]
        by_gradient = self.triggers.see(step, GRADIENT, GRADIENT, of_model)
        # Healthy gradients jump now and then, so they only stand in for a loss that will not be known in time.
        loss_will_follow = self.loss_follows_in_time and self._last_logged_late == step - 1
        if by_gradient == NON_FINITE or not (self._open_losses or loss_will_follow):
            triggers.append(by_gradient)
        return self.triggers.choose(triggers)

    def add_loss(self, step: int, loss: float) -> str | None:
        """Take a loss that was logged after its step, and return a trigger as `add` does."""
        if self._open is None or self._open.step != step or self._last_logged_late == step:
            return None
        self._last_logged_late, self._open_losses[LOGGED] = step, _stored(loss)
        return self.triggers.choose([self.triggers.see(step, LOGGED, LOSS, _stored(loss))])

    def close(self) -> None:
        """Send the row that waits."""
        if self._open is not None:
            losses = self._open_losses
            self._open.loss = self._loss_chooser.choose(losses.get(LOGGED, math.nan), losses.get(RETURNED, math.nan))
            self._feed.add_step(self._open)
            self._open = None

    def _add_update(self, row: StepRow, ratios: np.ndarray) -> None:
        row.update_ratio = ratios
        if len(self._recent_updates) == RECENT_UPDATES:
            largest = np.fmax.reduce(self._recent_updates)
            has_moved = (largest > 0) & (largest < np.inf)
            jumps = ratios / np.where(has_moved, largest, np.nan)
            row.update_jump = float(np.fmax.reduce(jumps))
            self.triggers.see_update(row.step, row.update_jump)
        self._recent_updates.append(ratios)

    def _gradient_norms(self, whole: StepShare, is_scaled: bool) -> tuple[np.ndarray, float]:
        norms, is_unfit = whole.gradient_norms(len(self._parts))
        if is_scaled and np.isinf(norms).any():  # the scaler skips such a step, and that is how it works
            return norms * np.nan, math.nan
        if self._is_tied_across_stages:
            is_unfit[[0, self._parts.index(HEAD)]] = True  # the first part is the embedding
        if is_unfit.any():
            names = listed(np.array(self._parts)[is_unfit])
            message = f"The ranks' gradients of {names} differ, or have not been added up."
            self._feed.tell(
                "spikes: ranks", f"{message} Under spikes=True their norms, and the whole model's, are NaN."
            )
            return np.where(is_unfit, np.nan, norms), math.nan
        of_model = math.sqrt(np.nansum(norms**2))
        if of_model == 0:
            message = (
                "The gradient was absent or zero as a step's backward pass ended, as with a batch without targets, or "
                "an optimizer inside that pass. Under spikes=True the norms of such steps are NaN."
            )
            self._feed.tell("spikes: none", message)
            return norms * np.nan, math.nan
        return norms, of_model


def _stored(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf
