"""Running a model for our own purposes, and leaving no sign of it."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """The model in eval mode with gradients on. Its modes, its buffers and the random state come back as they were."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    accelerators = {it.device for it in model.parameters() if it.device.type not in ("cpu", "meta")}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in accelerators:
            stack.enter_context(torch.random.fork_rng(devices=[device.index or 0], device_type=device.type))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(eager())
        # Autocast would hand our casts of the weights on to the caller's own pass.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # Reentrant checkpointing hides the graph and refuses `autograd.grad`. Without it the function is the same.
        stack.enter_context(patch.object(CheckpointFunction, "apply", lambda function, _, *args: function(*args)))
        try:
            for module in modes:  # not `model.eval()`, which some adapters override to merge their weights
                module.training = False
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            for buffer, saved in buffers:
                if not buffer.is_inference():
                    buffer.data.copy_(saved)


def eager() -> AbstractContextManager[Any]:
    """Skip compiled code, which would ignore our hooks or recompile for them. Nothing compiled is thrown away."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def in_backward() -> bool:
    """Whether a backward pass is running, so that a module's call is an activation checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def compile_in_use() -> bool:
    """Whether this process has called `torch.compile`, so that a hook might end up inside compiled code."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(map(callable, getattr(frames, "cached_backends", {0: callable}).values()))


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Undo what modules store on themselves, such as a cache filled from stand-in weights."""
    saved = [
        (
            vars(module),
            dict(vars(module)),
            [(it, it.copy()) for it in vars(module).values() if isinstance(it, dict | list)],
        )
        for module in model.modules()
    ]
    try:
        yield
    finally:
        for attributes, bindings, containers in saved:
            for name in attributes.keys() - bindings.keys():
                del attributes[name]
            attributes.update(bindings)
            for container, contents in containers:
                container.clear()
                container.extend(contents) if isinstance(container, list) else container.update(contents)
