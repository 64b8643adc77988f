"""The two products of depth attention, with gradients that stack nothing and save nothing but their inputs.

Both work in at least single precision: squares overflow float16, and autocast would round logits to 8 bits.

Both also return their values, to be used from then on. Later gradients then come back through the product, which adds
its own share in the same pass over memory; autograd would make a tensor for each share, and add it in a second pass.
The compiler fuses those passes by itself, so it gets the plain forms.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from attnres_lens.hooks.core.tensors import at_least_float32

#: Marks a value that comes straight from a weighted sum, and the gradient that goes straight back to that one.
OURS = "_between_weighted_sums"


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = like.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def key_logits(
    value: Float[Tensor, "*tokens d"], queries: Float[Tensor, "reader d"], eps: float
) -> tuple[Float[Tensor, "reader *tokens"], Tensor]:
    """`query · RMSNorm(value)` for all queries in one matrix product, and the value again."""
    if torch.compiler.is_compiling():
        return _logits(value, queries, eps)[0], value
    logits, _, again = _Logits.apply(value, queries, eps)
    return logits, again


def weighted_sum(
    weights: Float[Tensor, "value *#tokens"], values: Sequence[Float[Tensor, "*tokens d"]]
) -> tuple[Float[Tensor, "*tokens d"], list[Tensor]]:
    """`Σ weights_i values_i`, and the values again."""
    if weights.shape[1:] != values[0].shape[:-1] or weights.element_size() < 4:
        weights = at_least_float32(weights).expand(len(values), *values[0].shape[:-1])
    if torch.compiler.is_compiling():
        return _sum(weights, values), list(values)
    total, *again = _Sum.apply(weights, *values)
    for value in again:
        setattr(value, OURS, True)
    return total, again


def _logits(value: Tensor, queries: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """With the key norm, which is one scalar per token."""
    value = at_least_float32(value)
    scale = (torch.linalg.vector_norm(value, dim=-1).square() / value.shape[-1] + eps).rsqrt()
    with no_autocast(value):
        return F.linear(value, queries.to(value.dtype)).movedim(-1, 0) * scale, scale


class _Logits(torch.autograd.Function):
    """The scale is an output only so that the gradient can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, queries: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        logits, scale = _logits(value, queries, eps)
        logits = logits.contiguous()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(value, queries, logits, scale)
        return logits, scale, value

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_scale: Tensor | None, later: Tensor | None) -> tuple:
        value, queries, logits, scale = ctx.saved_tensors
        grad = torch.zeros_like(logits) if grad is None else grad
        of_log_scale = (grad * logits).sum(dim=0)
        if of_scale is not None:
            of_log_scale = of_log_scale + of_scale * scale
        along = (of_log_scale * scale.square() / -value.shape[-1])[..., None]
        tokens, of_dots = at_least_float32(value).reshape(-1, value.shape[-1]), (grad * scale).reshape(len(grad), -1)
        with no_autocast(value):
            of_value = _added(later, along, value).reshape(tokens.shape)
            return of_value.addmm_(of_dots.T, queries.to(tokens.dtype)).view(value.shape), of_dots @ tokens, None


def _added(so_far: Tensor | None, weight: Tensor, term: Tensor) -> Tensor:
    """In place only on what the next weighted sum made for this one. Any other gradient may be shared."""
    if so_far is None:
        return weight * term
    is_free = getattr(so_far, OURS, False) and so_far.dtype == weight.dtype and not torch.is_grad_enabled()
    return so_far.addcmul_(weight, term) if is_free else so_far.addcmul(weight, term)


def _sum(weights: Tensor, values: Sequence[Tensor]) -> Tensor:
    first, *others = weights[..., None].unbind()
    total = first * values[0]
    for weight, value in zip(others, values[1:], strict=True):
        total.addcmul_(weight, value)
    return total.to(values[0].dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weights, *values)
        ctx.direct = [hasattr(it, OURS) for it in values]
        return _sum(weights, values), *values

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *later: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, *later
        weights, *values = ctx.saved_tensors
        grad = at_least_float32(grad)
        scratch = None if torch.is_grad_enabled() else torch.empty_like(grad)  # reused, it stays in the cache
        of_weights, of_values = [], []
        for weight, value, so_far in zip(weights[..., None].unbind(), values, later, strict=True):
            of_weights.append(torch.mul(grad, value, out=scratch).sum(dim=-1))
            of_values.append(_added(so_far, weight, grad).to(value.dtype))
        for of_value, is_direct in zip(of_values, ctx.direct, strict=True):
            setattr(of_value, OURS, is_direct)
        return torch.stack(of_weights), *of_values
