"""Telling a second try of a step from one more micro-batch of it, when the loop enters the step again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from attnres_lens.hooks.core.model_state import unobserved


class RepeatedStep:
    """A second try begins with empty gradients. The loop may clear them at any time before its backward pass."""

    def __init__(self) -> None:
        self.adds_to_earlier: bool | None = None
        """None if no gradient was seen to arrive."""

    @contextmanager
    def watched(self, model: nn.Module) -> Iterator[None]:
        """Look at `.grad` as the first gradient arrives. This waits for the device."""
        with ExitStack() as hooks:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(partial(self._see_arrival, parameter)))
            yield

    def _see_arrival(self, parameter: Tensor, _grad: Tensor | None) -> None:
        if self.adds_to_earlier is None:
            with unobserved():
                self.adds_to_earlier = parameter.grad is not None and bool(parameter.grad.any())
