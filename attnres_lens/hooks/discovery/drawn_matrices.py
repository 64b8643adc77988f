"""Random matrices that take almost no memory, because all of them are views of a few pools of random numbers."""

import math
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

#: Each matrix starts at one of this many places in its pool, which its name chooses.
N_OFFSETS = 2**15
#: Kernels want a matrix and its rows to start at a multiple of this many elements.
ALIGNMENT = 8
#: A product with an overlapping matrix copies this many of its elements at a time.
SLICE_ELEMENTS = 2**19

_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)

#: Traces that are alive at the same time share their pools.
_pools: weakref.WeakValueDictionary[tuple, Tensor] = weakref.WeakValueDictionary()


class DrawnMatrices(TorchFunctionMode):
    """Draws the matrices. While the model runs, it also keeps torch from copying or changing them.

    Args:
        pool_size: The number of elements that a matrix may span. In a larger one, such as an embedding table or a
            head, the rows overlap: each is the row before it, shifted along the pool.
    """

    def __init__(self, pool_size: int) -> None:
        super().__init__()
        self._pool_size = pool_size
        self._storages: set[torch.UntypedStorage] = set()

    def draw(self, name: str, shape: tuple[int, ...], std: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a matrix of normal values. The same arguments give the same values.

        Its standard deviation is the power of two that is nearest to `std`, so that few pools are needed.
        """
        strides = list(torch.empty(shape, device="meta").stride())
        span = math.prod(shape)
        if span > self._pool_size:
            outer = next(dim for dim, size in enumerate(shape) if size > 1)
            row_size = strides[outer]
            shift = (self._pool_size - row_size) // shape[outer]
            strides[outer] = max(1, shift // ALIGNMENT) * ALIGNMENT
            span = (shape[outer] - 1) * strides[outer] + row_size
        size = max(span, self._pool_size) + N_OFFSETS * ALIGNMENT
        pool = _pool(size, round(math.log2(std)), dtype, device)
        self._storages.add(pool.untyped_storage())
        offset = zlib.crc32(name.encode()) % N_OFFSETS * ALIGNMENT
        return pool.as_strided(shape, strides, offset)

    def __torch_function__(self, function: Any, _types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._storages and args and _changes_in_place(function) and self._is_drawn(args[0]):
            return args[0]  # a model that rescales one weight would rescale all that share its pool
        if function is F.linear and len(args) > 1 and self._overlaps(args[1]):
            return _linear_in_slices(*args, **kwargs)
        if function in _PRODUCTS and len(args) == 2 and not kwargs and self._overlaps(args[1], transposed=True):
            return _linear_in_slices(args[0], args[1].T)
        return function(*args, **kwargs)

    def _is_drawn(self, value: Any) -> bool:
        has_storage = type(value) is Tensor and torch._C._has_storage(value)
        return has_storage and value.untyped_storage() in self._storages

    def _overlaps(self, value: Any, transposed: bool = False) -> bool:
        """Return whether this is a drawn matrix whose rows overlap, or the transpose of one."""
        if not self._is_drawn(value) or value.ndim != 2:
            return False
        return value.numel() > self._pool_size and value.stride(0 if transposed else 1) == 1


def _pool(size: int, exponent: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `size` normal values with a standard deviation of 2 to the power of `exponent`."""
    key = (size, exponent, dtype, device)
    pool = _pools.get(key)
    if pool is None:
        generator = torch.Generator(device).manual_seed(abs(exponent))
        pool = torch.empty(size, dtype=torch.float32, device=device).normal_(std=2.0**exponent, generator=generator)
        pool = _pools[key] = pool.to(dtype)
    return pool


def _changes_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def _linear_in_slices(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what `F.linear` does. That would first copy the whole of a weight whose rows overlap."""
    n_rows = max(1, SLICE_ELEMENTS // weight.shape[1])
    output = torch.cat([F.linear(inputs, rows.contiguous()) for rows in weight.split(n_rows)], dim=-1)
    return output if bias is None else output + bias.to(output.dtype)
