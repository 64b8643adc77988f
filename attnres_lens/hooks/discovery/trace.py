"""Tracing: one short forward pass on stand-in weights, in which every module's inputs and outputs are noted."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from attnres_lens.hooks.core.calls import Call, arguments, pick, tensors
from attnres_lens.hooks.core.compiling import FLEX_MODULE, exact_flex_attention
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.operations import Operations
from attnres_lens.hooks.core.saved_state import attributes_kept
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Key, Side
from attnres_lens.hooks.discovery.exact_products import exact_products
from attnres_lens.hooks.discovery.graph import Edge, edge_of
from attnres_lens.hooks.discovery.short_calls import short_calls
from attnres_lens.hooks.discovery.stand_ins import Overrides, StandIns
from attnres_lens.hooks.discovery.tensor_copies import TensorCopies
from attnres_lens.hooks.discovery.trace_settings import SavedTensorWanted, TraceSettings

MAX_OPERATIONS = 300  # only the embedding is looked for among them


@dataclass(eq=False)
class Visit:
    """One call of one module."""

    path: str
    module: nn.Module
    call: int
    """How often the module had been called before."""
    start: int
    """The time at which the call began. A trace's time counts the things that it notes."""
    end: int = -1
    references: list[weakref.ref["TracedTensor"]] = field(default_factory=list)
    """These are weak, since a cycle would keep a trace's tensors in memory until the next garbage collection."""

    @property
    def sightings(self) -> list["TracedTensor"]:
        """The call's inputs and outputs, for as long as its trace is kept."""
        alive = [reference() for reference in self.references]
        return [sighting for sighting in alive if sighting is not None]

    def encloses(self, other: "Visit") -> bool:
        """Return whether the other call is this one, or was made inside it."""
        return self.start <= other.start and other.end <= self.end


@dataclass(eq=False)
class TracedTensor:
    """One floating-point tensor of two or three dimensions, as a hook saw it."""

    visit: Visit
    side: Side
    way: Key
    """The positions and keys that lead to it among the arguments, or in the output."""
    key: Key
    """The same, or nothing if it is the first such tensor, which a tap takes by default."""
    time: int
    edge: Edge | None
    """Its place in the autograd graph."""
    tensor: Tensor
    """A copy of its values. In a large model, the logits and wide hidden layers repeat their first token's."""
    operation: int = 0
    """If not 0, no hook saw it: it is the result of this torch call after that side of the visit."""


@dataclass(frozen=True)
class Trace:
    """All that was noted in one pass. Its graph shows what was computed from what, but cannot be run backward."""

    call: Call
    """The input that was traced."""
    sightings: list[TracedTensor]
    """What the hooks saw, in order of time."""
    results: list[TracedTensor]
    """The results of the first torch calls."""
    visits: list[Visit]
    weights: dict[str, Tensor]
    """The stand-ins, by their parameters' names."""
    output: Edge | None
    """The place in the graph of the logits, or of the last state."""
    names: dict[nn.Parameter, str]
    """The names of the model's own parameters. A module that is registered twice has other paths than these."""

    def parameters_of(self, module: nn.Module) -> set[str]:
        """Return the names of the floating-point parameters in a module and its submodules."""
        return {self.names[parameter] for parameter in nn.Module.parameters(module) if parameter in self.names}


def trace(model: nn.Module, call: Call, overrides: Overrides | None = None) -> Trace:
    """Trace the model in float32, on as little of the input as it accepts. The model is left as it was.

    If the model objects to the size or the precision, the pass is begun again with settings closer to the user's.
    Hooks that are on the model already see every such pass, and run before those of the trace.

    Args:
        model: The model, without wrappers.
        call: The user's input.
        overrides: For some parameters by name, how to make the stand-in from the true value.
    """
    # A dispatch mode of the caller's, such as selective checkpointing, must not count our operations as its own.
    with _disable_current_modes(), torch.inference_mode(False):
        settings = TraceSettings(tuple(short_calls(model, call)))
        while True:
            try:
                return _trace_once(model, settings, overrides or {})
            except (RuntimeError, AssertionError, IndexError, TypeError, ValueError) as error:
                next_settings = settings.after(error, model)
                if next_settings is not None:
                    settings = next_settings
                elif len(settings.calls) > 1:
                    raise  # it is not about the input's size, or a longer call would have been tried
                else:
                    with explain_forward_errors(model, settings.calls[0]):
                        raise


def _trace_once(model: nn.Module, settings: TraceSettings, overrides: Overrides) -> Trace:
    call = settings.calls[0]
    with preserve_model_state(model), attributes_kept(model), exact_products(), _flex_attention_allowed():
        stand_ins = StandIns(model, overrides, upcast=settings.upcast, contiguous=settings.contiguous)
        inputs = call.map(stand_ins.copy_of)
        if inputs.main.is_floating_point():
            inputs.main.requires_grad_()
        device_types = {call.main.device.type, *(weight.device.type for weight in stand_ins.weights.values())}
        tracer = _Tracer(model, TensorCopies(call, stand_ins.drawn_shapes))
        half_dtype = _half_dtype(model, call.main.device.type)
        for module in model.modules():
            if type(module) in settings.half_classes:
                module.forward = partial(tracer.run_in_half, half_dtype, module.forward)
        with ExitStack() as stack:
            for device_type in device_types if settings.upcast else ():
                stack.enter_context(torch.autocast(device_type, enabled=False))
            stack.enter_context(_saved_for_backward(settings.saves_tensors))
            output = stand_ins.run(inputs, tracer.watching())
    output_edge = edge_of(_main_output(output))
    return Trace(call, tracer.sightings, tracer.results, tracer.visits, stand_ins.weights, output_edge, stand_ins.names)


