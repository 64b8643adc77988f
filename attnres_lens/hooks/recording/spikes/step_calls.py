"""Keeping the calls that a step trains on, from outside the model and outside compiled code."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.model_state import in_backward, unobserved
from attnres_lens.hooks.core.tensors import gradient_carrier
from attnres_lens.hooks.measure.replay import KeptCall, outputs_of

#: A module is called through this attribute if it is set. torch leaves it out of copies and pickles.
ENTRANCE = "_compiled_call_impl"


@dataclass(eq=False)
class SeenCall:
    """One call of the model with gradients on."""

    kept: KeptCall | None
    is_reached: bool = False
    """A backward pass has come to its output."""
    loss_part: Tensor | None = None
    """The loss that the model returned, times the gradient that came into it: what it adds to the step's loss."""


class StepCalls:
    """Sees the model's calls during a step. It sets no hook on any module.

    Args:
        entrances: The model or, if it is compiled, the modules around it.
        keeps_inputs: Whether to copy each call's inputs, for a replay. The loop may reuse their memory.
        on_backward: Called whenever a backward pass comes to an output.
    """

    def __init__(self, entrances: Sequence[nn.Module], keeps_inputs: bool, on_backward: Callable[[], None]) -> None:
        self._entrances, self._keeps_inputs, self._on_backward = entrances, keeps_inputs, on_backward
        self._calls: list[SeenCall] = []
        self._is_inside = False

    @property
    def trained_on(self) -> list[SeenCall]:
        """The calls of the latest step that a backward pass went through."""
        return [call for call in self._calls if call.is_reached]

    def forget_trained_on(self) -> None:
        """Forget those calls, since the loop has thrown their gradients away."""
        self._calls = [call for call in self._calls if not call.is_reached]

    def returned_loss(self) -> Tensor | None:
        """Return the step's loss times the loss scale, if the model returned it in every call."""
        parts = [call.loss_part for call in self.trained_on]
        known = [part for part in parts if part is not None]
        return torch.stack(known).sum() if known and len(known) == len(parts) else None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """See the calls for the length of the block."""
        self._calls = []
        before = [vars(module).get(ENTRANCE) for module in self._entrances]
        try:
            for module, compiled in zip(self._entrances, before, strict=True):
                vars(module)[ENTRANCE] = _entrance(compiled or module._call_impl, self._call)
            yield
        finally:
            for module, compiled in zip(self._entrances, before, strict=True):
                if compiled is None:
                    vars(module).pop(ENTRANCE, None)
                else:
                    vars(module)[ENTRANCE] = compiled

    def _call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        # Inside another call or a backward pass, it is a pass of the recorder's own or a recomputation.
        if self._is_inside or not torch.is_grad_enabled() or in_backward():
            return function(*args, **kwargs)
        seen = SeenCall(self._kept(args, kwargs))
        self._is_inside = True
        try:
            output = function(*args, **kwargs)
        finally:
            self._is_inside = False
        self._calls.append(seen)
        own_loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
        for tensor in outputs_of(output):
            if tensor.grad_fn is not None:
                # A copy, since the loop may divide the loss in place.
                loss = sharding.local(tensor).clone() if tensor is own_loss and tensor.numel() == 1 else None
                gradient_carrier(tensor).register_hook(partial(self._see_gradient, seen, loss))
        return output

    def _kept(self, args: tuple, kwargs: dict[str, Any]) -> KeptCall | None:
        if not self._keeps_inputs:
            return None
        try:
            with unobserved():
                return KeptCall(Call(args, kwargs))
        except InputError:  # its inputs are in objects that we cannot look into
            return None

    def _see_gradient(self, seen: SeenCall, loss: Tensor | None, grad: Tensor | None) -> None:
        only_differentiates = not torch.autograd._is_checkpoint_valid()  # as `autograd.grad` does
        if grad is None or only_differentiates or seen not in self._calls:
            return
        self._on_backward()
        seen.is_reached = True
        if loss is not None:
            part = loss.float().sum() * sharding.local(grad).float().sum()
            seen.loss_part = part if seen.loss_part is None else seen.loss_part + part


def is_replicated(model: nn.Module) -> bool:
    """Return whether `nn.DataParallel` is around the model. Its replicas would inherit our way into the original."""
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), nn.DataParallel)]
    return any(wrapper._modules.get("module") is model for wrapper in wrappers)


def _entrance(function: Callable[..., Any], see: Callable[..., Any]) -> Callable[..., Any]:
    def watched_call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the call is made inside a compiled function
            return function(*args, **kwargs)
        return see(function, args, kwargs)

    return watched_call
