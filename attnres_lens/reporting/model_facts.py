"""What a run says of its model's build: the wiring as rows of words, and the stored audit."""

import math
from dataclasses import dataclass

from attnres_lens.analysis.selection import Run, attributes, load, record_at
from attnres_lens.hooks.audit.report import Audit, Departure
from attnres_lens.hooks.core.wiring import Reader, Source, Tap, Wiring


def stored_wiring(run: Run) -> Wiring | None:
    """Return the wiring with which a run was measured, or None if it has no record yet."""
    stored = attributes(run).get("wiring")
    if not stored:
        return None
    readers = [Reader(**row) for row in stored["reads"]]
    sources = [Source(**row) for row in stored["writes"]]
    return Wiring(**stored | {"reads": readers, "writes": sources})


def stored_audit(run: Run) -> Audit | None:
    """Return the audit that a run stores, with the run's own wiring, or None if it has none."""
    stored, wiring = attributes(run).get("audit"), stored_wiring(run)
    if not stored or wiring is None:
        return None
    departures = tuple(Departure(**departure) for departure in stored["departures"])
    return Audit(stored["scheme"], stored["block_size"], departures, tuple(stored["notes"]), wiring)


def scheme_in_words(audit: Audit) -> str:
    """Return the scheme as an audit's report names it."""
    return repr(audit).splitlines()[0].removeprefix("Scheme: ")


@dataclass(frozen=True)
class WiringRow:
    """A reader or a source, in words."""

    role: str
    """ "reader" or "source"."""
    name: str
    place: str
    """Where the hook sees its tensor."""
    remarks: list[str]
    unexplained: float = math.nan
    """Of a reader, in the run's last record."""
    is_explained: bool = True


def wiring_rows(run: Run) -> list[WiringRow]:
    """Return the sources and the readers in the order in which the model makes them. It is empty without a record."""
    wiring, record = stored_wiring(run), record_at(run)
    if wiring is None or record is None:
        return []
    fits = load(record[["unexplained", "unexplained_limit"]])
    rows_at_depth = [
        [WiringRow("source", source.name, _place(source), _of_source(source, block))]
        for source, block in zip(wiring.sources, wiring.blocks or [""] * len(wiring.sources), strict=True)
    ]
    columns = (fits[name].values.tolist() for name in ("reader_depth", "unexplained", "unexplained_limit"))
    for reader, depth, unexplained, limit in zip(wiring.readers, *columns, strict=True):
        row = WiringRow("reader", reader.name, _place(reader), _of_reader(reader), unexplained, not unexplained > limit)
        rows_at_depth[depth].append(row)
    return [row for rows in rows_at_depth for row in rows]


def _place(tap: Tap) -> str:
    call = f", call {tap.call + 1}" if tap.call else ""
    if isinstance(tap, Source) and tap.operation:
        return f"operation {tap.operation} after the {tap.side} of {tap.module or 'the model'}{call}"
    return f"{tap.side} of {tap.module or 'the model'}{call}"


def _of_source(source: Source, block: str) -> list[str]:
    remarks = {f"in {block}": bool(block) and block != source.name, "shares parameters": source.tied}
    return [remark for remark, applies in remarks.items() if applies]


def _of_reader(reader: Reader) -> list[str]:
    remarks = {
        "reports its weights": reader.weights is not None,
        "has a query": bool(reader.query),
        f"{reader.heads} heads": reader.heads > 1,
        "seen only after a norm": reader.normed,
        "sources pass through norms or gains": bool(reader.carries),
        f"reads up to {reader.newest}": reader.newest is not None,
        f"reads the latest {reader.window} blocks": reader.window is not None,
    }
    return [remark for remark, applies in remarks.items() if applies]
