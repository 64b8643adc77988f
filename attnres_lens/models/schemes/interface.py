"""The base class of all residual schemes."""

from abc import ABC, abstractmethod
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

#: All that a scheme carries from one sublayer to the next. It is flat, so that it can cross an activation checkpoint.
State = list[Tensor]


class Scheme(nn.Module, ABC):
    """A scheme builds each sublayer's input from the earlier outputs.

    It is one module for the whole model, which holds all mixing parameters and keeps nothing between calls. A model
    uses it like this:

        state = scheme.start(embedding)
        for index, sublayer in enumerate(sublayers):
            h, state = scheme.read(state, index)
            state = scheme.write(state, sublayer(h), index)
        h, _ = scheme.read(state, len(sublayers))

    Tokens must not be mixed with each other, since generation passes a few at a time.
    """

    block_size: int | None = None
    """This is the number of sublayers per block, in a scheme that has blocks."""
    softmax: bool = False
    """This says whether it weighs those blocks by a softmax, so that its records have an alpha."""

    def start(self, embedding: Float[Tensor, "*tokens d"]) -> State:
        """Return the state before the first sublayer. By default it is the `embedding` alone."""
        return [embedding]

    @abstractmethod
    def read(self, state: State, index: int) -> tuple[Float[Tensor, "*tokens d"], State]:
        """Return a reader's input, before its norm, and the state to go on with.

        Args:
            state: What the last call returned.
            index: The sublayer that reads. The index after the last sublayer is the final reader.
        """

    @abstractmethod
    def write(self, state: State, output: Float[Tensor, "*tokens d"], index: int) -> State:
        """Take in a sublayer's output, and return the new state.

        Args:
            state: What `read` returned for this sublayer.
            output: What the sublayer produced.
            index: The sublayer.
        """

    def reported(self, index: int, path: str) -> dict[str, Any]:
        """Return fields of `al.Reader` that say where a reader's weights are. With none, the weights are solved for.

        Args:
            index: The reader.
            path: The scheme's own module path in the model.
        """
        return {}

    def for_inference(self) -> "Scheme":
        """Return a scheme that computes the same, for use without gradients while the parameters stay as they are."""
        return self
