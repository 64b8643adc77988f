"""What was computed from what, read off the autograd graph."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

#: One tensor in the graph: the node that made it, and which of that node's results it is.
Edge = tuple[Any, int]

#: Operations whose result is no weighted sum of their inputs.
_NONLINEAR = re.compile(
    r"(Sigmoid|(Safe|Log)?Softmax|Tanh|Gelu|Silu|(Leaky)?Relu|Elu|Glu|Mish|Softplus|Exp|Log|Sin|Cos|Pow|Rsqrt|Sqrt"
    r"|Convolution|GroupedMm|Fft\w+)Backward\d*"
)
_MATRIX_PRODUCT = re.compile(r"(Mm|Addmm|Bmm|Baddbmm|Mv|Addmv)Backward\d*")
_RESHAPE = re.compile(r"(View|UnsafeView|ReshapeAlias)Backward\d*")


def edge_of(tensor: Tensor | None) -> Edge | None:
    """Return the tensor's place in the graph, or None if it needs no gradient."""
    if tensor is None or not tensor.requires_grad:
        return None
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    if tensor._base is not None:  # a view that was made without gradients
        return None
    with torch.enable_grad():  # the model's own input may be the embedding
        return get_gradient_edge(tensor).node, 0


def without_reshapes(edge: Edge) -> Edge:
    """Return the edge of the tensor that this one is a reshaped view of.

    Adding to a view in place takes the view out of the graph, while the tensor behind it stays.
    """
    while _RESHAPE.fullmatch(edge[0].name()):
        edge = edge[0].next_functions[0]
    return edge


@dataclass(frozen=True)
class Walk:
    """What a walk through the graph has met."""

    passed: set[Edge] = field(default_factory=set)
    stops: list[Edge] = field(default_factory=list)
    leaves: list[Tensor] = field(default_factory=list)
    """The parameters on the way, nearest first."""


def walk_back(
    starts: Iterable[Edge | None],
    stop: Callable[[Edge], bool] = lambda _: False,
    operands: Callable[[Any], Sequence[Edge]] = lambda node: node.next_functions,
) -> Walk:
    """Go from some tensors toward all that they were computed from.

    Args:
        starts: The tensors. The walk never stops at one of these.
        stop: Says at which tensors the walk ends. They are listed in the result.
        operands: Says which inputs of an operation the walk goes on to.
    """
    walk = Walk()
    waiting = deque(dict.fromkeys(start for start in starts if start is not None))
    first = set(waiting)
    met = set(waiting)
    while waiting:
        edge = waiting.popleft()
        node = edge[0]
        if edge not in first and stop(edge):
            walk.stops.append(edge)
            continue
        walk.passed.add(edge)
        if _is_leaf(node):
            walk.leaves.append(node.variable)
        for earlier in operands(node):
            if earlier[0] is not None and earlier not in met:
                met.add(earlier)
                waiting.append(earlier)
    return walk


def descends(later: Edge | None, earlier: Edge | None) -> bool:
    """Return whether `later` is computed from `earlier`, or is the same tensor."""
    return later == earlier or bool(walk_back([later], lambda edge: edge == earlier).stops)


def channel_operands(node: Any, width: int) -> Sequence[Edge]:
    """Return the inputs of an operation that it passes on channel by channel.

    The residual stream is added to, weighed, normalised and reshaped, so each of its channels stays the same channel.
    A projection or a nonlinearity, of which sublayers are made, passes nothing on in that way.
    """
    name = node.name()
    if name.startswith("ScaledDotProduct"):  # a mixer may use attention's kernel, with the sources as its values
        return node.next_functions[2:3]
    if _NONLINEAR.fullmatch(name) or (_MATRIX_PRODUCT.fullmatch(name) and _is_projection(node, width)):
        return ()
    return node.next_functions


def _is_projection(node: Any, width: int) -> bool:
    """A projection's weight sums over channels, or makes them. A mixer's may be a matrix too, but sums over sources."""
    left, right = node.next_functions[-2:]
    is_unbatched = node.name().startswith(("Mm", "Addmm"))
    if is_unbatched and _is_weight(right[0]) and width_of((node, 0)) == width:
        return True
    if not (_is_weight(left[0]) or _is_weight(right[0])):
        return False
    if left[0] is not None:
        return width_of(left) % width == 0
    return right[0] is None or _shape(right)[-2:][0] % width == 0


def is_sum(edge: Edge | None) -> bool:
    """Return whether the tensor's last arithmetic step was an addition, so that it did not come out of a norm."""
    node = edge and edge[0]
    while node and any(word in node.name() for word in ("View", "Copy", "Clone", "Transpose", "Reshape", "Permute")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Add", "Sum"))


def width_of(edge: Edge) -> int:
    """Return the size of the tensor's last dimension."""
    return (_shape(edge) or [1])[-1]


def _is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


def _is_weight(node: Any) -> bool:
    """Return whether an operand is a constant, or a parameter that was only transposed, sliced or cast."""
    while node is not None and len(node.next_functions) == 1 and not node.name().startswith(("Embedding", "Index")):
        node = node.next_functions[0][0]
    return node is None or _is_leaf(node)


def _shape(edge: Edge) -> list[int]:
    return list(edge[0]._input_metadata[edge[1]].shape)
