"""The standard residual: every reader gets the sum of all sources so far."""

from typing import Any

from torch import Tensor

from attnres_lens.models.schemes.interface import Scheme, State


class RunningSum(Scheme):
    """The state of this scheme is the sum of the sources so far."""

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Return the running sum, whichever reader asks."""
        return state[0], state

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Add `output` to the running sum."""
        return [state[0] + output]

    def reported(self, index: int, path: str) -> dict[str, Any]:
        """Report that every source has a weight of 1."""
        return {"weights": 1.0}
