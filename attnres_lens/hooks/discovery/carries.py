"""Finding the norms, gains and biases that sources go through on their way to a reader."""

from collections.abc import Sequence

from attnres_lens.hooks.core.wiring import STREAM, Carried
from attnres_lens.hooks.discovery.graph import Edge
from attnres_lens.hooks.discovery.links import find_link
from attnres_lens.hooks.discovery.stream_trace import NormView, StreamTrace, node_of
from attnres_lens.hooks.discovery.structure import Structure
from attnres_lens.schema import SPARE_CHANNELS


def post_normed(structure: Structure) -> list[bool]:
    """Return, for each reader, whether it is a norm's output that goes on as the stream."""
    tensors, readers = structure.tensors, structure.readers
    nodes = [node_of(reader.traced) for reader in readers]
    sources = set(map(node_of, structure.sources))
    flags: list[bool] = []
    for index, (reader, node) in enumerate(zip(readers, nodes, strict=True)):
        later = [other for other in nodes[index:] if other != node]
        if node is None or node in sources or not tensors.is_normalised(reader.traced):
            flags.append(False)
        elif later:
            flags.append(node in tensors.walk_channels(later[:1], {node, *sources}.__contains__).stops)
        else:
            flags.append(bool(flags) and flags[-1])
    return flags


def add_carries(structure: Structure, source_names: Sequence[str], unexplained: Sequence[float]) -> bool:
    """Fill in `carries` for the readers that are no plain weighted sum, and return whether any has them.

    Args:
        structure: Its readers are changed in place.
        source_names: The names that the wiring gives the sources.
        unexplained: What a plain weighted sum leaves over of each reader; NaN where it has too many sources to tell.
    """
    tensors = structure.tensors
    names = dict(zip(map(node_of, structure.sources), source_names, strict=True))
    from_sources = _TermFinder(tensors, names, None)
    previous, found_any = None, False
    for reader, is_post_normed, left in zip(structure.readers, post_normed(structure), unexplained, strict=True):
        node = node_of(reader.traced)
        needs_carries = left > tensors.tolerance or previous is not None
        if reader.given is None and node is not None and (is_post_normed or (needs_carries and not reader.view.normed)):
            finder = from_sources if previous is None else _TermFinder(tensors, names, previous)
            reader.carries = finder.terms(node) or ()
            if is_post_normed:
                reader.view = NormView()
            found_any |= bool(reader.carries)
        previous = node if reader.carries else None
    return found_any


class _TermFinder:
    """Joins the links from a reader back to the reader before it, and to the sources that were added since."""

    def __init__(self, tensors: StreamTrace, sources: dict[Edge | None, str], previous: Edge | None) -> None:
        self._tensors, self._sources, self._previous = tensors, sources, previous
        self._known: dict[Edge, Carried | None] = {}

    def terms(self, node: Edge) -> Carried | None:
        """Return the node as a weighted sum in the form of `Reader.carries`, or None if it is no such sum."""
        if node in self._sources:
            return ((self._sources[node],),)
        if self._previous is not None and self._tensors.equal(node, self._previous):
            return ((STREAM,),)
        if node not in self._known:
            self._known[node] = self._through_link(node)
        return self._known[node]

    def _through_link(self, node: Edge) -> Carried | None:
        link = find_link(self._tensors, node, self._tensors.parents(node))
        if link is None or not link.parents:
            return None
        terms: list[tuple[str, ...]] = []
        for parent, steps in link.parents:
            earlier = self.terms(parent)
            if earlier is None:
                return None
            terms += [(*term, *steps) for term in earlier]
        terms += [(name, *steps) for name, steps in link.biases]
        distinct = tuple(dict.fromkeys(terms))
        return distinct if len(distinct) <= self._tensors.width - SPARE_CHANNELS else None
