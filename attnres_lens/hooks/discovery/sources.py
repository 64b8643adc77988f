"""Finding the sources: the outputs by which the stream grows.

Going through the trace in order, a tensor that the sources so far do not explain, but that they explain together with
one or two recent tensors, proves those to be sources. The earliest that do are taken, since later ones may be running
sums; and the older sources must be needed too, which a running sum or a mere copy would not leave them.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.discovery.graph import descends
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, View, unit
from attnres_lens.hooks.discovery.trace import TracedTensor

WINDOW = 48  # how many tensors back a new source is looked for
MIN_FREE_CHANNELS = 6  # with fewer, anything is explained


class Span:
    """What the sources can explain, per token. Means are taken out, so that a LayerNorm's centring does not matter."""

    def __init__(self, scene: StreamTrace, sources: Sequence[TracedTensor] = ()) -> None:
        self.scene = scene
        self.sources: list[TracedTensor] = []
        self._basis = scene.values(scene.sightings[0])[:, None][:, :0]
        for source in sources:
            self.add(source)

    @property
    def full(self) -> bool:
        return self.scene.width - len(self.sources) <= MIN_FREE_CHANNELS

    def add(self, source: TracedTensor) -> None:
        self.sources.append(source)
        rest = self.rest(self.scene.values(source)[:, None])
        direction = unit(rest) * (rest.norm(dim=-1, keepdim=True) > 1e-9)
        self._basis = torch.cat([self._basis, direction], dim=1)

    def rest(self, values: Float[Tensor, "token n d"]) -> Float[Tensor, "token n d"]:
        """The part of each vector, scaled to length 1, that lies outside."""
        values = unit(values - values.mean(dim=-1, keepdim=True))
        return values - values @ self._basis.mT @ self._basis

    def unexplained(self, values: Float[Tensor, "token d"]) -> float:
        return float(self.rest(values[:, None]).norm(dim=-1).median()) if values.any() else 1.0

    def view_of(self, sighting: TracedTensor) -> View | None:
        """How to read the sighting so that it is a mix of the sources, if it is one."""
        return next(
            (it for it in self.scene.views(sighting) if self.unexplained(it.values) < self.scene.tolerance), None
        )


def find_stream(scene: StreamTrace, after: int = -1) -> Span | None:
    """The first residual stream that begins after the given time, followed as far as it goes."""
    later = [it for it in scene.distinct if it.time > after]
    # The embedding may be a tensor that no hook sees.
    unseen = [it for it in scene.results if it.time > after and it.edge not in scene.at]
    for seed in sorted([*later, *unseen], key=lambda it: it.time)[:WINDOW]:
        span = Span(scene, [seed])
        recent: list[TracedTensor] = []
        rests: list[Tensor] = []
        for evidence in (it for it in later if it.time > seed.time):
            if span.full or (len(span.sources) == 1 and len(recent) == WINDOW):
                break
            if found := _new_sources(span, evidence, recent, rests):
                for source in found:
                    span.add(source)
                rests = list(span.rest(torch.stack([scene.values(it) for it in recent], dim=1)).unbind(1))
            recent = [*recent, evidence][-WINDOW:]
            rests = [*rests, span.rest(scene.values(evidence)[:, None])[:, 0]][-WINDOW:]
        if len(span.sources) > 1:
            span.sources.sort(key=lambda it: it.time)
            return span
    return None


def _new_sources(
    span: Span, evidence: TracedTensor, recent: list[TracedTensor], rests: list[Tensor]
) -> list[TracedTensor]:
    scene = span.scene
    if not recent or evidence.edge in scene.norm_outputs:
        return []
    rest = torch.stack(rests, dim=1)
    outside = rest.norm(dim=-1).median(dim=0).values > scene.tolerance
    directions = unit(rest) * outside[:, None]
    for view in scene.views(evidence):
        target = span.rest(view.values[:, None])
        before = float(target.norm(dim=-1).median())
        if not before > scene.tolerance / 30:
            return []
        bound = min(scene.tolerance, before / 3)
        for indices in _explanations(target, directions, bound):
            found = [recent[index] for index in indices]
            needs_older = Span(scene, found).unexplained(view.values) > 3 * bound
            # Position embeddings are added to the stream too, but a sublayer's output is computed from it.
            is_sublayer = len(span.sources) > 1 or all(_computed_from(it, span.sources[0]) for it in found)
            if needs_older and is_sublayer:
                return found
    return []


def _computed_from(later: TracedTensor, earlier: TracedTensor) -> bool:
    return earlier.edge is not None and (later.edge is None or descends(later.edge, earlier.edge))


def _explanations(
    target: Float[Tensor, "token 1 d"], directions: Float[Tensor, "token n d"], bound: float
) -> list[list[int]]:
    """Single directions that leave less than `bound` of the target or, if there are none, pairs; earliest first."""
    along = (directions @ target.mT)[..., 0]
    left = target.square().sum(dim=-1) - along.square()
    singles = left.median(dim=0).values < bound**2
    if singles.any():
        return singles.nonzero().tolist()
    cosine = directions @ directions.mT
    apart = 1 - cosine.square()
    second = (along[:, None] - cosine * along[..., None]).square() / apart.clamp(min=1e-6)
    pairs = ((left[..., None] - second * (apart > 1e-6)).median(dim=0).values < bound**2).tril(-1)
    return [pair[::-1] for pair in pairs.nonzero().tolist()]
