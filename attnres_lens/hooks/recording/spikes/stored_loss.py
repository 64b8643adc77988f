"""Choosing the loss that a step's row stores, where the loop has logged one and the model has returned one."""

import math

#: Two losses count as the same if they are within this share of each other.
SAME_LOSS = 0.01


class LossChooser:
    """Keeps to one of the two losses for a whole training.

    They may differ: the logged one may be a mean over steps, be in bits, or have further terms. A curve that changed
    from one to the other would have spikes that never were. The logged one is taken if the first two steps have it.
    """

    def __init__(self) -> None:
        self._n_steps = 0
        self._takes_logged = True
        self._were_the_same = False

    def choose(self, logged: float, returned: float) -> float:
        """Return the next step's loss. Each argument is NaN if it is not known, and infinite if it was not finite."""
        self._n_steps += 1
        if self._n_steps <= 2 and math.isnan(logged):
            self._takes_logged = False
        if math.isinf(logged) or math.isinf(returned):
            return math.inf
        if math.isnan(returned):
            return logged
        if math.isnan(logged):
            return returned if self._were_the_same or not self._takes_logged else math.nan
        self._were_the_same = math.isclose(logged, returned, rel_tol=SAME_LOSS)
        if self._n_steps == 1 and not self._were_the_same:
            return math.nan  # it is too early to know which of them the later steps will have
        return logged if self._takes_logged else returned