class _Tracer:
    """The hooks of one pass, and what they have noted."""

    def __init__(self, model: nn.Module, copies: TensorCopies) -> None:
        self._model, self._copies = model, copies
        self.sightings: list[TracedTensor] = []
        self.results: list[TracedTensor] = []
        self.visits: list[Visit] = []
        self._open_visits: list[Visit] = []
        self._outer_widths: list[int | None] = []
        """For each open call of a module with submodules, the width of its widest input."""
        self._n_calls: Counter[str] = Counter()
        self._clock = itertools.count()
        self._last_hook: tuple[Visit, Side] = (Visit("", model, 0, -1, sys.maxsize), "input")
        self._in_half_branch = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note every submodule's inputs and outputs, and the results of torch calls, for the length of the block."""
        with ExitStack() as hooks:
            self._operations = Operations(self._note_result)
            hooks.callback(delattr, self, "_operations")  # it refers back to this object
            for path, module in self._model.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self._operations:
                yield

    def run_in_half(self, dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a module under autocast, and return its output in float32.

        A module with one input cannot mix sources, so its rounding is part of its own output and leaves the stream
        exact. Its tensors are noted in float32. In any other they keep their dtype, which widens discovery's margins.
        """
        computed = [tensor for _, tensor in tensors([args, kwargs]) if tensor.requires_grad]
        was_in_half_branch = self._in_half_branch
        self._in_half_branch = len(set(map(id, computed))) == 1 and computed[0].ndim <= 3
        try:
            with torch.autocast(computed[0].device.type if computed else "cpu", dtype):
                output = forward(*args, **kwargs)
            if not self._in_half_branch:
                return output
            return tree_map_only(lambda value: getattr(value, "dtype", None) == dtype, at_least_float32, output)
        finally:
            self._in_half_branch = was_in_half_branch

    def _enter(self, path: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        visit = Visit(path, module, self._n_calls[path], next(self._clock))
        self._n_calls[path] += 1
        self.visits.append(visit)
        self._open_visits.append(visit)
        inputs = arguments(args, kwargs)
        if module._modules:
            widths = [tensor.shape[-1] for _, tensor in tensors(inputs) if tensor.requires_grad and tensor.ndim]
            self._outer_widths.append(max(widths, default=None))
        self._note_side(visit, "input", inputs)

    def _leave(self, module: nn.Module, _args: tuple, output: Any) -> None:
        if not self._open_visits or self._open_visits[-1].module is not module:
            return  # a hook before ours has raised an error, so the visit never began
        visit = self._open_visits.pop()
        if module._modules:
            self._outer_widths.pop()
        self._note_side(visit, "output", output)
        visit.end = next(self._clock)

    def _note_side(self, visit: Visit, side: Side, value: Any) -> None:
        self._operations.count = None
        floats = [(way, tensor) for way, tensor in tensors(value) if tensor.is_floating_point()]
        for index, (way, tensor) in enumerate(floats):
            if tensor.ndim in (2, 3) and tensor.numel() and not self._copies.is_weight(tensor):
                key = way if index else ()
                sighting = TracedTensor(visit, side, way, key, next(self._clock), edge_of(tensor), self._copy(tensor))
                self.sightings.append(sighting)
                visit.references.append(weakref.ref(sighting))
        self._last_hook = (visit, side)
        self._operations.count = 0

    def _note_result(self, number: int, tensor: Tensor) -> None:
        is_activation = tensor.grad_fn is not None and not self._copies.is_weight(tensor)
        if is_activation and len(self.results) < MAX_OPERATIONS:
            visit, side = self._last_hook
            time, copy = next(self._clock), self._copy(tensor)
            self.results.append(TracedTensor(visit, side, (), (), time, edge_of(tensor), copy, number))

    def _copy(self, tensor: Tensor) -> Tensor:
        outer_width = self._outer_widths[-1] if self._outer_widths else None
        return self._copies.copy(tensor, outer_width, upcast=self._in_half_branch)


def _half_dtype(model: nn.Module, device_type: str) -> torch.dtype:
    """Return the half precision that the user's own pass has, from its autocast or its weights."""
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    has_float16 = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    return torch.float16 if has_float16 else torch.bfloat16


def _saved_for_backward(keep: bool) -> saved_tensors_hooks:
    """Drop or keep what autograd saves. Either way it stays out of any activation checkpoint that the caller is in."""

    def refuse(_: None) -> NoReturn:
        raise SavedTensorWanted("This tensor is from the pass in which attnres-lens traced the model, not from yours.")

    if keep:
        return saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    return saved_tensors_hooks(lambda _: None, refuse)


@contextmanager
def _flex_attention_allowed() -> Iterator[None]:
    """On a CPU, FlexAttention refuses inputs that need gradients, as it has no backward pass. A trace runs none.

    What its `score_mod` uses must be in the graph, to be counted among the sublayer's parameters.
    """
    flex = sys.modules.get(FLEX_MODULE)
    with ExitStack() as stack:
        if flex is not None:
            stack.enter_context(patch.object(flex, "_validate_device", lambda *_: None))
        stack.enter_context(exact_flex_attention())
        yield


def _main_output(output: Any) -> Tensor | None:
    """Return the logits or the last state, in preference to a loss, which may reach into the model by other ways."""
    parts = output if isinstance(output, Mapping | tuple | list | Tensor) else getattr(output, "__dict__", {})
    for _, tensor in tensors(parts):
        if tensor.ndim and tensor.requires_grad:
            return tensor
    return pick(parts, ())
