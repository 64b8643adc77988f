"""What is read from parameters: gradient norms, effective queries, and a fingerprint."""

import hashlib
import math
import re
from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Reader, Wiring

GradOf = Callable[[nn.Parameter], Tensor | None]

#: The factor on the loss, where there is one.
Scale = float | Tensor | None


def by_source(model: nn.Module, wiring: Wiring) -> list[list[nn.Parameter]]:
    """Each source's parameters, a tied one counted once."""
    groups = []
    for source in wiring.sources:
        group: dict[nn.Parameter, None] = {}
        for name in source.params:
            part = _attribute(model, name)
            group |= dict.fromkeys(part.parameters() if isinstance(part, nn.Module) else [part])
        groups.append(list(group))
    return groups


def query_parameters(model: nn.Module, wiring: Wiring) -> list[nn.Parameter]:
    return [_part(model, name)[0] for reader in wiring.readers for name in reader.query]


def _attribute(model: nn.Module, name: str) -> nn.Module | nn.Parameter:
    part = model
    try:
        for step in name.split("."):
            part = getattr(part, step)
    except AttributeError:
        raise WiringError(
            f"The wiring names {name!r}, which is neither a module nor a parameter of the model."
        ) from None
    return part


def _part(model: nn.Module, name: str) -> tuple[nn.Parameter, int | slice]:
    """A parameter, and the row of it that `name[row]` selects."""
    row = re.fullmatch(r"(.+)\[(\d+)\]", name)
    parameter = _attribute(model, row[1] if row else name)
    if not isinstance(parameter, Tensor):
        raise WiringError(f"The wiring needs a parameter at {name!r}, but that is a module.")
    return parameter, int(row[2]) if row else slice(None)


def vector(model: nn.Module, name: str, grad_of: GradOf | None = None) -> Float[Tensor, " d"] | None:
    """A parameter, or its gradient, as one vector of at least single precision."""
    parameter, row = _part(model, name)
    tensor = parameter if grad_of is None else grad_of(parameter)
    if tensor is None:
        return None
    return at_least_float32(sharding.whole(tensor).flatten(0, max(0, tensor.ndim - 2))[row].flatten())


def unscaled(grad: Tensor, scale: Scale) -> Tensor:
    """Before anything is squared, since a loss scale can grow until the squares overflow."""
    if scale is None:
        return grad
    return at_least_float32(grad) / (scale.to(grad.device) if isinstance(scale, Tensor) else scale)


def gradients(model: nn.Module, wiring: Wiring, grad_of: GradOf, scale: Scale = None) -> dict[str, Tensor]:
    """Norms and queries, from gradients that are `scale` times too large. A collective if the model is sharded."""
    everything = list(model.parameters())
    device = everything[0].device if everything else torch.device("cpu")
    grads = {it: grad for it in everything if (grad := grad_of(it)) is not None}
    squares = dict(zip(grads, sharding.sum_over_shards(partial(_square, scale), list(grads.values())), strict=True))

    def norm(group: list[nn.Parameter]) -> Tensor:
        known = [squares[it].to(device) for it in group if it in squares]
        return torch.stack(known).sum().sqrt() if known else torch.full((), math.nan, device=device)

    found = {"param_grad_norm": torch.stack([norm(group) for group in by_source(model, wiring)])}
    found["overflow"] = ~norm(everything).isfinite() & bool(grads)
    return found | _queries(model, wiring, grad_of, scale, device)


def _square(scale: Scale, grad: Tensor) -> Tensor:
    grad = grad.coalesce().values() if grad.is_sparse else torch.atleast_1d(grad)
    return row_norms(unscaled(grad, scale)).square().sum()


def row_norms(grad: Tensor) -> Tensor:
    """They have the norm of the whole, which one float32 sum over millions of squares would miss in the third digit."""
    return torch.linalg.vector_norm(grad, dim=-1, dtype=torch.promote_types(grad.dtype, torch.float32))


def _queries(
    model: nn.Module, wiring: Wiring, grad_of: GradOf, scale: Scale, device: torch.device
) -> dict[str, Tensor]:
    """Each reader's effective query and the norm of its gradient; NaN for a reader without one."""
    found = {index: _query(model, row, grad_of, scale) for index, row in enumerate(wiring.readers) if row.query}
    if not found:
        return {}
    query = next(iter(found.values()))[0]
    nothing = (torch.full_like(query, math.nan), query.new_full((), math.nan))
    rows = [found.get(index, nothing) for index in range(len(wiring.readers))]
    return {
        name: torch.stack([row[column].to(device) for row in rows])
        for column, name in enumerate(("query", "query_grad_norm"))
    }


def _query(model: nn.Module, reader: Reader, grad_of: GradOf, scale: Scale) -> tuple[Tensor, Tensor]:
    factors = torch.stack([vector(model, name) for name in reader.query])  # type: ignore[misc]
    # With q = a ⊙ b, ∂/∂a = ∂/∂q ⊙ b and the reverse. Pooling them recovers ∂/∂q even where one factor is zero.
    pooled, weight = torch.zeros_like(factors[0]), torch.zeros_like(factors[0])
    for index, name in enumerate(reader.query):
        if (grad := vector(model, name, grad_of)) is not None:
            others = reader.query_scale * factors[:index].prod(dim=0) * factors[index + 1 :].prod(dim=0)
            pooled, weight = pooled + unscaled(grad, scale) * others, weight + others.square()
    return reader.query_scale * factors.prod(dim=0), (pooled / weight).norm()


def fingerprint(model: nn.Module) -> str:
    """A digest of every parameter's name and bits, reduced row by row on its device."""
    digest = hashlib.blake2b(digest_size=8)
    for name, parameter in model.named_parameters():
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[parameter.element_size()]
        rows = torch.atleast_2d(sharding.whole(parameter)).contiguous().view(bits).flatten(1)
        digest.update(name.encode())
        for dim in (0, 1):
            digest.update(rows.sum(dim=dim, dtype=bits).cpu().numpy().tobytes())
    return digest.hexdigest()


def architecture(model: nn.Module) -> str:
    """A digest of the parameters' names and shapes, which wrappers for compiling or checkpointing do not change."""
    shapes = [
        (re.sub(r"_orig_mod\.|_checkpoint_wrapped_module\.", "", name), tuple(it.shape))
        for name, it in model.named_parameters()
    ]
    return hashlib.blake2b(repr(shapes).encode(), digest_size=8).hexdigest()
