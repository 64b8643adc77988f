"""Following a residual stream through a trace, which shows its embedding and its sources.

The stream is all that the embedding reaches with no projection or nonlinearity on the way. Whatever else is added to
it there is a source. No fit is needed for this, so a stream is found even where it is no weighted sum.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from attnres_lens.hooks.discovery.graph import Edge, descends, walk_back
from attnres_lens.hooks.discovery.links import find_link
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, node_of
from attnres_lens.hooks.discovery.trace import TracedTensor

MIN_EMBEDDING_COSINE = 0.2  # with what it was before positions were added to it


@dataclass(eq=False)
class Stream:
    """One residual stream.

    A node that is only a scaled, normalised or copied form of another has the same *origin* as that one.
    """

    tensors: StreamTrace
    root: Edge
    origins: dict[Edge, Edge] = field(default_factory=dict)
    mixes: set[Edge] = field(default_factory=set)
    """The origins that are the root, or a sum of several things."""
    added: dict[Edge, Edge] = field(default_factory=dict)
    """For the origin of each source, its last form before it is added to anything."""
    first_added: dict[Edge, int] = field(default_factory=dict)
    """For the origin of each source, when it was first seen in a sum."""
    embedding: TracedTensor | None = None

    def origin(self, node: Edge) -> Edge:
        """Return the node that this one is a form of, which may be itself."""
        return self.origins.get(node, node)

    def earlier_form(self, node: Edge) -> Edge | None:
        """Return the form that this one was made from, if there is one."""
        forms = [parent for parent in self.tensors.parents(node) if self.origin(parent) == self.origin(node)]
        return forms[0] if forms else None

    def forms_up_to(self, node: Edge) -> list[Edge]:
        """Return the node, and each earlier form of it."""
        earlier = self.earlier_form(node)
        return [node] if earlier is None else [node, *self.forms_up_to(earlier)]

    def holds(self, edge: Edge) -> bool:
        """Return whether a tensor is a mix, a source, or a later form of either."""
        origin = self.origin(edge)
        if origin in self.added:
            return self.tensors.time(edge) >= self.tensors.time(self.added[origin])
        return origin in self.mixes

    @property
    def sources(self) -> list[Edge]:
        """The sublayers' outputs, in order of time."""
        return sorted(self.added.values(), key=self.tensors.time)

    @property
    def end(self) -> int:
        """When the last mix or source was made."""
        return max(map(self.tensors.time, [*self.mixes, *self.sources]))


def template(traced: TracedTensor) -> tuple:
    """Return what the same place in every layer has in common."""
    path = re.sub(r"(?<![^.])\d+(?![^.])", "*", traced.visit.path)
    return path, traced.visit.call, traced.side, traced.key


def find_streams(tensors: StreamTrace) -> list[Stream]:
    """Return each stream of this shape that leads to the model's output, and has at least one source."""
    streams: list[Stream] = []
    follower = _Follower(tensors)
    for root in list(tensors.seen_at):
        # What lies inside a sublayer flows into its stream too, and must not pass for a second embedding.
        earlier = [stream for stream in streams if tensors.time(stream.root) <= tensors.time(root)]
        rough = follower.follow(root, avoid=earlier, from_embedding=False)
        if not rough.added:
            continue
        embedding = _find_embedding(rough)
        node = node_of(embedding)
        if node is None or any(stream.holds(node) for stream in streams):
            continue
        if node not in tensors.seen_at:
            tensors.include([embedding])
            follower = _Follower(tensors)
        stream = follower.follow(node, avoid=earlier)
        if not stream.added:
            continue
        unread = _never_added(stream)
        if unread:
            stream = follower.follow(node, avoid=earlier, known_sources=unread)
        stream.embedding = embedding
        streams = [other for other in streams if not stream.holds(other.root)] + [stream]
    return streams


