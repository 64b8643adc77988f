"""A trace seen at one width: the tensors that hold a vector per token, how they are linked, and which are norms."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.core.tensors import to_batch_first
from attnres_lens.hooks.discovery.graph import Edge, Walk, channel_operands, is_sum, walk_back, without_reshapes
from attnres_lens.hooks.discovery.trace import Trace, TracedTensor, Visit
from attnres_lens.hooks.measure.solver import TINY, rounding_limit

KEPT_TOKENS = 16
MAX_NORM_VECTORS = 4
MAX_SHAPES = 6
MIN_FREE_CHANNELS = 6  # with fewer left over, a fit explains anything

#: The number of tokens, and the width.
StreamShape = tuple[int, int]


@dataclass(frozen=True)
class NormView:
    """A way to read a tensor: as it is, or as a norm's output, with the gain and bias undone."""

    normed: bool = False
    gain: str | None = None
    gain_offset: float = 0.0
    bias: str | None = None


def shape_of(traced: TracedTensor) -> StreamShape:
    """Return how many vectors the tensor holds, and their width."""
    return traced.tensor.shape[:-1].numel(), traced.tensor.shape[-1]


def likely_shapes(trace: Trace) -> list[StreamShape]:
    """Return the shapes that a residual stream may have, the commonest first."""
    counts = Counter(shape_of(traced) for traced in trace.sightings if traced.edge)
    shapes = [shape for shape, _ in counts.most_common()]
    fitting = [shape for shape in shapes if shape[0] % trace.call.batch == 0 and shape[1] > 1]
    return fitting[:MAX_SHAPES]


def node_of(traced: TracedTensor) -> Edge | None:
    """Return what all hooks that see this tensor have in common, however it is reshaped between them."""
    return traced.edge and without_reshapes(traced.edge)


