"""The result of an audit."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.schema import Scheme

_SCHEMES = {
    "standard": "standard residuals",
    "scaled": "scaled residuals: each source has one fixed coefficient",
    "full": "Full AttnRes",
    "block": "Block AttnRes",
    "static": "static mixing: the same weights for every token",
    "other": "other: token-dependent mixing that is no softmax over blocks",
}


@dataclass(frozen=True)
class Departure:
    name: str
    """A stable identifier, such as `no_final_mix`."""
    summary: str
    evidence: str


@dataclass(frozen=True, repr=False)
class Audit:
    scheme: Scheme
    block_size: int | None
    """Sublayers per block, where the blocks are regular."""
    departures: tuple[Departure, ...]
    notes: tuple[str, ...]
    """What could not be checked."""
    wiring: Wiring

    @property
    def ok(self) -> bool:
        return not self.departures

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ok": self.ok}

    def __repr__(self) -> str:
        size = f", {self.block_size} sublayers per block" if self.scheme == "block" and self.block_size else ""
        lines = [f"Scheme: {_SCHEMES[self.scheme]}{size}"]
        lines += [f"Wiring: {len(self.wiring.readers)} readers, {len(self.wiring.sources)} sources"]
        if self.departures:
            lines += ["Departures from the paper:"]
        elif self.scheme in ("full", "block"):
            lines += ["No departures from the paper."]
        else:
            lines += ["This is a baseline, not AttnRes; nothing is amiss in it."]
        for it in self.departures:
            lines += [f"  {it.name}: {it.summary}", textwrap.indent(textwrap.fill(it.evidence, 96), "    ")]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
