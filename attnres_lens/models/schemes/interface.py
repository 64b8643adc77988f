"""What a residual scheme is."""

from abc import ABC, abstractmethod
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

#: All that a scheme carries from one sublayer to the next. It is flat, so that it can cross an activation checkpoint.
State = list[Tensor]


class Scheme(nn.Module, ABC):
    """One module for the whole model, which holds all mixing parameters and keeps nothing between calls:

        state = scheme.start(embedding)
        for index, sublayer in enumerate(sublayers):
            h, state = scheme.read(state, index)
            state = scheme.write(state, sublayer(h), index)
        h, _ = scheme.read(state, len(sublayers))

    Tokens must not be mixed with each other, since generation passes a few at a time.
    """

    block_size: int | None = None
    """Sublayers per block, in a scheme that has blocks."""
    softmax: bool = False
    """Whether it weighs those blocks by a softmax, so that its records have an alpha."""

    def start(self, embedding: Float[Tensor, "*tokens d"]) -> State:
        return [embedding]

    @abstractmethod
    def read(self, state: State, index: int) -> tuple[Float[Tensor, "*tokens d"], State]:
        """The input of sublayer `index`, before its PreNorm. The index after the last sublayer is the final reader."""

    @abstractmethod
    def write(self, state: State, output: Float[Tensor, "*tokens d"], index: int) -> State:
        """Take in what sublayer `index` produced."""

    def reported(self, index: int, path: str) -> dict[str, Any]:
        """Fields of `al.Reader` for this reader, given the scheme's path in the model. With none, M is solved."""
        return {}

    def for_inference(self) -> "Scheme":
        """The same function, for use without gradients while the parameters stay as they are."""
        return self