class StreamTrace:
    """The tensors of one shape in a trace. Each is a *node*, which several hooks may have seen.

    A node's *parents* are the nearest nodes that reach it with no projection or nonlinearity on the way.
    """

    def __init__(self, trace: Trace, shape: StreamShape) -> None:
        self.trace = trace
        n_tokens, self.width = shape
        self.hooked = [traced for traced in trace.sightings if shape_of(traced) == shape]
        self.results = [traced for traced in trace.results if shape_of(traced) == shape]
        self.tolerance = rounding_limit({traced.tensor.dtype for traced in self.hooked})
        self.seen_at: dict[Edge, list[TracedTensor]] = {}
        """Where each node was seen. Nodes and their entries are in order of time."""
        self._shape = shape
        self._grid = (trace.call.batch, n_tokens // trace.call.batch)
        self._parameter_names = {id(weight): name for name, weight in trace.weights.items()}
        self._values: dict[TracedTensor, Tensor] = {}
        self._walks: dict[Edge, Walk] = {}

        mask = trace.call.mask
        is_real = mask.cpu().flatten() if mask is not None and mask.shape == self._grid else torch.ones(n_tokens)
        real = is_real.nonzero()[:, 0]
        self._kept = real[torch.linspace(0, len(real) - 1, min(KEPT_TOKENS, len(real))).long()]

        # The embedding may be made before any hook sees a tensor of this shape.
        first_time = next((traced.time for traced in self.hooked if traced.edge), 0)
        self.include([*self.hooked, *(result for result in self.results if result.time < first_time)])

    def include(self, tensors: Iterable[TracedTensor]) -> None:
        """Count these tensors among the nodes."""
        known = [traced for entries in self.seen_at.values() for traced in entries]
        self.seen_at, self._walks = {}, {}
        for traced in sorted({*known, *tensors}, key=lambda traced: traced.time):
            node = node_of(traced)
            if node is not None:
                self.seen_at.setdefault(node, []).append(traced)

    def time(self, node: Edge) -> int:
        """Return when the node was first seen."""
        return self.seen_at[node][0].time

    @cached_property
    def upstream(self) -> set[Edge]:
        """All that the model's main output is computed from. A side branch, such as a second head, is not in it."""
        return walk_back([self.trace.output]).passed

    def walk_channels(self, starts: Iterable[Edge | None], stop: Callable[[Edge], bool]) -> Walk:
        """Walk back as `walk_back` does, but through no projection or nonlinearity."""
        return walk_back(starts, stop, partial(channel_operands, width=self.width))

    def _walk_to_parents(self, node: Edge) -> Walk:
        if node not in self._walks:
            self._walks[node] = self.walk_channels([node], self.seen_at.__contains__)
        return self._walks[node]

    def parents(self, node: Edge) -> list[Edge]:
        """Return the node's parents, the earliest first."""
        return sorted(self._walk_to_parents(node).stops, key=self.time)

    def vectors_before(self, node: Edge) -> list[str]:
        """Return the gains and biases that act between the node's parents and the node."""
        return self._vectors_among(self._walk_to_parents(node).leaves)

    def parameters(self, leaves: list[Tensor]) -> list[str]:
        """Return the names of those leaves of the graph that are parameters."""
        return [self._parameter_names[id(leaf)] for leaf in leaves if id(leaf) in self._parameter_names]

    def _vectors_among(self, leaves: list[Tensor]) -> list[str]:
        names = [name for name in self.parameters(leaves) if self.trace.weights[name].numel() == self.width]
        return names[:MAX_NORM_VECTORS]

    def vector(self, name: str) -> Float[Tensor, " d"]:
        """Return the value that a gain or bias had in the trace."""
        return self.trace.weights[name].detach().cpu().double().flatten()

    def pos_first(self, traced: TracedTensor) -> bool:
        """Return whether positions come before the batch. A flattened tensor follows the layout of most others."""
        if traced.tensor.shape[:-1] in (self._grid, self._grid[::-1]):
            return traced.tensor.shape[:-1] != self._grid
        return self._mostly_pos_first

    @cached_property
    def _mostly_pos_first(self) -> bool:
        layouts = Counter(tuple(traced.tensor.shape[:-1]) for traced in self.hooked)
        return layouts[self._grid[::-1]] > layouts[self._grid]

    def values(self, place: TracedTensor | Edge) -> Float[Tensor, "token d"]:
        """Return the vectors of a few real tokens, in float64 on the CPU."""
        traced = place if isinstance(place, TracedTensor) else self.seen_at[place][0]
        if traced not in self._values:
            self._values[traced] = self.kept_tokens(traced.tensor, self.pos_first(traced))
        return self._values[traced]

    def kept_tokens(self, tensor: Tensor, pos_first: bool) -> Float[Tensor, "token d"]:
        """Take from any tensor of this shape the tokens that `values` gives."""
        tokens = to_batch_first(tensor.detach().cpu(), self._grid, pos_first).reshape(-1, self.width)
        return tokens[self._kept].double()

    def equal(self, first: TracedTensor | Edge, second: TracedTensor | Edge) -> bool:
        """Return whether one tensor is a copy of the other."""
        return torch.equal(self.values(first), self.values(second))

    def _at_side(self, visit: Visit, side: str) -> list[TracedTensor]:
        return [traced for traced in visit.sightings if traced.side == side and shape_of(traced) == self._shape]

    @cached_property
    def norms(self) -> dict[Edge, TracedTensor]:
        """For each node that comes out of a norm, the tensor that went in.

        Any call counts as a norm that changes one tensor of this shape with nothing but vectors of parameters.
        """
        found: dict[Edge, TracedTensor] = {}
        for visit in self.trace.visits:
            inputs, outputs = self._at_side(visit, "input"), self._at_side(visit, "output")
            node = node_of(outputs[0]) if len(inputs) == 1 and outputs else None
            if node is not None and self._is_norm(visit, inputs[0], node):
                found.setdefault(node, inputs[0])  # of two nested norms, the outer one is called first
        return found

    @cached_property
    def norm_inputs(self) -> set[Edge | None]:
        """The nodes that enter a norm."""
        return {node_of(traced) for traced in self.norms.values()}

    def _is_norm(self, visit: Visit, before: TracedTensor, after: Edge) -> bool:
        if any(parameter.numel() > self.width for parameter in visit.module.parameters()) or self.equal(before, after):
            return False
        walk = walk_back([after], lambda edge: edge in self.seen_at and self.time(edge) <= before.time)
        has_only_vectors = all(leaf.numel() <= self.width for leaf in walk.leaves)
        return has_only_vectors and set(walk.stops) <= {node_of(before)}

    def views(self, traced: TracedTensor) -> list[NormView]:
        """Return the tensor as it is, and then each way in which it could be the output of a norm with a gain."""
        values = self.values(traced)
        nearby = self._vectors_among(walk_back([node_of(traced)], self.seen_at.__contains__).leaves)
        views = [NormView(self._is_normed(values, least=0.5) and not is_sum(traced.edge))]
        for gain, offset, bias in product(nearby, (0.0, 1.0), (None, *nearby)):
            view = NormView(True, gain, offset, bias)
            if gain != bias and self._is_normed(self.undo(view, values), least=0.1):
                views.append(view)
        return views

    def undo(self, view: NormView, values: Float[Tensor, "token d"]) -> Float[Tensor, "token d"]:
        """Return the values without the view's gain and bias."""
        if view.bias:
            values = values - self.vector(view.bias)
        return values / (view.gain_offset + self.vector(view.gain)) if view.gain else values

    def is_normalised(self, traced: TracedTensor) -> bool:
        """Return whether every token has an RMS of 1, once some gain and bias are undone."""
        undone = [self.undo(view, self.values(traced)) for view in self.views(traced)]
        return any(self._is_normed(values, least=0.97) for values in undone)

    def _is_normed(self, values: Tensor, least: float) -> bool:
        """A norm leaves an RMS of 1, or less by its eps. A mix of normalised values with one gain has less again."""
        rms = values.square().mean(dim=-1).sqrt()
        return bool(rms.max() < 1 + 10 * self.tolerance and rms.min() > least)


def centred(values: Tensor) -> Tensor:
    """Return the vectors without their means over channels."""
    return values - values.mean(dim=-1, keepdim=True)


def left_over(columns: Sequence[Tensor], target: Float[Tensor, "token d"]) -> float:
    """Return the share of the target that no weighted sum of the columns gives, on the worst token.

    A column has a vector per token, or one for all. Each token has weights of its own.
    """
    if not columns or len(columns) > target.shape[1] - MIN_FREE_CHANNELS:
        return 1.0
    basis = torch.stack([column.expand_as(target) for column in columns], dim=-1).nan_to_num(0, 0, 0)
    basis = basis / basis.norm(dim=1, keepdim=True).clamp(min=TINY)
    gram = basis.mT @ basis + 1e-13 * torch.eye(len(columns), dtype=basis.dtype, device=basis.device)
    weights = torch.linalg.solve_ex(gram, basis.mT @ target[..., None]).result
    rest = target - (basis @ weights)[..., 0]
    return float((rest.norm(dim=-1) / target.norm(dim=-1).clamp(min=TINY)).nan_to_num(1).max())
