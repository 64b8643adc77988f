"""A digest of a user's function, by which a later process can tell whether it was given the same one.

The code alone does not say what a function computes. The digest also covers the values that go with the code: a
partial's arguments, defaults, closures, the globals that the code reads, and the attributes of a callable object.
It covers no address, name or line number, since those change from one process or edit to the next.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_PICKLE_PROTOCOL = 4


def function_digest(function: object) -> str:
    """Return 16 hexadecimal digits that differ between two callables that may compute different things.

    Example:
        `partial(loss, scale=1)` and `partial(loss, scale=2)` have different digests.
    """
    digest = hashlib.blake2b(digest_size=8)
    # Each value's number, by its id. The value is kept too, so that no later one can take its id.
    visited: dict[int, tuple[int, object]] = {}
    waiting = [function]
    while waiting:
        value = waiting.pop()
        if type(value) in _ATOMS:
            digest.update(f"{value!a},".encode())
        elif isinstance(value, torch.Tensor):
            digest.update(f"{value.dtype} {tuple(value.shape)},".encode())
            digest.update(value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif id(value) in visited:
            digest.update(f"same as {visited[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple):  # whether equal tuples are one object is up to the compiler
                visited[id(value)] = len(visited), value
            parts = _parts(value)
            digest.update(f"{type(value).__name__} of {len(parts)},".encode())
            waiting.extend(parts)
    return digest.hexdigest()


def _parts(value: Any) -> list[Any]:
    """Return the smaller values that make up `value`."""
    if type(value) in (tuple, list):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if type(value) in (set, frozenset):  # their order changes from one process to the next
        return sorted(map(function_digest, value))
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    return _object_parts(value)


def _function_parts(function: FunctionType) -> list[Any]:
    parts: list[Any] = [function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            parts.append(cell.cell_contents)
    if _is_installed(function.__globals__.get("__name__")):
        is_nameless = "<" in function.__qualname__
        return [*parts, function.__module__, function.__code__ if is_nameless else function.__qualname__]
    global_values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    return [*parts, function.__code__, *global_values]


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the name of each global that the code reads, also in the functions that it defines."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _class_parts(kind: type) -> list[Any]:
    if _is_installed(kind.__module__):
        return [kind.__module__, kind.__qualname__]
    members = {}
    for name, member in vars(kind).items():
        is_bookkeeping = name.startswith(("__", "_abc_")) and name != "__call__"
        if not is_bookkeeping:
            members[name] = member
    return [kind.__bases__, members]


def _object_parts(value: Any) -> list[Any]:
    """Return what pickle would save of an object. That covers partials, bound methods, arrays and torch modules."""
    try:
        recipe = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # a lock or an open file cannot be pickled, and each library says so with an error of its own
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(recipe, str):  # the name of a global, such as a built-in function
        return [getattr(value, "__module__", None), recipe, getattr(value, "__wrapped__", None)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in recipe)]


def _is_installed(module_name: str | None) -> bool:
    """Tell whether a module is a library's. Its functions go by their names, so that an upgrade changes no digest."""
    if module_name is None:
        return False
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
