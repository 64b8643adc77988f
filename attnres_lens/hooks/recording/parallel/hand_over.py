"""What a stage tells the next about each micro-batch, beside the training's own hand-over.

A later stage sees no token ids, so it is told which tokens to sample. If a block goes on in it, it needs that block's
sum so far. That is somewhere in the training's hand-over, and a few of its channels are enough to find it there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import tensors
from attnres_lens.hooks.core.tensors import at_least_float32, map_tensors
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.measure.sampling import Grid

MARK_CHANNELS = 8
#: The model's own sum may be this far from ours, since it is rounded to bfloat16 at every addition.
MAX_DISTANCE = 0.03


class _Place(NamedTuple):
    """Where a tensor of [token, d] may lie inside a larger one."""

    tensor: Tensor
    n_outer: int
    """The size of the dimensions before the one along which several are joined."""
    n_joined: int
    number: int
    pos_first: bool


@dataclass(frozen=True)
class HandOver:
    """The note for one micro-batch, on the CPU."""

    grid: Grid
    width: int
    block_mark: Float[Tensor, "token channel"] | None
    """The first channels of the unfinished block's sum."""

    @classmethod
    def of(cls, forward_pass: ForwardPass, continues_block: bool) -> "HandOver":
        """Return the note of a stage that has just run. This waits for the device."""
        block_sum = forward_pass.block_sum if continues_block else None
        mark = None if block_sum is None else block_sum[:, :MARK_CHANNELS]
        return map_tensors(Tensor.cpu, cls(forward_pass.grid, forward_pass.width, mark))

    def lay_out(self, first: Tensor) -> Grid:
        """Return the tokens, on the device of the stage's first tensor."""
        return map_tensors(lambda tensor: tensor.to(first.device), self.grid)

    def find_block_sum(self, received: Any) -> Float[Tensor, "token d"] | None:
        """Return a copy of the unfinished block's sum from among a stage's arguments. It is NaN if it is not there."""
        if self.block_mark is None:
            return None
        arguments = [sharding.local(tensor) for _, tensor in tensors(received) if tensor.is_floating_point()]
        mark = self.block_mark.to(arguments[0].device) if arguments else self.block_mark
        places = [place for tensor in arguments for place in self._places_in(tensor)]
        if places:
            distances = torch.stack([(self._read(place, mark.shape[1]) - mark).norm() for place in places])
            distance, nearest = distances.nan_to_num(math.inf).min(dim=0)
            if distance <= MAX_DISTANCE * mark.norm():
                return self._read(places[int(nearest)], self.width).clone()
        return mark.new_full((), math.nan).expand(len(mark), self.width)

    def _places_in(self, tensor: Tensor) -> Iterator[_Place]:
        batch = len(self.grid.real)
        for length in self.grid.lengths():
            n_joined, rest = divmod(tensor.numel(), batch * length * self.width)
            if not rest:
                outer_sizes = {1, batch, length, batch * length} if n_joined > 1 else {1}
                for n_outer, number, pos_first in product(outer_sizes, range(n_joined), (False, True)):
                    yield _Place(tensor, n_outer, n_joined, number, pos_first)

    def _read(self, place: _Place, n_channels: int) -> Float[Tensor, "token channel"]:
        joined = place.tensor.reshape(place.n_outer, place.n_joined, -1, self.width)
        return at_least_float32(self.grid.rows_of(joined[:, place.number, :, :n_channels], n_channels, place.pos_first))
