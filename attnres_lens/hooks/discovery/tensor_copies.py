"""The copies that a trace keeps of the tensors that it sees, in as little memory as discovery allows."""

import math

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.tensors import at_least_float32

#: No stream is this many times wider than the shorter side of every matrix.
MAX_BOTTLENECK = 8


class TensorCopies:
    """Copies tensors, which the model may write to later.

    Args:
        call: The input that is traced.
        matrix_shapes: The shapes of a large model's matrices. A small model has none, and all is copied whole.
    """

    def __init__(self, call: Call, matrix_shapes: set[tuple[int, ...]]) -> None:
        self._copies = WeakIdKeyDictionary()
        # An MLP's hidden layer is the longer side of its matrices, and the stream is the shorter one.
        self._max_stream_width = max((min(shape[-2:]) for shape in matrix_shapes), default=math.inf)

        transposed = {(*shape[:-2], shape[-1], shape[-2]) for shape in matrix_shapes}
        grid = call.main.shape[:2]
        token_layouts = (grid, grid[::-1], (grid.numel(),))
        # A table of positions may have the very shape of the stream.
        self._weight_shapes = {
            shape for shape in matrix_shapes | transposed if shape[0] != 1 and shape[:-1] not in token_layouts
        }

    def is_weight(self, tensor: Tensor) -> bool:
        """Return whether this is a large matrix that the model has transposed or rescaled, and not an activation."""
        return tensor.shape in self._weight_shapes

    def copy(self, tensor: Tensor, outer_width: int | None, upcast: bool) -> Tensor:
        """Return a copy, which is shared with earlier hooks if the tensor has not changed since they saw it.

        The logits, and a hidden layer that is wider than the stream, keep their shape but only their first token.

        Args:
            tensor: What a hook sees.
            outer_width: The width of the input of the module that the tensor is inside, if there is such an input.
            upcast: Make the copy in at least float32.
        """
        values = at_least_float32(tensor.detach()) if upcast else tensor.detach()
        width = values.shape[-1]
        is_hidden_layer = outer_width is not None and width > max(outer_width, self._max_stream_width)
        is_logits = width > MAX_BOTTLENECK * self._max_stream_width
        if (is_hidden_layer or is_logits) and values.numel():
            first_token = values[(0,) * (values.ndim - 1)]
            return first_token.clone().expand(values.shape)
        copy = self._copies.get(tensor)
        if copy is None or copy.dtype != values.dtype or not torch.equal(copy, values):
            copy = self._copies[tensor] = values.clone()
        return copy
