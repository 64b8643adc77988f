"""A wiring: which modules of a model are its readers, and which produce its sources."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, asdict, dataclass, fields, replace
from typing import Any, Literal

from attnres_lens.errors import InputError, require_count
from attnres_lens.schema import EMBED, MAX_SOURCES

Side = Literal["input", "output"]

#: The way to a tensor among a call's arguments or in its output: positions and keys, outermost first.
Key = tuple[int | str, ...]

#: The terms of `Reader.carries`, and the words in them that name no source or parameter.
Carried = tuple[tuple[str, ...], ...]
STREAM, CENTRE, ONE_PLUS = "stream", "centre", "1+"


@dataclass(frozen=True, repr=False)
class Tap:
    """Where a hook sees one tensor."""

    name: str
    module: str
    """Its path, as in `named_modules`."""
    _: KW_ONLY
    side: Side = "input"
    call: int = 0
    """Which call of the module within one forward pass."""
    key: Key = ()
    """Which argument, or which part of the output; by default the first floating-point tensor."""
    pos_first: bool = False
    """The layout is [pos, batch, d], or that flattened."""

    def __post_init__(self) -> None:
        if self.side not in ("input", "output"):
            raise InputError(f"side must be 'input' or 'output'; got {self.side!r} for {self.name}.")
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, tuple):
                object.__setattr__(self, field.name, (value,) if isinstance(value, str | int) else tuple(value))

    def __repr__(self) -> str:
        arguments = ", ".join([repr(self.name), repr(self.module), *_settings(self)])
        return f"al.{type(self).__name__}({arguments})"


@dataclass(frozen=True, repr=False, kw_only=True)
class Reader(Tap):
    """A place where sources are mixed: by default, the input of a PreNorm."""

    normed: bool = False
    """The tensor is seen only after a norm: `norm(h) * (gain_offset + gain) + bias`."""
    gain: str | None = None
    gain_offset: float = 0.0
    bias: str | None = None
    newest: str | None = None
    """The latest source that can reach it, where that is not the last one made (the MLP of a parallel layer)."""
    softmax: bool = True
    """False for a reader without an alpha in a model that has them, such as a plain sum at the end."""
    weights: str | float | None = None
    """Reported weights: a module whose output is alpha as [..., block], or one coefficient for all sources."""
    heads: int = 1
    """With more, that output is [..., head, block], for equal groups of channels. A record holds the heads' mean."""
    window: int | None = None
    """It can read only the embedding and this many of the latest blocks."""
    query: tuple[str, ...] = ()
    """Parameters whose product, times `query_scale`, is the effective query; `name[2]` is its third vector."""
    query_scale: float = 1.0
    carries: Carried = ()
    """Where sources go through norms or gains on their way here: the terms whose weighted sum this reader is.

    A term begins with a source, a bias parameter, or "stream" for the reader before this one. Then come the steps that
    it goes through: "centre" takes its mean out, a parameter's name multiplies by it, and "1+name" by one more.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(term, tuple | list) and term for term in self.carries):
            raise InputError(
                f"carries must list terms such as ('attn.0', 'centre', 'norm.weight'); got {self.carries!r} for "
                f"{self.name}."
            )
        object.__setattr__(self, "carries", tuple(map(tuple, self.carries)))


@dataclass(frozen=True, repr=False, kw_only=True)
class Source(Tap):
    """The embedding, or what one sublayer produced, before it is added to anything."""

    side: Side = "output"
    params: tuple[str, ...] = ()
    """The sublayer's parameters, or modules that hold them."""
    tied: bool = False
    """Some of them are also used elsewhere."""
    block: str | None = None
    """Its block, where `Wiring.block_size` cannot say it."""
    operation: int = 0
    """For an embedding that no hook sees: it is the result of this torch call (from 1) after that side of `module`."""


