"""Which tokens M is solved on: those with the smallest hash of seed, sequence content and position.

The choice does not depend on padding, or on how a batch is split over micro-batches or ranks.
It draws no random number.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call

PADDING = 2**62  # above every real token's key


@dataclass(frozen=True)
class Grid:
    """The tokens of one forward pass."""

    real: Bool[Tensor, "batch pos"]
    position: Int[Tensor, "batch pos"]
    ids: Int[Tensor, "batch pos"]
    key: Int[Tensor, "batch pos"]

    @classmethod
    def of(cls, call: Call, n_tokens: int, device: torch.device, seed: int) -> "Grid":
        batch = call.batch if n_tokens % call.batch == 0 else 1
        shape = (batch, n_tokens // batch)
        if call.mask is not None and call.mask.shape != shape:
            raise InputError(f"The mask has shape {tuple(call.mask.shape)}, but the model works on {shape} tokens.")
        ahead = device.type != "cpu"  # a copy to an accelerator need not be waited for
        real = (
            torch.ones(shape, dtype=torch.bool, device=device)
            if call.mask is None
            else call.mask.to(device, non_blocking=ahead)
        )
        position = real.cumsum(dim=1) - 1
        main = call.main.detach().to(device, non_blocking=ahead)
        if call.ids is not None and call.ids.shape == shape:
            ids = main.reshape(shape).long()
            content = (_scramble(_scramble(ids) + position) * real).sum(dim=1)
        else:
            ids = torch.full(shape, -1, device=device)
            bits = main.float().contiguous().view(torch.int32)
            if bits.shape[:2] == shape:
                bits = bits.reshape(*shape, -1) * real[..., None]
            content = bits.reshape(batch, -1).sum(dim=1)
        key = _scramble(content[:, None] + _scramble(_scramble(position) + seed)) & (PADDING - 1)
        return cls(real, position, ids, key.masked_fill(~real, PADDING))


def smallest(keys: Int[Tensor, " token"], count: int) -> Int[Tensor, " chosen"]:
    return keys.argsort(stable=True)[:count]


def _scramble(x: Tensor) -> Tensor:
    """The SplitMix64 step (Steele, Lea and Flood, 2014), in signed integers that wrap."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x
