"""Living beside `torch.compile`: running eagerly, and knowing when a training step must not."""

import gc
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from attnres_lens.hooks.core.calls import unwrap

FLEX_MODULE = "torch.nn.attention.flex_attention"
FLEX_ATTENTION, CUDA_GRAPHS = "FlexAttention", "CUDA graphs"


def eager() -> AbstractContextManager[Any]:
    """Skip compiled code, which would ignore our hooks or recompile for them. Nothing compiled is thrown away."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def compile_in_use() -> bool:
    """Return whether this process has called `torch.compile`, so that a hook might end up inside compiled code."""
    return bool(_backends())


def _backends() -> list[Any]:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return [backend for backend in getattr(frames, "cached_backends", {}).values() if callable(backend)]


def reason_to_stay_compiled(model: nn.Module) -> str | None:
    """Return what makes it unsafe to run this model's training step eagerly, if anything does."""
    if uses_flex_attention(model):
        return FLEX_ATTENTION
    return CUDA_GRAPHS if any(map(_makes_cuda_graphs, _backends())) else None


def _makes_cuda_graphs(backend: Any) -> bool:
    name = getattr(backend, "compiler_name", None)
    if name == "inductor":
        inductor = sys.modules.get("torch._inductor.config")
        by_default = inductor is not None and inductor.triton.cudagraphs
        return bool(getattr(backend, "config", {}).get("triton.cudagraphs", by_default))
    return name == "cudagraphs"


def uses_flex_attention(model: nn.Module) -> bool:
    """Return whether a module's configuration, attributes, class or source file names FlexAttention.

    Where it is called from further away, `exact_flex_attention` notices it.
    """
    flex = sys.modules.get(FLEX_MODULE)
    if flex is None:
        return False
    namespaces: list[Any] = []
    for module in model.modules():
        config = vars(module).get("config")
        if getattr(config, "_attn_implementation", None) == "flex_attention":
            return True
        namespaces.append(vars(module))
    for kind in {kind for module in model.modules() for kind in type(module).__mro__}:
        if not kind.__module__.startswith(("torch.", "transformers.", "builtins")):
            namespaces += [vars(kind), getattr(sys.modules.get(kind.__module__), "__dict__", {})]
    functions = [value for names in namespaces for value in names.values() if inspect.isfunction(value)]
    return any(inspect.unwrap(function) is flex.flex_attention for function in functions)


@contextmanager
def exact_flex_attention(on_call: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Inside `eager`, let FlexAttention trace its `score_mod`, without which a tensor learned there has no gradient."""
    flex = sys.modules.get(FLEX_MODULE)
    if flex is None:
        yield
        return
    original = flex.setup_compilation_env

    @contextmanager
    def traced() -> Iterator[Any]:
        on_call()
        with torch.compiler.set_stance("default"), original() as backend, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The .grad attribute of a Tensor")  # dynamo causes this one itself
            yield backend

    with patch.object(flex, "setup_compilation_env", traced):
        yield


@contextmanager
def quiet_flex_attention(model: nn.Module) -> Iterator[None]:
    """Hide torch's advice to compile FlexAttention. In a pass of ours, it is we who turned compiling off."""
    if not uses_flex_attention(model):
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        yield


def has_compiled_modules(model: nn.Module) -> bool:
    """Return whether any module is compiled, so that hooks inside it would not run."""
    return any(
        module._compiled_call_impl is not None
        or "_orig_mod" in module._modules
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def compiled_wrappers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that `torch.compile` has put around this model. It looks at every object, so ask once."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return []
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), frames.OptimizedModule)]
    return [wrapper for wrapper in wrappers if unwrap(wrapper) is model]
