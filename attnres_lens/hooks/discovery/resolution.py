"""From no wiring, or one of patterns, to the full table that hooks are set from."""

import warnings
from dataclasses import replace
from typing import Any

from torch import nn

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.wiring import Reader, Source, Tap, Wiring, check_stack
from attnres_lens.hooks.discovery.graph import descends
from attnres_lens.hooks.discovery.naming import kind_of, numbered, parameters_by_source, reader_names
from attnres_lens.hooks.discovery.patterns import check_modules, match
from attnres_lens.hooks.discovery.search import discover
from attnres_lens.hooks.discovery.softmax_detection import Mixes
from attnres_lens.hooks.discovery.stream_trace import StreamTrace
from attnres_lens.hooks.discovery.structure import Structure
from attnres_lens.hooks.discovery.trace import Overrides, TracedTensor, trace
from attnres_lens.schema import EMBED, FINAL


def declared(model: nn.Module, wiring: Wiring | None) -> Wiring | None:
    """The given wiring, or else the model's own `lens_wiring()`, with its module names checked."""
    if wiring is None and callable(own := getattr(model, "lens_wiring", None)):
        wiring = own()
    if wiring is not None:
        if not isinstance(wiring, Wiring):
            raise InputError(f"wiring must be an al.Wiring; got {type(wiring).__name__}.")
        check_modules(model, wiring)
    return wiring


def resolve(model: nn.Module, call: Call, wiring: Wiring | None, stack: str | None = None) -> Wiring:
    return wiring if wiring is not None and wiring.complete else measure(model, call, wiring, stack=stack)[0]


def measure(
    model: nn.Module, call: Call, wiring: Wiring | None, overrides: Overrides | None = None, stack: str | None = None
) -> tuple[Wiring, Mixes]:
    """Trace the model, and fill in all that `wiring` leaves open."""
    check_stack(stack)
    traced = trace(model, call, overrides)
    scene, structure, given = (*discover(traced), {}) if wiring is None else match(model, traced, wiring)
    mixes = Mixes(scene, structure)
    sources = _sources(model, scene, structure, given)
    readers = _readers(scene, structure, sources, mixes.n_seen, given)
    table = Wiring(readers, sources) if wiring is None else replace(wiring, reads=readers, writes=sources)
    displaced = [readers[index].name for index in mixes.zeroes_the_past()]
    if wiring is not None and not wiring.complete and 2 * len(displaced) > len(readers):
        warnings.warn(
            f"Readers {', '.join(displaced)} take nothing from the embedding. The likely cause is that `writes` names "
            "modules whose output is the stream after the residual add, not the sublayer's own output.",
            LensWarning,
            stacklevel=2,
        )
    return (table if table.softmax is False else _with_softmax(table, mixes)), mixes


def _place(scene: StreamTrace, sighting: TracedTensor) -> dict[str, Any]:
    visit = sighting.visit
    where = {"side": sighting.side, "call": visit.call, "key": sighting.key, "pos_first": scene.pos_first(sighting)}
    return {"module": visit.path, **where}


def _sources(
    model: nn.Module, scene: StreamTrace, structure: Structure, given: dict[TracedTensor, Tap]
) -> list[Source]:
    owned = parameters_by_source(model, scene, structure)
    pairs = list(zip(structure.sources, owned, strict=True))
    names = [
        EMBED,
        *numbered([kind_of(model, scene, its, source.visit.path) for source, its in pairs[1:]], structure.sublayers),
    ]
    rows = []
    for name, (source, its) in zip(names, pairs, strict=True):
        row = Source(name, **_place(scene, source), params=its.params, tied=its.tied, operation=source.operation)
        if isinstance(own := given.get(source), Source):
            row = own if own.params else replace(own, params=its.params, tied=its.tied)
        rows.append(row)
    return rows


def _readers(
    scene: StreamTrace, structure: Structure, sources: list[Source], n_seen: list[int], given: dict[TracedTensor, Tap]
) -> list[Reader]:
    groups = [*(it.reads for it in structure.sublayers), structure.final]
    names = [
        name
        for owner, reads in zip([*(it.name for it in sources[1:]), FINAL], groups, strict=True)
        for name in reader_names(owner, reads)
    ]
    rows = []
    previous = None
    for name, read, count in zip(names, structure.reads, n_seen, strict=True):
        view, edge = read.view, read.sighting.edge
        newest = None
        if (
            previous is not None
            and edge
            and edge == previous[0]
            and not descends(edge, structure.sources[count - 1].edge)
        ):
            newest = previous[1] if previous[1] != sources[count - 1].name else None
        previous = edge, newest or sources[count - 1].name
        norm = {"normed": view.normed, "gain": view.gain, "gain_offset": view.gain_offset, "bias": view.bias}
        row = Reader(name, **_place(scene, read.sighting), **norm, newest=newest)  # type: ignore[arg-type]
        own = given.get(read.sighting)
        rows.append(own if isinstance(own, Reader) else row)
    return rows


def _with_softmax(table: Wiring, mixes: Mixes) -> Wiring:
    given = table.block_size is not None or any(row.block for row in table.sources)
    size, blocks = (table.block_size, table.blocks or []) if given else mixes.find_blocks()
    softmax = mixes.find_softmax(blocks)
    if softmax is None and not table.softmax:
        measurable = any(row.value.shape[1] > 1 and row.differs(0.0, 0).any() for row in mixes.rows)
        if given and measurable:
            warnings.warn(
                "The measured mixing is not a softmax over the blocks that the wiring gives, so there is no alpha. "
                "block_size counts sublayers, not layers; leave it out to have it measured. Behind a fused norm a "
                "softmax cannot always be proved: if you know it to be one, say softmax=True.",
                LensWarning,
                stacklevel=2,
            )
        return replace(table, softmax=False)
    sources = table.sources if size else [replace(row, block=it) for row, it in zip(table.sources, blocks, strict=True)]
    table = replace(table, writes=sources, block_size=size, softmax=True)
    if softmax is None:
        return table
    readers = []
    for row, holds, query in zip(table.readers, softmax.holds, softmax.queries, strict=True):
        row = (
            replace(row, query=query.parameters, query_scale=query.scale)
            if query and query.parameters and not row.query
            else row
        )
        readers.append(row if holds or row.weights is not None else replace(row, softmax=False))
    return replace(table, reads=readers, value_eps=softmax.value_eps if table.value_eps is None else table.value_eps)
