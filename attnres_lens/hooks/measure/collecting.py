"""Collecting: the hooks on a model, which hand each tensor to the forward pass that it belongs to."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.losses import IGNORED
from attnres_lens.hooks.core.model_state import unobserved
from attnres_lens.hooks.core.taps import Hook, Taps
from attnres_lens.hooks.core.wiring import Reader, Source, Tap, Wiring
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.sampling import Grid, grid_shape
from attnres_lens.schema import MAX_KEPT, MAX_SOLVED

#: Gives the tokens that this rank measures, from its own part of the stream's first tensor.
LayOut = Callable[[Tensor], Grid]


class Collector:
    """Collects any number of forward passes, each framed by `begin` and `end`.

    Args:
        model: The model, without wrappers.
        wiring: Its full table of readers and sources.
        options: How to measure.
    """

    def __init__(self, model: nn.Module, wiring: Wiring, options: MeasureOptions) -> None:
        self.model, self.wiring, self.options = model, wiring, options
        self.current: ForwardPass | None = None
        self._taps = Taps(model, wiring, self._see, again=self._see_again, guard=self._guard)
        self._unreleased: list[ForwardPass] = []
        self._call = Call((), {})
        self._given_mask: Tensor | None = None
        self._lay_out: LayOut | None = None
        self._stack_call: tuple[nn.Module, tuple, dict[str, Any]] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Keep the hooks on the model for the length of the block."""
        with ExitStack() as hooks:
            hooks.callback(self._release_all)
            stack = _stack_module(self.model, self.wiring)
            if stack is not None:
                hooks.enter_context(stack.register_forward_pre_hook(Hook(self._see_stack_call), with_kwargs=True))
            hooks.enter_context(self._taps.attached())
            yield

    def begin(
        self, call: Call, *, mask: Tensor | None = None, may_skip: bool = False, lay_out: LayOut | None = None
    ) -> ForwardPass:
        """Begin a forward pass.

        Args:
            call: The model's call.
            mask: Which tokens are real, if the user has said so apart from the call.
            may_skip: Whether the pass may leave layers out.
            lay_out: Stands in for the call and the mask, where ranks share the tokens of one pass.
        """
        self._require_room(call)
        self._call, self._given_mask, self._stack_call, self._lay_out = call, mask, None, lay_out
        self.current = ForwardPass(self.wiring, self.options, may_skip)
        self._unreleased.append(self.current)
        self._taps.begin()
        return self.current

    def end(self) -> None:
        """End the forward pass. Its gradients are still collected, until it is released."""
        self._taps.end()
        ended, self.current = self.current, None
        self._call, self._stack_call, self._lay_out = Call((), {}), None, None
        if ended is not None:
            with ended.guarded():
                ended.end_forward()

    def release(self, forward_pass: ForwardPass) -> None:
        """Stop collecting for a pass."""
        forward_pass.release()
        self._unreleased.remove(forward_pass)

    def _release_all(self) -> None:
        for forward_pass in self._unreleased:
            forward_pass.release()

    def _require_room(self, call: Call) -> None:
        options, cells = self.options, len(self.wiring.readers) * len(self.wiring.sources)
        tokens = options.tokens if call.ids is None else min(options.tokens, call.ids.numel())
        limit = MAX_KEPT if options.per_token else MAX_SOLVED
        if tokens * cells > limit:
            condition = " with per_token" if options.per_token else ""
            raise InputError(
                f"{tokens:,} tokens of {cells:,} coefficients each are over the limit of {limit:,} values"
                f"{condition}. Pass tokens={limit // cells} (--tokens) or fewer."
            )

    def _guard(self) -> AbstractContextManager[None]:
        return unobserved() if self.current is None else self.current.guarded()

    def _see(self, index: int, tap: Tap, tensor: Tensor) -> None:
        current = self.current
        if current is None or current.fault is not None:
            return
        if not current.has_started:
            first = sharding.local(tensor)
            current.start((self._lay_out or self._grid_of_call)(first), first)
        if isinstance(tap, Source):
            current.see_source(index, tap, tensor)
        elif isinstance(tap, Reader):
            current.see_reader(index, tap, tensor)
        else:
            current.see_weights(index, tap, tensor)

    def _see_again(self, index: int, tap: Tap, tensor: Tensor) -> None:
        if isinstance(tap, Source) and tensor.requires_grad:
            for earlier in self._unreleased:
                with earlier.guarded():
                    earlier.see_again(index, tensor)

    def _see_stack_call(self, stack: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._stack_call = stack, args, kwargs

    def _grid_of_call(self, first: Tensor) -> Grid:
        return Grid.of(self._call_of_stream(first), first.shape[:-1].numel(), first.device, self.options.seed)

    def _call_of_stream(self, first: Tensor) -> Call:
        """Return the call that describes the stream's tokens.

        That is the model's own, unless its tokens are others: prompt tuning adds some, a model of sound turns samples
        into frames, and an encoder-decoder has two streams. Then it is the call of the module that holds the layers.
        """
        call = self._call
        shape = grid_shape(call, first.shape[:-1].numel())
        fits = call.mask is None or call.mask.shape == shape
        if self._stack_call is not None and (self.wiring.stack or not fits):
            labels = call.kwargs.get("labels")
            call = Call.of(*self._stack_call)
            if call.mask is not None and call.mask.shape != shape and call.ids is None:
                call = replace(call, mask=None)  # Whisper's encoder is given a mask of other frames, and ignores it
            needs_labels = call.mask is None and self.wiring.stack == "decoder"
            if needs_labels and isinstance(labels, Tensor) and labels.shape == shape:
                call = replace(call, mask=labels != IGNORED)
        return call if self._given_mask is None else replace(call, mask=self._given_mask)


def _stack_module(model: nn.Module, wiring: Wiring) -> nn.Module | None:
    """Return the innermost module that holds all the layers and takes an `attention_mask`, if not the model itself."""
    if not wiring.sources:  # the last stage of a pipeline may have none
        return None
    above_layers = list(takewhile(lambda part: not part.isdigit(), wiring.sources[-1].module.split(".")))
    for depth in range(len(above_layers), 0, -1):
        module = model.get_submodule(".".join(above_layers[:depth]))
        if "attention_mask" in inspect.signature(module.forward).parameters:
            return module
    return None
