"""Tokens trained on so far, when only the recorded steps are counted."""

import math
from dataclasses import dataclass


@dataclass
class TokenCounter:
    """Steps between records are taken to be as large as the recorded ones, as long as those are alike and unpadded."""

    step: int | None = None
    seen: float = math.nan
    size: float | None = None
    regular: bool = True

    def before(self, step: int, size: float, padded: bool, first_step: int, consecutive: bool) -> float:
        """Tokens before `step`, which has `size` of them; NaN if they cannot be known."""
        self.regular &= not padded and self.size in (None, size)
        if self.step is None:
            skipped, known = step - first_step, 0.0 if first_step <= 1 else math.nan
        else:
            skipped, known = step - self.step - 1, self.seen + (size if self.size is None else self.size)
        if skipped:
            known += skipped * size if self.regular and consecutive else math.nan
        self.step, self.seen, self.size = step, known, size
        return known
