"""One short forward pass on stand-in weights, with every module's inputs and outputs noted."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call, arguments, pick, tensors
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.model_state import attributes_kept, preserve_model_state
from attnres_lens.hooks.core.operations import Operations
from attnres_lens.hooks.core.wiring import Key, Side
from attnres_lens.hooks.discovery import stand_ins
from attnres_lens.hooks.discovery.graph import Edge, edge_of

MAX_OPERATIONS = 300  # only the embedding is looked for among them
UPCAST_PARAMETERS = 10**9  # half precision leaves a thin margin, so models up to this size are traced in float32

#: For some parameters by name, how to make the stand-in from the true value.
Overrides = Mapping[str, Callable[[Tensor], Tensor]]


@dataclass(eq=False)
class Visit:
    """One call of one module."""

    path: str
    module: nn.Module
    call: int
    start: int
    end: int = -1
    sightings: list["TracedTensor"] = field(default_factory=list)

    def encloses(self, other: "Visit") -> bool:
        return self.start <= other.start and other.end <= self.end


@dataclass(eq=False)
class TracedTensor:
    """One floating-point tensor, as a hook saw it."""

    visit: Visit
    side: Side
    way: Key
    key: Key
    """The way to it, or nothing if it is the first such tensor, which a tap takes by default."""
    time: int
    edge: Edge | None
    tensor: Tensor
    operation: int = 0
    """If not 0, no hook saw it: it is the result of this torch call after that side of the visit."""


@dataclass(frozen=True)
class Trace:
    call: Call
    sightings: list[TracedTensor]
    results: list[TracedTensor]
    """Of the first torch calls."""
    visits: list[Visit]
    weights: dict[str, Tensor]
    """The stand-ins, by their parameters' names."""
    output: Edge | None
    names: dict[nn.Parameter, str]
    """Of the model's own parameters. A module that is registered twice has other paths than its parameters."""

    def parameters_of(self, module: nn.Module) -> set[str]:
        return {self.names[it] for it in nn.Module.parameters(module) if it in self.names}


def trace(model: nn.Module, call: Call, overrides: Overrides | None = None) -> Trace:
    """Trace as little of the input as the model accepts, in float32 if that fits and works."""
    parameters = [it for it in model.parameters() if it.is_floating_point()]
    is_half = any(it.element_size() < 4 for it in parameters)
    fits = sum(it.numel() for it in parameters) <= UPCAST_PARAMETERS
    call = replace(call, kwargs={name: it for name, it in call.kwargs.items() if name != "past_key_values"})
    calls = stand_ins.short_calls(model, call)
    attempts = [(it, upcast) for upcast in ([True, False] if is_half and fits else [False]) for it in calls]
    for attempt, upcast in attempts[:-1]:
        try:
            return _trace(model, attempt, upcast, overrides or {})
        except Exception:  # a fixed input size, or a half-only kernel; the last attempt shows any true fault
            continue
    with explain_forward_errors(model, attempts[-1][0]):
        return _trace(model, *attempts[-1], overrides or {})


def _trace(model: nn.Module, call: Call, upcast: bool, overrides: Overrides) -> Trace:
    def widen(tensor: Tensor) -> Tensor:
        tensor = sharding.whole(tensor)
        return tensor.float() if upcast and tensor.is_floating_point() and tensor.element_size() < 4 else tensor

    sightings: list[TracedTensor] = []
    results: list[TracedTensor] = []
    visits: list[Visit] = []
    open_visits: list[Visit] = []
    counts: Counter[str] = Counter()
    clock = iter(range(2**62))
    last_hook: tuple[Visit, Side] = (Visit("", model, 0, -1, 2**62), "input")

    def note(visit: Visit, side: Side, value: Any) -> None:
        floats = [(key, it) for key, it in tensors(value) if it.is_floating_point()]
        for index, (key, tensor) in enumerate(floats):
            if tensor.ndim in (2, 3) and tensor.numel():
                copy = tensor.detach().clone()  # the model may write to it later
                sighting = TracedTensor(visit, side, key, key if index else (), next(clock), edge_of(tensor), copy)
                sightings.append(sighting)
                visit.sightings.append(sighting)

    def note_operation(number: int, tensor: Tensor) -> None:
        if tensor.grad_fn is not None and len(results) < MAX_OPERATIONS:
            copy = tensor.detach().clone()
            results.append(TracedTensor(*last_hook, (), (), next(clock), edge_of(tensor), copy, number))

    def hook(visit: Visit, side: Side, value: Any) -> None:
        nonlocal last_hook
        operations.count = None
        note(visit, side, value)
        last_hook, operations.count = (visit, side), 0

    def enter(path: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        visit = Visit(path, module, counts[path], next(clock))
        counts[path] += 1
        visits.append(visit)
        open_visits.append(visit)
        hook(visit, "input", arguments(args, kwargs))

    def leave(_module: nn.Module, _args: tuple, output: Any) -> None:
        visit = open_visits.pop()
        hook(visit, "output", output)
        visit.end = next(clock)

    operations = Operations(note_operation)
    with preserve_model_state(model), attributes_kept(model), _exact_products(call.main.device), ExitStack() as stack:
        # If the caller is inside an activation checkpoint, what we save must not go into it.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda it: it))
        sharding.remove_hooks(model)
        table = stand_ins.embedding_table(model)
        names = {it: name for name, it in model.named_parameters() if it.is_floating_point()}
        weights = {
            name: overrides.get(name, partial(stand_ins.generic, name, is_embedding=it is table))(widen(it))
            for it, name in names.items()
        }
        weights = {name: it.requires_grad_() for name, it in weights.items()}
        buffers = {name: widen(it).clone() for name, it in model.named_buffers()}
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        run = call.map(lambda it: widen(it).clone().requires_grad_(it.is_floating_point() and it is call.main))
        with operations:
            output = torch.func.functional_call(model, weights | buffers, run.args, dict(run.kwargs))
    return Trace(call, sightings, results, visits, weights, edge_of(_main_output(output)), names)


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
