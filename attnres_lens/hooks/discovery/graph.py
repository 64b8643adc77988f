"""What was computed from what, read off the autograd graph."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

#: One tensor in the graph: the node that made it, and which of that node's results it is.
Edge = tuple[Any, int]


def edge_of(tensor: Tensor | None) -> Edge | None:
    return None if tensor is None or tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


@dataclass(frozen=True)
class Walk:
    passed: set[Edge]
    stops: list[Edge]
    leaves: list[Tensor]
    """The parameters met on the way, nearest first."""


def walk_back(start: Edge | None, stop: Callable[[Edge], bool], *, may_stop_at_start: bool = False) -> Walk:
    """Go from a tensor toward all that it was computed from, but not beyond the edges where `stop` holds."""
    walk = Walk(set(), [], [])
    waiting = deque([] if start is None else [start])
    met = set(waiting)
    while waiting:
        edge = waiting.popleft()
        node = edge[0]
        if hasattr(node, "variable"):
            walk.leaves.append(node.variable)
        elif (may_stop_at_start or edge != start) and stop(edge):
            walk.stops.append(edge)
        else:
            walk.passed.add(edge)
            earlier = [it for it in dict.fromkeys(node.next_functions) if it[0] is not None and it not in met]
            met.update(earlier)
            waiting += earlier
    return walk


def descends(later: Edge | None, earlier: Edge | None, barred: Edge | None = None) -> bool:
    """Whether `later` is computed from `earlier` (or is it), by a way that avoids `barred`."""
    return earlier in walk_back(later, lambda edge: edge in (earlier, barred), may_stop_at_start=True).stops


def is_sum(edge: Edge | None) -> bool:
    """Whether the tensor's last arithmetic step was an addition, so that it did not come straight out of a norm."""
    node = edge and edge[0]
    while node and any(word in node.name() for word in ("View", "Copy", "Clone", "Transpose", "Reshape", "Permute")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Add", "Sum"))
