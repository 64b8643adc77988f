"""Models whose parameters FSDP2 has split over ranks. On any other model, each function here does nothing special."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_SYNC_SETTINGS = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]


def is_sharded(model: nn.Module) -> bool:
    """Return whether FSDP2 has split any of the model's parameters."""
    return bool(_units(model))


def is_distributed(tensor: Tensor) -> bool:
    """Return whether this is a `DTensor`, without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """Return the tensor without its graph, gathered if it is sharded."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def local(tensor: Any) -> Tensor:
    """Return this rank's part of the tensor, without its graph."""
    tensor = tensor.detach()
    return tensor.to_local() if is_distributed(tensor) else tensor


def sum_over_shards(values: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Add up one number per parameter over that parameter's shards, with one collective per way of sharding."""
    totals = dict(values)
    groups = defaultdict(list)
    for parameter in filter(is_distributed, values):
        replicated = tuple(placement.is_replicate() for placement in parameter.placements)
        groups[parameter.device_mesh, replicated].append(parameter)
    for (mesh, replicated), members in groups.items():
        stacked = torch.stack([values[parameter] for parameter in members]).to(mesh.device_type)
        for dim, is_replicated in enumerate(replicated):
            if not is_replicated:
                torch.distributed.all_reduce(stacked, group=mesh.get_group(dim))
        totals.update(zip(members, stacked, strict=True))
    return totals


def remove_hooks(model: nn.Module) -> None:
    """Take FSDP2's hooks off, so that it does not swap stand-in weights for its own. The caller restores them."""
    for unit in _units(model):
        for hooks in (unit._forward_pre_hooks, unit._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("torch.distributed"):
                    del hooks[key]


def reshard(model: nn.Module) -> None:
    """Let go of gathered weights. After a pass without backward the root stays gathered, and hides its shards."""
    for unit in _units(model):
        unit.reshard()


@contextmanager
def reducing_every_pass(model: nn.Module) -> Iterator[None]:
    """Inside, every backward pass reduces its gradients into `.grad`. The caller's settings come back after."""
    states = [unit._get_fsdp_state() for unit in _units(model)]
    settings = [(state._state_ctx, "is_last_backward") for state in states]
    for state in states:
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        settings += [(group, name) for group in groups if group for name in _SYNC_SETTINGS]
    before = [getattr(owner, name) for owner, name in settings]

    reshard(model)
    try:
        for owner, name in settings:
            setattr(owner, name, True)
        yield
    finally:
        reshard(model)  # a root that stayed gathered would miss the optimizer's next step
        for (owner, name), value in zip(settings, before, strict=True):
            setattr(owner, name, value)
