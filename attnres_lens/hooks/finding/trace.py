"""One short forward pass on stand-in weights, with every module's inputs and outputs noted.

Zero queries, zero output projections and unit gains hide a model's structure: with them, wrong wirings explain
everything. The stand-ins are generic values that reveal it, and the model's own weights are never written to.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.hooks import sharding
from attnres_lens.hooks.calls import Call, arguments, pick, tensors
from attnres_lens.hooks.finding.graph import Edge, edge_of
from attnres_lens.hooks.guards import attributes_kept, borrowed
from attnres_lens.hooks.wiring import Key, Side

SHORT_BATCH, SHORT_LENGTH = 2, 12
UPCAST_PARAMETERS = 10**9  # half precision leaves a thin margin, so models up to this size are traced in float32

StandIn = Callable[[str, Tensor], Tensor]


@dataclass(eq=False)
class Visit:
    """One call of one module."""

    path: str
    module: nn.Module
    call: int
    start: int
    end: int = -1
    sightings: list["Sighting"] = field(default_factory=list)

    def encloses(self, other: "Visit") -> bool:
        return self.start <= other.start and other.end <= self.end


@dataclass(eq=False)
class Sighting:
    """One floating-point tensor, as a hook saw it."""

    visit: Visit
    side: Side
    way: Key
    key: Key
    """The way to it, or nothing if it is the first such tensor, which a tap takes by default."""
    time: int
    edge: Edge | None
    tensor: Tensor


@dataclass(frozen=True)
class Trace:
    call: Call
    sightings: list[Sighting]
    visits: list[Visit]
    weights: dict[str, Tensor]
    """The stand-ins, by their parameters' names."""
    output: Edge | None
    names: dict[nn.Parameter, str]
    """Of the model's own parameters. A module that is registered twice has other paths than its parameters."""

    def parameters_of(self, module: nn.Module) -> set[str]:
        return {self.names[it] for it in nn.Module.parameters(module) if it in self.names}


def trace(model: nn.Module, call: Call, stand_in: StandIn | None = None) -> Trace:
    """Trace as little of the input as the model accepts, in float32 if that fits and works."""
    parameters = [it for it in model.parameters() if it.is_floating_point()]
    is_half = any(it.element_size() < 4 for it in parameters)
    fits = sum(it.numel() for it in parameters) <= UPCAST_PARAMETERS
    call = replace(call, kwargs={name: it for name, it in call.kwargs.items() if name != "past_key_values"})
    attempts = [(it, upcast) for upcast in ([True, False] if is_half and fits else [False]) for it in _shortened(call)]
    for attempt, upcast in attempts[:-1]:
        try:
            return _trace(model, attempt, upcast, stand_in or generic)
        except Exception:  # a fixed input size, or a half-only kernel; the last attempt shows any true fault
            continue
    return _trace(model, *attempts[-1], stand_in or generic)


def generic(name: str, weight: Tensor) -> Tensor:
    """Gains are jittered; queries, biases and zero matrices are drawn anew; other matrices stay as they are."""
    is_vector = weight.numel() == max(weight.shape, default=1)
    weight = weight if weight.isfinite().all() else torch.zeros_like(weight)  # a diverged model has a wiring too
    if not is_vector and weight.any():
        return weight
    generator = torch.Generator().manual_seed(int.from_bytes(name.encode()) % (2**61 - 1))
    jitter, sign = torch.rand(2, *weight.shape, generator=generator).to(weight.device, weight.dtype)
    if is_vector and weight.numel() and weight.min() > 0.01:
        return weight * (0.7 + 0.6 * jitter)
    width = weight.numel() if is_vector else weight.shape[-1]
    size = max(width, 4) ** -0.5
    return (0.5 + jitter) * (sign - 0.5).sign() * (max(size, 0.05) if is_vector else size)


