"""Watching the parameters' gradients during one step, before the loop unscales, clips or clears them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.model_state import unobserved
from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.measure.gradients import LossScale, sum_of_squares
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel.held_parameters import HeldGradient, HeldParameters, Reading


def after_this_backward(action: Callable[[], None]) -> None:
    """Run `action` when the backward pass ends, after the callbacks in which DDP and FSDP2 finish reducing."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(action))


@dataclass(frozen=True)
class _Seen:
    """A `.grad` as it once was. The tensor is not kept alive, since an optimizer in the backward pass frees it."""

    tensor: weakref.ref
    version: int

    @classmethod
    def of(cls, grad: Tensor) -> "_Seen":
        return cls(weakref.ref(grad), grad._version)

    def is_still(self, grad: Tensor) -> bool:
        return self.tensor() is grad and grad._version == self.version


class GradientWatcher:
    """Takes each gradient as it lands in `.grad`, ahead of any hook of the user's that may use it up.

    Args:
        model: The model, without wrappers.
        scale: The factor on the loss.
    """

    def __init__(self, model: nn.Module, scale: LossScale) -> None:
        self.wired: HeldParameters | None = None
        """Must be set before the first backward pass."""
        self.reading: Reading | None = None
        self.fault: Exception | None = None
        self.were_zeroed = torch.tensor(False)
        """Whether the loop set gradients to zero between two backward passes. Only the device knows."""
        self.are_partial = torch.tensor(False)
        """Whether a gradient was used up in one backward pass and grew again in another, so that no sum ever was."""
        self.n_landings = 0
        """How often a gradient has been added into a `.grad`."""
        self._model, self._scale = model, scale
        self._has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self._landed: dict[Tensor, tuple[HeldGradient, _Seen]] = {}
        self._gradients: dict[Any, HeldGradient] = {}
        self._used_up: dict[Tensor, Tensor] = {}
        self._left: dict[Tensor, _Seen] = {}
        self._is_in_backward = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keep the hooks on the parameters for the length of the block."""
        with ExitStack() as hooks:
            for parameter in self._model.parameters():
                if parameter.requires_grad:
                    handle = hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._see_landing))
                    _move_to_front(parameter._post_accumulate_grad_hooks, handle.id)
            yield
        if self._is_in_backward:
            self._lose_failed_backward()

    def begin_backward(self) -> bool:
        """Note that another backward pass begins. Return whether the loop has thrown the earlier gradients away."""
        has_failed, self._is_in_backward = self._is_in_backward, False
        earlier = [*self._left, *self._landed]
        self._landed.clear()
        if earlier and all(parameter.grad is None for parameter in earlier):
            self.reading, self.fault = None, None
            self.were_zeroed = self.are_partial = torch.tensor(False)
            self._gradients, self._used_up, self._left = {}, {}, {}
            return True
        if has_failed:
            self._lose_failed_backward()
        if any(parameter.grad is None for parameter in self._left):
            self.fault = LostStep("Only some gradients were thrown away, so what was trained on cannot be known.")
        for parameter, seen in self._left.items():
            if parameter.grad is not None and not seen.is_still(parameter.grad):
                self._note_if_zeroed(parameter, parameter.grad)
        return False

    def _lose_failed_backward(self) -> None:
        self.reading = None
        self.fault = LostStep("A backward pass of the step failed, and left a part of its gradient behind.")

    def _note_if_zeroed(self, parameter: Tensor, grad: Tensor) -> None:
        is_zeroed = (sum_of_squares(grad) == 0) & (self._gradients[parameter].square > 0)
        if parameter in self._used_up:
            is_zeroed = is_zeroed & ~self._used_up[parameter]
        self.were_zeroed = _either(self.were_zeroed, is_zeroed)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with unobserved():
                yield
        except Exception as fault:
            self.fault = self.fault or fault

    def _see_landing(self, parameter: Tensor) -> None:
        self.n_landings += 1
        if not self._is_in_backward:
            self._is_in_backward = True
            after_this_backward(self._end_backward)
        with self._guarded():
            if self.wired is not None and parameter.grad is not None:
                gradient = self.wired.reduce(parameter, parameter.grad, self._scale)
                self._landed[parameter] = gradient, _Seen.of(parameter.grad)

    def _end_backward(self) -> None:
        self._is_in_backward = False
        if self.wired is None:
            return
        with self._guarded():
            for parameter in self.wired.everything:
                if parameter in self._landed:
                    self._settle(self.wired, parameter)
                elif parameter.grad is not None and parameter not in self._used_up:
                    self._gradients[parameter] = self.wired.reduce(parameter, parameter.grad, self._scale)
            self.reading = self.wired.reading(self._gradients)

    def _settle(self, wired: HeldParameters, parameter: Tensor) -> None:
        """Decide between the gradient as it landed and as it is now."""
        gradient, seen = self._landed.pop(parameter)
        grad = parameter.grad
        is_averaged_later = self._has_ranks and not sharding.is_distributed(parameter)  # as under DDP
        if parameter in self._used_up:
            self.are_partial = _either(self.are_partial, self._used_up.pop(parameter))
        if grad is None:
            self._used_up[parameter] = torch.tensor(True)
            self._left.pop(parameter, None)
        else:
            self._left[parameter] = _Seen.of(grad)
        if grad is not None and (is_averaged_later or not seen.is_still(grad)):
            now = wired.reduce(parameter, grad, self._scale)
            is_used_up = self._used_up[parameter] = (now.square == 0) & (gradient.square > 0)
            if is_averaged_later:
                gradient = map_tensors(lambda landed, later: torch.where(is_used_up, landed, later), gradient, now)
        self._gradients[parameter] = gradient


def _either(flag: Tensor, other: Tensor) -> Tensor:
    """Join two flags that may be on different devices, without bringing one to the host."""
    return flag | other if "cpu" in (flag.device.type, other.device.type) else flag | other.to(flag.device)


def _move_to_front(hooks: dict, key: int) -> None:
    """Autograd runs hooks in the order of insertion, and ignores an `OrderedDict`'s `move_to_end`."""
    for other in [other for other in hooks if other != key]:
        hooks[other] = hooks.pop(other)
