"""The result of an audit."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.schema import AuditedScheme

_SCHEMES = {
    "standard": "standard residuals",
    "scaled": "scaled residuals: each source has one fixed coefficient",
    "postnorm": "PostNorm: the stream itself is normalised after each addition",
    "channel_scaled": "channel-scaled residuals: the stream or its sources go through gains or biases",
    "full": "Full AttnRes",
    "block": "Block AttnRes",
    "static": "static mixing: the same weights for every token",
    "other": "other: mixing that is no weighted sum, or that depends on the token and is no softmax over blocks",
}


@dataclass(frozen=True)
class Departure:
    """One way in which a model differs from the paper, with the numbers that show it."""

    name: str
    """A stable identifier, such as `no_final_mix`."""
    summary: str
    evidence: str


@dataclass(frozen=True, repr=False)
class Audit:
    """A model's residual scheme, and its departures from the paper. It prints as a report."""

    scheme: AuditedScheme
    block_size: int | None
    """Sublayers per block, where the blocks are regular."""
    departures: tuple[Departure, ...]
    notes: tuple[str, ...]
    """What could not be checked."""
    wiring: Wiring

    @property
    def ok(self) -> bool:
        """Whether no departure was found."""
        return not self.departures

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as plain values, which can be written as JSON."""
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
        for departure in self.departures:
            lines.append(f"  {departure.name}: {departure.summary}")
            lines.append(textwrap.indent(textwrap.fill(departure.evidence, 96), "    "))
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
