"""The formula by which one traced tensor follows from its parents, where that is linear for each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from attnres_lens.hooks.core.wiring import CENTRE, ONE_PLUS
from attnres_lens.hooks.discovery.graph import Edge
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, left_over
from attnres_lens.hooks.measure.carrying import apply_steps

EXACT = 1e-6  # no other formula could do better than one that leaves this little
MAX_SEPARATE_GAINS = 3  # more parents than this are tried only with one gain for all

#: What happens to a vector on its way, as in `Reader.carries`.
Steps = tuple[str, ...]


@dataclass(frozen=True)
class LinearLink:
    """A tensor as a weighted sum of its parents and of biases, each of which has first gone through some steps."""

    parents: list[tuple[Edge, Steps]]
    biases: list[tuple[str, Steps]]


def find_link(tensors: StreamTrace, node: Edge, parents: Sequence[Edge]) -> LinearLink | None:
    """Return the simplest formula that gives the node from these parents, or None if there is none."""
    vectors = {name: tensors.vector(name) for name in tensors.vectors_before(node)}

    def miss(link: LinearLink) -> float:
        columns = [apply_steps(tensors.values(parent), steps, vectors) for parent, steps in link.parents]
        columns += [apply_steps(vectors[name], steps, vectors) for name, steps in link.biases]
        return left_over(columns, tensors.values(node))

    best, least = None, tensors.tolerance
    for link in _candidates(parents, vectors):
        link_miss = miss(link)
        if link_miss < (least if best is None else least / 2):
            best, least = link, link_miss
        if best is not None and least < EXACT:
            break
    if best is None:
        return None
    for bias in reversed(best.biases):
        shorter = LinearLink(best.parents, [other for other in best.biases if other != bias])
        if miss(shorter) < max(2 * least, EXACT):
            best = shorter
    return best


def _candidates(parents: Sequence[Edge], vectors: dict[str, Tensor]) -> Iterator[LinearLink]:
    """Give each parent a gain or none, with and without centring. The vectors that are left over are biases."""
    gains: list[Steps] = [(), *((prefix + name,) for prefix in ("", ONE_PLUS) for name in vectors)]
    choices = [(gain,) * len(parents) for gain in gains]
    if len(parents) <= MAX_SEPARATE_GAINS:
        choices += product(gains, repeat=len(parents))
    for chosen, first in product(dict.fromkeys(choices), ((), (CENTRE,))):
        paths = [(*first, *gain) for gain in chosen]
        used = {name.removeprefix(ONE_PLUS) for gain in chosen for name in gain}
        unused = [name for name in vectors if name not in used]
        yield LinearLink(list(zip(parents, paths, strict=True)), list(product(unused, dict.fromkeys([(), *paths]))))
