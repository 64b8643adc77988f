"""Putting back the Python state that a pass of ours changes: what modules, and the user's hooks, have stored."""

import inspect
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

#: A plain tensor of at most this many values may be a counter or a running mean, and is put back.
SMALL_TENSOR = 2**16
#: The hooks of these packages keep state that must follow every pass.
_TRUSTED_HOOKS = ("torch.", "attnres_lens.", "accelerate.", "deepspeed.")


def attributes_kept(model: nn.Module) -> AbstractContextManager[None]:
    """Undo what modules store on themselves, such as a cache that a longer input has rebuilt."""
    return contents_kept([vars(module) for module in model.modules()])


def hook_state_kept(model: nn.Module) -> AbstractContextManager[None]:
    """Undo what the user's forward hooks store, such as a list of activations that the loop adds to its loss.

    The hooks still run, since they may be part of what the model computes.
    """
    hooks = [
        hook
        for module in model.modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    ]
    return contents_kept([value for hook in hooks for value in _within_reach(hook)])


def _within_reach(hook: Any) -> list[Any]:
    """Return what a hook can write to by name: its object, arguments, closure and globals, and their attributes."""
    values = []
    if isinstance(hook, partial):
        values, hook = [*hook.args, *hook.keywords.values()], hook.func
    if str(getattr(hook, "__module__", "")).startswith(_TRUSTED_HOOKS):
        return []
    function = getattr(hook, "__func__", hook)
    values.append(getattr(hook, "__self__", hook))
    if inspect.isfunction(function):
        named = inspect.getclosurevars(function)
        values += [*named.nonlocals.values(), *named.globals.values(), *(function.__defaults__ or ())]
    objects = [value for value in values if _is_plain_object(value)]
    return [*values, *map(vars, objects)]


def _is_plain_object(value: Any) -> bool:
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    is_trusted = type(value).__module__.startswith(_TRUSTED_HOOKS)
    return hasattr(value, "__dict__") and not (is_code or is_trusted or isinstance(value, Tensor))


@contextmanager
def contents_kept(values: Iterable[Any]) -> Iterator[None]:
    """Put back the contents of these containers and small tensors, and of those that the dicts among them hold."""
    found: dict[int, Any] = {}
    for value in values:
        inside = value.values() if isinstance(value, dict) else ()
        found |= {id(item): item for item in (value, *inside)}
    saved = [(value, _contents(value)) for value in found.values()]
    try:
        yield
    finally:
        for value, contents in saved:
            if contents is not None:
                _restore(value, contents)


def _contents(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, list | deque | set):
        return list(value)
    if type(value) is Tensor and value.numel() <= SMALL_TENSOR and not value.is_inference():
        return value._version, value.detach().clone()
    return None


def _restore(value: Any, contents: Any) -> None:
    """Touch only what has changed, since some containers, such as a model's output, refuse to be written to."""
    if isinstance(value, Tensor):
        version, saved = contents
        if value._version != version:
            value.data.copy_(saved)
    elif isinstance(value, dict):
        for key in value.keys() - contents.keys():
            del value[key]
        if list(value) != list(contents):  # one was removed, and the order of hooks matters
            value.clear()
        for key, item in contents.items():
            if key not in value or value[key] is not item:
                value[key] = item
    elif len(value) != len(contents) or not all(map(operator.is_, value, contents)):
        value.clear()
        refill = value.update if isinstance(value, set) else value.extend
        refill(contents)
