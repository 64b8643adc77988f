"""A trace seen at one width: the tensors with a vector per token, and which of them came out of a norm."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.discovery.graph import Edge, is_sum, walk_back
from attnres_lens.hooks.discovery.trace import Trace, TracedTensor, Visit
from attnres_lens.hooks.measure.solver import TINY, rounding_limit

KEPT_TOKENS = 16
MAX_NORM_VECTORS = 4

Shape = tuple[int, int]  # tokens, width


@dataclass(frozen=True)
class View:
    """A way to read a sighting: as it is, or as a norm's output with the gain and bias undone."""

    values: Float[Tensor, "token d"]
    normed: bool = False
    gain: str | None = None
    gain_offset: float = 0.0
    bias: str | None = None


def shape_of(sighting: TracedTensor) -> Shape:
    return sighting.tensor.shape[:-1].numel(), sighting.tensor.shape[-1]


def shapes(trace: Trace) -> list[Shape]:
    """The shapes that the stream may have, likeliest first."""
    counts = Counter(shape_of(it) for it in trace.sightings if it.edge)
    return [shape for shape, _ in counts.most_common() if shape[0] % trace.call.batch == 0][:3]


class StreamTrace:
    def __init__(self, trace: Trace, shape: Shape) -> None:
        self.trace = trace
        n_tokens, self.width = shape
        self.sightings = [it for it in trace.sightings if shape_of(it) == shape]
        self.results = [it for it in trace.results if shape_of(it) == shape]
        self.tolerance = rounding_limit({it.tensor.dtype for it in self.sightings})
        self.names = {id(weight): name for name, weight in trace.weights.items()}
        self._members = set(self.sightings)
        self._grid = (trace.call.batch, n_tokens // trace.call.batch)
        self._values: dict[TracedTensor, Tensor] = {}
        self._views: dict[TracedTensor, list[View]] = {}
        self.at: dict[Edge, list[TracedTensor]] = {}
        for sighting in self.sightings:
            if sighting.edge:
                self.at.setdefault(sighting.edge, []).append(sighting)
        mask = trace.call.mask
        real = mask.cpu().flatten() if mask is not None and mask.shape == self._grid else torch.ones(n_tokens)
        tokens = real.nonzero()[:, 0]
        self._kept = tokens[torch.linspace(0, len(tokens) - 1, min(KEPT_TOKENS, len(tokens))).long()]

    @cached_property
    def distinct(self) -> list[TracedTensor]:
        """The first sighting of each tensor, in order of time."""
        return [it for it in self.sightings if not it.edge or self.at[it.edge][0] is it]

    def of(self, visit: Visit, side: str) -> list[TracedTensor]:
        return [it for it in visit.sightings if it.side == side and it in self._members]

    def pos_first(self, sighting: TracedTensor) -> bool:
        """A flattened tensor is taken to follow the layout of most others."""
        if sighting.tensor.shape[:-1] in (self._grid, self._grid[::-1]):
            return sighting.tensor.shape[:-1] != self._grid
        return self._mostly_pos_first

    @cached_property
    def _mostly_pos_first(self) -> bool:
        layouts = Counter(tuple(it.tensor.shape[:-1]) for it in self.sightings)
        return layouts[self._grid[::-1]] > layouts[self._grid]

    def values(self, sighting: TracedTensor) -> Float[Tensor, "token d"]:
        """A few real tokens' vectors, in float64 on the CPU."""
        if sighting not in self._values:
            tensor = sighting.tensor.cpu()
            if self.pos_first(sighting):
                tensor = tensor.reshape(*self._grid[::-1], -1).transpose(0, 1)
            self._values[sighting] = tensor.reshape(-1, self.width)[self._kept].double()
        return self._values[sighting]

    def parallel(self, a: TracedTensor, b: TracedTensor) -> bool:
        """Whether they differ by no more than a factor per token."""
        u, v = (unit(self.values(it)) for it in (a, b))
        return bool((u - v * (u * v).sum(dim=-1, keepdim=True)).norm(dim=-1).median() < self.tolerance < v.norm())

    def parameters(self, leaves: list[Tensor]) -> list[str]:
        return [self.names[id(it)] for it in leaves if id(it) in self.names]

    @cached_property
    def norms(self) -> set[Visit]:
        """Calls that change one stream-shaped tensor, using nothing else but vectors of parameters."""
        return {visit for visit in self.trace.visits if self._is_norm(visit)}

    def _is_norm(self, visit: Visit) -> bool:
        inputs, outputs = self.of(visit, "input"), self.of(visit, "output")
        if len(inputs) != 1 or not outputs or any(it.numel() > self.width for it in visit.module.parameters()):
            return False
        before, after = inputs[0], outputs[0]
        if torch.equal(self.values(before), self.values(after)):
            return False
        walk = walk_back(after.edge, lambda edge: edge in self.at and self.at[edge][0].time <= before.time)
        return set(walk.stops) <= {before.edge} and all(it.numel() <= self.width for it in walk.leaves)

    @cached_property
    def norm_outputs(self) -> set[Edge | None]:
        """With what the norms make on the way, and the outputs' slices, casts and transposes."""
        edges = {self.of(visit, "output")[0].edge for visit in self.norms}
        edges |= {it.edge for it in self.distinct if self._is_made_in_norm(it)}
        edges -= {None}
        for sighting in self.distinct:
            walk = walk_back(sighting.edge, self.at.__contains__)
            follows_norm = len(walk.stops) == 1 and not walk.leaves and walk.stops[0] in edges
            if follows_norm and torch.allclose(
                self.values(self.at[walk.stops[0]][0]), self.values(sighting), rtol=0.01
            ):
                edges.add(sighting.edge)
        return edges

    def _is_made_in_norm(self, sighting: TracedTensor) -> bool:
        return sighting.visit not in self.norms and any(it.encloses(sighting.visit) for it in self.norms)

    def views(self, sighting: TracedTensor) -> list[View]:
        """The tensor itself, then each way in which it could be the output of a norm that no hook can see into."""
        if sighting not in self._views:
            values = self.values(sighting)
            nearby = self.parameters(walk_back(sighting.edge, self.at.__contains__).leaves)
            weights = {name: self.trace.weights[name].detach() for name in nearby}
            names = [name for name, it in weights.items() if it.numel() == self.width][:MAX_NORM_VECTORS]
            vectors = {name: weights[name].cpu().double().flatten() for name in names}
            views = [View(values, self._is_normed(values, least=0.5) and not is_sum(sighting.edge))]
            for gain, offset, bias in product(vectors, (0.0, 1.0), (None, *vectors)):
                undone = (values - (vectors[bias] if bias else 0)) / (offset + vectors[gain])
                if gain != bias and self._is_normed(undone, least=0.1):
                    views.append(View(undone, True, gain, offset, bias))
            self._views[sighting] = views
        return self._views[sighting]

    def _is_normed(self, values: Tensor, least: float) -> bool:
        """A norm leaves an RMS of 1, or less by its eps. A mix of normalised values with one gain has less again."""
        rms = values.square().mean(dim=-1).sqrt()
        return bool(rms.max() < 1 + 10 * self.tolerance and rms.min() > least)


def unit(values: Tensor) -> Tensor:
    return values / values.norm(dim=-1, keepdim=True).clamp(min=TINY)
