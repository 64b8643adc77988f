"""From no wiring, or one of patterns, to the full table that hooks are set from."""

import warnings
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.wiring import Reader, Source, Wiring, check_stack
from attnres_lens.hooks.discovery.carries import add_carries
from attnres_lens.hooks.discovery.graph import descends
from attnres_lens.hooks.discovery.interventions import RepeatableTrace
from attnres_lens.hooks.discovery.mixes import Mixes
from attnres_lens.hooks.discovery.naming import parameters_by_source, reader_names, source_names
from attnres_lens.hooks.discovery.patterns import check_modules, match
from attnres_lens.hooks.discovery.proof import prove
from attnres_lens.hooks.discovery.search import discover
from attnres_lens.hooks.discovery.softmax_detection import SoftmaxTest
from attnres_lens.hooks.discovery.stream_trace import StreamTrace, node_of
from attnres_lens.hooks.discovery.structure import Structure
from attnres_lens.hooks.discovery.trace import Overrides, TracedTensor
from attnres_lens.schema import FINAL, listed


def declared(model: nn.Module, wiring: Wiring | None) -> Wiring | None:
    """Return the given wiring, or else the model's own `lens_wiring()`, with its module names checked."""
    own_wiring = getattr(model, "lens_wiring", None)
    if wiring is None and callable(own_wiring):
        wiring = own_wiring()
    if wiring is None:
        return None
    if not isinstance(wiring, Wiring):
        raise InputError(f"wiring must be an al.Wiring; got {type(wiring).__name__}.")
    check_modules(model, wiring)
    return wiring


def resolve(model: nn.Module, call: Call, wiring: Wiring | None, stack: str | None = None) -> Wiring:
    """Return the full table of readers and sources. The model is traced only if `wiring` leaves something open.

    Args:
        model: The model, which is left as it was.
        call: A call that it accepts.
        wiring: What is known already, if anything.
        stack: Which stack of an encoder-decoder to wire: by default the wiring's own, or else the decoder.
    """
    if wiring is not None and wiring.complete and stack in (None, wiring.stack):
        return wiring
    table, _ = measure(model, call, wiring, stack=stack)
    _warn_of_unproved_alpha(table)
    return table


def measure(
    model: nn.Module, call: Call, wiring: Wiring | None, overrides: Overrides | None = None, stack: str | None = None
) -> tuple[Wiring, Mixes]:
    """Trace the model, and return the full wiring with the mixing matrix of that trace.

    The arguments are those of `resolve`. `overrides` says how to make the stand-ins of some parameters.
    """
    check_stack(stack)
    traced = RepeatableTrace(model, call, overrides)
    given_sources: dict[TracedTensor, Source] = {}
    if wiring is None:
        structure = discover(traced.trace, stack)
    else:
        structure, given_sources = match(model, traced.trace, wiring, stack or wiring.stack)
    sources = _source_rows(model, structure, given_sources)
    names = [source.name for source in sources]
    mixes = Mixes(structure, names)
    if add_carries(structure, names, mixes.unexplained):
        mixes = Mixes(structure, names)
    readers = _reader_rows(structure, names)

    if wiring is None:
        prove(traced, mixes)
        table = Wiring(readers, sources, stack=structure.stack)
    else:
        table = replace(wiring, reads=readers, writes=sources, stack=structure.stack)
        if not wiring.complete:
            _warn_of_running_sums(table, mixes)
    return (table if table.softmax is False else _with_softmax(table, mixes)), mixes


def _warn_of_unproved_alpha(table: Wiring) -> None:
    """A reader that has a query and yet no alpha would otherwise be NaN for no reason that the user could see."""
    unproved = [reader.name for reader in table.readers if reader.normed and reader.query and not reader.softmax]
    if unproved:
        warnings.warn(
            f"Readers {listed(unproved)} have no alpha. Some blocks weigh more than their queries say, and a norm "
            "hides whether that is a bias inside the softmax or a factor outside it, as when blocks are averaged. If "
            "it is a bias, print al.find_wiring(model, inputs), delete softmax=False from their rows, and pass it as "
            "wiring=.",
            LensWarning,
            stacklevel=2,
        )


