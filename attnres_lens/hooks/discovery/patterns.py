"""Matching a hand-written wiring to the calls of a trace."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from torch import nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core.wiring import Side, Source, Tap, Wiring
from attnres_lens.hooks.discovery.sources import Span
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, View, shape_of
from attnres_lens.hooks.discovery.structure import Read, Structure, Sublayer, find_embedding, read_of
from attnres_lens.hooks.discovery.trace import Trace, TracedTensor, Visit


def matching(model: nn.Module, pattern: str, role: str) -> list[str]:
    """The paths of the modules that a pattern names."""
    paths = [path for path, _ in model.named_modules() if path]
    regex = re.compile("[^.]*".join(map(re.escape, pattern.split("*"))))
    if found := [path for path in paths if regex.fullmatch(path)]:
        return found
    families = Counter(re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths)
    closest = get_close_matches(pattern, families, n=1, cutoff=0)
    hint = f" Closest: {closest[0]!r} ({families[closest[0]]} modules)." if closest else ""
    raise WiringError(f"No module matches {role} pattern {pattern!r}.{hint}")


def check_modules(model: nn.Module, wiring: Wiring) -> None:
    """Refuse a mistyped name before any hook exists."""
    for role, entries in (("reads", wiring.reads), ("writes", wiring.writes)):
        for entry in entries:
            pattern = entry if isinstance(entry, str) else entry.module
            try:
                model.get_submodule(pattern)
            except AttributeError:
                matching(model, pattern, role)


def match(model: nn.Module, trace: Trace, wiring: Wiring) -> tuple[StreamTrace, Structure, dict[TracedTensor, Tap]]:
    """The structure that the wiring describes, and the rows that it gave in full."""
    reads, given_reads = _sightings(model, trace, wiring.reads, "reads", "input")
    writes, given_writes = _sightings(model, trace, wiring.writes, "writes", "output")
    shape = shape_of(reads[0])
    for sighting in (*reads, *writes):
        if shape_of(sighting) != shape:
            raise WiringError(
                f"Readers and sources must have one shape, but {reads[0].visit.path} has "
                f"{tuple(reads[0].tensor.shape)} and {sighting.visit.path} has {tuple(sighting.tensor.shape)}."
            )
    scene = StreamTrace(trace, shape)
    # An embedding that is given may be seen at the very place of the first reader.
    early = [it for it in writes if it.time <= reads[0].time]
    if len(early) > 1:
        raise WiringError(
            f"{', '.join(it.visit.path for it in early)} all come before the first reader, where only the embedding "
            "can. Leave them out of writes (the embedding is found by itself), or add the reader that is missing."
        )
    embed = early[0] if early else _embedding(scene, reads[0])
    span = Span(scene, [embed])
    sublayers: list[Sublayer] = []
    waiting: list[Read] = []
    for sighting in sorted([*reads, *writes[len(early) :]], key=lambda it: it.time):
        if sighting in reads:
            view = (not span.full and span.view_of(sighting)) or View(scene.values(sighting))
            waiting.append(read_of(scene, sighting, view, sighting.edge == embed.edge))
        else:
            sublayers.append(Sublayer(sighting, waiting))
            span.add(sighting)
            waiting = []
    return scene, Structure(embed, sublayers, waiting), given_reads | given_writes


def _embedding(scene: StreamTrace, first_reader: TracedTensor) -> TracedTensor:
    """What the first reader reads, which may have been normalised on the way."""
    earlier = sorted(
        (it for it in (*scene.distinct, *scene.results) if it.time <= first_reader.time), key=lambda it: it.time
    )
    for view in reversed(scene.views(first_reader)):
        for form in earlier:
            if Span(scene, [form]).unexplained(view.values) < scene.tolerance:
                return find_embedding(scene, form, first_reader.time)
    return first_reader


def _sightings(
    model: nn.Module, trace: Trace, entries: Sequence[str | Tap], role: str, side: Side
) -> tuple[list[TracedTensor], dict[TracedTensor, Tap]]:
    found: list[TracedTensor] = []
    given: dict[TracedTensor, Tap] = {}
    for entry in entries:
        pattern = entry if isinstance(entry, str) else entry.module
        if isinstance(entry, Source) and entry.operation:
            place = (pattern, entry.call, entry.side, entry.operation)
            results = [it for it in trace.results if (it.visit.path, it.visit.call, it.side, it.operation) == place]
            if results:
                found, given = [*found, results[0]], given | {results[0]: entry}
                continue
            raise WiringError(f"{entry.name}: there is no operation {entry.operation} after {pattern!r}.")
        paths = set(matching(model, pattern, role))
        visits = [it for it in trace.visits if it.path in paths]
        if isinstance(entry, str):
            sightings = _seen(visits, side, ())
        else:
            sightings = _seen((it for it in visits if it.call == entry.call), entry.side, entry.key)
            given |= dict.fromkeys(sightings, entry)
        if not sightings:
            why = "never has a [tokens, d] or [batch, pos, d] tensor there" if visits else "was never called"
            raise WiringError(f"{role} names {pattern!r}, which {why}.")
        found += sightings
    return sorted(set(found), key=lambda it: it.time), given


def _seen(visits: Iterable[Visit], side: Side, key: tuple) -> list[TracedTensor]:
    return [it for visit in visits for it in visit.sightings if it.side == side and key in (it.key, it.way)]
