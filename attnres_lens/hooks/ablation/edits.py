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
        rest = weights.index_fill(-1, torch.tensor([column], device=weights.device), 0)
        return weighed(rest / rest.sum(dim=-1, keepdim=True) - weights, reading.blocks)
    source = reading.sources[column]
    return weighed(weights[..., column, None], [(source.mean(dim=0) if how == "mean" else 0) - source])


def without_block(column: int, reading: Reading) -> Tokens | None:
    """A reader that sees nothing else keeps it."""
    if not has_choice(reading) or column >= len(reading.blocks):
        return None
    return removal(reading, reading.alpha, column, "renormalise")


def without_edge(reader: int, column: int, how: How, reading: Reading) -> Tokens | None:
    return removal(reading, weights_of(reading, how), column, how) if reading.index == reader else None


def with_alpha(means: dict[int, Tensor] | None, reading: Reading) -> Tokens | None:
    """The same weights on every token: each reader's given mean, or else uniform."""
    if not has_choice(reading):
        return None
    blocks = reading.blocks
    alpha = reading.seen.new_full((1, len(blocks)), 1 / len(blocks)) if means is None else means[reading.index]
    return weighed(alpha[None], blocks) - _input(reading)


def rebuilt(reading: Reading) -> Tokens:
    """The empty edit."""
    return weighed(reading.mixing, reading.sources) - _input(reading)


def _input(reading: Reading) -> Tokens:
    return weighed(reading.mixing, reading.sources) if reading.reader.normed else reading.seen


def first_order(reading: Reading, grad: Tokens, how: How, n_columns: int) -> tuple[Tensor, Tensor]:
    """Each column's estimated change in loss, and its mean weight; NaN where there is nothing to remove."""
    estimate, weight = torch.full((2, n_columns), math.nan, dtype=torch.float64)
    if how != "renormalise" or has_choice(reading):
        weights = weights_of(reading, how)
        for column in range(weights.shape[-1]):
            estimate[column] = (grad * removal(reading, weights, column, how)).sum(dim=-1).double().sum().cpu()
        weight[: weights.shape[-1]] = weights.mean(dim=(0, 1)).cpu()
    return estimate, weight
