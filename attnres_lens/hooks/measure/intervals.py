"""95% intervals over documents, for means over tokens."""

import math
from functools import cache

import numpy as np
from jaxtyping import Float, Int

Ends = tuple[np.ndarray, np.ndarray]


@cache
def t_quantile(degrees: int) -> float:
    """Return the 97.5% point of Student's t, to five digits. `capture` must work in the light install, without scipy.

    With t = √degrees · tan θ, the density of θ is a power of cos θ, which is summed here.
    """
    if degrees < 1:
        return math.nan
    angles = np.linspace(0, math.atan(13 / math.sqrt(degrees)), 8193)  # no such point is above 13
    constant = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(math.pi)
    density = constant * np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    return math.sqrt(degrees) * math.tan(np.interp(0.475, density.cumsum() * angles[1], angles[1:]))


def interval_over_documents(
    sums: Float[np.ndarray, "document ..."],
    counts: Float[np.ndarray, "document ..."],
    extra_variance: np.ndarray | float = 0.0,
) -> Ends:
    """Return the two ends of a 95% interval for `sums.sum(0) / counts.sum(0)`. Under two documents, they are NaN.

    The tokens of one document are alike, so documents are the independent units. The error is the jackknife's, which
    holds up when a few long documents have most of the tokens. With equal lengths this is Student's interval.
    """
    n_documents, total = (counts > 0).sum(axis=0), counts.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = sums.sum(axis=0) / total
        shift_without_each = (sums - mean * counts) / (total - counts)
        variance = (shift_without_each**2).sum(axis=0) * (n_documents - 1) / n_documents + extra_variance
        degrees, places = np.unique(n_documents - 1, return_inverse=True)
        margin = np.array([t_quantile(int(count)) for count in degrees])[places] * np.sqrt(variance)
    return mean - margin, mean + margin


class SampledDocuments:
    """Gives intervals for means over a sample of tokens.

    Args:
        document: Each token's document, in ascending order.
        key: Each token's key in the sampling.
        n_tokens: How many tokens the sample was drawn from.
    """

    def __init__(self, document: Int[np.ndarray, " token"], key: Int[np.ndarray, " token"], n_tokens: int) -> None:
        self._starts = np.flatnonzero(np.diff(document, prepend=-1))
        # Copies of one document are sampled at the same positions, so the luck of the draw does not even out over them.
        _, places, copies = np.unique(key, return_inverse=True, return_counts=True)
        self._shared_luck = (copies[places] - 1) * (1 - len(key) / n_tokens)

    def interval(self, values: Float[np.ndarray, "token ..."]) -> Ends:
        """Return the ends of the interval for the mean over the tokens that have a value."""
        known = np.isfinite(values)
        values = np.where(known, values, 0).astype(float)
        sums, counts = (np.add.reduceat(terms, self._starts, axis=0) for terms in (values, known.astype(float)))
        total = counts.sum(axis=0)
        squares = np.where(known, values - sums.sum(axis=0) / total, 0) ** 2
        return interval_over_documents(sums, counts, np.tensordot(self._shared_luck, squares, 1) / total**2)