class _Follower:
    """Goes through the nodes in order of time, and sorts them into mixes, sources and the rest."""

    def __init__(self, tensors: StreamTrace) -> None:
        self._tensors = tensors
        self._parents = {node: tensors.parents(node) for node in tensors.seen_at}
        self._places: dict[Edge, int] = {}
        for node in tensors.seen_at:
            self._place(node)
        self._nodes = list(self._places)
        self._last_child = {parent: self._places[node] for node in self._nodes for parent in self._parents[node]}

    def _place(self, node: Edge) -> None:
        """Put a node after its parents. A layer may use a tensor before any hook sees it, as it returns it last."""
        if node not in self._places:
            for parent in self._parents[node]:
                self._place(parent)
            self._places[node] = len(self._places)

    def follow(
        self, root: Edge, avoid: list[Stream], from_embedding: bool = True, known_sources: Collection[Edge] = ()
    ) -> Stream:
        """Return the stream that begins at `root`.

        Args:
            root: The first node.
            avoid: Other streams, which this one does not go into.
            from_embedding: If False, the root may be a part of the embedding, to which more is yet to be added.
            known_sources: Nodes that are sources although they may never be added to anything.
        """
        stream = Stream(self._tensors, root, mixes={root})
        if any(other.origin(root) in other.mixes or other.origin(root) in other.added for other in avoid):
            return stream
        feeds_known_sources = walk_back(known_sources).passed
        place = self._places[root]
        horizon = max([self._last_child.get(root, place), *(self._places[node] for node in known_sources)])
        while place < horizon:
            place += 1
            node = self._nodes[place]
            is_side_branch = node not in self._tensors.upstream and node not in feeds_known_sources
            if node in known_sources:
                stream.added[node] = node
            elif not is_side_branch and not any(other.holds(node) for other in avoid):
                self._sort_in(stream, node, is_lenient=not from_embedding and not stream.added)
            if stream.holds(node):
                horizon = max(horizon, *(self._last_child.get(near, 0) for near in [node, *self._parents[node]]))
        return stream

    def _sort_in(self, stream: Stream, node: Edge, is_lenient: bool) -> None:
        parents = self._parents[node]
        inside = [parent for parent in parents if stream.holds(parent) or stream.origin(parent) in stream.added]
        if not inside:
            origins = {stream.origin(parent) for parent in parents}
            if len(origins) == 1:
                stream.origins[node] = origins.pop()
            return
        inside += [parent for parent in parents if parent not in inside and self._is_source(stream, parent)]
        origins = {stream.origin(parent) for parent in inside}
        if len(origins) > 1:
            stream.mixes.add(node)
            for parent in inside:
                if stream.origin(parent) not in stream.mixes:
                    self._note_addition(stream, parent, node)
        elif (is_lenient and self._resembles(node, inside[0])) or self._is_form(node, inside):
            stream.origins[node] = origins.pop()

    def _is_source(self, stream: Stream, node: Edge) -> bool:
        """Tell a sublayer's output from a gate, and from a part of the embedding such as the positions."""
        tensors = self._tensors
        values = tensors.values(node)
        is_gate = bool(values.min() >= 0 and 0 < values.max() <= 1 and values.median() > 0)
        if is_gate or tensors.time(node) < tensors.time(stream.root) or tensors.seen_at[node][-1].operation:
            return False
        follows_a_source = any(tensors.time(source) < tensors.time(node) for source in stream.added.values())
        return follows_a_source or descends(node, stream.root)

    def _note_addition(self, stream: Stream, form: Edge, mix: Edge) -> None:
        """A source is the last form from which all that is ever added is made."""
        origin = stream.origin(form)
        shared = stream.forms_up_to(stream.added.get(origin, form))
        stream.added[origin] = next(earlier for earlier in stream.forms_up_to(form) if earlier in shared)
        stream.first_added.setdefault(origin, self._tensors.time(mix))

    def _is_form(self, node: Edge, parents: list[Edge]) -> bool:
        """Return whether the node is only a scaled, shifted or normalised form of these parents.

        What goes into or comes out of a sublayer's norm counts even if no formula gives it, so that a reader which is
        no weighted sum is kept.
        """
        tensors = self._tensors
        is_behind_norm = any(parent in tensors.norms for parent in parents)
        if node in tensors.norms or (node in tensors.norm_inputs and not is_behind_norm):
            return True
        if find_link(tensors, node, parents) is not None:
            return True
        return not is_behind_norm and tensors.is_normalised(tensors.seen_at[node][0])

    def _resembles(self, node: Edge, parent: Edge) -> bool:
        cosines = torch.cosine_similarity(self._tensors.values(node), self._tensors.values(parent), dim=-1)
        return bool(cosines.mean() > MIN_EMBEDDING_COSINE)


def _find_embedding(stream: Stream) -> TracedTensor:
    """Return the last tensor that all of the stream is computed from: with positions added, and after any norm.

    In AttnRes the first reader equals the embedding, but later readers pass it by, and so does most of the gradient.
    """
    tensors, root, first_source = stream.tensors, stream.root, stream.sources[0]
    start = tensors.time(first_source)
    sums = [mix for mix in stream.mixes if tensors.time(mix) > start]
    on_the_way = tensors.walk_channels(sums, lambda edge: edge == root)

    def feeds_everything(edge: Edge | None) -> bool:
        def stop(other: Edge) -> bool:
            return other in (edge, root)

        stops = [*walk_back([first_source], stop).stops, *tensors.walk_channels(sums, stop).stops]
        return edge == root or set(stops) == {edge}

    early = [traced for traced in (*tensors.hooked, *tensors.results) if traced.time < start]
    candidates = [traced for traced in early if traced.edge == root or traced.edge in on_the_way.passed]
    candidates.sort(key=lambda traced: traced.time, reverse=True)
    last = next((traced for traced in candidates if feeds_everything(traced.edge)), tensors.seen_at[root][0])
    copies = (traced for traced in candidates if not traced.operation and tensors.equal(traced, last))
    return next((traced for traced in copies if feeds_everything(traced.edge)), last)


def like_a_source(stream: Stream) -> list[Edge]:
    """Return the nodes outside the stream that are seen at the place where other layers have a source."""
    tensors = stream.tensors
    outputs = [traced for source in stream.sources for traced in tensors.seen_at[source] if traced.side == "output"]
    templates = {template(traced) for traced in outputs}
    alike = [node for node, entries in tensors.seen_at.items() if templates & set(map(template, entries))]
    return [node for node in alike if stream.origin(node) not in stream.added and not stream.holds(node)]


def _never_added(stream: Stream) -> list[Edge]:
    """Return the sources that nothing reads, and a last one that the head reads alone."""
    tensors, start, end = stream.tensors, stream.tensors.time(stream.root), stream.end
    alike = like_a_source(stream)
    unread = [node for node in alike if node not in tensors.upstream and start < tensors.time(node) < end]
    late = [node for node in alike if node in tensors.upstream and tensors.time(node) > end]
    return unread + late if len(late) == 1 else unread
