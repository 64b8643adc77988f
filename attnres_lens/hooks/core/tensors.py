"""A tensor's precision, the layout of its tokens, and the tensors inside other values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.utils.hooks import RemovableHandle

#: FSDP2, ZeRO 3 and a module's backward hooks pass its inputs through these nodes of the graph, which change nothing.
_WATCHING_NODES = ("RegisterPostBackwardFunction", "PostBackwardFunctionModule", "BackwardHookFunction")


def at_least_float32(tensor: Tensor) -> Tensor:
    """Return the tensor in float32, unless it is in float32 or float64 already."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def to_batch_first(tensor: Tensor, grid: tuple[int, ...], pos_first: bool) -> Shaped[Tensor, "batch pos last"]:
    """Lay a tensor out with the batch first.

    Args:
        tensor: One vector per token, as [batch, pos, d] or [pos, batch, d], or with those two flattened.
        grid: The number of sequences, and their length.
        pos_first: Whether the tensor has its positions before its batch.
    """
    batch, length = grid
    if pos_first:
        return tensor.reshape(length, batch, -1).transpose(0, 1)
    return tensor.reshape(batch, length, -1)


def from_batch_first(tensor: Shaped[Tensor, "batch pos last"], shape: tuple[int, ...], pos_first: bool) -> Tensor:
    """Undo `to_batch_first` for a tensor that had this shape."""
    return (tensor.transpose(0, 1) if pos_first else tensor).reshape(shape)


def gradient_carrier(tensor: Tensor) -> Tensor:
    """Return the tensor to hook for this one's gradient, which then has its values but perhaps another shape.

    A linear layer's output is a view, and a hook on a view is lost if the model then adds to it in place.
    """
    base = tensor._base
    if base is None or base.grad_fn is None:
        return tensor
    is_same = base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    return base if is_same else tensor


def hook_gradient(tensor: Tensor, hook: Callable[[Tensor | None], None]) -> RemovableHandle:
    """Show `hook` the gradient from all uses of the tensor's values, also those outside a wrapper that it entered."""
    carrier = gradient_carrier(tensor)
    node: Any = carrier.grad_fn
    number = carrier.output_nr
    while node is not None and node.name().startswith(_WATCHING_NODES):
        node, number = node.next_functions[number]
    if node is None or node is carrier.grad_fn:
        return carrier.register_hook(hook)
    return node.register_prehook(lambda grads: hook(grads[number]))


def map_tensors(change: Callable[..., Any], value: Any, *alike: Any) -> Any:
    """Return `value` with each tensor in it changed, looking inside dataclasses, lists, tuples and dicts.

    With `alike` values of the same structure, `change` also gets their tensors at the same place.
    """
    if isinstance(value, Tensor):
        return change(value, *alike)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, *items) for items in zip(value, *alike, strict=True))
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item, *(other[key] for other in alike)) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        if next(all_tensors(value), None) is None:
            return value
        return replace(value, **map_tensors(change, _fields(value), *map(_fields, alike)))
    return value


def all_tensors(value: Any) -> Iterator[Tensor]:
    """Yield every tensor that `map_tensors` would change, in its order."""
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from all_tensors(item)
    elif isinstance(value, Mapping):
        yield from all_tensors(list(value.values()))
    elif is_dataclass(value) and not isinstance(value, type):
        yield from all_tensors(_fields(value))


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
