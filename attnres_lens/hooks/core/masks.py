"""Which tokens of a call are real, and where a packed row begins another document. Nothing waits for the device."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

#: An additive mask hides a token with this value or less. A position bias such as ALiBi stays above it.
HIDDEN = -1e4


def real_tokens(attention_mask: Any) -> Bool[Tensor, "batch pos"] | None:
    """Return which tokens are not padding, or None if the mask does not say.

    The mask may be [batch, pos], or say which token may attend to which, as booleans or as numbers to be added.
    """
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
        return attention_mask != 0
    attends = _attends(attention_mask)
    if attends is None:
        return None
    if attends.shape[1] == 1:
        return attends[:, 0]
    attends_itself = attends.diagonal(dim1=1, dim2=2)
    # A row that hides everything gives NaN, so padding is often left to attend to itself alone, or to everything.
    is_isolated = (attends.count_nonzero(dim=1) == 1) & (attends.count_nonzero(dim=2) == 1)
    is_opened_up = attends.all(dim=2) & ~attends[:, -1]
    real = attends_itself & ~is_opened_up
    in_company = (real & ~is_isolated).long()
    is_between = (in_company.cumsum(dim=1) > 0) & (in_company.flip(1).cumsum(dim=1).flip(1) > 0)
    return real & is_between  # an isolated token between others is a document of its own


def document_restarts(attention_mask: Any, positions: Any) -> Bool[Tensor, "batch pos"] | None:
    """Return the tokens that begin a further document in their row, or None if the call does not say.

    A document begins where the positions go back, or else at a token that attends to no earlier one.
    """
    attends = _attends(attention_mask)
    if isinstance(positions, Tensor) and positions.ndim in (1, 2) and not positions.is_floating_point():
        positions = torch.atleast_2d(positions)
        previous = positions.roll(1, dims=1)
        begins = (positions < previous) | (positions == 0)
    elif attends is not None and attends.shape[1] > 1:
        begins = ~attends.tril(-1).any(dim=2)
    else:
        return None
    real = real_tokens(attention_mask)
    if real is None or real.shape[1] != begins.shape[1]:
        real = torch.ones_like(begins)
    real = real.to(begins.device)
    follows_a_token = real.cumsum(dim=1) > 1
    return begins & real & follows_a_token


def _attends(attention_mask: Any) -> Bool[Tensor, "batch query key"] | None:
    """Return who may attend to whom in the first head. One query stands for all, and cached keys are left out."""
    if isinstance(attention_mask, Mapping):  # transformers takes one mask for each kind of layer
        attention_mask = attention_mask.get("full_attention")
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim not in (3, 4):
        return None
    mask = attention_mask.detach()
    mask = mask[:, 0] if mask.ndim == 4 else mask
    n_queries = mask.shape[1]
    if n_queries > 1:
        mask = mask[..., -n_queries:]
    if not mask.is_floating_point():
        allowed = mask != 0
        return allowed ^ _means_hidden(allowed) if mask.shape[1] == mask.shape[2] > 1 else allowed
    not_hidden = mask > HIDDEN * 0.99  # bfloat16 rounds the value
    if attention_mask.ndim == 4:
        return not_hidden
    is_zeros_and_ones = (mask.amin() >= 0) & (mask.amax() == 1)
    return torch.where(is_zeros_and_ones, mask != 0, not_hidden)


def _means_hidden(flags: Bool[Tensor, "batch query key"]) -> Bool[Tensor, ""]:
    """Return whether True means "hidden", as it does in Megatron. Read the usual way, such a mask makes no sense."""
    diagonal = flags.diagonal(dim1=1, dim2=2)
    sees_only_others = flags.any() & ~diagonal.any()
    sees_the_future = ~(~flags).triu(1).any() & ~diagonal[:, 1:].all()
    sees_padding = (flags & diagonal[:, :, None] & ~diagonal[:, None]).any()
    return sees_only_others | sees_the_future | sees_padding
