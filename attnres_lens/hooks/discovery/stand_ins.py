"""The weights that a trace runs on in place of the model's own.

Zero queries, zero output projections and unit gains hide a model's structure, since wrong wirings then explain
everything. Tiny activations hide its norms, whose eps then counts. Generic values of a moderate size show both.

Vectors and small matrices are made from the model's own values. The matrices of a large model are drawn at random
and never read, so the model is not copied, gathered, loaded from disk or dequantised.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.saved_state import attributes_kept
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.discovery.drawn_matrices import DrawnMatrices
from attnres_lens.hooks.discovery.stored_weights import offloading_paused, packed_layers, stored_tensors

#: A model with at most this many parameters is copied whole, unless it is sharded.
MAX_COPIED_PARAMETERS = 2**24
#: A matrix with at most this many elements is always copied. Its pattern may be part of the residual scheme.
MAX_SMALL_MATRIX = 2**10
#: A pool of random numbers has at most this share of the model's number of parameters.
POOL_SHARE = 1 / 100

#: For some parameters by name, how to make the stand-in from the true value.
Overrides = Mapping[str, Callable[[Tensor], Tensor]]


class StandIns:
    """A stand-in for every floating-point parameter of a model. The same model always gets the same ones.

    Args:
        model: The model, without wrappers.
        overrides: Parameters whose stand-ins the caller makes.
        upcast: Use float32 where the model has less.
        contiguous: Lay out even the largest matrices as usual, which takes more memory.
    """

    weights: dict[str, Tensor]
    """The stand-ins by their parameters' names. Each is a leaf of the autograd graph."""
    names: dict[nn.Parameter, str]
    """The names of the model's own floating-point parameters."""
    drawn_shapes: set[tuple[int, ...]]
    """The shapes of the matrices that were drawn."""

    def __init__(self, model: nn.Module, overrides: Overrides, *, upcast: bool, contiguous: bool) -> None:
        self._model, self._upcast = model, upcast
        self._stored = stored_tensors(model)
        self._packed = packed_layers(model)
        self.names = {weight: name for name, weight in model.named_parameters() if weight.is_floating_point()}
        self.drawn_shapes = set()

        sizes = [weight.numel() for weight in self.names] + [math.prod(layer.shape) for layer in self._packed.values()]
        is_small_model = not is_large(model)
        self._copies_matrices = is_small_model and not sharding.is_sharded(model)
        max_pool_size = math.inf if is_small_model or contiguous else POOL_SHARE * sum(sizes)
        self._matrices = DrawnMatrices(max((size for size in sizes if size <= max_pool_size), default=0))

        table = _largest_embedding(model)
        self.weights = {}
        for parameter, name in self.names.items():
            if name in overrides:
                stand_in = overrides[name](self.copy_of(self._stored[parameter].read()))
            else:
                stand_in = self._generic(name, parameter, is_embedding=parameter is table)
            self.weights[name] = stand_in.requires_grad_()
        for path, layer in self._packed.items():
            own_tensors = [*layer.module.parameters(), *layer.module.buffers()]
            device = self._stored[own_tensors[0]].device if own_tensors else torch.device("cpu")
            std = _generic_std(layer.shape, layer.is_embedding)
            self.weights[f"{path}.weight"] = self._draw(path, layer.shape, std, torch.float32, device).requires_grad_()

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Return a copy of a weight, buffer or input, in the precision of the trace."""
        return sharding.whole(tensor).to(self._dtype_for(tensor), copy=True)

    def run(self, call: Call, watching: AbstractContextManager[Any]) -> Any:
        """Run the model on the stand-ins inside the context manager `watching`, and return its output.

        Whatever the modules store on themselves in that pass is undone.
        """
        tensors = {name: self.weights[name] for name in self.names.values()}
        tensors |= {name: self._buffer_for(buffer) for name, buffer in self._model.named_buffers()}
        with attributes_kept(self._model), offloading_paused(self._model):
            sharding.remove_hooks(self._model)
            for path, layer in self._packed.items():
                layer.module.forward = partial(layer.forward_with, self.weights[f"{path}.weight"])
            with self._matrices, watching:
                return torch.func.functional_call(self._model, tensors, call.args, dict(call.kwargs))

    def _buffer_for(self, buffer: Tensor) -> Tensor:
        is_upcast = buffer.element_size() == 2 and buffer.dtype != self._dtype_for(buffer)
        if is_upcast or buffer.is_meta or buffer.is_inference():
            return self.copy_of(self._stored[buffer].read())
        # A buffer may be as large as a weight, so it is not copied. `preserve_model_state` puts its values back.
        return buffer.data

    def _generic(self, name: str, parameter: nn.Parameter, is_embedding: bool) -> Tensor:
        stored, dtype = self._stored[parameter], self._dtype_for(parameter)
        shape = tuple(parameter.shape)
        std = _generic_std(shape, is_embedding)
        if _is_vector(shape):
            return _generic_vector(name, at_least_float32(stored.read()), std).to(dtype)
        if self._copies_matrices or parameter.numel() <= MAX_SMALL_MATRIX:
            return _generic_matrix(name, at_least_float32(stored.read()), std).to(dtype)
        return self._draw(name, shape, std, dtype, stored.device)

    def _draw(self, name: str, shape: tuple[int, ...], std: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.drawn_shapes.add(shape)
        return self._matrices.draw(name, shape, std, dtype, device)

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return torch.float32 if self._upcast and is_narrow else tensor.dtype


def is_large(model: nn.Module) -> bool:
    """Return whether the model has too many weights to be copied, counting those that are packed."""
    n_packed = sum(math.prod(layer.shape) for layer in packed_layers(model).values())
    return n_packed + sum(weight.numel() for weight in model.parameters()) > MAX_COPIED_PARAMETERS


def _largest_embedding(model: nn.Module) -> Tensor | None:
    """Return the table of tokens. Smaller tables may hold positions, or depth queries."""
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return max(tables, key=lambda table: table.numel(), default=None)


def _is_vector(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) == max(shape, default=1)


def _generic_std(shape: tuple[int, ...], is_embedding: bool) -> float:
    """Return the size of entries with which a weight gives outputs of about 1."""
    if is_embedding:
        return 1.0
    if _is_vector(shape):
        fan_in = math.prod(shape)
    elif len(shape) > 3:  # a convolution's kernel
        fan_in = math.prod(shape[1:])
    else:
        fan_in = shape[-1]
    return max(fan_in, 4) ** -0.5


def _generic_vector(name: str, weight: Tensor, std: float) -> Tensor:
    """Jitter a gain. Draw any other vector anew, such as a query, a bias, or a gain that has diverged."""
    jitter, sign = _noise(name, weight)
    is_gain = weight.isfinite().all() and weight.min() > 0.01
    return weight * (0.7 + 0.6 * jitter) if is_gain else (0.5 + jitter) * sign * max(std, 0.05)


def _generic_matrix(name: str, weight: Tensor, std: float) -> Tensor:
    """Rescale a matrix whose entries are of an odd size. Draw one anew that is zero or has diverged."""
    rms = float(torch.linalg.vector_norm(weight)) / math.sqrt(max(weight.numel(), 1))
    if 0 < rms < math.inf:
        return weight.clone() if 0.3 < rms / std < 3 else weight * (std / rms)
    jitter, sign = _noise(name, weight)
    return (0.5 + jitter) * sign * std


def _noise(name: str, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return uniform values between 0 and 1, and random signs. Both depend only on the name and the shape."""
    generator = torch.Generator().manual_seed(int.from_bytes(name.encode()) % (2**61 - 1))
    jitter, coin = torch.rand(2, *like.shape, generator=generator, device="cpu").to(like.device, like.dtype)
    return jitter, (coin - 0.5).sign()
