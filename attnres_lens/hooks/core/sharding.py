"""Tensors that are split over ranks, and FSDP2. On a plain model, each function here does nothing special."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import WiringError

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


def is_summand(tensor: Any) -> bool:
    """Return whether this rank's values have yet to be added to those of other ranks."""
    return is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements)


def own_tokens(tensor: Any, name: str) -> Tensor:
    """Return the whole vectors of the tokens that this rank holds, or raise an error about the tap of this name."""
    if is_distributed(tensor):
        split_dims = [getattr(placement, "dim", None) for placement in tensor.placements]
        if is_summand(tensor) or tensor.ndim - 1 in split_dims:
            raise WiringError(
                f"{name} is a DTensor with placements {tensor.placements}, so no rank has a token's whole vector. "
                "Name a place in the wiring where it is replicated, or split along the sequence."
            )
    tensor = local(tensor)
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor  # a collective may still be under way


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


def _parameter_groups(model: nn.Module) -> list[Any]:
    states = [unit._get_fsdp_state() for unit in _units(model)]
    nested = [getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states]
    return [group for groups in nested for group in groups if group]


def data_parallel_dims(model: nn.Module) -> dict[Tensor, int]:
    """Return, for each parameter that FSDP2 manages, how many dimensions of its mesh are FSDP2's own."""
    groups = _parameter_groups(model)
    return {managed.sharded_param: group.mesh_info.mesh.ndim for group in groups for managed in group.fsdp_params}


def gradient_divisor(model: nn.Module) -> float | None:
    """Return what FSDP2 has been told to divide the sum of the ranks' gradients by, in place of their number."""
    groups = _parameter_groups(model)
    return groups[0].gradient_divide_factor if groups else None


@contextmanager
def reducing_every_pass(model: nn.Module) -> Iterator[None]:
    """Inside, every backward pass reduces its gradients into `.grad`. The caller's settings come back after."""
    states = [unit._get_fsdp_state() for unit in _units(model)]
    settings = [(state._state_ctx, "is_last_backward") for state in states]
    settings += [(group, name) for group in _parameter_groups(model) for name in _SYNC_SETTINGS]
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
