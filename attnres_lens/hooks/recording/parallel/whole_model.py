"""Showing a model that is spread over ranks as one plain model, without gathering it.

Discovery draws its own large matrices, so it needs only their shapes. With the parallel hooks off it then runs on each
rank alone, and a rank that fails in it leaves no other waiting in a collective.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.discovery.stand_ins import MAX_SMALL_MATRIX
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.pieces import UNSPLIT, Piece, first_copies, join_pieces

#: The hooks of these packages split and gather tensors.
PARALLEL_PACKAGES = ("torch.distributed.", "deepspeed.", "transformers.distributed.")


def is_spread(model: nn.Module, engine: Engine) -> bool:
    """Return whether the model cannot run, or be looked into, as a plain one."""
    return (
        engine.name is not None or sharding.is_sharded(model) or any(map(sharding.is_distributed, model.parameters()))
    )


@contextmanager
def shown_whole(
    model: nn.Module, engine: Engine, values: Mapping[str, Tensor] | None = None
) -> Iterator[dict[Tensor, Hashable]]:
    """Inside, the model has plain parameters of their whole shapes, and no parallel hook or wrapper.

    It yields the engine's key for each of those parameters.

    Args:
        model: The model, without wrappers around it.
        engine: Its engine.
        values: Those of the split parameters that are known, by name. The others are zero, and take no memory.
    """
    slots = engine.slots(model)
    shown: dict[Hashable, nn.Parameter] = {}
    with ExitStack() as changes:
        for module in list(model.modules()):
            changes.enter_context(patch.dict(vars(module), _plain_attributes(module, engine)))
            if _is_parallel(vars(module).get("forward")):
                del vars(module)["forward"]
        for slot in slots:
            if slot.key not in shown:
                shown[slot.key] = _plain_parameter(slot.key, engine.weight(slot.key), slot.requires_grad)
            vars(slot.owner).pop(slot.attribute, None)
            slot.owner._parameters[slot.attribute] = shown[slot.key]
        for name, parameter in model.named_parameters():
            if values is not None and name in values:
                parameter.data = values[name].to(parameter.device, parameter.dtype)
        yield {parameter: key for key, parameter in shown.items()}


def with_whole_shapes(model: nn.Module, engine: Engine) -> AbstractContextManager[dict[Tensor, Hashable]]:
    """Do as `shown_whole` where the engine hides the parameters. Elsewhere they are their own keys."""
    return shown_whole(model, engine) if engine.hides_parameters else nullcontext({})


def small_weights(model: nn.Module, engine: Engine, conversation: Conversation) -> dict[str, Tensor]:
    """Return the split parameters whose values discovery reads: vectors and small matrices. Every rank calls this."""
    with shown_whole(model, engine) as keys:
        pieces = {name: engine.weight(keys[parameter]) for name, parameter in model.named_parameters()}
    kept = {}
    for name, piece in pieces.items():
        size = math.prod(piece.shape)
        if piece.copy != UNSPLIT and size <= max([MAX_SMALL_MATRIX, *piece.shape]):
            kept[name, piece.copy] = map_tensors(Tensor.cpu, piece.kept())
    joined = conversation.reduce("small weights", kept, join_pieces)
    return conversation.broadcast("whole small weights", None if conversation.rank else first_copies(joined))


def _plain_attributes(module: nn.Module, engine: Engine) -> dict[str, Any]:
    """Return new tables for a module, so that its own stay as they are."""
    return {
        "_parameters": {name: None for name, parameter in module._parameters.items() if parameter is None},
        "_modules": {name: None if child is None else engine.inner(child) for name, child in module._modules.items()},
        "_forward_pre_hooks": _without_parallel_hooks(module._forward_pre_hooks),
        "_forward_hooks": _without_parallel_hooks(module._forward_hooks),
    }


def _without_parallel_hooks(hooks: Mapping[int, Any]) -> OrderedDict:
    return OrderedDict((number, hook) for number, hook in hooks.items() if not _is_parallel(hook))


def _is_parallel(function: Any) -> bool:
    function = getattr(function, "func", function)  # of a partial
    homes = getattr(function, "__module__", None) or "", getattr(function, "__globals__", {}).get("__name__", "")
    return any(home.startswith(PARALLEL_PACKAGES) for home in homes)


def _plain_parameter(key: Hashable, piece: Piece, requires_grad: bool) -> nn.Parameter:
    if piece.copy == UNSPLIT:
        return key if isinstance(key, nn.Parameter) else nn.Parameter(piece.values, requires_grad)
    # A shard may be offloaded, and the parameter knows where the model computes.
    device = key.device if isinstance(key, Tensor) else key.handle.device  # type: ignore[attr-defined]
    zero = torch.zeros((), dtype=piece.values.dtype, device=device)
    return nn.Parameter(zero.expand(piece.shape), requires_grad)
