"""A tensor's precision, and the layout of its tokens."""

import torch
from jaxtyping import Shaped
from torch import Tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    """Return the tensor in float32, unless it is in float32 or float64 already."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def to_batch_first(tensor: Tensor, grid: tuple[int, ...], pos_first: bool) -> Shaped[Tensor, "batch pos last"]:
    """Lay a tensor out with the batch first.

    Args:
        tensor: One vector per token, as [batch, pos, d] or [pos, batch, d], or with those two flattened.
        grid: The number of sequences, and their length.
        pos_first: Whether the tensor has its positions before its batch.
    """
    batch, length = grid
    if pos_first:
        return tensor.reshape(length, batch, -1).transpose(0, 1)
    return tensor.reshape(batch, length, -1)


def from_batch_first(tensor: Shaped[Tensor, "batch pos last"], shape: tuple[int, ...], pos_first: bool) -> Tensor:
    """Undo `to_batch_first` for a tensor that had this shape."""
    return (tensor.transpose(0, 1) if pos_first else tensor).reshape(shape)
