"""One reader's row of the mixing matrix, per token, and the softmax weights that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from attnres_lens.hooks.core.blocks import spans
from attnres_lens.schema import SIGNIFICANT


@dataclass(frozen=True)
class Weights:
    """Per-token estimates, NaN where unknown, with their standard errors."""

    value: Float[np.ndarray, "token column"]
    error: Float[np.ndarray, "token column"]

    @classmethod
    def of(cls, fit: Mapping[str, np.ndarray], reader: int, n_seen: int) -> "Weights":
        return cls(fit["coefficient"][:, reader, :n_seen], fit["error"][:, reader, :n_seen])

    def scaled(self, factor: np.ndarray) -> "Weights":
        """Multiply by a factor that is known exactly."""
        return Weights(self.value * factor, self.error * np.abs(factor))

    def blanked(self) -> "Weights":
        """Mark every value as unknown."""
        return replace(self, value=np.full_like(self.value, np.nan))

    def total(self) -> "Weights":
        """Return each token's sum, as one column."""
        return Weights(self.value.sum(axis=1, keepdims=True), np.sqrt((self.error**2).sum(axis=1, keepdims=True)))

    def relative(self) -> "Weights":
        """Divide by each token's mean absolute value, so that equal weights are all 1."""
        known = np.isfinite(self.value)
        size = np.where(known, np.abs(self.value), 0).sum(axis=1, keepdims=True)
        return self.scaled(known.sum(axis=1, keepdims=True) / np.where(size > 0, size, np.nan))

    def over(self, scale: "Weights") -> "Weights":
        """Divide by a per-token scale, whose own error carries over."""
        divisor = np.where(np.abs(scale.value) > SIGNIFICANT * scale.error, scale.value, np.nan)
        value = self.value / divisor
        return Weights(value, np.hypot(self.error, value * scale.error) / np.abs(divisor))

    def __getitem__(self, columns: slice | Sequence[int]) -> "Weights":
        return Weights(self.value[:, columns], self.error[:, columns])

    def differs(self, other: "Weights | float", slack: float) -> Bool[np.ndarray, " column"]:
        """Return whether, on most tokens where both are known, the gap is beyond the errors and `slack`."""
        value, error = (other.value, other.error) if isinstance(other, Weights) else (other, 0.0)
        excess = np.abs(self.value - value) - SIGNIFICANT * np.hypot(self.error, error) - slack
        return (excess > 0).sum(axis=0) > (excess <= 0).sum(axis=0)


def collapse(row: Weights, blocks: Sequence[str]) -> Weights:
    """Return one weight per block that the row sees: its sources' coefficients, each counting by its precision."""
    starts = [span.start for span in spans(blocks[: row.value.shape[1]])]
    known = np.isfinite(row.value)
    variance = np.maximum(row.error, 1e-30) ** 2
    precision = np.where(known, 1 / variance, 0)
    total = np.add.reduceat(precision, starts, axis=1)
    total = np.where(total > 0, total, np.nan)
    value = np.add.reduceat(np.where(known, row.value, 0) * precision, starts, axis=1) / total
    return Weights(value, total**-0.5)


def block_weights(
    row: Weights, blocks: Sequence[str], block_rms: Float[np.ndarray, "token source"], value_eps: float | None
) -> Weights:
    """Return alpha, if the row is a softmax. Normalised values make M = alpha / √(the block's mean square + eps)."""
    weights = collapse(row, blocks)
    if value_eps is None:
        return weights
    ends = [span.stop - 1 for span in spans(blocks[: row.value.shape[1]])]
    return weights.scaled(np.sqrt(block_rms[:, ends] ** 2 + value_eps))


def fits_softmax(row: Weights, alpha: Weights, blocks: Sequence[str], slack: float) -> bool:
    """Return whether all that is known fits a softmax: one weight per block, none negative, and a sum of 1."""
    n_seen = row.value.shape[1]
    inner = [index for index in range(1, n_seen) if blocks[index] == blocks[index - 1]]
    relative = row.relative()
    splits_a_block = relative[inner].differs(relative[[index - 1 for index in inner]], slack).any()
    has_negative = replace(alpha, value=np.minimum(alpha.value, 0)).differs(0.0, slack).any()
    misses_one = alpha.total().differs(1.0, slack).any()
    return not (splits_a_block or has_negative or misses_one)


def slack_for(rounding: float) -> float:
    """Return by how much two weights may differ and still count as equal, given the limit of rounding."""
    return 10 * rounding if rounding < 1e-3 else rounding
