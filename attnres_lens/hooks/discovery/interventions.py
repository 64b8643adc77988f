"""Tracing a model while some of its tensors are looked at or changed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core.calls import Call, arguments, pick, swap, tensors
from attnres_lens.hooks.discovery.trace import Overrides, Trace, TracedTensor, trace

#: A tensor of an earlier trace, and what to do with the tensor at the same place in the new one.
Intervention = tuple[TracedTensor, Callable[[Tensor], None]]


def trace_with(
    model: nn.Module, call: Call, overrides: Overrides | None = None, interventions: Sequence[Intervention] = ()
) -> tuple[Trace, Tensor | None]:
    """Return a trace, and the model's main output in it. Interventions at one hook run in the order given."""
    calls: Counter[tuple[str, str]] = Counter()
    outputs: list[Tensor | None] = []
    by_hook: dict[tuple[str, str], list[Intervention]] = {}
    for traced, action in interventions:
        by_hook.setdefault((traced.visit.path, traced.side), []).append((traced, action))

    def intervene(hook: tuple[str, str], _module: nn.Module, args: tuple, kwargs: dict, *output: Any) -> None:
        value = output[0] if output else arguments(args, kwargs)
        for traced, action in by_hook[hook]:
            tensor = dict(tensors(value)).get(traced.way)
            if traced.visit.call == calls[hook] and tensor is not None:
                action(tensor)
        calls[hook] += 1

    def begin(_model: nn.Module, args: tuple, kwargs: dict) -> None:
        calls.clear()
        # Any input may be an embedding, such as a decoder's. These are the trace's own copies.
        for way, tensor in tensors(arguments(args, kwargs)):
            if tensor.is_floating_point() and tensor.ndim == 3 and tensor.is_leaf and "mask" not in str(way):
                tensor.requires_grad = True

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(begin, with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(lambda *seen: outputs.append(_main_output(seen[2]))))
        for module in list(model.modules())[1:]:
            has_matrix = any(parameter.ndim > 1 for parameter in module.parameters())
            if has_matrix and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(_reconnect, with_kwargs=True))
        for path, side in by_hook:
            module = model.get_submodule(path)
            register = module.register_forward_pre_hook if side == "input" else module.register_forward_hook
            hooks.enter_context(register(partial(intervene, (path, side)), with_kwargs=True))
        return trace(model, call, overrides), outputs[-1] if outputs else None


def _main_output(output: Any) -> Tensor | None:
    parts = output if isinstance(output, Mapping | tuple | list | Tensor) else getattr(output, "__dict__", {})
    return next((tensor.detach() for _, tensor in tensors(parts) if tensor.ndim and tensor.requires_grad), None)


def _reconnect(_module: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
    """Put a module that runs without gradients back into the graph, so that its output is seen to follow its input."""
    result = pick(output, ())
    if result is None or result.requires_grad or not torch.is_grad_enabled():
        return None
    inputs = [tensor for _, tensor in tensors(arguments(args, kwargs)) if tensor.requires_grad]
    if not inputs or inputs[0].shape != result.shape:
        return None
    return swap(output, result, Reconnect.apply(result, inputs[0]))


class Reconnect(torch.autograd.Function):
    """Returns its first argument, as if computed from the second. No gradient is ever taken through it."""

    @staticmethod
    def forward(_context: Any, result: Tensor, _cause: Tensor) -> Tensor:
        return result.clone()
