"""Models whose parameters FSDP2 has split over ranks. On any other model, each function here does nothing special."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_SYNC_SETTINGS = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]


def is_sharded(model: nn.Module) -> bool:
    return bool(_units(model))


def whole(tensor: Tensor) -> Tensor:
    """The tensor without its graph, gathered if it is sharded."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sum_over_shards(reduce: Callable[[Tensor], Tensor], tensors: Sequence[Any]) -> list[Tensor]:
    """An additive reduction of each whole tensor, with one collective per way of sharding and none per tensor."""
    results = [reduce((it.to_local() if hasattr(it, "to_local") else it).detach()) for it in tensors]
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if hasattr(tensor, "to_local"):
            groups[tensor.device_mesh, tuple(it.is_replicate() for it in tensor.placements)].append(index)
    for (mesh, replicated), indices in groups.items():
        totals = torch.stack([results[index] for index in indices]).to(mesh.device_type)
        for dim in (dim for dim, same in enumerate(replicated) if not same):
            torch.distributed.all_reduce(totals, group=mesh.get_group(dim))
        for index, total in zip(indices, totals, strict=True):
            results[index] = total
    return results


def remove_hooks(model: nn.Module) -> None:
    """Take FSDP2's hooks off, so that it does not swap stand-in weights for its own. The caller restores them."""
    for unit in _units(model):
        for hooks in (unit._forward_pre_hooks, unit._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("torch.distributed"):
                    del hooks[key]


@contextmanager
def own_gradients(model: nn.Module) -> Iterator[None]:
    """Inside, a backward pass is reduced into an empty `.grad`. The caller's gradients and settings come back after."""
    states = [unit._get_fsdp_state() for unit in _units(model)]
    groups = [
        it for state in states for it in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] if it
    ]
    settings = [(group, name, getattr(group, name)) for group in groups for name in _SYNC_SETTINGS]
    settings += [(state._state_ctx, "is_last_backward", state._state_ctx.is_last_backward) for state in states]

    def reshard() -> None:
        for unit in _units(model):
            unit.reshard()

    reshard()
    saved = {it: it.grad for it in model.parameters()}
    try:
        for owner, name, _ in settings:
            setattr(owner, name, True)
        for parameter in saved:
            parameter.grad = None
        yield
    finally:
        reshard()  # after a pass without backward the root stays gathered, and would miss the optimizer's next step
        for parameter, grad in saved.items():
            parameter.grad = grad
        for owner, name, value in settings:
            setattr(owner, name, value)
