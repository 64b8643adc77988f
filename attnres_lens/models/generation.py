"""The parts of generating text that need no decoder: checking a prompt, and choosing the next token."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.inputs import check_ids


def check_prompt(model: nn.Module, ids: Tensor, mask: Tensor | None) -> None:
    """Raise an `InputError` unless `model` can continue `ids`, whose padding is marked by zeros in `mask`."""
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise InputError(f"generate takes token ids as a [batch, pos] tensor; got {ids!r:.60}.")
    if mask is not None and mask.shape != ids.shape:
        raise InputError(f"attention_mask has shape {tuple(mask.shape)}, but input_ids {tuple(ids.shape)}.")
    check_ids(model, ids, mask)
    if mask is not None and not mask[:, -1].all():
        raise InputError("A prompt ends in padding, from which nothing can be continued. Pad on the left.")


def choose_tokens(
    logits: Float[Tensor, "batch vocab"], temperature: float, generator: torch.Generator | None
) -> Int[Tensor, " batch"]:
    """Return each row's likeliest token if `temperature` is 0, or else draw one with `generator`."""
    if temperature == 0:
        return logits.argmax(dim=-1)
    probabilities = (logits.float() / temperature).softmax(dim=-1)
    return probabilities.multinomial(1, generator=generator)[:, 0]
