"""Running a model, or code of ours inside its pass, and leaving no sign of it."""

import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

from attnres_lens.hooks.core.compiling import eager, quiet_flex_attention

LARGE_BUFFER = 2**16
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


@contextmanager
def preserve_model_state(model: nn.Module, *, as_in_training: bool = False, compiled: bool = False) -> Iterator[None]:
    """Lend the model to a pass of ours, with gradients on and `.grad` empty.

    Its modes, buffers and `.grad`, and every random generator, come back as they were.

    Args:
        model: The model, without wrappers.
        as_in_training: Keep the modules' modes. By default all are put in eval mode.
        compiled: Let compiled code run. By default everything runs eagerly.
    """
    with ExitStack() as stack:
        stack.enter_context(preserve_randomness(accelerators_of(model), _own_generators(model)))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if not compiled:
            stack.enter_context(eager())
            stack.enter_context(quiet_flex_attention(model))
        # Autocast would hand our casts of the weights on to the caller's own pass.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # Reentrant checkpointing hides the graph and refuses `autograd.grad`. Without it the function is the same.
        stack.enter_context(patch.object(CheckpointFunction, "apply", lambda function, _, *args: function(*args)))
        stack.enter_context(_buffers_kept(model))
        stack.enter_context(_gradients_set_aside(model))
        if not as_in_training:
            stack.enter_context(_in_eval_mode(model))
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own operations from the pass that they run in.

    Selective checkpointing counts the operations that it sees, and fails when its recomputation lacks ours.
    """
    with _disable_current_modes(), torch.no_grad():
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Turn autocast off on this device, if it is on."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def in_backward() -> bool:
    """Return whether a backward pass is running, so that a module's call is a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def accelerators_of(model: nn.Module) -> set[torch.device]:
    """Return the devices of the model's parameters that have a random generator of their own."""
    devices = {parameter.device for parameter in model.parameters()}
    return {device for device in devices if device.type not in ("cpu", "meta")}


class RandomState:
    """The state of the generators of torch, numpy and Python, and of any others that are given, at one moment."""

    def __init__(self, accelerators: Iterable[torch.device] = (), generators: Iterable[Any] = ()) -> None:
        everywhere: list[Any] = [torch.default_generator, random, np.random, *generators]
        self._states = [(generator, _state_of(generator)) for generator in everywhere]
        self._on_devices = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators}

    def restore(self) -> None:
        """Put every generator back."""
        for generator, state in self._states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)
        for device, state in self._on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


@contextmanager
def preserve_randomness(accelerators: Iterable[torch.device] = (), generators: Iterable[Any] = ()) -> Iterator[None]:
    """Undo every draw of a random number inside the block."""
    with _disable_current_modes():
        before = RandomState(accelerators, generators)
    try:
        yield
    finally:
        with _disable_current_modes():
            before.restore()


def _own_generators(model: nn.Module) -> list[Any]:
    values = [value for module in model.modules() for value in vars(module).values()]
    return [value for value in values if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)]


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:  # not `model.eval()`, which some adapters override to merge their weights
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    saved = [(buffer, buffer.detach().clone()) for buffer in model.buffers() if _may_change(buffer)]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


def _may_change(buffer: torch.Tensor) -> bool:
    """A large matrix of bytes or packed integers is a quantised weight, and copying those would copy the model."""
    is_packed = buffer.element_size() == 1 or buffer.dtype == torch.int32
    is_weight = is_packed and buffer.ndim == 2 and buffer.numel() > LARGE_BUFFER
    return not (is_weight or buffer.is_inference())


@contextmanager
def _gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """Some layers add into `.grad` in their backward pass, and a hook on a parameter may run the optimizer."""
    grads = {parameter: parameter.grad for parameter in model.parameters()}
    tables = [
        table
        for parameter in grads
        for table in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
        if table
    ]
    hooks = [dict(table) for table in tables]
    try:
        for parameter, grad in grads.items():
            if grad is not None:
                parameter.grad = None
        for table in tables:
            table.clear()
        yield
    finally:
        for table, saved in zip(tables, hooks, strict=True):
            table.update(saved)
        for parameter, grad in grads.items():
            if parameter.grad is not grad:
                parameter.grad = grad
