"""Reaching weights that are not plain tensors in memory: offloaded, sharded or quantised ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.hooks.core import sharding


@dataclass(frozen=True)
class StoredTensor:
    """A parameter or buffer, wherever its values are kept."""

    device: torch.device
    """Where the model computes with it."""
    fetch: Callable[[], Tensor]

    def read(self) -> Tensor:
        """Return its values as a plain tensor on that device. If it is sharded, all ranks must call this."""
        values = sharding.whole(self.fetch())
        if type(values) is not Tensor:  # torchao keeps quantised values in a subclass
            values = values.dequantize()
        return values.to(self.device)


def stored_tensors(model: nn.Module) -> dict[Tensor, StoredTensor]:
    """Return, for each parameter and buffer, how to get its values. Nothing is loaded yet."""
    in_model = [*model.parameters(), *model.buffers()]
    stored = {tensor: StoredTensor(tensor.device, tensor.detach) for tensor in in_model}
    for module, hook in _offloading_hooks(model):
        recurse = hook.place_submodules
        for name, tensor in [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]:
            if tensor.is_meta:
                stored[tensor] = StoredTensor(_device_of(hook), partial(hook.weights_map.__getitem__, name))
    return stored


@contextmanager
def offloading_paused(model: nn.Module) -> Iterator[None]:
    """Keep accelerate from loading a module's true weights over its stand-ins."""
    with ExitStack() as stack:
        for _, hook in _offloading_hooks(model):
            stack.enter_context(patch.object(hook, "offload", False))
        yield


def _offloading_hooks(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    found = []
    for module in model.modules():
        attached = vars(module).get("_hf_hook")
        hooks = getattr(attached, "hooks", [attached])  # a `SequentialHook` holds several
        found += [(module, hook) for hook in hooks if getattr(hook, "offload", False)]
    return found


def _device_of(hook: Any) -> torch.device:
    return torch.empty(0, device=hook.execution_device).device


@dataclass(frozen=True)
class PackedLayer:
    """A linear layer or an embedding whose matrix is packed into integers, so that autograd knows no weight there."""

    module: nn.Module
    shape: tuple[int, int]
    is_embedding: bool

    def forward_with(self, weight: Tensor, inputs: Tensor) -> Tensor:
        """Compute what the layer does with this matrix in the place of its own, and without a bias."""
        inputs = inputs.to(weight.device)
        if self.is_embedding:
            return F.embedding(inputs, weight)
        return F.linear(inputs.to(weight.dtype), weight).to(inputs.dtype)


def packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    """Return the layers that dynamic quantisation or a library like it has packed, by their paths."""
    found = {}
    for path, module in model.named_modules():
        class_name = type(module).__name__
        is_embedding = class_name == "Embedding"
        if not (is_embedding or "Linear" in class_name):
            continue
        size_names = ("num_embeddings", "embedding_dim") if is_embedding else ("out_features", "in_features")
        n_rows, n_columns = (getattr(module, name, None) for name in size_names)
        has_matrix = any(weight.is_floating_point() and weight.ndim > 1 for weight in module.parameters())
        if isinstance(n_rows, int) and isinstance(n_columns, int) and not has_matrix:
            found[path] = PackedLayer(module, (n_rows, n_columns), is_embedding)
    return found
