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

#: This attribute marks a value that comes straight from a product, and the gradient that goes straight back to it.
BETWEEN_PRODUCTS = "_between_products"


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which autocast is off on the device of the tensor `like`."""
    device = like.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def key_logits(
    value: Float[Tensor, "*tokens d"], queries: Float[Tensor, "reader d"], eps: float
) -> tuple[Float[Tensor, " reader *tokens"], Tensor]:
    """Return `query · RMSNorm(value)` for all queries, from one matrix product, and the value to use from now on.

    Args:
        value: A block.
        queries: One row for each reader.
        eps: It is added to the mean square in the norm.
    """
    if torch.compiler.is_compiling():
        return _plain_logits(value, queries, eps), value
    logits, _, same_value = _KeyLogits.apply(value, queries, eps)
    setattr(same_value, BETWEEN_PRODUCTS, True)
    return logits, same_value


def weighted_sum(
    weights: Float[Tensor, "value *#tokens"], values: Sequence[Float[Tensor, "*tokens d"]]
) -> tuple[Float[Tensor, "*tokens d"], list[Tensor]]:
    """Return `Σ weights_i values_i`, and the values to use from now on.

    Args:
        weights: One weight for each value and token. An axis of length 1 stands for all tokens.
        values: The tensors to sum.
    """
    token_shape = values[0].shape[:-1]
    if weights.shape[1:] != token_shape or weights.element_size() < 4:
        weights = at_least_float32(weights).expand(len(values), *token_shape)
    if torch.compiler.is_compiling():
        return _plain_sum(weights, values), list(values)
    total, *same_values = _WeightedSum.apply(weights, *values)
    for value in same_values:
        setattr(value, BETWEEN_PRODUCTS, True)
    return total, same_values


def _plain_logits(value: Tensor, queries: Tensor, eps: float) -> Tensor:
    """Return the logits in the form that compiles best. A single query's sum is fused with the norm's."""
    value = at_least_float32(value)
    queries = queries.to(value.dtype)
    scale = (value.square().mean(dim=-1) + eps).rsqrt()
    if len(queries) == 1:
        return (value * queries[0]).sum(dim=-1)[None] * scale
    with no_autocast(value):
        return F.linear(value, queries).movedim(-1, 0) * scale


class _KeyLogits(torch.autograd.Function):
    """This is `key_logits` with its gradient. The scale is an output only so that there is a second derivative."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, queries: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        wide_value = at_least_float32(value)
        mean_square = torch.linalg.vector_norm(wide_value, dim=-1).square_().div_(value.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()
        with no_autocast(value):
            dots = F.linear(wide_value, queries.to(wide_value.dtype))
        logits = dots.movedim(-1, 0).contiguous() * scale
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(value, queries, logits, scale)
        return logits, scale, value

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor | None, grad_scale: Tensor | None, later_grad: Tensor | None) -> tuple:
        value, queries, logits, scale = ctx.saved_tensors
        width = value.shape[-1]
        if grad_logits is None:
            grad_logits = torch.zeros_like(logits)
        # Through the scale, the gradient points along the value: d ln(scale) / d value = −scale² value / width.
        grad_log_scale = (grad_logits * logits).sum(dim=0)
        if grad_scale is not None:
            grad_log_scale = grad_log_scale + grad_scale * scale
        along_value = (grad_log_scale * scale.square() / -width)[..., None]
        # Through the dot products, it points along the queries.
        rows = at_least_float32(value).reshape(-1, width)
        grad_dots = (grad_logits * scale).reshape(len(grad_logits), -1)
        with no_autocast(value):
            grad_rows = _add_product(later_grad, along_value, value).reshape(rows.shape)
            grad_rows.addmm_(grad_dots.T, queries.to(rows.dtype))
            return grad_rows.view(value.shape), grad_dots @ rows, None


def _add_product(grad: Tensor | None, weight: Tensor, term: Tensor) -> Tensor:
    """Return `grad + weight * term`.

    This works in place only on a gradient that the next weighted sum made for this product. Any other may be shared.
    """
    if grad is None:
        return weight * term
    is_private = getattr(grad, BETWEEN_PRODUCTS, False)
    may_overwrite = is_private and grad.dtype == weight.dtype and not torch.is_grad_enabled()
    return grad.addcmul_(weight, term) if may_overwrite else grad.addcmul(weight, term)


def _plain_sum(weights: Tensor, values: Sequence[Tensor]) -> Tensor:
    first_weight, *other_weights = weights[..., None].unbind()
    total = first_weight * values[0]
    for weight, value in zip(other_weights, values[1:], strict=True):
        total.addcmul_(weight, value)
    return total.to(values[0].dtype)


class _WeightedSum(torch.autograd.Function):
    """This is `weighted_sum` with its gradient."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weights, *values)
        ctx.is_from_a_product = [hasattr(value, BETWEEN_PRODUCTS) for value in values]
        return _plain_sum(weights, values), *values

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor | None, *later_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_total is None:
            return None, *later_grads
        weights, *values = ctx.saved_tensors
        grad_total = at_least_float32(grad_total)
        # One buffer serves every product, so that it stays in the processor's cache.
        scratch = None if torch.is_grad_enabled() else torch.empty_like(grad_total)
        grad_weights, grad_values = [], []
        for weight, value, later_grad in zip(weights[..., None].unbind(), values, later_grads, strict=True):
            grad_weights.append(torch.mul(grad_total, value, out=scratch).sum(dim=-1))
            grad_values.append(_add_product(later_grad, weight, grad_total).to(value.dtype))
        for grad_value, is_from_a_product in zip(grad_values, ctx.is_from_a_product, strict=True):
            setattr(grad_value, BETWEEN_PRODUCTS, is_from_a_product)
        return torch.stack(grad_weights), *grad_values
