"""One call of a model: its arguments, and the tokens and mask among them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.wiring import Key


def tensors(value: Any, key: Key = ()) -> Iterator[tuple[Key, Tensor]]:
    """Every tensor inside tuples, lists and mappings, with the way to it."""
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Mapping | tuple | list):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors(item, (*key, part))


def arguments(args: tuple, kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    """A call's arguments by position and by keyword."""
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def pick(value: Any, key: Key) -> Tensor | None:
    """The tensor at `key`, or with no key the first floating-point one."""
    return next((it for way, it in tensors(value) if (way == key if key else it.is_floating_point())), None)


def swap(value: Any, old: Tensor, new: Tensor) -> Any:
    """`value` with `new` wherever it held `old`."""
    return tree_map_only(Tensor, lambda it: new if it is old else it, value)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`'s and DDP's wrappers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module; got {type(model).__name__}. See load_model.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


@dataclass(frozen=True)
class Call:
    args: tuple
    kwargs: Mapping[str, Any]
    mask: Bool[Tensor, "batch pos"] | None = None
    """Which tokens are real; None if nothing says."""

    @classmethod
    def of(cls, model: nn.Module, args: tuple, kwargs: Mapping[str, Any]) -> "Call":
        """With the call's own `attention_mask`, whether it came by keyword or by position."""
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | dict(kwargs)
        mask = named.get("attention_mask")
        return cls(args, kwargs, mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None)

    @property
    def main(self) -> Tensor:
        """The input proper, whose first dimension is the batch."""
        named = [self.kwargs.get(name) for name in ("input_ids", "inputs_embeds", "pixel_values")]
        others = {name: value for name, value in self.kwargs.items() if "mask" not in name and name != "labels"}
        for _, tensor in tensors([named, self.args, others]):
            if tensor.ndim:
                return tensor
        raise InputError("The model was called without any tensor of inputs.")

    @property
    def ids(self) -> Int[Tensor, "batch pos"] | None:
        main = self.main
        return None if main.is_floating_point() or main.ndim > 2 else torch.atleast_2d(main)

    @property
    def batch(self) -> int:
        return len(self.main if self.ids is None else self.ids)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """The same call with each tensor changed."""

        def visit(value: Any) -> Any:
            if isinstance(value, Tensor):
                return change(value)
            if type(value) in (tuple, list):
                return type(value)(map(visit, value))
            return {name: visit(item) for name, item in value.items()} if isinstance(value, Mapping) else value

        return Call(visit(self.args), visit(self.kwargs), visit(self.mask))
