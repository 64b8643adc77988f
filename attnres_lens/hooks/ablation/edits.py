"""The edits of a reader's input. Each returns what to add to that input, or None to leave it alone."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.ablation.reader_state import ReaderState, TokenVectors, weighted_sum

#: What takes the place of the part that is removed.
Replacement = Literal["zero", "mean", "renormalise"]


@dataclass(frozen=True)
class Removal:
    """How a part is removed."""

    how: Replacement
    stand_ins: list[Float[Tensor, " d"]]
    """What takes each source's place, unless alpha is renormalised: zero, or its mean over all of the input."""


def without_block(block: int, state: ReaderState) -> TokenVectors | None:
    """Share one block's alpha among the other blocks. A reader that sees no other block keeps it."""
    if not state.has_choice or block >= len(state.blocks):
        return None
    # The input is subtracted, and not alpha's part: where two readers share a norm, the first has made the edit.
    return weighted_sum(_renormalised(state.alpha, block), state.blocks) - state.input


def without_edge(reader: int, column: int, removal: Removal, state: ReaderState) -> TokenVectors | None:
    """Remove one column from one reader. A column is a block if alpha is renormalised, and otherwise a source."""
    return _change(state, column, removal) if state.index == reader else None


def with_uniform_alpha(state: ReaderState) -> TokenVectors | None:
    """Give the same weight to every block that the reader can read."""
    if not state.has_choice:
        return None
    n_blocks = len(state.blocks)
    is_readable = state.seen.new_ones(1, 1, n_blocks)
    if state.reader.window:
        first_in_window = max(1, n_blocks - state.reader.window)
        is_readable[..., 1:first_in_window] = 0
    return weighted_sum(is_readable / is_readable.sum(), state.blocks) - state.input


def with_fixed_alpha(alphas: dict[int, Float[Tensor, "head block"]], state: ReaderState) -> TokenVectors | None:
    """Give every token the same weights, which `alphas` holds under each reader's index."""
    if not state.has_choice:
        return None
    return weighted_sum(alphas[state.index][None], state.blocks) - state.input


def rebuilt(state: ReaderState) -> TokenVectors:
    """Rebuild the input from its sources with nothing removed, which shows what rounding alone does to the loss."""
    return weighted_sum(state.mixing, state.sources) - state.input


@dataclass(frozen=True)
class EdgeEstimates:
    """What is known of each edge without running it. An edge with nothing to remove has NaN."""

    loss_change: Float[np.ndarray, "reader column"]
    """The first-order estimate."""
    weight: Float[np.ndarray, "reader column"]
    """The mean coefficient."""
    size: Float[np.ndarray, "reader column"]
    """The mean length of the edit, over that of the reader's input."""


def estimate_edges(
    states: list[ReaderState], grads: list[TokenVectors], removal: Removal, n_columns: int
) -> EdgeEstimates:
    """Estimate the effect of removing each edge.

    Args:
        states: Every reader in the unedited pass.
        grads: The gradient of the loss at each reader's input.
        removal: What takes the place of an edge.
        n_columns: The number of blocks if alpha is renormalised, and otherwise the number of sources.
    """
    how = removal.how
    estimates = EdgeEstimates(*np.full((3, len(states), n_columns), math.nan))
    for row, (state, grad) in enumerate(zip(states, grads, strict=True)):
        if how == "renormalise" and not state.has_choice:
            continue
        weights = state.alpha if how == "renormalise" else state.mixing
        input_length = state.input.norm(dim=-1)
        for column in range(weights.shape[-1]):
            change = _change(state, column, removal)
            effect_per_token = (grad * change).sum(dim=-1)
            estimates.loss_change[row, column] = float(effect_per_token.cpu().double().sum())
            estimates.weight[row, column] = float(weights[..., column].mean())
            estimates.size[row, column] = float((change.norm(dim=-1) / input_length).mean())
    return estimates


def _change(state: ReaderState, column: int, removal: Removal) -> TokenVectors:
    if removal.how == "renormalise":
        return weighted_sum(_renormalised(state.alpha, column) - state.alpha, state.blocks)
    return weighted_sum(state.mixing[..., column, None], [removal.stand_ins[column] - state.sources[column]])


def _renormalised(alpha: Tensor, removed_block: int) -> Tensor:
    others = alpha.index_fill(-1, torch.tensor([removed_block], device=alpha.device), 0)
    return others / others.sum(dim=-1, keepdim=True)
