"""Finding any model's wiring by measurement."""

from attnres_lens.errors import WiringError
from attnres_lens.hooks.discovery.graph import Edge
from attnres_lens.hooks.discovery.sources import Span, find_stream
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, View, shapes
from attnres_lens.hooks.discovery.structure import (
    Read,
    Structure,
    Sublayer,
    find_embedding,
    find_reads,
    outermost,
    template,
)
from attnres_lens.hooks.discovery.trace import Trace, TracedTensor

HOW_TO_WIRE = (
    "Name the modules yourself: wiring=al.Wiring(reads=['layers.*.norm', 'final_norm'], writes=['layers.*.fn']), where "
    "reads are modules whose input is a mix of earlier outputs, and writes are modules whose output is one sublayer's "
    "own, before it is added to anything. Magnitudes and gradients are then recorded even where mixing is not."
)


def discover(trace: Trace) -> tuple[StreamTrace, Structure]:
    for shape in shapes(trace):
        scene = StreamTrace(trace, shape)
        if span := find_stream(scene):
            return scene, _structure(scene, span)
    if broken := next((it for it in trace.sightings if it.edge and not it.tensor.isfinite().all()), None):
        raise WiringError(
            f"The model cannot be wired: its values are not finite from {broken.visit.path} on. {HOW_TO_WIRE}"
        )
    seen = ", ".join(dict.fromkeys(it.visit.path for it in trace.sightings if len(it.visit.path.split(".")) <= 4))
    raise WiringError(
        "The model cannot be wired: no tensor that a hook can see is a mix of an embedding and a sublayer's output. "
        f"Modules that ran: {seen[:400] or 'none'}. {HOW_TO_WIRE}"
    )


def _structure(scene: StreamTrace, found: Span) -> Structure:
    embed = find_embedding(scene, found.sources[0], found.sources[1].time)
    span = Span(scene, [embed])
    sublayers: list[Sublayer] = []
    claimed: set[Edge] = set()
    for source in sorted([*found.sources[1:], *_without_evidence(scene, found)], key=lambda it: it.time):
        since = sublayers[-1].source.time if sublayers else -1
        if source.time <= since or (sublayers and scene.parallel(sublayers[-1].source, source)):
            continue
        if span.full:
            known = {template(read.sighting) for it in sublayers for read in it.reads}
            reads = [_plain(scene, it) for it in _between(scene, since, source.time) if template(it) in known]
        else:
            reads = find_reads(scene, span, source.edge, source.time, claimed)
            reads = reads or _latest_mix(scene, span, since, source)
        # The two halves of a parallel layer may share one norm.
        reads = reads or (sublayers[-1].reads if sublayers else [])
        sublayers.append(Sublayer(outermost(scene, source, reads), reads))
        span.add(source)

    end = scene.sightings[-1].time + 1
    if span.full:
        after = _between(scene, sublayers[-1].source.time, end)
        final = [_plain(scene, it) for it in after if it.side == "input" and it.visit in scene.norms][-1:]
    else:
        final = find_reads(scene, span, scene.trace.output, end, claimed)[-1:]
    if sublayers[0].reads:
        embed = find_embedding(scene, found.sources[0], sublayers[0].reads[0].sighting.time)
    structure = Structure(embed, sublayers, final)
    _require_unbroken(scene, structure)
    return structure


def _without_evidence(scene: StreamTrace, found: Span) -> list[TracedTensor]:
    """Sources that nothing reads, or that outnumber the channels. Their like in other layers shows where they are."""
    templates = {template(it) for it in found.sources[1:]}
    alike = [it for it in scene.sightings if template(it) in templates and it.time > found.sources[0].time]
    if found.full:
        return [it for it in alike if it.time > found.sources[-1].time]
    inside: set[Edge] = set()
    head: set[Edge] = set()
    for source in found.sources[1:]:
        find_reads(scene, found, source.edge, source.time, inside)
    find_reads(scene, found, scene.trace.output, scene.sightings[-1].time + 1, head)
    alike = [it for it in alike if it.edge not in inside and found.unexplained(scene.values(it)) > scene.tolerance]
    # A head may read the last source alone. More of them on the way to it mean that the stream is broken.
    return alike if sum(it.edge in head for it in alike) <= 1 else [it for it in alike if it.edge not in head]


def _between(scene: StreamTrace, start: int, stop: int) -> list[TracedTensor]:
    return [it for it in scene.sightings if start < it.time < stop]


def _plain(scene: StreamTrace, sighting: TracedTensor) -> Read:
    return Read(sighting, View(scene.values(sighting)))


def _latest_mix(scene: StreamTrace, span: Span, since: int, source: TracedTensor) -> list[Read]:
    """For a sublayer that runs without gradients, where the graph shows no way back: the last mix to enter a norm."""
    inputs = [it for it in _between(scene, since, source.time) if it.side == "input" and it.visit in scene.norms]
    return [_plain(scene, it) for it in inputs if span.unexplained(scene.values(it)) < scene.tolerance][-1:]


def _require_unbroken(scene: StreamTrace, structure: Structure) -> None:
    """The stream must reach the output, with no other stream beginning on the way."""
    final = structure.final[0].sighting if structure.final else None
    last = structure.sublayers[-1].source
    reached = final is not None and (final.time > last.time or final.edge == last.edge)
    if reached and final is not None:
        templates = {template(it.source) for it in structure.sublayers}
        more_layers = any(
            template(it) in templates and it.edge != final.edge for it in _between(scene, final.time, 2**62)
        )
        if not more_layers and not find_stream(scene, after=final.time):
            return
    explained = [it for it in structure.sublayers if final is None or it.source.time < final.time]
    found = "\n".join(
        f"  {', '.join(read.sighting.visit.path for read in it.reads) or '?'} -> {it.source.visit.path}"
        for it in explained
    )
    where = f"after {final.visit.path}" if final else "at the model's output"
    raise WiringError(
        f"The model cannot be wired: {where}, the stream is no longer a weighted sum of sublayer outputs. That is so "
        "in a PostNorm model, which normalises the stream itself, in a model with two stacks, and where an output is "
        f"changed channel by channel outside any module. Found so far (reader -> source):\n{found}\n{HOW_TO_WIRE}"
    )
