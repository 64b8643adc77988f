"""From a stream to whole sublayers: where each one reads, and at which hooks its input and output are best seen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from attnres_lens.hooks.core.wiring import Carried, Reader
from attnres_lens.hooks.discovery.graph import Edge, Walk, walk_back, width_of
from attnres_lens.hooks.discovery.stream_trace import NormView, StreamTrace, centred, left_over, node_of
from attnres_lens.hooks.discovery.streams import Stream
from attnres_lens.hooks.discovery.trace import TracedTensor


@dataclass(eq=False)
class TracedReader:
    """A reader in a trace."""

    traced: TracedTensor
    view: NormView
    carries: Carried = ()
    given: Reader | None = None
    """Its row, if the user's wiring has it in full."""


@dataclass
class TracedSublayer:
    """A sublayer's output in a trace, and its readers."""

    source: TracedTensor
    readers: list[TracedReader] = field(default_factory=list)
    reads_encoder: bool = False


@dataclass(frozen=True)
class Structure:
    """The readers and sources of one stack, as tensors of a trace."""

    tensors: StreamTrace
    embedding: TracedTensor
    sublayers: list[TracedSublayer]
    final: list[TracedReader]
    stack: str | None = None
    encoder_states: frozenset[Edge] = frozenset()
    """What a decoder gets from its encoder."""

    @property
    def sources(self) -> list[TracedTensor]:
        return [self.embedding, *(sublayer.source for sublayer in self.sublayers)]

    @property
    def readers(self) -> list[TracedReader]:
        return [*(reader for sublayer in self.sublayers for reader in sublayer.readers), *self.final]

    @property
    def n_seen(self) -> list[int]:
        """How many sources are made before each reader."""
        times = [source.time for source in self.sources]
        return [max(1, sum(time <= reader.traced.time for time in times)) for reader in self.readers]


def find_structure(stream: Stream, encoder: Stream | None = None) -> Structure:
    """Find the readers of a stream. A decoder needs its `encoder`, so that what it reads there is not followed."""
    assert stream.embedding is not None
    tensors = stream.tensors
    finder = _ReaderFinder(stream, encoder.holds if encoder else lambda _: False)
    sublayers: list[TracedSublayer] = []
    for node in stream.sources:
        sublayers.append(finder.sublayer(node, sublayers[-1] if sublayers else None))
    structure = Structure(
        tensors, stream.embedding, sublayers, finder.final(), encoder_states=frozenset(finder.encoder_states)
    )

    # The last hook to see the embedding comes after any dropout, so it sees what enters the stream in training too.
    first_read = min(reader.traced.time for reader in structure.readers) if structure.readers else 0
    hooks = [traced for traced in tensors.hooked if traced.edge == stream.embedding.edge and traced.time <= first_read]
    return replace(structure, embedding=hooks[-1]) if hooks else structure


def view_of(tensors: StreamTrace, traced: TracedTensor, is_source: bool) -> NormView:
    """Return whether a reader is seen only after a norm, and with which gain and bias."""
    node, views = node_of(traced), tensors.views(traced)
    if is_source or node is None:
        return NormView()
    # A tensor may have an RMS of 1 by chance. One that is about to enter a norm has not been through it.
    enters_norm = traced.side == "input" and node in tensors.norm_inputs
    if enters_norm:
        views[0] = NormView()
    if len(views) == 1:
        return views[0]
    parents = [centred(tensors.values(parent)) for parent in tensors.parents(node)]
    for view in views:
        if left_over(parents, centred(tensors.undo(view, tensors.values(traced)))) < tensors.tolerance:
            return view
    return views[0] if enters_norm or not tensors.is_normalised(traced) else views[1]


