"""The standard residual: every reader gets the sum of all sources so far."""

from typing import Any

from torch import Tensor

from attnres_lens.models.schemes.interface import Scheme, State


class Sum(Scheme):
    """Its state is the running sum."""

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        return state[0], state

    def write(self, state: State, output: Tensor, index: int) -> State:
        return [state[0] + output]

    def reported(self, index: int, path: str) -> dict[str, Any]:
        return {"weights": 1.0}
