"""Matching a hand-written wiring to the calls of a trace."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches

from torch import nn

from attnres_lens.errors import InputError, WiringError
from attnres_lens.hooks.core.wiring import Reader, Side, Source, Tap, Wiring
from attnres_lens.hooks.discovery.graph import walk_back
from attnres_lens.hooks.discovery.search import Stacks, find_stacks, refuse_stack
from attnres_lens.hooks.discovery.stream_trace import NormView, StreamTrace, node_of, shape_of
from attnres_lens.hooks.discovery.streams import Stream
from attnres_lens.hooks.discovery.structure import Structure, TracedReader, TracedSublayer, view_of
from attnres_lens.hooks.discovery.trace import Trace, TracedTensor

#: A tensor that a wiring names, and its row if the wiring has that in full.
Matched = tuple[TracedTensor, Tap | None]


def matching(model: nn.Module, pattern: str, role: str) -> list[str]:
    """Return the paths of the modules that a pattern names, or raise an error that suggests a better pattern."""
    paths = [path for path, _ in model.named_modules() if path]
    regex = re.compile("[^.]*".join(map(re.escape, pattern.split("*"))))
    found = [path for path in paths if regex.fullmatch(path)]
    if found:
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


def match(
    model: nn.Module, trace: Trace, wiring: Wiring, stack: str | None
) -> tuple[Structure, dict[TracedTensor, Source]]:
    """Return the structure that a wiring describes, and the sources' rows that it gave in full."""
    reads = _find_entries(model, trace, wiring.reads, "reads", "input")
    writes = _find_entries(model, trace, wiring.writes, "writes", "output")
    first_reader = reads[0][0]
    for traced, _ in (*reads, *writes):
        if shape_of(traced) != shape_of(first_reader):
            raise WiringError(
                f"Readers and sources must have one shape, but {first_reader.visit.path} has "
                f"{tuple(first_reader.tensor.shape)} and {traced.visit.path} has {tuple(traced.tensor.shape)}."
            )
    # An embedding that is given may be seen at the very place of the first reader.
    early = [traced for traced, _ in writes if traced.time <= first_reader.time]
    if len(early) > 1:
        raise WiringError(
            f"{', '.join(traced.visit.path for traced in early)} all come before the first reader, where only the "
            "embedding can. Leave them out of writes (the embedding is found by itself), or add the missing reader."
        )

    stacks = find_stacks(trace)
    stream = _stream_of(stacks, first_reader)
    tensors = StreamTrace(trace, shape_of(first_reader))
    embedding = early[0] if early else _embedding(stream, first_reader)
    tensors.include([embedding])
    outputs = [traced for traced, _ in writes[len(early) :]]
    source_nodes = set(map(node_of, [embedding, *outputs]))
    readers = [_reader(tensors, traced, row, node_of(traced) in source_nodes) for traced, row in reads]

    encoder = stacks.encoder if stacks and stream is not stacks.encoder else None
    encoder_states = set()
    sublayers = []
    for output in outputs:
        own = [reader for reader in readers if reader.traced.time < output.time]
        readers = readers[len(own) :]
        from_encoder = []
        if stream and encoder:
            walk = walk_back([node_of(output)], lambda edge: stream.holds(edge) or encoder.holds(edge))
            from_encoder = list(filter(encoder.holds, walk.stops))
        encoder_states.update(from_encoder)
        sublayers.append(TracedSublayer(output, own, bool(from_encoder)))
    stack = _stack_name(stacks, stream, stack)
    structure = Structure(tensors, embedding, sublayers, readers, stack, frozenset(encoder_states))
    return structure, {traced: row for traced, row in writes if isinstance(row, Source)}


def _reader(tensors: StreamTrace, traced: TracedTensor, row: Tap | None, is_source: bool) -> TracedReader:
    if not isinstance(row, Reader):
        return TracedReader(traced, view_of(tensors, traced, is_source))
    return TracedReader(traced, NormView(row.normed, row.gain, row.gain_offset, row.bias), row.carries, row)


def _stream_of(stacks: Stacks | None, reader: TracedTensor) -> Stream | None:
    node = node_of(reader)
    if stacks is None or node is None:
        return None
    streams = filter(None, [stacks.main, stacks.encoder, *stacks.others])
    return next((stream for stream in streams if stream.holds(node)), None)


def _stack_name(stacks: Stacks | None, stream: Stream | None, asked: str | None) -> str | None:
    if stacks is None or stream is None:
        return asked  # the trace shows no stream here, so the user's word stands
    if stacks.encoder is None:
        return None if asked is None else refuse_stack(asked)
    found = "encoder" if stream is stacks.encoder else "decoder"
    if asked not in (None, found):
        raise InputError(f"stack={asked!r} was asked for, but the wiring names modules of the {found}.")
    return found


def _embedding(stream: Stream | None, first_reader: TracedTensor) -> TracedTensor:
    """Return the stream's embedding if the first reader is a form of it, and otherwise that reader itself."""
    node = node_of(first_reader)
    if stream is None or stream.embedding is None or node is None or stream.origin(node) != stream.root:
        return first_reader
    hooks = [traced for traced in stream.tensors.hooked if traced.edge == stream.embedding.edge]
    in_time = [traced for traced in hooks if traced.time <= first_reader.time]
    return in_time[-1] if in_time else stream.embedding


def _find_entries(model: nn.Module, trace: Trace, entries: Sequence[str | Tap], role: str, side: Side) -> list[Matched]:
    """Return the tensors in order of time. Two rows may name one tensor, as the halves of a parallel layer do."""
    of_rows: list[Matched] = []
    of_patterns: set[TracedTensor] = set()
    for entry in entries:
        if isinstance(entry, str):
            of_patterns.update(_find(model, trace, Tap("", entry, side=side), role, every_call=True))
        elif isinstance(entry, Source) and entry.operation:
            of_rows.append((_find_operation(trace, entry), entry))
        else:
            of_rows += [(traced, entry) for traced in _find(model, trace, entry, role, every_call=False)]
    of_patterns -= {traced for traced, _ in of_rows}
    return sorted([*of_rows, *((traced, None) for traced in of_patterns)], key=lambda matched: matched[0].time)


def _find(model: nn.Module, trace: Trace, tap: Tap, role: str, every_call: bool) -> list[TracedTensor]:
    paths = set(matching(model, tap.module, role))
    visits = [visit for visit in trace.visits if visit.path in paths]
    seen = [traced for visit in visits if every_call or visit.call == tap.call for traced in visit.sightings]
    found = [traced for traced in seen if traced.side == tap.side and tap.key in (traced.key, traced.way)]
    if not found:
        why = "never has a [tokens, d] or [batch, pos, d] tensor there" if visits else "was never called"
        raise WiringError(f"{role} names {tap.module!r}, which {why}.")
    return found


def _find_operation(trace: Trace, source: Source) -> TracedTensor:
    place = (source.module, source.call, source.side, source.operation)
    for result in trace.results:
        if (result.visit.path, result.visit.call, result.side, result.operation) == place:
            return result
    raise WiringError(f"{source.name}: there is no operation {source.operation} after {source.module!r}.")
