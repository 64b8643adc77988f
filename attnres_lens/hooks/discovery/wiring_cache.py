"""Remembering a model's wiring, so that it is searched for again only when the model has changed."""

import enum
import inspect
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import LensWarning
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.taps import Hook
from attnres_lens.hooks.core.wiring import Wiring

#: A container with more entries than this, such as a vocabulary, is described by its length alone.
MAX_ENTRIES = 1024
#: How many containers deep an attribute is looked into.
MAX_DEPTH = 4

_PLAIN_TYPES = (bool, int, float, str, slice, range, enum.Enum, torch.dtype)
_ATTRIBUTES_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class _SearchResult:
    """A wiring, and the warnings that came with it, such as that it leaves a reader out."""

    wiring: Wiring
    messages: tuple[str, ...]


#: For each model: its description, and the wirings that were found while that description held.
_remembered: weakref.WeakKeyDictionary[nn.Module, tuple[list, dict[Hashable, _SearchResult]]]
_remembered = weakref.WeakKeyDictionary()


def remembered_wiring(model: nn.Module, key: Hashable, find: Callable[[], Wiring]) -> Wiring:
    """Return what `find` returned earlier for this model and key, or else call it.

    It is called again once the model's modules, hooks, methods, plain attributes, or the shapes or dtypes of its
    parameters have changed. New values of the weights do not count. Nothing is stored on the model itself, and the
    model is not kept alive. What the search warned of is said again each time, since it holds for every record.

    Args:
        model: The model, without wrappers.
        key: Everything besides the model that the wiring depends on. It must not refer to the model.
        find: Searches for the wiring.
    """
    if sharding.is_sharded(model):
        return find()  # all ranks must search together, so none may skip it
    description = _describe_model(model)
    if model not in _remembered or _remembered[model][0] != description:
        _remembered[model] = (description, {})
    _, results = _remembered[model]
    if key not in results:
        results[key] = _search(find)
    for message in results[key].messages:
        warnings.warn(message, LensWarning, stacklevel=2)
    return results[key].wiring


def _search(find: Callable[[], Wiring]) -> _SearchResult:
    """Hold our own warnings back, and let the model's through."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LensWarning)
        wiring = find()
    for warning in caught:
        if warning.category is not LensWarning:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return _SearchResult(wiring, tuple(str(warning.message) for warning in caught if warning.category is LensWarning))


def _describe_model(model: nn.Module) -> list:
    """Return a value that changes with all that can change a wiring, and that holds on to no part of the model."""
    description: list[Any] = [
        (name, type(parameter).__name__, parameter.shape, parameter.dtype)
        for name, parameter in model.named_parameters()
    ]
    description += [(name, buffer.dtype) for name, buffer in model.named_buffers()]
    described_objects: dict[int, Any] = {}  # many modules share one configuration
    for path, module in model.named_modules(remove_duplicate=False):
        own = {name: value for name, value in vars(module).items() if name not in _ATTRIBUTES_OF_EVERY_MODULE}
        hooks = [*module._forward_pre_hooks.items(), *module._forward_hooks.items()]
        # A hook's number is never used twice. Hooks that only measure come and go, and change nothing.
        hook_numbers = [number for number, hook in hooks if not isinstance(hook, Hook)]
        description.append((path, weakref.ref(type(module)), hook_numbers, _describe(own, described_objects)))
    classes = dict.fromkeys(base for module in model.modules() for base in type(module).__mro__)
    for cls in classes:
        members = {name: value for name, value in vars(cls).items() if not name.startswith("__")}
        description.append(_describe(members, None))
    return description


def _describe(value: Any, objects: dict[int, Any] | None, depth: int = 0) -> Any:
    """Describe the settings and functions in a value. The result is None if there are none, as in a cache of tensors.

    Args:
        value: An attribute of a module.
        objects: The descriptions of other objects so far, by their ids. With None, no object is looked into.
        depth: The number of containers around the value.
    """
    if isinstance(value, _PLAIN_TYPES):
        return repr(value)
    if inspect.isfunction(value) or inspect.isbuiltin(value) or inspect.isclass(value):
        return weakref.ref(value)  # it equals no other once its function has gone
    if inspect.ismethod(value):
        return _describe(value.__func__, objects, depth)
    if isinstance(value, partial):
        return _describe([value.func, value.args, value.keywords], objects, depth)
    if isinstance(value, Tensor | nn.Module) or depth > MAX_DEPTH:
        return None
    if isinstance(value, dict | list | tuple | set | frozenset):  # other mappings may load their values from disk
        return _describe_container(value, objects, depth)
    if objects is None or not hasattr(value, "__dict__"):
        return None
    if id(value) not in objects:
        objects[id(value)] = _describe(vars(value), None)
    return objects[id(value)]


def _describe_container(container: Any, objects: dict[int, Any] | None, depth: int) -> Any:
    if len(container) > MAX_ENTRIES:
        return len(container)
    entries = container.items() if isinstance(container, dict) else enumerate(container)
    described = [(_describe(key, None), _describe(item, objects, depth + 1)) for key, item in entries]
    return [(key, item) for key, item in described if item is not None] or None
