"""Where the loop stands: which steps it has gone through, and which of them were recorded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepPlace:
    """Where a step stands among those that the loop has gone through."""

    step: int
    first_step: int
    consecutive: bool
    """Whether the loop has completed every step from the first to this one."""
    tokens_seen: float | None
    """As the user gave it."""


class StepOrder:
    """Keeps account of the steps. One that raised does not count, so it can be tried again."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.last_completed = -1
        self.last_recorded = -1
        self.n_recorded = 0
        self._consecutive = True

    def is_behind(self, step: int, due: bool) -> bool:
        """Return whether the run is already past this step."""
        return (self.first is not None and step < self.first) or (due and step <= self.last_recorded)

    def complete(self, step: int, recorded: bool = False) -> None:
        """Note that a step has run to its end. The same step again is a retry, which changes nothing."""
        expected = self.first if self.last_completed < 0 else self.last_completed + 1
        self._consecutive &= step in (expected, self.last_completed)
        self.last_completed = step
        if recorded:
            self.last_recorded = step
            self.n_recorded += 1

    def place(self, step: int, tokens_seen: float | None = None) -> StepPlace:
        """Return where a step that has just been completed stands."""
        return StepPlace(step, self.first or 0, self._consecutive, tokens_seen)
