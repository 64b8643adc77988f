"""Tracing a model with its graph kept whole, and while some of its tensors are looked at or changed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnres_lens.hooks.core.calls import Call, arguments, tensors
from attnres_lens.hooks.discovery.stream_trace import shape_of
from attnres_lens.hooks.discovery.trace import Overrides, Trace, TracedTensor, trace

#: A tensor of an earlier trace, and what to do with the tensor at the same place in the new one.
Intervention = tuple[TracedTensor, Callable[[Tensor], None]]


class RepeatableTrace:
    """A trace of one call, which can be made again with interventions.

    If the model cuts its stream off from the gradient, as when it freezes its lower layers with `no_grad`, it is traced
    with those cuts undone. The graph would otherwise not show how the layers are joined.
    """

    trace: Trace
    output: Tensor | None
    """The model's logits, or whatever comes first."""

    def __init__(self, model: nn.Module, call: Call, overrides: Overrides | None) -> None:
        self._model, self._call, self._overrides = model, call, overrides
        self._undoes_cuts = False
        self.trace, self.output = self.run()
        if _has_cuts(self.trace):
            self._undoes_cuts = True
            del self.trace
            self.trace, self.output = self.run()

    def run(self, interventions: Sequence[Intervention] = ()) -> tuple[Trace, Tensor | None]:
        """Return a new trace, and the model's output in it. Interventions at one hook run in the order given."""
        model, whole_graph = self._model, _WholeGraph()
        calls: Counter[tuple[str, str]] = Counter()
        outputs: list[Tensor | None] = [None]
        by_hook: dict[tuple[str, str], list[Intervention]] = {}
        for traced, action in interventions:
            by_hook.setdefault((traced.visit.path, traced.side), []).append((traced, action))

        def begin(_model: nn.Module, args: tuple, kwargs: dict) -> None:
            calls.clear()
            whole_graph.is_active = True
            # Any input may be an embedding, such as a decoder's. These are the trace's own copies.
            for way, tensor in tensors(arguments(args, kwargs)):
                if tensor.is_floating_point() and tensor.ndim == 3 and tensor.is_leaf and "mask" not in str(way):
                    tensor.requires_grad = True

        def intervene(hook: tuple[str, str], _module: nn.Module, args: tuple, kwargs: dict, *output: Any) -> None:
            seen = dict(tensors(output[0] if output else arguments(args, kwargs)))
            for traced, action in by_hook[hook]:
                if traced.visit.call == calls[hook] and traced.way in seen:
                    action(seen[traced.way])
            calls[hook] += 1

        def end(_model: nn.Module, _args: tuple, output: Any) -> None:
            whole_graph.is_active = False
            outputs[0] = _main_output(output)

        with ExitStack() as hooks:
            hooks.enter_context(model.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(end, always_call=True))
            for path, side in by_hook:
                module = model.get_submodule(path)
                register = module.register_forward_pre_hook if side == "input" else module.register_forward_hook
                hooks.enter_context(register(partial(intervene, (path, side)), with_kwargs=True))
            if self._undoes_cuts:
                hooks.enter_context(whole_graph)
            return trace(model, self._call, self._overrides), outputs[0]


def _main_output(output: Any) -> Tensor | None:
    parts = output if isinstance(output, Mapping | tuple | list | Tensor) else getattr(output, "__dict__", {})
    return next((tensor.detach() for _, tensor in tensors(parts) if tensor.ndim and tensor.requires_grad), None)


def _has_cuts(trace: Trace) -> bool:
    """Return whether a module with parameters takes or returns something like the stream that is in no graph."""
    commonest = [shape for shape, _ in Counter(map(shape_of, trace.sightings)).most_common(1)]
    outside = [traced for traced in trace.sightings if traced.edge is None and not traced.key]
    return any(shape_of(traced) in commonest and trace.parameters_of(traced.visit.module) for traced in outside)


class _WholeGraph(TorchFunctionMode):
    """While it is active, `detach` and `no_grad` do not take activations out of the graph. No value changes."""

    is_active = False

    def __torch_function__(self, function: Any, _types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Inside an autograd Function forward-mode gradients are off too. Such a Function makes its own node.
        if not self.is_active or not torch._C._is_fwd_grad_enabled() or not args or "out" in kwargs:
            return function(*args, **kwargs)
        first, name = args[0], getattr(function, "__name__", "")
        is_activation = isinstance(first, Tensor) and first.grad_fn is not None
        if name == "detach" and is_activation:
            function, args = Tensor.view_as, (first, first)
        elif name in ("numpy", "__float__"):
            args = (first.detach(), *args[1:])
        changes_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name == "_set_grad_enabled" or (changes_first and not is_activation):
            return function(*args, **kwargs)
        with torch.enable_grad():
            return function(*args, **kwargs)
