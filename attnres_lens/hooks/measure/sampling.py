"""Choosing the tokens on which the mixing is solved: those with the smallest hash of seed, document and position.

The choice does not depend on padding or packing, or on how a batch is split over micro-batches or ranks.
It draws no random number.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.tensors import to_batch_first

PADDING = 2**62  # above every real token's key


@dataclass(frozen=True)
class Grid:
    """The tokens that this process measures in one forward pass."""

    real: Bool[Tensor, "batch pos"]
    position: Int[Tensor, "batch pos"]
    """Counts the real tokens of the token's document, from 0."""
    sequence: Int[Tensor, "batch pos"]
    """Counts the documents of the pass, from 0."""
    ids: Int[Tensor, "batch pos"]
    key: Int[Tensor, "batch pos"]
    n_sequences: Int[Tensor, ""]
    n_in_loss: Int[Tensor, ""]
    """The real tokens that this process's loss is taken over."""
    masked: bool
    cut_from: tuple[int, slice] | None = None
    """If these are only some of the positions that a tensor may hold: how many it may hold, and which these are."""

    @classmethod
    def of(cls, call: Call, n_tokens: int, device: torch.device, seed: int) -> "Grid":
        """Lay out the `n_tokens` that the model works on in this call."""
        shape = grid_shape(call, n_tokens)
        if call.mask is not None and call.mask.shape != shape:
            raise InputError(f"The mask has shape {tuple(call.mask.shape)}, but the model works on {shape} tokens.")

        def here(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, non_blocking=device.type != "cpu")

        real = torch.ones(shape, dtype=torch.bool, device=device) if call.mask is None else here(call.mask)
        is_packed = call.restarts is not None and call.restarts.shape == shape
        restarts = here(call.restarts) if is_packed else torch.zeros_like(real)  # type: ignore[arg-type]
        begins = restarts | (torch.arange(shape[1], device=device) == 0)
        sequence = begins.flatten().cumsum(dim=0).view(shape) - 1
        n_before = real.cumsum(dim=1) - real.long()
        position = real.cumsum(dim=1) - 1 - (n_before * begins).cummax(dim=1).values

        if call.ids is not None and call.ids.shape == shape:
            ids = here(call.ids).long()
            content = _sum_per_document((_scramble(_scramble(ids) + position) * real), sequence)
        else:
            ids = torch.full(shape, -1, device=device)
            content = _content_of_floats(here(call.main), real, sequence)
        key = _scramble(content + _scramble(_scramble(position) + seed)) & (PADDING - 1)
        key = key.masked_fill(~real, PADDING)
        return cls(real, position, sequence, ids, key, sequence[-1, -1] + 1, real.sum(), call.mask is not None)

    def at(self, columns: slice | Tensor) -> "Grid":
        """Return the tokens at these positions of every row. Their keys and places in their documents stay."""
        names = ("real", "position", "sequence", "ids", "key")
        return replace(self, **{name: getattr(self, name)[:, columns] for name in names})

    def lengths(self) -> list[int]:
        """Return the numbers of positions that a tensor of this pass may have."""
        return [self.real.shape[1]] + ([] if self.cut_from is None else [self.cut_from[0]])

    def rows_of(self, tensor: Tensor, per_token: int, pos_first: bool) -> Shaped[Tensor, "token last"]:
        """Return a row for each of these tokens, from a tensor that has `per_token` values for each of its own."""
        batch, length = self.real.shape
        if self.cut_from is not None and tensor.numel() != batch * length * per_token:
            whole_length, columns = self.cut_from
            return to_batch_first(tensor, (batch, whole_length), pos_first)[:, columns].flatten(0, 1)
        return to_batch_first(tensor, (batch, length), pos_first).flatten(0, 1)


def grid_shape(call: Call, n_tokens: int) -> tuple[int, int]:
    """Return the rows and the length in which the stream's tokens lie."""
    batch = call.batch if n_tokens % call.batch == 0 else 1
    return batch, n_tokens // batch


def smallest(keys: Int[Tensor, " token"], count: int) -> Int[Tensor, " chosen"]:
    """Return the places of the smallest keys, smallest first."""
    return keys.argsort(stable=True)[:count]


def _sum_per_document(values: Int[Tensor, "batch pos"], sequence: Tensor) -> Int[Tensor, "batch pos"]:
    """Give each token the sum over its document."""
    totals = values.new_zeros(values.numel()).index_add_(0, sequence.flatten(), values.flatten())
    return totals[sequence]


def _content_of_floats(main: Tensor, real: Tensor, sequence: Tensor) -> Int[Tensor, "batch ..."]:
    """Hash an input that is not token ids, such as embeddings or an image, by the sum of its bits."""
    bits = main.float().contiguous().view(torch.int32)
    if bits.shape[:2] == real.shape:
        return _sum_per_document(bits.reshape(*real.shape, -1).sum(dim=2) * real, sequence)
    return bits.reshape(len(real), -1).sum(dim=1, keepdim=True)


def _scramble(x: Tensor) -> Tensor:
    """Apply the SplitMix64 step (Steele, Lea and Flood, 2014), in signed integers that wrap."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x
