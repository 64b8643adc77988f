"""What each kind of ablation adds to a reader's input."""

import math
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.ablation.passes import Reading, Tokens, weighed

How = Literal["zero", "mean", "renormalise"]


def weights_of(reading: Reading, how: How) -> Float[Tensor, "token head column"]:
    """A reader's columns are its blocks if alpha is renormalised, and otherwise its sources."""
    return reading.alpha if how == "renormalise" else reading.mixing


def has_choice(reading: Reading) -> bool:
    return reading.is_softmax and len(reading.blocks) > 1


def removal(reading: Reading, weights: Tensor, column: int, how: How) -> Tokens:
    if how == "renormalise":
        return weighed(_renormalised(weights, column) - weights, reading.blocks)
    source = reading.sources[column]
    return weighed(weights[..., column, None], [(source.mean(dim=0) if how == "mean" else 0) - source])


def without_block(column: int, reading: Reading) -> Tokens | None:
    """A reader that sees nothing else keeps it."""
    if not has_choice(reading) or column >= len(reading.blocks):
        return None
    # From what it would get, and not from alpha: where two readers share a norm, the first has made the edit already.
    return weighed(_renormalised(reading.alpha, column), reading.blocks) - _input(reading)


def _renormalised(alpha: Tensor, column: int) -> Tensor:
    rest = alpha.index_fill(-1, torch.tensor([column], device=alpha.device), 0)
    return rest / rest.sum(dim=-1, keepdim=True)


def without_edge(reader: int, column: int, how: How, reading: Reading) -> Tokens | None:
    return removal(reading, weights_of(reading, how), column, how) if reading.index == reader else None


def with_alpha(means: dict[int, Tensor] | None, reading: Reading) -> Tokens | None:
    """The same weights on every token: each reader's given mean, or else uniform."""
    if not has_choice(reading):
        return None
    blocks = reading.blocks
    within = reading.seen.new_ones(1, len(blocks))
    within[:, 1 : max(1, len(blocks) - (reading.reader.window or len(blocks)))] = 0
    alpha = within / within.sum() if means is None else means[reading.index]
    return weighed(alpha[None], blocks) - _input(reading)


def rebuilt(reading: Reading) -> Tokens:
    """The empty edit."""
    return weighed(reading.mixing, reading.sources) - _input(reading)


def _input(reading: Reading) -> Tokens:
    return weighed(reading.mixing, reading.sources) if reading.reader.normed else reading.seen


def first_order(reading: Reading, grad: Tokens, how: How, n_columns: int) -> Float[Tensor, "3 column"]:
    """For each column: the estimated change in loss, the mean weight, and the edit's size beside the input.

    NaN where there is nothing to remove.
    """
    estimate, weight, size = result = torch.full((3, n_columns), math.nan, dtype=torch.float64)
    if how != "renormalise" or has_choice(reading):
        weights, length = weights_of(reading, how), _input(reading).norm(dim=-1)
        for column in range(weights.shape[-1]):
            change = removal(reading, weights, column, how)
            estimate[column] = (grad * change).sum(dim=-1).cpu().double().sum()
            size[column] = (change.norm(dim=-1) / length).mean().cpu()
        weight[: weights.shape[-1]] = weights.mean(dim=(0, 1)).cpu()
    return result
