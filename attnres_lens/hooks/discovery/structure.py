"""From sources to whole sublayers: where each reads, where its output is best seen, and which embedding feeds them."""

import re
from dataclasses import dataclass, field

import torch

from attnres_lens.hooks.discovery.graph import Edge, descends, walk_back
from attnres_lens.hooks.discovery.sources import Span
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, View
from attnres_lens.hooks.discovery.trace import TracedTensor


@dataclass(frozen=True, eq=False)
class Read:
    sighting: TracedTensor
    view: View


@dataclass
class Sublayer:
    source: TracedTensor
    reads: list[Read] = field(default_factory=list)


@dataclass(frozen=True)
class Structure:
    embed: TracedTensor
    sublayers: list[Sublayer]
    final: list[Read]

    @property
    def sources(self) -> list[TracedTensor]:
        return [self.embed, *(it.source for it in self.sublayers)]

    @property
    def reads(self) -> list[Read]:
        return [*(read for sublayer in self.sublayers for read in sublayer.reads), *self.final]


def template(sighting: TracedTensor) -> tuple:
    """What the same place in every layer has in common."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", sighting.visit.path), sighting.visit.call, sighting.side, sighting.key


def find_reads(scene: StreamTrace, span: Span, start: Edge | None, before: int, claimed: set[Edge]) -> list[Read]:
    """Walk back from a tensor to the first mixes of sources that it meets. `claimed` gains what was passed."""
    views: dict[Edge, View] = {}
    sources = {it.edge for it in span.sources}

    def stop(edge: Edge) -> bool:
        # A norm without gain leaves a mix a mix, but the reader is what went into it.
        may_be_read = edge in scene.at and (edge in sources or (edge not in scene.norm_outputs and edge not in claimed))
        if may_be_read and (view := span.view_of(scene.at[edge][0])):
            views[edge] = view
        return edge in views or edge in claimed

    walk = walk_back(start, stop)
    claimed |= walk.passed
    on_the_way = walk.passed | {start}
    reads = [_read(scene, edge, view, on_the_way, before, edge in sources) for edge, view in views.items()]
    return sorted(reads, key=lambda it: it.sighting.time)


def _read(scene: StreamTrace, edge: Edge, view: View, on_the_way: set, before: int, is_source: bool) -> Read:
    """Of the hooks that see this tensor, the one on the module that takes it into this sublayer."""
    sightings = [it for it in scene.at[edge] if it.time < before]
    consumers = [
        it
        for it in sightings
        if it.side == "input"
        and any(out.side == "output" and out.edge in on_the_way and out.time <= before for out in it.visit.sightings)
    ]
    norms = [it for it in consumers if it.visit in scene.norms]
    return read_of(scene, (norms or consumers or sightings[-1:])[0], view, is_source)


def read_of(scene: StreamTrace, sighting: TracedTensor, view: View, is_source: bool) -> Read:
    """A tensor with an RMS of 1 is not behind a norm if it is a source itself, or is about to enter one."""
    enters_norm = sighting.side == "input" and sighting.visit in scene.norms
    return Read(sighting, View(view.values) if (is_source or enters_norm) and not view.gain else view)


def outermost(scene: StreamTrace, source: TracedTensor, reads: list[Read]) -> TracedTensor:
    """Follow an output through the modules that enclose it or pass it on. In training, one of them may drop out."""
    best = current = source
    for later in scene.sightings[scene.sightings.index(source) + 1 :]:
        if later.side == "input" or later.visit is current.visit:
            continue
        encloses = later.visit.encloses(current.visit)
        passes_on = later.visit not in scene.norms and not any(True for _ in later.visit.module.parameters())
        if not ((encloses or passes_on) and scene.parallel(current, later)):
            break
        holds_reader = any(
            later.visit.encloses(it.sighting.visit) and later.visit is not it.sighting.visit for it in reads
        )
        if not (holds_reader and later.edge == current.edge) and (encloses or later.edge == current.edge):
            best = later
        current = later
    return best


def find_embedding(scene: StreamTrace, first: TracedTensor, before: int) -> TracedTensor:
    """The last form of the embedding that all of the stream is computed from.

    In AttnRes the first reader equals the embedding, but later readers pass it by, and so does most of the gradient.
    The last hook to see it comes after any dropout, so it sees what enters the stream in training too.
    """
    seen = sorted([*scene.sightings, *scene.results], key=lambda it: it.time)
    forms = [it for it in seen if it.time <= before and it.edge and scene.parallel(first, it)]
    feeding = [it for it in forms if not descends(scene.trace.output, forms[0].edge, barred=it.edge)]
    feeding = [it for it in forms if it in feeding or it.edge == forms[0].edge] or [first]
    last = scene.values(feeding[-1])
    hooked = [it for it in feeding if not it.operation and torch.equal(scene.values(it), last)]
    return (hooked or feeding)[-1]
