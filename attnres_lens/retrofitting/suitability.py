"""Whether depth attention can stand in for a model's stream without changing its function."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.audit.checks import scheme_of
from attnres_lens.hooks.audit.evidence import Evidence
from attnres_lens.hooks.core.calls import Call, arguments, pick, tensors
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Reader, Wiring
from attnres_lens.hooks.discovery.resolution import declared
from attnres_lens.schema import listed

REFUSAL = "This model cannot be retrofitted without changing its function"


def suitable_wiring(model: nn.Module, call: Call, wiring: Wiring | None) -> tuple[Wiring, Tensor]:
    """The wiring, with each reader's `newest` filled in, and the first reader's input."""
    found = Evidence(model, call, declared(model, wiring))
    if unexplained := [name for name, fine in zip(found.names, found.mixes.explained, strict=True) if not fine]:
        raise InputError(f"{REFUSAL}: readers {listed(unexplained)} are not a weighted sum of its sources.")
    if (scheme := scheme_of(found)) != "standard":
        raise InputError(f"{REFUSAL}: its residual is not a plain sum, but {scheme!r}. See al.audit.")
    readers = [
        replace(row, newest=row.newest or found.sources[count - 1])
        for row, count in zip(found.wiring.readers, found.mixes.n_seen, strict=True)
    ]
    if hidden := [it.name for it in readers if it.normed or it.side != "input"]:
        raise InputError(f"{REFUSAL}: no hook can reach the input of the norm before {listed(hidden)}.")
    if shared := [it.module for it in readers if it.call]:
        raise InputError(f"{REFUSAL}: {listed(shared)} is called at several depths.")
    streams: dict[Reader, Tensor | None] = {}
    with ExitStack() as hooks:
        for row in readers:

            def keep(_module: nn.Module, args: tuple, kwargs: dict, row: Reader = row) -> None:
                streams[row] = pick(arguments(args, kwargs), row.key)

            hooks.enter_context(model.get_submodule(row.module).register_forward_pre_hook(keep, with_kwargs=True))
        output_of(model, call)
    if others := [it.module for it in readers if not _is_norm(model.get_submodule(it.module), streams[it])]:
        raise InputError(
            f"{REFUSAL}: it is not PreNorm. Depth attention gives a mean where the stream was a sum, and only a norm "
            f"hides that; {listed(dict.fromkeys(others))} would see it."
        )
    return replace(found.wiring, reads=readers), streams[readers[0]]  # type: ignore[return-value]


@torch.no_grad()
def _is_norm(module: nn.Module, like: Tensor | None) -> bool:
    """Whether it gives the same for a large input and a larger one."""
    if like is None or any(it.numel() > like.shape[-1] for it in module.parameters()):
        return False
    x = torch.arange(like.numel(), device=like.device).view(like.shape).sin().to(like.dtype)
    try:
        small, large = (pick(module(factor * x), ()) for factor in (4, 8))
    except TypeError:
        return False
    return small is not None and large is not None and _change(small, large) < 0.01


def output_of(model: nn.Module, call: Call) -> Tensor:
    """The logits, or whatever comes first."""
    with preserve_model_state(model), torch.no_grad(), explain_forward_errors(model, call):
        output = model(*call.args, **call.kwargs)
    return next(it for _, it in tensors(output) if it.is_floating_point() and it.ndim)


def require_same_output(before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
    coarsest = max(torch.finfo(it).eps for it in (before.dtype, dtype))
    if not (change := _change(before, after)) <= max(1e-4, 8 * coarsest):
        raise InputError(
            f"{REFUSAL}: with uniform weights, its output changed by {change:.2g} of its size. Something besides the "
            "readers and sources of its wiring acts on the stream."
        )


def _change(before: Tensor, after: Tensor) -> float:
    """The median over tokens, since rounding can send a single token to another expert."""
    return float(((at_least_float32(after) - before).norm(dim=-1) / at_least_float32(before).norm(dim=-1)).nanmedian())