def _shortened(call: Call) -> list[Call]:
    """A few tokens of a few sequences, then whole sequences, then the call itself."""
    batch, ids = call.batch, call.ids
    real = torch.ones_like(ids, dtype=torch.bool) if call.mask is None and ids is not None else call.mask
    order = torch.arange(batch) if real is None else real.sum(dim=1).argsort(descending=True, stable=True).cpu()
    # Batch and length must differ, or [pos, batch, d] could not be told from [batch, pos, d].
    rows = order[: 1 if call.main.shape[1:2] == (SHORT_BATCH,) else SHORT_BATCH]
    few = call.map(lambda it: it[rows.to(it.device)] if it.ndim and len(it) == batch > 1 else it)
    if ids is None or real is None or real.shape != ids.shape or ids.shape[1] <= SHORT_LENGTH:
        return [few, call]
    columns = real[rows.to(real.device)].byte().argsort(dim=1, descending=True, stable=True)[:, :SHORT_LENGTH]
    grid = (len(rows), ids.shape[1])

    def cut(tensor: Tensor) -> Tensor:
        if tensor.shape[-2:] == grid == tensor.shape:
            return tensor.gather(1, columns.to(tensor.device))
        return tensor[..., :SHORT_LENGTH] if tensor.shape in (grid[1:], (1, grid[1])) else tensor

    return [few.map(cut), few, call]


def _trace(model: nn.Module, call: Call, upcast: bool, stand_in: StandIn) -> Trace:
    def widen(tensor: Tensor) -> Tensor:
        tensor = sharding.whole(tensor)
        return tensor.float() if upcast and tensor.is_floating_point() and tensor.element_size() < 4 else tensor

    sightings: list[Sighting] = []
    visits: list[Visit] = []
    open_visits: list[Visit] = []
    counts: Counter[str] = Counter()
    clock = iter(range(2**62))

    def note(visit: Visit, side: Side, value: Any) -> None:
        floats = [(key, it) for key, it in tensors(value) if it.is_floating_point()]
        for index, (key, tensor) in enumerate(floats):
            if tensor.ndim in (2, 3) and tensor.numel():
                copy = tensor.detach().clone()  # the model may write to it later
                sighting = Sighting(visit, side, key, key if index else (), next(clock), edge_of(tensor), copy)
                sightings.append(sighting)
                visit.sightings.append(sighting)

    def enter(path: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        visit = Visit(path, module, counts[path], next(clock))
        counts[path] += 1
        visits.append(visit)
        open_visits.append(visit)
        note(visit, "input", arguments(args, kwargs))

    def leave(_module: nn.Module, _args: tuple, output: Any) -> None:
        visit = open_visits.pop()
        note(visit, "output", output)
        visit.end = next(clock)

    with borrowed(model), attributes_kept(model), _exact_products(call.main.device), ExitStack() as hooks:
        sharding.remove_hooks(model)
        weights = {
            name: stand_in(name, widen(it)).requires_grad_()
            for name, it in model.named_parameters()
            if it.is_floating_point()
        }
        buffers = {name: widen(it).clone() for name, it in model.named_buffers()}
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        run = call.map(lambda it: widen(it).clone().requires_grad_(it.is_floating_point() and it is call.main))
        output = torch.func.functional_call(model, weights | buffers, run.args, dict(run.kwargs))
    names = {it: name for name, it in model.named_parameters() if name in weights}
    return Trace(call, sightings, visits, weights, edge_of(_main_output(output)), names)


def _main_output(output: Any) -> Tensor | None:
    """The logits or the last state, in preference to a loss, which may reach into the model by other ways."""
    parts = output if isinstance(output, Mapping | tuple | list | Tensor) else getattr(output, "__dict__", {})
    return next((it for _, it in tensors(parts) if it.ndim and it.requires_grad), pick(parts, ()))


@contextmanager
def _exact_products(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32, which would round a float32 trace to half precision."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        if device.type == "cuda":
            matmul.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if device.type == "cuda":
            matmul.fp32_precision = before
