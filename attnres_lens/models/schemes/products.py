"""The two products of depth attention, with gradients that stack nothing and save nothing but their inputs.

Both work in at least single precision: squares overflow float16, and autocast would round logits to 8 bits.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.parameters import wide


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = like.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def key_logits(
    value: Float[Tensor, "*tokens d"], queries: Float[Tensor, "reader d"], eps: float
) -> Float[Tensor, "reader *tokens"]:
    """`query · RMSNorm(value)` for all queries in one matrix product. The norm is one scalar per token."""
    tokens = value.reshape(-1, value.shape[-1])
    dots, square = _dots(tokens, queries) if torch.compiler.is_compiling() else _Dots.apply(tokens, queries)
    return (dots * (square / value.shape[-1] + eps).rsqrt()).view(len(queries), *value.shape[:-1])


def weighted_sum(
    weights: Float[Tensor, "value *#tokens"], values: Sequence[Float[Tensor, "*tokens d"]]
) -> tuple[Float[Tensor, "*tokens d"], list[Tensor]]:
    """`Σ weights_i values_i`, and the values again.

    Give those to the next reader. Their gradients then come back through this call, which adds its own share in the
    same pass over memory; autograd would make a tensor for each share, and add it in a second pass.
    """
    weights = wide(weights).expand(len(values), *values[0].shape[:-1])
    if torch.compiler.is_compiling():  # the compiler fuses the plain form by itself
        return _sum(weights, values), list(values)
    total, *again = _Sum.apply(weights, *values)
    return total, again


def _dots(tokens: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    tokens = wide(tokens)
    with no_autocast(tokens):
        return queries.to(tokens.dtype) @ tokens.T, torch.linalg.vector_norm(tokens, dim=-1).square()


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens, queries)
        return _dots(tokens, queries)

    @staticmethod
    def backward(ctx: Any, of_dots: Tensor, of_square: Tensor) -> tuple[Tensor, Tensor]:
        tokens, queries = (it.to(of_dots.dtype) for it in ctx.saved_tensors)
        with no_autocast(tokens):
            return (tokens * (2 * of_square)[:, None]).addmm_(of_dots.T, queries), of_dots @ tokens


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
        return _sum(weights, values), *values

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *later: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, *later
        weights, *values = ctx.saved_tensors
        grad = wide(grad)
        scratch = None if torch.is_grad_enabled() else torch.empty_like(grad)  # reused, it stays in the cache
        of_weights, of_values = [], []
        for weight, value, so_far in zip(weights[..., None].unbind(), values, later, strict=True):
            of_weights.append(torch.mul(grad, value, out=scratch).sum(dim=-1))
            # Not in place: a hook may have kept the tensor that came in.
            of_values.append((weight * grad if so_far is None else so_far.addcmul(weight, grad)).to(value.dtype))
        return torch.stack(of_weights), *of_values