def _warn_of_running_sums(table: Wiring, mixes: Mixes) -> None:
    suspects = [table.readers[index].name for index in mixes.without_embedding()]
    if 2 * len(suspects) > len(table.readers):
        warnings.warn(
            f"Readers {', '.join(suspects)} take nothing from the embedding. The likely cause is that `writes` names "
            "modules whose output is the stream after the residual add, not the sublayer's own output.",
            LensWarning,
            stacklevel=2,
        )


def _tap_fields(tensors: StreamTrace, traced: TracedTensor) -> dict[str, Any]:
    return {
        "module": traced.visit.path,
        "side": traced.side,
        "call": traced.visit.call,
        "key": traced.key,
        "pos_first": tensors.pos_first(traced),
    }


def _source_rows(model: nn.Module, structure: Structure, given: dict[TracedTensor, Source]) -> list[Source]:
    owned = parameters_by_source(structure)
    rows = []
    for name, traced, parameters in zip(source_names(model, structure, owned), structure.sources, owned, strict=True):
        row = given.get(traced) or Source(name, **_tap_fields(structure.tensors, traced), operation=traced.operation)
        rows.append(row if row.params else replace(row, params=parameters.names, tied=parameters.tied))
    return rows


def _reader_rows(structure: Structure, sources: list[str]) -> list[Reader]:
    groups = [*(sublayer.readers for sublayer in structure.sublayers), structure.final]
    owners = zip([*sources[1:], FINAL], groups, strict=True)
    names = [name for owner, readers in owners for name in reader_names(owner, readers, sources)]
    rows = []
    previous_node, newest = None, sources[0]
    for name, reader, n_seen in zip(names, structure.readers, structure.n_seen, strict=True):
        node, last_made = node_of(reader.traced), sources[n_seen - 1]
        # The second half of a parallel layer reads what the first half read, though a source was made in between.
        is_parallel = node and node == previous_node and not descends(node, node_of(structure.sources[n_seen - 1]))
        previous_node, newest = node, newest if is_parallel else last_made
        found = Reader(
            name,
            **_tap_fields(structure.tensors, reader.traced),
            **asdict(reader.view),
            newest=None if newest == last_made else newest,
            carries=reader.carries,
        )
        rows.append(reader.given or found)
    return rows


def _with_softmax(table: Wiring, mixes: Mixes) -> Wiring:
    """Fill in whether the readers weigh blocks by a softmax and, if they do, the blocks and the queries."""
    blocks_are_given = table.block_size is not None or any(source.block for source in table.sources)
    size, blocks = (table.block_size, table.blocks or []) if blocks_are_given else mixes.find_blocks()
    softmax = SoftmaxTest(mixes, blocks, is_stated=bool(table.softmax)).softmax
    if softmax is None and not table.softmax:
        is_measurable = any(row.value.shape[1] > 1 and row.differs(0.0, 0).any() for row in mixes.rows)
        if blocks_are_given and is_measurable:
            warnings.warn(
                "The measured mixing is not a softmax over the blocks that the wiring gives, so there is no alpha. "
                "block_size counts sublayers, not layers; leave it out to have it measured. Behind a fused norm a "
                "softmax cannot always be proved: if you know it to be one, say softmax=True.",
                LensWarning,
                stacklevel=2,
            )
        return replace(table, softmax=False)
    if size is None:
        sources = [replace(source, block=block) for source, block in zip(table.sources, blocks, strict=True)]
        table = replace(table, writes=sources)
    table = replace(table, block_size=size, softmax=True)
    if softmax is None:
        return table
    readers = []
    for reader, holds, query in zip(table.readers, softmax.holds, softmax.queries, strict=True):
        if query and query.parameters and not reader.query:
            reader = replace(reader, query=query.parameters, query_scale=query.scale)
        readers.append(reader if holds or reader.weights is not None else replace(reader, softmax=False))
    return replace(table, reads=readers, value_eps=softmax.value_eps if table.value_eps is None else table.value_eps)
