"""FSDP1, which joins the parameters of each wrapped module into one flat tensor and gives each rank a run of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from attnres_lens.hooks.recording.parallel.engine import Engine, Slot
from attnres_lens.hooks.recording.parallel.pieces import Piece

FLAT_PARAMETER, WRAPPED_MODULE = "_flat_param", "_fsdp_wrapped_module"


class _InFlatParameter(NamedTuple):
    handle: Any
    number: int


class Fsdp1(Engine):
    """Reads from the flat parameters, so it is the same with and without `use_orig_params`.

    Args:
        wrappers: The `FullyShardedDataParallel` modules in the model and around it.
    """

    name = "FSDP1"
    hides_parameters = True

    def __init__(self, wrappers: Sequence[Any]) -> None:
        super().__init__()
        self._handles = [wrapper._handle for wrapper in wrappers if wrapper._handle is not None]

    def slots(self, model: nn.Module) -> list[Slot]:
        """Return the parameters inside the flat ones, and those that FSDP was told to ignore."""
        flattened = {}
        for handle in self._handles:
            flat = handle.flat_param
            for number, info in enumerate(flat._param_infos):
                original = flat if flat._params is None else flat._params[number]
                key = _InFlatParameter(handle, number)
                flattened[info.module, info.param_name] = key, original.requires_grad
            for tied in flat._shared_param_infos:
                flattened[tied.module, tied.param_name] = flattened[tied.prim_module, tied.prim_param_name]
        modules = set(model.modules())
        own = [Slot(owner, name, *found) for (owner, name), found in flattened.items() if owner in modules]
        others = [slot for slot in super().slots(model) if (slot.owner, slot.attribute) not in flattened]
        return own + [slot for slot in others if slot.attribute != FLAT_PARAMETER]

    def inner(self, module: nn.Module) -> nn.Module:
        """Return the module without FSDP's wrapper."""
        wrapped = module._modules.get(WRAPPED_MODULE)
        return module if wrapped is None else wrapped

    def weight(self, key: Any) -> Piece:
        """Return this rank's piece of a parameter."""
        if not isinstance(key, _InFlatParameter):
            return super().weight(key)
        return _piece(key, _shard_of(key.handle))

    def gradient(self, key: Any) -> Piece | None:
        """Return this rank's piece of a gradient. Under `no_sync` it has not been reduced, and there is none."""
        if not isinstance(key, _InFlatParameter):
            return super().gradient(key)
        grad = key.handle.sharded_grad
        if grad is None or grad.shape != _shard_of(key.handle).shape:
            return None
        return _piece(key, grad)


def _shard_of(handle: Any) -> Tensor:
    """During a pass the flat parameter is the gathered one. Before the first pass it is the shard itself."""
    return getattr(handle.flat_param, "_local_shard", handle.flat_param)


def _piece(key: _InFlatParameter, shard: Tensor) -> Piece:
    flat = key.handle.flat_param
    info, shape = flat._shard_param_infos[key.number], tuple(flat._shapes[key.number])
    values = shard.detach().narrow(0, info.offset_in_shard or 0, info.numel_in_shard or 0)
    if not key.handle.uses_sharded_strategy:
        return Piece(values.view(shape), shape)
    copy = dist.get_global_rank(key.handle.process_group, 0)
    return Piece.run(values, info.intra_param_start_idx or 0, shape, copy)