@dataclass(frozen=True, repr=False)
class Wiring:
    """Readers and sources, as patterns or as a table of `Reader` and `Source` rows.

    In a pattern, `*` stands for one part of a module's path. `reads` names modules whose input is a reader and
    `writes` modules whose output is a source; the embedding need not be listed. A wiring prints as the code that
    makes it, so a discovered one can be edited and pasted back.
    """

    reads: Sequence[str | Reader]
    writes: Sequence[str | Source]
    block_size: int | None = None
    """Sublayers per block; 1 is Full AttnRes. By default it is measured."""
    _: KW_ONLY
    softmax: bool | None = None
    """Whether readers weigh blocks by a softmax, so that there is an alpha. By default it is measured."""
    value_eps: float | None = None
    """Where blocks are RMS-normalised before they are weighed: the eps of that norm."""
    stack: str | None = None
    """Which stack of an encoder-decoder the rows belong to: "encoder" or "decoder"."""

    def __post_init__(self) -> None:
        for name, row in (("reads", Reader), ("writes", Source)):
            given = getattr(self, name)
            entries = (given,) if isinstance(given, str) else tuple(given)
            if not entries or not all(isinstance(entry, str | row) for entry in entries):
                raise InputError(f"{name} must list module patterns or {row.__name__} rows; got {given!r}.")
            names = [entry.name for entry in entries if isinstance(entry, Tap)]
            repeated = sorted(name for name, count in Counter(names).items() if count > 1)
            if repeated:
                raise InputError(f"Each row of {name} needs a name of its own; repeated: {', '.join(repeated)}.")
            object.__setattr__(self, name, entries)
        if len(self.writes) > MAX_SOURCES:
            raise InputError(f"This model has {len(self.writes):,} sources, and the limit is {MAX_SOURCES:,}.")
        if self.block_size is not None:
            require_count("block_size", self.block_size)
        check_stack(self.stack)
        reported_heads = {row.heads if isinstance(row.weights, str) else 1 for row in self.readers}
        if self.heads > 1 and reported_heads != {self.heads}:
            raise InputError("Several heads cannot be solved for. Every reader must report `weights` with as many.")
        self._check_carries()

    def _check_carries(self) -> None:
        previous: Reader | None = None
        for reader in self.readers:
            if reader.carries and (reader.normed or reader.weights is not None):
                raise InputError(f"{reader.name} has carries, so it cannot be normed or report weights too.")
            follows_stream = any(term[0] == STREAM for term in reader.carries)
            if follows_stream and not (previous and previous.carries):
                raise InputError(f"{reader.name} carries {STREAM!r} on, so the reader before it needs carries too.")
            previous = reader

    @property
    def heads(self) -> int:
        """How many groups of channels have weights of their own."""
        return max((row.heads for row in self.readers), default=1)

    @property
    def readers(self) -> list[Reader]:
        """The entries of `reads` that are rows, and not patterns."""
        return [row for row in self.reads if isinstance(row, Reader)]

    @property
    def sources(self) -> list[Source]:
        """The entries of `writes` that are rows, and not patterns."""
        return [row for row in self.writes if isinstance(row, Source)]

    @property
    def complete(self) -> bool:
        """Whether nothing is left to be measured."""
        return self.softmax is not None and all(isinstance(row, Tap) for row in (*self.reads, *self.writes))

    @property
    def blocks(self) -> list[str] | None:
        """Each source's block, or None for a model without blocks."""
        size = self.block_size or (1 if self.softmax else None)
        if size is None and not any(row.block for row in self.sources):
            return None
        return [row.block or block_name(index, size or 1) for index, row in enumerate(self.sources)]

    def reach(self, reader: Reader, n_seen: int) -> int:
        """Return how many sources can reach a reader, of the `n_seen` that were made before it."""
        names = [row.name for row in self.sources]
        return names.index(reader.newest) + 1 if reader.newest in names else n_seen

    def to_dict(self) -> dict[str, Any]:
        """Return the wiring as plain values, as a record stores it."""
        return asdict(self)

    def __repr__(self) -> str:
        lines = ["al.Wiring("]
        for name in ("reads", "writes"):
            lines += [f"    {name}=[", *(f"        {row!r}," for row in getattr(self, name)), "    ],"]
        return "\n".join([*lines, *(f"    {setting}," for setting in _settings(self)), ")"])


def check_stack(stack: str | None) -> None:
    """Raise an error unless `stack` names a stack of an encoder-decoder, or is None."""
    if stack not in (None, "encoder", "decoder"):
        raise InputError(f"stack must be 'encoder' or 'decoder'; got {stack!r}.")


def block_name(source_index: int, block_size: int) -> str:
    """Return the name of a source's block. The embedding is a block of its own, and the last block may be short."""
    return f"block.{(source_index - 1) // block_size + 1}" if source_index else EMBED


def named_as(wiring: Wiring, stored: Mapping[str, Any]) -> Wiring:
    """Return the wiring with the names of a stored one, if their rows tap the same tensors, or else unchanged.

    A later release may find better names for a model's sublayers, and a resumed run must keep those that it has.
    """
    old_reads, old_writes = stored.get("reads", ()), stored.get("writes", ())
    places = [(row.module, row.side, row.call) for row in (*wiring.readers, *wiring.sources)]
    if places != [(row["module"], row["side"], row["call"]) for row in (*old_reads, *old_writes)]:
        return wiring
    old_name = {source.name: old["name"] for source, old in zip(wiring.sources, old_writes, strict=True)}
    readers = []
    for reader, old in zip(wiring.readers, old_reads, strict=True):
        carries = tuple((old_name.get(start, start), *steps) for start, *steps in reader.carries)
        newest = reader.newest and old_name.get(reader.newest)
        readers.append(replace(reader, name=old["name"], newest=newest, carries=carries))
    return replace(wiring, reads=readers, writes=[replace(row, name=old_name[row.name]) for row in wiring.sources])


def _settings(row: Tap | Wiring) -> Iterator[str]:
    """Yield `name=value` for each field that is not at its default."""
    for field in fields(row):
        value = getattr(row, field.name)
        if field.default is not MISSING and value != field.default:
            yield f"{field.name}={value!r}"
