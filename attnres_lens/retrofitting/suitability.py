"""Checking that depth attention can take the place of a model's stream without changing its function."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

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
    """Return the model's wiring, with each reader's `newest` filled in, and the first reader's input.

    Raises:
        InputError: The residual is not a plain sum, or a reader is not the input of a norm of its own.
    """
    evidence = Evidence(model, call, declared(model, wiring))
    _require_plain_sum(evidence)
    readers = [
        replace(reader, newest=reader.newest or evidence.sources[n_seen - 1])
        for reader, n_seen in zip(evidence.wiring.readers, evidence.mixes.n_seen, strict=True)
    ]
    _require_own_hooks(readers)
    inputs = _reader_inputs(model, call, readers)
    not_norms = [row.module for row in readers if not _is_norm(model.get_submodule(row.module), inputs[row])]
    if not_norms:
        raise InputError(
            f"{REFUSAL}: it is not PreNorm. Depth attention gives a mean where the stream was a sum, and only a norm "
            f"hides that; {listed(dict.fromkeys(not_norms))} would see it."
        )
    first_input = inputs[readers[0]]
    assert first_input is not None
    return replace(evidence.wiring, reads=readers), first_input


def output_of(model: nn.Module, call: Call) -> Tensor:
    """Run the model, and return its logits or whichever floating-point array comes first in its output."""
    with preserve_model_state(model), torch.no_grad(), explain_forward_errors(model, call):
        output = model(*call.args, **call.kwargs)
    return next(tensor for _, tensor in tensors(output) if tensor.is_floating_point() and tensor.ndim)


def require_same_output(before: Tensor, after: Tensor, stream_dtype: torch.dtype) -> None:
    """Raise an `InputError` if two outputs differ by more than the rounding of the stream and of the output."""
    coarsest_eps = max(torch.finfo(before.dtype).eps, torch.finfo(stream_dtype).eps)
    change = _relative_change(before, after)
    if not change <= max(1e-4, 8 * coarsest_eps):  # NaN is refused too
        raise InputError(
            f"{REFUSAL}: with uniform weights, its output changed by {change:.2g} of its size. Something besides the "
            "readers and sources of its wiring acts on the stream."
        )


def _require_plain_sum(evidence: Evidence) -> None:
    verdicts = zip(evidence.names, evidence.mixes.explained, strict=True)
    unexplained = [name for name, is_explained in verdicts if not is_explained]
    if unexplained:
        raise InputError(f"{REFUSAL}: readers {listed(unexplained)} are not a weighted sum of its sources.")
    scheme = scheme_of(evidence)
    if scheme != "standard":
        raise InputError(f"{REFUSAL}: its residual is not a plain sum, but {scheme!r}. See al.audit.")


def _require_own_hooks(readers: list[Reader]) -> None:
    """Each reader must be the input of a module that is called once, so that a hook can replace it."""
    hidden = [reader.name for reader in readers if reader.normed or reader.side != "input"]
    if hidden:
        raise InputError(f"{REFUSAL}: no hook can reach the input of the norm before {listed(hidden)}.")
    called_again = [reader.module for reader in readers if reader.call]
    if called_again:
        raise InputError(f"{REFUSAL}: {listed(called_again)} is called at several depths.")


def _reader_inputs(model: nn.Module, call: Call, readers: list[Reader]) -> dict[Reader, Tensor | None]:
    inputs: dict[Reader, Tensor | None] = {}

    def keep(reader: Reader, _module: nn.Module, args: tuple, kwargs: dict) -> None:
        inputs[reader] = pick(arguments(args, kwargs), reader.key)

    with ExitStack() as hooks:
        for reader in readers:
            module = model.get_submodule(reader.module)
            hooks.enter_context(module.register_forward_pre_hook(partial(keep, reader), with_kwargs=True))
        output_of(model, call)
    return inputs


@torch.no_grad()
def _is_norm(module: nn.Module, example: Tensor | None) -> bool:
    """Return whether the module holds no matrix, and gives the same for a large input and for twice that input."""
    if example is None or any(parameter.numel() > example.shape[-1] for parameter in module.parameters()):
        return False
    varied = torch.arange(example.numel(), device=example.device).sin()
    varied = varied.view(example.shape).to(example.dtype)
    try:
        from_large, from_larger = pick(module(4 * varied), ()), pick(module(8 * varied), ())
    except TypeError:  # it takes more arguments than a norm does
        return False
    return from_large is not None and from_larger is not None and _relative_change(from_large, from_larger) < 0.01


def _relative_change(before: Tensor, after: Tensor) -> float:
    """Return the median over tokens, since rounding can send a single token to another expert."""
    before, after = at_least_float32(before), at_least_float32(after)
    per_token = (after - before).norm(dim=-1) / before.norm(dim=-1)
    return float(per_token.nanmedian())
