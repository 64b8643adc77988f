"""Cutting the user's input down to the few tokens that a trace needs."""

import sys
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.compiling import FLEX_MODULE
from attnres_lens.hooks.core.inputs import vocabulary_size
from attnres_lens.hooks.discovery.stand_ins import is_large

SHORT_BATCH, SHORT_LENGTH = 2, 12
#: Discovery's memory grows with its tokens, so a large model is traced on this many in all.
LARGE_MODEL_TOKENS = 10
MIN_DISTINCT_TOKENS = 4

#: Optional arguments that tell an attention kernel where the documents of a packed row lie.
PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def short_calls(model: nn.Module, call: Call) -> list[Call]:
    """Return the calls to trace, in order of preference.

    They are a few varied tokens of a few sequences, those sequences whole, and the call itself. None has the user's
    cache of keys and values, which a trace would fill with its own.
    """
    call = _without(call, ("past_key_values",))
    ids, is_real = call.ids, call.mask
    if is_real is None and ids is not None:
        is_real = torch.ones_like(ids, dtype=torch.bool)
    rows = _fullest_rows(call, is_real)
    few_rows = _with_rows(call, rows)
    calls = [few_rows] if len(rows) == call.batch else [few_rows, call]
    if ids is None or is_real is None or is_real.shape != ids.shape:
        return calls
    short_length = LARGE_MODEL_TOKENS // len(rows) if is_large(model) else SHORT_LENGTH
    few_tokens = _with_few_tokens(few_rows, is_real[rows.to(is_real.device)], short_length)
    return [_with_varied_ids(model, few_tokens), *calls]


def _without(call: Call, names: tuple[str, ...]) -> Call:
    return replace(call, kwargs={name: value for name, value in call.kwargs.items() if name not in names})


def _fullest_rows(call: Call, is_real: Tensor | None) -> Int[Tensor, " row"]:
    # Batch and length must differ, or [pos, batch, d] could not be told from [batch, pos, d].
    n_rows = 1 if call.main.shape[1:2] == (SHORT_BATCH,) else SHORT_BATCH
    if is_real is None:
        return torch.arange(call.batch)[:n_rows]
    lengths = is_real.sum(dim=1)
    return lengths.argsort(descending=True, stable=True)[:n_rows].cpu()


def _with_rows(call: Call, rows: Int[Tensor, " row"]) -> Call:
    batch = call.batch

    def select(tensor: Tensor) -> Tensor:
        has_rows = batch > 1 and tensor.shape[:1] == (batch,)
        return tensor[rows.to(tensor.device)] if has_rows else tensor

    return call.map(select)


def _with_few_tokens(call: Call, is_real: Bool[Tensor, "batch pos"], short_length: int) -> Call:
    """Keep each row's first real tokens. A row that has too few repeats them."""
    batch, length = is_real.shape
    real_first = is_real.byte().argsort(dim=1, descending=True, stable=True)
    n_real = is_real.sum(dim=1, keepdim=True).clamp(min=1)
    columns = real_first.gather(1, torch.arange(short_length, device=is_real.device) % n_real)

    def cut(tensor: Tensor) -> Tensor:
        kept = columns.to(tensor.device)
        if tensor.shape == (batch, length):
            return tensor.gather(1, kept)
        if tensor.shape in ((length,), (1, length)):
            return tensor[..., kept[0]]
        is_attention_mask = tensor.ndim in (3, 4) and tensor.shape[-2:] == (length, length)
        if is_attention_mask and len(tensor) in (1, batch):
            rows = zip(tensor, kept, strict=False)
            return torch.stack([mask[..., places[:, None], places] for mask, places in rows])
        return tensor

    return _with_short_block_masks(_without(call.map(cut), PACKING_ARGUMENTS), short_length)


def _with_short_block_masks(call: Call, length: int) -> Call:
    """Make FlexAttention's masks anew. At full length, running eagerly would hold the whole matrix of scores."""
    flex = sys.modules.get(FLEX_MODULE)
    if flex is None:
        return call

    def shorten(mask: Any) -> Any:
        return flex.create_block_mask(mask.mask_mod, None, None, length, length, mask.kv_indices.device)

    def is_block_mask(value: Any) -> bool:
        return isinstance(value, flex.BlockMask)

    args, kwargs = tree_map_only(flex.BlockMask, shorten, (call.args, call.kwargs), is_leaf=is_block_mask)
    return replace(call, args=args, kwargs=kwargs)


def _with_varied_ids(model: nn.Module, call: Call) -> Call:
    """Replace a dummy input such as all zeros, on which weights that depend on the token would look constant."""
    ids, vocabulary = call.main, vocabulary_size(model)
    if not vocabulary or len(ids.unique()) >= MIN_DISTINCT_TOKENS:
        return call
    varied = torch.arange(1, ids.numel() + 1, device=ids.device) % vocabulary
    varied = varied.view_as(ids).to(ids.dtype)
    return call.map(lambda tensor: varied if tensor is ids else tensor)
