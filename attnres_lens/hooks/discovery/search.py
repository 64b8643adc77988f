"""Choosing, among the streams in a trace, the one to measure."""

import warnings
from dataclasses import dataclass, replace
from typing import NoReturn

from attnres_lens.errors import InputError, LensWarning, WiringError
from attnres_lens.hooks.discovery.graph import descends, walk_back
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, likely_shapes
from attnres_lens.hooks.discovery.streams import Stream, find_streams, like_a_source
from attnres_lens.hooks.discovery.structure import Structure, find_structure
from attnres_lens.hooks.discovery.trace import Trace
from attnres_lens.schema import listed

HOW_TO_WIRE = (
    "Name the modules yourself: wiring=al.Wiring(reads=['layers.*.norm', 'final_norm'], writes=['layers.*.fn']), where "
    "reads are modules whose input is a mix of earlier outputs, and writes are modules whose output is one sublayer's "
    "own, before it is added to anything. Magnitudes and gradients are then recorded even where mixing is not."
)


@dataclass(frozen=True)
class Stacks:
    """The streams of a model."""

    main: Stream
    """The one with the most sources or, in an encoder-decoder, the decoder."""
    encoder: Stream | None
    others: list[Stream]


def find_stacks(trace: Trace) -> Stacks | None:
    """Return the streams that lead to the model's output, or None if it has none."""
    streams = [stream for shape in likely_shapes(trace) for stream in find_streams(StreamTrace(trace, shape))]
    if not streams:
        return None
    streams.sort(key=lambda stream: (len(stream.added), stream.end), reverse=True)
    longest, *others = streams
    for other in others:
        encoder, decoder = sorted((longest, other), key=lambda stream: stream.end)
        if len(other.added) > 1 and _attends_to(decoder, encoder):
            return Stacks(decoder, encoder, [stream for stream in others if stream is not other])
    return Stacks(longest, None, others)


def _attends_to(decoder: Stream, encoder: Stream) -> bool:
    """Return whether the sublayers of one stream read another, which is not a part of them."""
    walk = walk_back(decoder.sources, lambda edge: decoder.holds(edge) or encoder.holds(edge))
    return any(map(encoder.holds, walk.stops)) and not descends(encoder.root, decoder.root)


def refuse_stack(stack: str) -> NoReturn:
    """Raise the error for a `stack` that the model does not have."""
    raise InputError(
        f"stack={stack!r} chooses one stack of an encoder-decoder, but only one stack ran in this model. Leave it out."
    )


def discover(trace: Trace, stack: str | None) -> Structure:
    """Return the readers and sources of the stack that is asked for, or raise an error that says what is in the way."""
    stacks = find_stacks(trace)
    if stacks is None:
        _refuse_without_stream(trace)
    if stacks.encoder is None and stack is not None:
        refuse_stack(stack)
    if stacks.encoder is not None and stack == "encoder":
        stream, structure = stacks.encoder, find_structure(stacks.encoder)
    else:
        stream, structure = stacks.main, find_structure(stacks.main, stacks.encoder)
    _require_unbroken(stream, structure)
    _warn_of_omissions(stream, structure, stacks.others)
    return structure if stacks.encoder is None else replace(structure, stack=stack or "decoder")


def _refuse_without_stream(trace: Trace) -> NoReturn:
    for traced in trace.sightings:
        if traced.edge and not traced.tensor.isfinite().all():
            raise WiringError(
                f"The model cannot be wired: its values are not finite from {traced.visit.path} on. {HOW_TO_WIRE}"
            )
    paths = dict.fromkeys(traced.visit.path for traced in trace.sightings if traced.visit.path.count(".") < 4)
    raise WiringError(
        "The model cannot be wired: no tensor that a hook can see is a mix of an embedding and a sublayer's output. "
        f"Modules that ran: {', '.join(paths)[:400] or 'none'}. {HOW_TO_WIRE}"
    )


def _require_unbroken(stream: Stream, structure: Structure) -> None:
    """The stream must go through all the layers of its stack."""
    tensors = stream.tensors
    start, end = tensors.time(stream.root), stream.end
    alike = [node for node in like_a_source(stream) if tensors.time(node) < start or node in tensors.upstream]
    outside = [node for node in alike if not start < tensors.time(node) < end]
    if not outside:
        return
    paths = listed(tensors.seen_at[node][0].visit.path for node in outside)
    found = "\n".join(
        f"  {', '.join(reader.traced.visit.path for reader in sublayer.readers) or '?'} -> {sublayer.source.visit.path}"
        for sublayer in structure.sublayers
    )
    raise WiringError(
        f"The model cannot be wired: the outputs of {paths} are not in the same residual stream as those of the other "
        "layers. Between them, the stream goes through a projection or a nonlinearity. "
        f"Found so far (reader -> source):\n{found}\n{HOW_TO_WIRE}"
    )


def _warn_of_omissions(stream: Stream, structure: Structure, others: list[Stream]) -> None:
    """Say so if the record will leave out another stack, or the input of a sublayer or of the head."""
    start = structure.embedding.time
    for other in others:
        is_inside = start < other.end < stream.end
        is_same = any(map(stream.holds, other.sources))
        if len(other.added) > 1 and not is_inside and not is_same:
            paths = listed(other.tensors.seen_at[node][0].visit.path for node in other.sources)
            message = f"This model has a further residual stream, which is not measured: that of {paths}. "
            warnings.warn(message + "To measure it, name its modules in wiring=.", LensWarning, stacklevel=2)
    unread = [sublayer.source.visit.path for sublayer in structure.sublayers if not sublayer.readers]
    unread += [] if structure.final else ["the head"]
    if not structure.readers:
        raise WiringError(f"The model cannot be wired: no module takes or returns any sublayer's input. {HOW_TO_WIRE}")
    if unread:
        message = f"The input of {listed(unread)} has no reader in the record: "
        message += "no module takes or returns it as one vector per token."
        warnings.warn(message, LensWarning, stacklevel=2)