class _ReaderFinder:
    """Walks back from each source in turn, and at last from the model's output, until it meets the stream."""

    def __init__(self, stream: Stream, in_encoder: Callable[[Edge], bool]) -> None:
        self._stream, self._tensors, self._in_encoder = stream, stream.tensors, in_encoder
        self._claimed: set[Edge] = set()
        """What lies inside earlier sublayers. A later one may use it too, as shared keys and values are used."""
        self._is_post_norm = False
        self.encoder_states: set[Edge] = set()

        self._carried_on: set[Edge] = set()
        """The nodes that go into a later mix."""
        for node in reversed(self._tensors.seen_at):
            if node in stream.mixes or (node in self._carried_on and stream.origin(node) in stream.mixes):
                self._carried_on.update(self._tensors.parents(node))

    def sublayer(self, node: Edge, previous: TracedSublayer | None) -> TracedSublayer:
        stream = self._stream
        walk = walk_back([node], lambda edge: stream.holds(edge) or edge in self._claimed or self._in_encoder(edge))
        self._claimed |= walk.passed
        from_encoder = set(filter(self._in_encoder, walk.stops))
        self.encoder_states |= from_encoder

        met = list(filter(stream.holds, walk.stops))
        if met:
            self._is_post_norm = any(self._is_norm_on_stream(edge) for edge in met)
        readers = self._readers(met, walk.passed, before=self._tensors.time(node))
        if previous is not None:
            # What ran before the last sublayer ended is a side input, unless the two run in parallel.
            readers = [reader for reader in readers if reader.traced.time > previous.source.time] or readers
            if not met:
                readers = [replace(reader) for reader in previous.readers]
        if self._mixes_unseen(walk):
            readers = []  # no hook sees the mix itself, and its ingredients must not stand in for it
        return TracedSublayer(self._source_hook(node, readers), readers, bool(from_encoder))

    def final(self) -> list[TracedReader]:
        """In a PostNorm model, the head reads the output of the last layer's norm."""
        stream, tensors = self._stream, self._tensors
        output = tensors.trace.output
        walk = (
            Walk(stops=[output]) if output is not None and stream.holds(output) else walk_back([output], stream.holds)
        )
        if self._mixes_unseen(walk):
            return []
        last = max(walk.stops, key=tensors.time)
        norms = [form for form in stream.forms_up_to(last) if form in tensors.norms]
        if self._is_post_norm and norms:
            norm = tensors.norms[norms[-1]].visit
            outputs = [traced for traced in tensors.seen_at[norms[-1]] if traced.visit is norm]
            return [TracedReader(outputs[0], NormView())]
        return self._readers([last], walk.passed, before=tensors.hooked[-1].time + 1)

    def _is_norm_on_stream(self, node: Edge) -> bool:
        forms = self._stream.forms_up_to(node)
        return any(form in self._tensors.norms and form in self._carried_on for form in forms)

    def _mixes_unseen(self, walk: Walk) -> bool:
        """Return whether the walk has gone through a mix of several tensors of the stream that no hook sees."""
        stream, tensors = self._stream, self._tensors

        def n_origins(edges: list[Edge]) -> int:
            return len({stream.origin(edge) for edge in edges if stream.holds(edge)})

        if n_origins(walk.stops) < 2:
            return False
        joins = [edge for edge in walk.passed if len(edge[0].next_functions) > 1 and width_of(edge) == tensors.width]
        return any(n_origins(tensors.walk_channels([join], stream.holds).stops) > 1 for join in joins)

    def _readers(self, met: list[Edge], on_the_way: set[Edge], before: int) -> list[TracedReader]:
        hooks = [self._reader_hook(node, on_the_way, before) for node in met]
        distinct: list[TracedTensor] = []
        for hook in sorted(filter(None, hooks), key=lambda traced: traced.time):
            if not any(self._tensors.equal(hook, other) for other in distinct):
                distinct.append(hook)
        sources = {self._stream.root, *self._stream.added.values()}
        return [TracedReader(hook, view_of(self._tensors, hook, node_of(hook) in sources)) for hook in distinct]

    def _reader_hook(self, met: Edge, on_the_way: set[Edge], before: int) -> TracedTensor | None:
        """Return the input of the sublayer's own norm, or else of the module that takes the stream into it."""
        tensors = self._tensors
        forms = list(filter(self._stream.holds, self._stream.forms_up_to(met)))
        own_norms = [form for form in forms if form in tensors.norms and form not in self._carried_on]
        own_norms = [form for form in own_norms if form not in self._stream.added.values()]
        for form in own_norms:
            # A module that only rescales a norm's output passes for a norm too, and the true one lies before it.
            entering = tensors.norms[form]
            if node_of(entering) not in own_norms or not tensors.is_normalised(entering):
                return entering

        def leads_on(traced: TracedTensor) -> bool:
            outputs = [other for other in traced.visit.sightings if other.side == "output" and not other.key]
            return traced.side == "input" and any(node_of(output) in on_the_way for output in outputs)

        # Of several copies, only the first shows which gain it was made with.
        copies = [form for form in forms if tensors.equal(form, met)]
        copies = [copy for copy in copies if len(tensors.views(tensors.seen_at[copy][0])) > 1] or copies
        hooks = [traced for copy in reversed(copies) for traced in tensors.seen_at[copy]]
        hooks = [traced for traced in hooks if traced.time < before and not traced.operation]
        return next(filter(leads_on, hooks), hooks[-1] if hooks else None)

    def _outputs_before_addition(self, node: Edge) -> list[TracedTensor]:
        outputs = [traced for traced in self._tensors.seen_at[node] if traced.side == "output"]
        added_at = self._stream.first_added.get(self._stream.origin(node), math.inf)
        return [traced for traced in outputs if traced.time <= added_at]

    def _source_hook(self, node: Edge, readers: list[TracedReader]) -> TracedTensor:
        """Return the last output that is this source: in training, a module that passes it on may drop some of it."""
        stream, tensors = self._stream, self._tensors

        def holds_a_reader(traced: TracedTensor) -> bool:
            visits = [reader.traced.visit for reader in readers]
            return any(traced.visit.encloses(visit) and traced.visit is not visit for visit in visits)

        for form in stream.forms_up_to(node):
            outputs = self._outputs_before_addition(form)
            if outputs:
                return next((traced for traced in reversed(outputs) if not holds_a_reader(traced)), outputs[0])
            earlier = stream.earlier_form(form)
            if earlier is None or left_over([tensors.values(earlier)], tensors.values(form)) > tensors.tolerance:
                break
        return tensors.seen_at[node][0]
