"""Each source's direct share of the predicted logit.

With the final norm's scale held at its value, the logit is linear in the final reader's input:
`logit = Σ_i k · w · (gain ⊙ centred(M_i v_i)) + bias`, where w is the head's row for the predicted token.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.hooks.core import parameters, sharding
from attnres_lens.hooks.core.calls import pick
from attnres_lens.hooks.core.inputs import vocabulary_size
from attnres_lens.hooks.core.losses import logits_of
from attnres_lens.hooks.core.taps import Hook
from attnres_lens.hooks.core.tensors import at_least_float32, map_tensors
from attnres_lens.hooks.core.wiring import Reader
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.measure.measurement import HeadValues

LARGE = 128.0  # an input on which no norm's eps counts, and whose square float16 can hold


@contextmanager
def watching_head(model: nn.Module, forward_pass: ForwardPass) -> Iterator[None]:
    """Fill in `forward_pass.head` from the last linear layer after the final reader that spans the vocabulary."""
    named = getattr(model, "get_output_embeddings", lambda: None)()
    if isinstance(named, nn.Linear):
        candidates = [named]
    else:
        least = vocabulary_size(model) or 1
        linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
        candidates = [module for module in linear if module.out_features >= least]
    with ExitStack() as hooks:
        for head in candidates:
            if head.weight.is_meta or _is_quantised(head.weight):
                continue  # the rows of an offloaded or quantised head cannot be read
            hooks.enter_context(head.register_forward_hook(Hook(partial(_see_head, model, forward_pass))))
        yield


def _is_quantised(weight: Tensor) -> bool:
    return hasattr(weight, "__tensor_flatten__") and not sharding.is_distributed(weight)


def _see_head(model: nn.Module, forward_pass: ForwardPass, head: nn.Linear, args: tuple, output: Tensor) -> None:
    final_input = forward_pass.final_reader
    if final_input is None or not args:
        return
    forward_pass.head = None
    final, grid = forward_pass.wiring.readers[-1], forward_pass.grid.real
    if args[0].shape[-1] != forward_pass.width or args[0].shape[:-1].numel() != grid.numel():
        return
    with forward_pass.guarded():
        pos_first = final.pos_first and args[0].shape[:2] != grid.shape
        logit, predicted = forward_pass.sampled(output, pos_first).max(dim=-1)
        gain, bias = _final_norm(model, final, final_input[0])
        forward_pass.head = HeadValues(
            predicted=predicted,
            logit=logit,
            head_bias=torch.zeros_like(logit) if head.bias is None else head.bias.to(logit.device)[predicted],
            head_row=head.weight.to(logit.device)[predicted],
            head_input=forward_pass.sampled(args[0], pos_first),
            norm_gain=gain.expand_as(final_input),
            norm_bias=bias.expand_as(final_input),
        )


def _final_norm(model: nn.Module, final: Reader, like: Float[Tensor, " d"]) -> tuple[Tensor, Tensor]:
    """Return the final norm's gain and bias: from the wiring where it hides the stream, and otherwise by trying it."""
    module = model.get_submodule(final.module)
    is_a_norm = final.side == "input" and all(parameter.ndim <= 1 for parameter in module.parameters())
    if final.normed or not is_a_norm:
        gain = final.gain_offset + parameters.vector(model, final.gain) if final.gain else torch.ones_like(like)
        bias = parameters.vector(model, final.bias) if final.bias else torch.zeros_like(like)
        return gain, bias
    signs = 1 - 2 * (torch.arange(len(like), device=like.device) % 2).to(like.dtype)
    tried = pick(module.forward(torch.stack([LARGE * signs, -LARGE * signs])[None]), ())
    assert tried is not None
    up, down = at_least_float32(tried.reshape(2, -1))
    return (up - down) / 2 * signs, (up + down) / 2


def follow_logit_scale(forward_pass: ForwardPass, output: Any) -> None:
    """Take in a constant by which the model multiplies its head's output. A soft cap is left out."""
    head, logits = forward_pass.head, logits_of(output)
    if head is None or logits is None or logits.shape[:-1] != forward_pass.grid.real.shape:
        return
    own = at_least_float32(head.logit)
    columns = head.predicted.clamp(max=logits.shape[-1] - 1)[:, None]
    final = forward_pass.sampled(logits, False).gather(1, columns)[:, 0]
    factor = (final * own).sum() / own.square().sum()
    is_constant = (final - factor * own).norm() <= 2 * torch.finfo(head.logit.dtype).eps * final.norm()
    factor = torch.where(is_constant, factor, 1)
    forward_pass.head = replace(
        head, logit=head.logit * factor, head_bias=head.head_bias * factor, head_row=head.head_row * factor
    )


def logit_shares(
    head: HeadValues, sources: list[Tensor], coefficient: Float[Tensor, "token source"], limit: float
) -> dict[str, Tensor]:
    """Return the record's logit variables.

    The shares are NaN for a token whose head input is not, within `limit`, a norm of the final reader's mix.
    """
    predicted = head.predicted
    head = map_tensors(lambda tensor: tensor.to(coefficient), head)
    parts = coefficient[..., None] * torch.stack(sources, dim=1).to(coefficient)
    target = head.head_input - head.norm_bias
    shares, least_miss = torch.full_like(coefficient, math.nan), torch.full_like(coefficient[:, :1], limit)
    for form in (parts - parts.mean(dim=-1, keepdim=True), parts):  # a LayerNorm's, and an RMSNorm's
        gained = form * head.norm_gain[:, None]
        mix = gained.sum(dim=1)
        scale = (mix * target).sum(dim=-1, keepdim=True) / mix.square().sum(dim=-1, keepdim=True)
        miss = (target - scale * mix).norm(dim=-1, keepdim=True) / target.norm(dim=-1, keepdim=True)
        shares = torch.where(miss < least_miss, scale * (gained * head.head_row[:, None]).sum(dim=-1), shares)
        least_miss = least_miss.fmin(miss)
    return {
        "token_logit_share": shares,
        "token_logit": head.logit,
        "token_logit_bias": head.head_bias + (head.head_row * head.norm_bias).sum(dim=-1),
        "token_predicted_id": predicted,
    }
