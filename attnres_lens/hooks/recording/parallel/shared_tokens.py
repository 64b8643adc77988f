"""Which tokens a rank measures where several share each sequence, under context and tensor parallelism.

Every token is measured by one rank, under the key and the position that it has in its whole sequence.
"""

import inspect
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.masks import document_restarts
from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.measure.collecting import LayOut
from attnres_lens.hooks.measure.sampling import Grid
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.layout import Layout

_TORCH_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"


@dataclass(frozen=True)
class _Context:
    """One rank's part of the sequences, under context parallelism."""

    ids: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"] | None
    positions: Int[Tensor, "batch pos"] | None


class SharedTokens:
    """Lays out the tokens of one step's passes.

    Args:
        layout: This rank's place.
        conversation: With the ranks that have the other parts of the context.
        seed: Chooses the sample.
    """

    def __init__(self, layout: Layout, conversation: Conversation, seed: int) -> None:
        self._layout, self._conversation, self._seed = layout, conversation, seed
        self._n_passes = 0

    def begin(self, model: nn.Module, call: Call, mask: Tensor | None) -> LayOut | None:
        """Return how to lay out the pass that begins, or None if its call alone tells. `mask` is the user's own."""
        if "cp" in self._layout.lines:
            grid = self._own_context(model, call, mask)
            return lambda first: self._own_chunk(map_tensors(lambda tensor: tensor.to(first.device), grid))
        if "tp" in self._layout.lines:
            return partial(self._chunk_of_call, call if mask is None else replace(call, mask=mask))
        return None

    def _chunk_of_call(self, call: Call, first: Tensor) -> Grid:
        n_tokens = first.shape[:-1].numel()
        length = (call.main if call.ids is None else call.ids).shape[1]
        columns = self._columns(length)
        if n_tokens == call.batch * (columns.stop - columns.start):  # the stream is split from its start
            n_tokens = call.batch * length
        return self._own_chunk(Grid.of(call, n_tokens, first.device, self._seed))

    def _own_chunk(self, grid: Grid) -> Grid:
        """Each tensor-parallel rank takes the positions that sequence parallelism gives it, or would give it."""
        if "tp" not in self._layout.lines:
            return grid
        length = grid.real.shape[1]
        columns = self._columns(length)
        if columns.start >= columns.stop:
            raise InputError(
                f"{length} positions are too few for {len(self._layout.line('tp'))} tensor-parallel ranks."
            )
        return replace(grid.at(columns), cut_from=(length, columns))

    def _columns(self, length: int) -> slice:
        size = math.ceil(length / len(self._layout.line("tp")))
        start = size * self._layout.index("tp")
        return slice(start, min(length, start + size))

    def _own_context(self, model: nn.Module, call: Call, mask: Tensor | None) -> Grid:
        """The keys depend on whole documents, so the ranks exchange their token ids. This waits for the device."""
        own = map_tensors(Tensor.cpu, _context_of(model, call, mask))
        topic, line = ("context", self._n_passes), self._layout.line("cp")
        self._n_passes += 1
        for peer in line:
            self._conversation.send(peer, topic, own)
        parts = [self._conversation.receive(peer, topic) for peer in line]
        if any(part.ids.shape != own.ids.shape for part in parts):
            raise InputError("Under context parallelism, all ranks must have equally long parts of the sequences.")
        if all(torch.equal(part.ids, own.ids) for part in parts) and not _have_own_positions(parts):
            raise InputError(
                "All context-parallel ranks call the model with the same tokens, so nothing tells which of them each "
                "works on. Split the inputs before the call."
            )
        places = _places_in_sequence(parts)
        order = places.flatten().argsort()
        whole = map_tensors(lambda *columns: torch.cat(columns, dim=1)[:, order], *parts)
        whole_call = Call((whole.ids,), {}, whole.mask, document_restarts(whole.mask, whole.positions))
        grid = Grid.of(whole_call, whole.ids.numel(), whole.ids.device, self._seed)
        grid = grid.at(places[self._layout.index("cp")])
        return replace(grid, n_in_loss=grid.real.sum())


def _context_of(model: nn.Module, call: Call, mask: Tensor | None) -> _Context:
    ids = call.ids
    if ids is None:
        raise InputError("Under context parallelism, the model must be called with token ids.")
    named: Mapping[str, Any] = dict(zip(inspect.signature(model.forward).parameters, call.args, strict=False))
    named = {name: value for name, value in {**named, **call.kwargs}.items() if isinstance(value, Tensor)}
    attention_mask = named.get("attention_mask")
    if mask is None and attention_mask is not None and attention_mask.ndim == 2:
        mask = attention_mask != 0
    if mask is not None and mask.shape != ids.shape:
        raise InputError(
            f"The mask has shape {tuple(mask.shape)}, but this context-parallel rank has {tuple(ids.shape)} tokens. "
            "Give rec.step the mask= of this rank's own tokens."
        )
    positions = named.get("position_ids", named.get("positions"))
    has_positions = positions is not None and positions.ndim <= 2 and positions.shape[-1] == ids.shape[1]
    return _Context(ids, mask, positions.expand(ids.shape) if positions is not None and has_positions else None)


def _have_own_positions(parts: list[_Context]) -> bool:
    first, last = parts[0].positions, parts[-1].positions
    return first is not None and last is not None and not torch.equal(first, last)


def _places_in_sequence(parts: list[_Context]) -> Int[Tensor, "rank pos"]:
    """Return where each rank's tokens lie: in one run, in a head and a tail, or in turns. The positions tell which."""
    n_ranks, length = len(parts), parts[0].ids.shape[1]
    everything = torch.arange(n_ranks * length, device="cpu")
    candidates = [everything.view(n_ranks, length), everything.view(length, n_ranks).T]
    if length % 2 == 0:
        halves = everything.view(2, n_ranks, length // 2)
        head_and_tail = torch.cat([halves[0], halves[1].flip(0)], dim=1)
        candidates.insert(0 if _torch_balances_load() else 1, head_and_tail)
    known = [part.positions for part in parts if part.positions is not None]
    if len(known) < n_ranks:
        return candidates[0]
    positions = torch.cat(known, dim=1)

    def n_breaks(places: Tensor) -> int:
        return int((positions[:, places.flatten().argsort()].diff(dim=1) != 1).sum())

    return min(candidates, key=n_breaks)


def _torch_balances_load() -> bool:
    """Return whether torch's own `context_parallel` is active, and gives each rank a head and a tail."""
    attention = sys.modules.get(_TORCH_CONTEXT_PARALLEL)
    return attention is not None and bool(attention._replaced_functions) and attention._cp_options.enable_load_balance
