"""Where a model's parameters and gradients are kept, for plain torch with DDP, FSDP2 and DTensors.

Nothing here is a collective: a rank reads what it holds itself. FSDP1 and DeepSpeed have subclasses.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.recording.parallel.pieces import Piece


@dataclass(frozen=True)
class Slot:
    """An attribute of a module that stands for a parameter."""

    owner: nn.Module
    attribute: str
    key: Hashable
    """What the engine knows the parameter by. Tied parameters have the same."""
    requires_grad: bool


class Engine:
    """Reads this rank's pieces of parameters and gradients."""

    name: str | None = None
    """Set by an engine under which `.grad` is not the gradient."""
    hides_parameters = False
    """Whether the modules lack their parameters, or have them in another shape."""
    reduces_in_backward = True
    """Whether the gradients are final when the last backward pass ends."""

    def __init__(self) -> None:
        self._first_ranks: dict[Any, int] = {}

    def slots(self, model: nn.Module) -> list[Slot]:
        """Return the model's parameters, as they were before any wrapping."""
        return [
            Slot(module, attribute, parameter, parameter.requires_grad)
            for module in model.modules()
            for attribute, parameter in module._parameters.items()
            if parameter is not None
        ]

    def inner(self, module: nn.Module) -> nn.Module:
        """Return the module without a wrapper of this engine's."""
        return module

    def weight(self, key: Any) -> Piece:
        """Return this rank's piece of a parameter."""
        return self.piece_of(key)

    def gradient(self, key: Any) -> Piece | None:
        """Return this rank's piece of a parameter's gradient, times the loss scale, or None if there is none now."""
        return None if key.grad is None else self.piece_of(key.grad)

    def loss_scale(self) -> LossScale:
        """Return the factor that the engine itself puts on the loss."""
        return None

    def before_update(self, action: Callable[[], None]) -> AbstractContextManager[Any]:
        """Inside, `action` is called whenever the engine is about to use the gradients up."""
        return nullcontext()

    def piece_of(self, tensor: Any) -> Piece:
        """Return this rank's piece of a plain tensor or a DTensor."""
        values, shape = sharding.local(tensor), tuple(tensor.shape)
        if not sharding.is_distributed(tensor):
            return Piece(values, shape)
        mesh, placements = tensor.device_mesh, tensor.placements
        if mesh not in self._first_ranks:
            self._first_ranks[mesh] = int(mesh.mesh.min())
        copy = self._first_ranks[mesh]
        places = zip(placements, mesh.get_coordinate() or [], strict=False)
        if any(placement.is_replicate() and index for placement, index in places):
            return Piece.run(values.new_empty(0), 0, shape, copy)
        n_summands = math.prod(mesh.size(dim) for dim, placement in enumerate(placements) if placement.is_partial())
        for dim, placement in enumerate(placements):
            if placement.is_partial("avg"):
                values = values / mesh.size(dim)
        return Piece(values, shape, copy, partial(_places_in_whole, shape, mesh, placements), n_summands)


def _places_in_whole(shape: tuple[int, ...], mesh: Any, placements: tuple) -> Tensor:
    from torch.distributed.tensor import Replicate, distribute_tensor

    places = torch.arange(math.prod(shape), device=mesh.device_type).view(shape)
    splits = [Replicate() if placement.is_partial() else placement for placement in placements]
    return distribute_tensor(places, mesh, splits, src_data_rank=None).to_local()  # this only slices
