"""Generating text with a KV cache."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.core.inputs import check_ids
from attnres_lens.models.sublayers import KVCache

if TYPE_CHECKING:
    from attnres_lens.models.transformer import Transformer


@torch.no_grad()
def generate(
    model: "Transformer",
    input_ids: Int[Tensor, "batch pos"],
    max_new_tokens: int = 32,
    *,
    attention_mask: Int[Tensor, "batch pos"] | None = None,
    temperature: float = 0.0,
    generator: torch.Generator | None = None,
    chunk_size: int = 1024,
    on_logits: Callable[[Float[Tensor, "batch vocab"]], object] | None = None,
) -> Int[Tensor, "batch pos+new"]:
    """The prompt and its continuation. AttnRes runs in two phases.

    Args:
        attention_mask: For prompts of different lengths, which are padded on the left.
        temperature: At 0, the likeliest token is taken. Above, tokens are drawn with `generator`.
        chunk_size: The prompt is read this many tokens at a time. Blocks are kept for one chunk only.
        on_logits: Called with the logits of each new token.
    """
    _check(model, input_ids, attention_mask, temperature)
    require_count("max_new_tokens", max_new_tokens, least=0)
    require_count("chunk_size", chunk_size)
    prompt = input_ids.shape[1]
    ids = torch.nn.functional.pad(input_ids, (0, max_new_tokens))
    mask = None if attention_mask is None else torch.nn.functional.pad(attention_mask, (0, max_new_tokens), value=1)
    scheme, cache = model.scheme.for_inference(), KVCache(ids.shape[1])
    for known in range(prompt, ids.shape[1]):
        while cache.length < known:
            stop = min(known, cache.length + chunk_size)
            features = model.features(
                ids[:, cache.length : stop], mask if mask is None else mask[:, :stop], scheme, cache
            )
            cache.length = stop
        logits = model.head(features[:, -1])
        if on_logits is not None:
            on_logits(logits)
        if temperature:
            ids[:, known] = (logits.float() / temperature).softmax(dim=-1).multinomial(1, generator=generator)[:, 0]
        else:
            ids[:, known] = logits.argmax(dim=-1)
    return ids


def _check(model: "Transformer", ids: Tensor, mask: Tensor | None, temperature: float) -> None:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise InputError(f"generate takes token ids as a [batch, pos] tensor; got {ids!r:.60}.")
    if mask is not None and mask.shape != ids.shape:
        raise InputError(f"attention_mask has shape {tuple(mask.shape)}, but input_ids {tuple(ids.shape)}.")
    check_ids(model, ids, mask)
    if mask is not None and not mask[:, -1].all():
        raise InputError("A prompt ends in padding, from which nothing can be continued. Pad on the left.")
    if not temperature >= 0:
        raise InputError(f"temperature must be at least 0; got {temperature}.")
