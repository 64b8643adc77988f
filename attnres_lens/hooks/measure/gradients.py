"""The norms of the parameters' gradients, and the effective queries."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from attnres_lens.hooks.core import parameters, sharding
from attnres_lens.hooks.core.inputs import device_of
from attnres_lens.hooks.core.parameters import NamedVector
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Reader, Wiring

#: The factor on the loss, where there is one.
LossScale = float | Tensor | None


def unscaled(grad: Tensor, scale: LossScale) -> Tensor:
    """Divide the loss scale out. This comes before any squaring, since a scale can grow until the squares overflow."""
    if scale is None:
        return grad
    return at_least_float32(grad) / (scale.to(grad.device) if isinstance(scale, Tensor) else scale)


def sum_of_squares(grad: Tensor, scale: LossScale = None) -> Float[Tensor, ""]:
    """Return the squared norm of this rank's part of a gradient.

    It goes by the norm of each row, since one float32 sum over millions of squares is off in the third digit.
    """
    grad = sharding.local(grad)
    grad = unscaled(grad.coalesce().values() if grad.is_sparse else torch.atleast_1d(grad), scale)
    dtype = torch.promote_types(grad.dtype, torch.float32)
    return torch.linalg.vector_norm(grad, dim=-1, dtype=dtype).square().sum()


@dataclass(frozen=True)
class ParameterGradient:
    """What is kept of one parameter's gradient."""

    square: Float[Tensor, ""]
    """The squared norm of this rank's part, with the loss scale divided out."""
    values: Tensor | None = None
    """The gradient itself, for a part of a query."""


@dataclass(frozen=True)
class GradientNorms:
    """The norms of one gradient. A part without any gradient has NaN."""

    of_sources: Float[Tensor, " source"]
    of_head: Float[Tensor, ""]
    of_model: Float[Tensor, ""]
    of_queries: Float[Tensor, " reader"] | None
    overflow: Bool[Tensor, ""]


class WiredParameters:
    """A model's parameters as its wiring groups them, with a copy of the small ones as they are now.

    Under FSDP2, making one is a collective, and so are `copy_vectors` and `norms`.

    Args:
        model: The model, without wrappers.
        wiring: Its full table of readers and sources.
        also: The names of further vectors to copy, beside the queries.
    """

    def __init__(self, model: nn.Module, wiring: Wiring, also: Iterable[str] = ()) -> None:
        self.everything = list(model.parameters())
        self.by_source = parameters.by_source(model, wiring)
        self._head = parameters.of_head(model, self.by_source[1:])
        self._readers = wiring.readers
        self._device = device_of(model)
        query_names = [name for reader in wiring.readers for name in reader.query]
        self._named = {name: NamedVector.find(model, name) for name in [*query_names, *also]}
        self._in_queries = {self._named[name].parameter for name in query_names}
        self.copy_vectors()

    def copy_vectors(self) -> None:
        """Copy the named vectors into `vectors`, so that they are still there when the optimizer has moved."""
        self.vectors = {name: vector.read() for name, vector in self._named.items()}

    def reduce(self, parameter: Tensor, grad: Tensor, scale: LossScale) -> ParameterGradient:
        """Return what must be kept of a parameter's gradient, which is `scale` times too large."""
        values = grad.detach().clone() if parameter in self._in_queries else None
        return ParameterGradient(sum_of_squares(grad, scale), values)

    def norms(self, gradients: Mapping[Tensor, ParameterGradient], scale: LossScale = None) -> GradientNorms:
        """Return the norm over each group of parameters. `scale` is the one that `reduce` was given."""
        # In the model's own order, which is the same on every rank.
        local = {parameter: gradients[parameter].square for parameter in self.everything if parameter in gradients}
        squares = sharding.sum_over_shards(local)

        def norm(group: list[nn.Parameter]) -> Tensor:
            known = [squares[parameter].to(self._device) for parameter in group if parameter in squares]
            return torch.stack(known).sum().sqrt() if known else torch.full((), math.nan, device=self._device)

        factors = self._query_factors()
        of_factors = {}
        for name in factors:
            vector = self._named[name]
            if vector.parameter in gradients:
                of_factors[name] = unscaled(vector.read(gradients[vector.parameter].values), scale).to(self._device)
        of_queries = query_gradient_norms(self._readers, factors, of_factors)
        of_model = norm(self.everything)
        return GradientNorms(
            of_sources=torch.stack([norm(group) for group in self.by_source]),
            of_head=norm(self._head),
            of_model=of_model,
            of_queries=of_queries,
            overflow=~of_model.isfinite() & bool(squares),
        )

    def queries(self) -> Float[Tensor, "reader channel"] | None:
        """Return what `effective_queries` makes of the copied vectors."""
        return effective_queries(self._readers, self._query_factors())

    def _query_factors(self) -> dict[str, Tensor]:
        return {name: self.vectors[name].to(self._device) for reader in self._readers for name in reader.query}


def effective_queries(
    readers: Sequence[Reader], vectors: Mapping[str, Tensor]
) -> Float[Tensor, "reader channel"] | None:
    """Return each reader's effective query, NaN for a reader without one, or None if no reader has one."""
    found = {
        index: reader.query_scale * _factors(reader, vectors).prod(dim=0)
        for index, reader in enumerate(readers)
        if reader.query
    }
    return _for_each_reader(found, len(readers))


def query_gradient_norms(
    readers: Sequence[Reader], vectors: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
) -> Float[Tensor, " reader"] | None:
    """Return the norm of each effective query's gradient, from the `gradients` of the `vectors` that have one."""
    found = {index: _query_norm(reader, vectors, gradients) for index, reader in enumerate(readers) if reader.query}
    return _for_each_reader(found, len(readers))


def _for_each_reader(found: Mapping[int, Tensor], n_readers: int) -> Tensor | None:
    if not found:
        return None
    blank = torch.full_like(next(iter(found.values())), math.nan)
    return torch.stack([found.get(index, blank) for index in range(n_readers)])


def _factors(reader: Reader, vectors: Mapping[str, Tensor]) -> Float[Tensor, "factor d"]:
    return torch.stack([vectors[name] for name in reader.query])


def _query_norm(reader: Reader, vectors: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> Tensor:
    factors = _factors(reader, vectors)
    # With q = a ⊙ b, ∂/∂a = ∂/∂q ⊙ b and the reverse. Pooling them recovers ∂/∂q even where one factor is zero.
    pooled, weight = torch.zeros_like(factors[0]), torch.zeros_like(factors[0])
    for index, name in enumerate(reader.query):
        if name in gradients:
            others = reader.query_scale * factors[:index].prod(dim=0) * factors[index + 1 :].prod(dim=0)
            pooled, weight = pooled + gradients[name] * others, weight + others.square()
    return (pooled / weight).norm()
