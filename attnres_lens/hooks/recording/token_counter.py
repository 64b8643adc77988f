"""Counting the tokens trained on so far, when only the recorded steps are seen."""

import math
from dataclasses import dataclass

from attnres_lens.hooks.recording.step_order import StepPlace


@dataclass
class TokenCounter:
    """Steps between records are taken to be as large as the recorded ones, as long as those are alike and unpadded."""

    last_step: int | None = None
    seen_before_last: float = math.nan
    last_size: float | None = None
    is_regular: bool = True

    def before(self, place: StepPlace, size: float, is_padded: bool) -> float:
        """Return the tokens before a step that has `size` of them; NaN if they cannot be known."""
        self.is_regular &= not is_padded and self.last_size in (None, size)
        if self.last_step is None:
            n_unseen_steps = place.step - place.first_step
            seen = 0.0 if place.first_step <= 1 else math.nan
        else:
            n_unseen_steps = place.step - self.last_step - 1
            seen = self.seen_before_last + (size if self.last_size is None else self.last_size)
        if n_unseen_steps:
            seen += n_unseen_steps * size if self.is_regular and place.consecutive else math.nan
        self.last_step, self.seen_before_last, self.last_size = place.step, seen, size
        return seen
