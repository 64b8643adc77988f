"""One call of a model: its arguments, and the tokens and mask among them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.masks import document_restarts, real_tokens
from attnres_lens.hooks.core.wiring import Key

MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_features", "input_values")


def tensors(value: Any, key: Key = ()) -> Iterator[tuple[Key, Tensor]]:
    """Yield every tensor inside tuples, lists and mappings, with the positions and keys that lead to it."""
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from tensors(item, (*key, name))
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from tensors(item, (*key, position))


def arguments(args: tuple, kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    """Return a call's arguments by position and by keyword."""
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def pick(value: Any, key: Key) -> Tensor | None:
    """Return the tensor at `key`, or with no key the first floating-point one."""
    for way, tensor in tensors(value):
        if way == key if key else tensor.is_floating_point():
            return tensor
    return None


def swap(value: Any, old: Tensor, new: Tensor) -> Any:
    """Return `value` with `new` wherever it held `old`."""
    return tree_map_only(Tensor, lambda tensor: new if tensor is old else tensor, value)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside the wrappers of `torch.compile` and DDP."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module; got {type(model).__name__}. See load_model.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


@dataclass(frozen=True)
class Call:
    """The arguments of one forward pass, and what they say about its tokens."""

    args: tuple
    kwargs: Mapping[str, Any]
    mask: Bool[Tensor, "batch pos"] | None = None
    """Which tokens are real; None if nothing says."""
    restarts: Bool[Tensor, "batch pos"] | None = None
    """Which tokens begin a further document in a packed row; None if nothing says."""

    @classmethod
    def of(cls, model: nn.Module, args: tuple, kwargs: Mapping[str, Any]) -> "Call":
        """Read the call's own `attention_mask` and positions, whether they came by keyword or by position."""
        names = inspect.signature(model.forward).parameters
        named = dict(zip(names, args, strict=False)) | dict(kwargs)
        attention_mask = named.get("attention_mask")
        positions = named.get("position_ids", named.get("positions"))
        call = cls(args, kwargs)
        mask = call._for_each_row(real_tokens(attention_mask))
        restarts = call._for_each_row(document_restarts(attention_mask, positions))
        return replace(call, mask=mask, restarts=restarts)

    def _for_each_row(self, flags: Tensor | None) -> Tensor | None:
        """Repeat a single row for the whole batch, as the model's own broadcasting does."""
        return flags.expand(self.batch, -1) if flags is not None and len(flags) == 1 else flags

    @property
    def main(self) -> Tensor:
        """The input proper, whose first dimension is the batch."""
        named = [self.kwargs.get(name) for name in MAIN_INPUTS]
        others = {name: value for name, value in self.kwargs.items() if "mask" not in name and name != "labels"}
        for _, tensor in tensors([named, self.args, others]):
            if tensor.ndim:
                return tensor
        raise InputError("The model was called without any tensor of inputs.")

    @property
    def ids(self) -> Int[Tensor, "batch pos"] | None:
        """The token ids, if that is what the input is."""
        main = self.main
        return None if main.is_floating_point() or main.ndim > 2 else torch.atleast_2d(main)

    @property
    def batch(self) -> int:
        """The number of rows."""
        return len(self.main if self.ids is None else self.ids)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """Return the same call with each tensor changed."""

        def visit(value: Any) -> Any:
            if isinstance(value, Tensor):
                return change(value)
            if type(value) in (tuple, list):
                return type(value)(map(visit, value))
            if isinstance(value, Mapping):
                return {name: visit(item) for name, item in value.items()}
            return value

        return Call(visit(self.args), visit(self.kwargs), visit(self.mask), visit(self.restarts))

    def with_a_real_token(self) -> "Call":
        """Return this call or, if it is all padding, the same with nothing masked. This waits for the device."""
        if self.mask is None or self.mask.any():
            return self
        mask = self.mask

        def unmasked(tensor: Tensor) -> Tensor:
            is_the_mask = tensor is not self.main and tensor.shape == mask.shape and not tensor.any()
            return torch.ones_like(tensor) if is_the_mask else tensor

        return replace(self.map(unmasked), restarts=None)
