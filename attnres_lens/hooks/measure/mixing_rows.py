"""Labelling: the record's variables of the mixing matrix, one reader's row at a time."""

import numpy as np
from jaxtyping import Float

from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.rows import Weights, block_weights, fits_softmax, slack_for
from attnres_lens.hooks.measure.solver import rounding_limit
from attnres_lens.schema import SIGNIFICANT, Status

#: Up to this multiple of the rounding limit a row is kept and marked; beyond it, its coefficients are not M.
BLANK_FROM = 3


class ReaderRow:
    """One reader's coefficients at each sampled token. They are NaN at a token whose pass skipped the reader."""

    def __init__(self, measurement: Measurement, order: np.ndarray, index: int) -> None:
        solution, n_seen = measurement.sample.solution, measurement.n_seen
        assert solution is not None and n_seen is not None
        self._wiring, self._fit = measurement.wiring, solution.fit
        self._order, self._index = order, index
        self._reader, self._n_seen = self._wiring.readers[index], n_seen[index]
        self._reach = self._wiring.reach(self._reader, self._n_seen)
        self._blocks = self._wiring.blocks or []
        self._limit = rounding_limit(set(measurement.dtypes), self._n_seen)
        self._ran = measurement.sample.reader_ran.numpy()[order, index]
        self._tokens = order[self._ran]
        self._block_rms = np.empty(0) if solution.block_rms is None else solution.block_rms.numpy()[self._tokens]

    def _of_reader(self, name: str) -> np.ndarray:
        """Return this reader's part of a field of the fit. The whole field is large, and is never copied."""
        values = getattr(self._fit, name).numpy()[self._tokens, self._index]
        return values[:, : self._n_seen] if values.ndim == 2 else values

    def variables(self) -> dict[str, np.ndarray]:
        """Return this reader's part of each variable of the mixing."""
        is_finite = self._of_reader("finite").all()
        token_unexplained = self._of_reader("unexplained")
        unexplained = np.median(token_unexplained) if self._ran.any() else np.array(np.nan)
        row = Weights(self._of_reader("coefficient"), self._of_reader("error"))
        if not is_finite or (unexplained > BLANK_FROM * self._limit and self._reader.weights is None):
            row = row.blanked()
        contribution = self._contribution(row)

        alpha = None
        if self._wiring.softmax:
            alpha = block_weights(row[: self._reach], self._blocks, self._block_rms, self._wiring.value_eps)
        if self._reader.normed:
            scale = alpha.total() if alpha and self._reader.softmax else row[:1]
            row, alpha = row.over(scale), alpha and alpha.over(scale)
            contribution = np.where(np.isnan(row.value), np.nan, contribution)

        mean, spread = _moments(row)
        status = np.where(np.isnan(mean), Status.UNKNOWN if is_finite else Status.NOT_FINITE, Status.MEASURED)
        n_sources = len(self._wiring.sources)
        variables = {
            "mixing": _padded(mean, n_sources),
            "mixing_std": _padded(spread, n_sources),
            "mixing_error": _padded(over_known(row.error, median=True), n_sources),
            "status": _padded(status.astype(np.int8), n_sources, blank=Status.NOT_VISIBLE),
            "contribution": _padded(over_known(contribution), n_sources),
            "unexplained": unexplained,
            "unexplained_limit": np.array(self._limit),
            "token_mixing": self._per_token(_padded(row.value, n_sources)),
            "token_mixing_error": self._per_token(_padded(row.error, n_sources)),
            "token_contribution": self._per_token(_padded(contribution, n_sources)),
            "token_unexplained": self._per_token(token_unexplained),
        }
        return variables | (self._alpha_variables(row, alpha) if alpha else {})

    def _contribution(self, row: Weights) -> Float[np.ndarray, "token source"]:
        if hasattr(self._fit, "part_norm"):
            parts = np.where(np.isnan(row.value), np.nan, self._of_reader("part_norm"))
        else:
            parts = np.abs(row.value) * self._fit.source_norm.numpy()[self._tokens, : self._n_seen]
        return parts / self._of_reader("reader_norm")[:, None]

    def _alpha_variables(self, row: Weights, alpha: Weights) -> dict[str, np.ndarray]:
        # A reader with one block has no choice, whatever its scale: a first reader may skip the values' norm.
        if alpha.value.shape[1] == 1:
            alpha = Weights(np.where(np.isnan(alpha.value), np.nan, 1.0), alpha.error)
        slack = slack_for(self._limit)
        if not (self._reader.softmax and fits_softmax(row[: self._reach], alpha, self._blocks, slack)):
            alpha = alpha.blanked()
        positive = np.maximum(alpha.value, 0)
        entropy = -(positive * np.log(np.where(positive == 0, 1, positive))).sum(axis=1, keepdims=True)
        n_blocks = len(set(self._blocks))
        mean, spread = _moments(alpha)
        return {
            "alpha": _padded(mean, n_blocks),
            "alpha_std": _padded(spread, n_blocks),
            "alpha_entropy": over_known(entropy)[0] + 0.0,  # adding 0 turns −0 into 0
            "token_alpha": self._per_token(_padded(alpha.value, n_blocks)),
        }

    def _per_token(self, values: np.ndarray) -> np.ndarray:
        if self._ran.all():
            return values
        spread_out = np.full((len(self._ran), *values.shape[1:]), np.nan)
        spread_out[self._ran] = values
        return spread_out


def _padded(values: np.ndarray, size: int, blank: float = np.nan) -> np.ndarray:
    """Fill the last dimension up to `size`, for the sources or blocks that come after the reader."""
    padding = np.full((*values.shape[:-1], size - values.shape[-1]), blank, values.dtype)
    return np.concatenate([values, padding], axis=-1)


def over_known(values: Float[np.ndarray, "token column"], median: bool = False) -> Float[np.ndarray, " column"]:
    """Return the mean or median over the tokens that have a value; NaN where those are under half."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    known = np.isfinite(values)
    if known.all():  # several times faster
        return np.median(values, axis=0) if median else values.mean(axis=0)
    enough = 2 * known.sum(axis=0) >= len(values)
    average = np.nanmedian if median else np.nanmean
    return np.where(enough, average(np.where(enough, values, 0), axis=0), np.nan)


def _moments(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean, and the spread less what the standard errors account for: 0 unless it stands out from them."""
    mean = over_known(weights.value)
    variance = over_known((weights.value - mean) ** 2 - weights.error**2)
    # Noise alone gives a mean squared z-score of 1, or up to 1.5 where the errors are a little too small.
    precision = np.where(np.isnan(weights.value), np.nan, np.maximum(weights.error, 1e-100) ** -2)
    constant = np.nansum(weights.value * precision, axis=0) / np.nansum(precision, axis=0)
    scores = over_known((weights.value - constant) ** 2 * precision)
    is_noise = scores < 1.5 * (1 + SIGNIFICANT * np.sqrt(2 / max(1, len(weights.value))))
    return mean, np.sqrt(np.where(is_noise, 0, np.maximum(variance, 0)))
