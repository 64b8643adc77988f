"""Watching one step of somebody else's training loop."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.model_state import in_backward
from attnres_lens.hooks.core.taps import Hook
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.meter import Meter


class Passes:
    """Tells the step's training passes from others, gives each its mask, and counts their tokens.

    `make_meter` is asked for a meter at the first pass, since finding the wiring needs an input.
    """

    def __init__(
        self, model: nn.Module, mask: Tensor | Sequence[Tensor] | None, make_meter: Callable[[Call], Meter] | None
    ) -> None:
        self.model = model
        self.meter: Meter | None = None
        self.fault: Exception | None = None
        self.n_real: list[Tensor | int] = []
        self.n_slots = 0
        self._make_meter = make_meter
        self._masks = [mask] if isinstance(mask, Tensor) else None if mask is None else list(mask)
        self._was_training = model.training
        self._depth = 0
        self._counts = self._seen_forward = False
        self._thread = threading.get_ident()

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as self._hooks:
            # First of all hooks, so as to see the call as it was made, before FSDP2 gathers anything.
            before = self.model.register_forward_pre_hook(Hook(self._before), with_kwargs=True, prepend=True)
            self._hooks.enter_context(before)
            self._hooks.enter_context(self.model.register_forward_hook(Hook(self._after), always_call=True))
            yield

    def _before(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if getattr(model, "_is_replica", False) or (self._depth and self._thread != threading.get_ident()):
            self.fault = InputError(
                "The model runs on several threads at once, as under nn.DataParallel, whose passes cannot be told "
                "apart. Use torchrun and DDP, or record with probe=."
            )
        self._depth, self._thread = self._depth + 1, threading.get_ident()
        if self._depth > 1:  # our own trace
            return
        is_evaluation = not torch.is_grad_enabled() or (self._was_training and not self.model.training)
        # A checkpoint around the whole model calls it again in backward. With the reentrant kind, that is the
        # only call with gradients.
        self._counts = not (is_evaluation or (in_backward() and self._seen_forward) or self.fault)
        if not self._counts:
            return
        self._seen_forward |= not in_backward()
        try:
            call = Call.of(self.model, args, kwargs)
            call = call if self._masks is None else replace(call, mask=self._next_mask(call.batch))
            grid = call.ids if call.mask is None else call.mask
            if grid is not None:
                self.n_slots += grid.numel()
                self.n_real.append(grid.numel() if call.mask is None else call.mask.sum())
            if self.meter is None and self._make_meter is not None:
                self.meter = self._make_meter(call)
                self._hooks.enter_context(self.meter.attached())
            if self.meter is not None:
                self.meter.begin(call)
        except Exception as fault:
            self.fault = fault

    def _after(self, _model: nn.Module, _args: tuple, output: Any) -> None:
        self._depth -= 1
        if not self._depth and self._counts and self.meter is not None:
            if output is None:
                self.fault = self.fault or RuntimeError("A forward pass of the step failed.")
            self.meter.end()

    def _next_mask(self, batch: int) -> Tensor:
        """A mask for the whole step is used up row by row, in the order of the micro-batches."""
        assert self._masks is not None
        mask = torch.atleast_2d(self._masks.pop(0)) if self._masks else None
        if mask is None or len(mask) < batch:
            raise InputError(
                "mask= has fewer rows than the step has sequences. Give the mask of all its micro-batches."
            )
        if len(mask) > batch:
            self._masks.insert(0, mask[batch:])
        return mask[:batch] != 0


class Gradients:
    """Reads `.grad` as each backward pass ends, so that nothing the loop then does (unscale, clip, zero) is seen."""

    def __init__(self, model: nn.Module, wiring: Callable[[], Wiring | None], scale: parameters.Scale) -> None:
        self.model = model
        self.found: dict[str, Tensor] = {}
        self.fault: Exception | None = None
        self._wiring, self._scale = wiring, scale
        self._queued = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._accumulated))
            yield
        if self._queued:
            self.found, self.fault = {}, RuntimeError("A backward pass of the step failed.")

    def _accumulated(self, _parameter: Tensor) -> None:
        if not self._queued:
            self._queued = True
            # Queued from a callback, ours runs after those in which DDP and FSDP2 finish reducing.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._read))

    def _read(self) -> None:
        self._queued = False
        try:
            if (wiring := self._wiring()) is not None:
                with torch.no_grad():
                    self.found = parameters.gradients(self.model, wiring, lambda it: it.grad, self._scale)
        except Exception as fault:
            self.fault = fault
