"""The sequences and tokens of a batch whose loss was highest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from attnres_lens.hooks.core.losses import IGNORED, Batch
from attnres_lens.hooks.core.token_text import token_text
from attnres_lens.spike_schema import SEQUENCE_TOKENS, WORST_SEQUENCES, WORST_TOKENS


class Entry(NamedTuple):
    """A sequence, or a token of one."""

    loss: float
    """Infinite if it was not finite."""
    row: int
    position: int
    ids: list[int]
    """Empty if no text is kept."""


@dataclass(frozen=True)
class Worst:
    """The worst of some rows of a step's batch, the very worst first."""

    n_rows: int = 0
    sequences: list[Entry] = field(default_factory=list)
    tokens: list[Entry] = field(default_factory=list)

    @classmethod
    def of(cls, batch: Batch, losses: Float[Tensor, "batch pos"] | None, keeps_text: bool) -> "Worst":
        """Return the worst of one pass, from the loss of each target. This waits for the device."""
        if losses is None or batch.targets is None:
            return cls(batch.call.batch)
        targets = batch.targets.cpu()
        counts = targets != IGNORED
        losses = losses.cpu().nan_to_num(math.inf, math.inf).masked_fill(~counts, 0)
        means = losses.sum(dim=1) / counts.sum(dim=1)
        sequences = [
            Entry(float(means[row]), row, 0, _real_ids(batch, row) if keeps_text else [])
            for row in _highest(means, counts.any(dim=1), WORST_SEQUENCES)
        ]
        places = [divmod(place, losses.shape[1]) for place in _highest(losses, counts, WORST_TOKENS)]
        tokens = [Entry(float(losses[place]), *place, [int(targets[place])] if keeps_text else []) for place in places]
        return cls(len(targets), sequences, tokens)

    def joined(self, later: "Worst") -> "Worst":
        """Return the worst of these rows and of those that follow them."""

        def highest(ours: list[Entry], theirs: list[Entry], count: int) -> list[Entry]:
            renumbered = [entry._replace(row=entry.row + self.n_rows) for entry in theirs]
            return sorted([*ours, *renumbered], key=lambda entry: -entry.loss)[:count]

        return Worst(
            self.n_rows + later.n_rows,
            highest(self.sequences, later.sequences, WORST_SEQUENCES),
            highest(self.tokens, later.tokens, WORST_TOKENS),
        )

    def variables(self, tokenizer: Any) -> dict[str, np.ndarray]:
        """Return the variables of a spike's record, with blanks in the slots that are left over."""
        sequences, tokens = _padded(self.sequences, WORST_SEQUENCES), _padded(self.tokens, WORST_TOKENS)
        return {
            "worst_sequence": np.array([entry.row for entry in sequences]),
            "worst_sequence_loss": np.array([entry.loss for entry in sequences]),
            "worst_sequence_text": np.array([_text(entry.ids, tokenizer) for entry in sequences], object),
            "worst_token_loss": np.array([entry.loss for entry in tokens]),
            "worst_token_sequence": np.array([entry.row for entry in tokens]),
            "worst_token_position": np.array([entry.position for entry in tokens]),
            "worst_token_text": np.array([_text(entry.ids, tokenizer) for entry in tokens], object),
        }


def _highest(values: Tensor, counts: Tensor, limit: int) -> list[int]:
    """Return the places, in the flattened values, of the highest ones that count. Of equal ones the first wins."""
    order = values.masked_fill(~counts, -math.inf).flatten().argsort(descending=True, stable=True)
    return order[: min(limit, int(counts.sum()))].tolist()


def _real_ids(batch: Batch, row: int) -> list[int]:
    ids: Int[Tensor, "batch pos"] | None = batch.call.ids
    if ids is None:
        return []
    mask = batch.call.mask
    real = torch.ones_like(ids[row], dtype=torch.bool) if mask is None or mask.shape != ids.shape else mask[row]
    return ids[row].cpu()[real.cpu()][:SEQUENCE_TOKENS].tolist()


def _padded(entries: Sequence[Entry], length: int) -> list[Entry]:
    return [*entries, *[Entry(math.nan, -1, -1, [])] * (length - len(entries))]


def _text(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None or not ids:
        return " ".join(map(str, ids))
    return token_text(tokenizer, ids[0]) if len(ids) == 1 else str(tokenizer.decode(ids))
