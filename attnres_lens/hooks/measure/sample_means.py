"""Labelling: the record's means over the sampled tokens, with their intervals and their profiles by position.

Each token has several matrices, which together are large. So all is done one reader's or one source's row at a time.
"""

from collections import defaultdict

import numpy as np
from jaxtyping import Float

from attnres_lens.hooks.measure.intervals import SampledDocuments
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.mixing_rows import ReaderRow, over_known
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.schema import POSITION_STARTS, SAMPLED_BY_POSITION

#: What is measured of one reader or one source at each sampled token, by the name of the variable that is its mean.
TokenRows = dict[str, Float[np.ndarray, "token ..."]]

#: No end of an interval lies beyond what its quantity can be.
RANGES = {
    **dict.fromkeys(("alpha", "alpha_max"), (0.0, 1.0)),
    **dict.fromkeys(("contribution", "write_ratio"), (0.0, np.inf)),
    **dict.fromkeys(("source_cosine", "reader_cosine", "write_cosine"), (-1.0, 1.0)),
}


def sample_variables(
    measurement: Measurement, order: np.ndarray, options: MeasureOptions, n_tokens: int
) -> dict[str, np.ndarray]:
    """Return all variables that follow from the sampled tokens, which lie at the places in `order`."""
    means = _SampleMeans(measurement, order, options.by_document, n_tokens)
    rows = [means.of_reader(index, options.per_token) for index in range(len(measurement.wiring.readers))]
    rows += [means.of_source(index) for index in range(len(measurement.wiring.sources))]
    by_name = defaultdict(list)
    while rows:
        for name, values in rows.pop(0).items():
            by_name[name].append(values)
    variables = {}
    for name in list(by_name):
        variables[name] = np.stack(by_name.pop(name), axis=1 if name.startswith(("token_", "position_")) else 0)
    if options.by_document:
        variables["position_n_solved"] = np.bincount(means.bins, minlength=len(POSITION_STARTS))
    return variables


class _SampleMeans:
    def __init__(self, measurement: Measurement, order: np.ndarray, by_document: bool, n_tokens: int) -> None:
        sample = measurement.sample
        assert sample.solution is not None
        self._measurement, self._order, self._by_document = measurement, order, by_document
        self._fit = sample.solution.fit
        self._geometry = {name: values.numpy() for name, values in sample.solution.per_token.items()}
        self._reader_ran = sample.reader_ran.numpy()[order]
        self._finite_readers = np.isfinite(self._fit.reader_norm.numpy()[order]).all(axis=0)
        self._finite_sources = np.isfinite(self._fit.source_norm.numpy()[order]).all(axis=0)
        self.bins = np.searchsorted(POSITION_STARTS, sample.position.numpy()[order], side="right") - 1
        self._documents = None
        if by_document and int(measurement.n_sequences) > 1:
            self._documents = SampledDocuments(sample.sequence.numpy()[order], sample.key.numpy()[order], n_tokens)

    def of_reader(self, index: int, per_token: bool) -> dict[str, np.ndarray]:
        """Return one reader's part of each variable."""
        mixing = ReaderRow(self._measurement, self._order, index).variables()
        contribution = mixing["token_contribution"]
        along = self._fit.part_along.numpy()[self._order, index]
        are_finite = self._finite_readers[index] & self._finite_readers
        tokens = {
            "contribution": contribution,
            "signed_share": np.where(np.isnan(contribution), np.nan, along),
            "reader_cosine": np.where(are_finite, self._of_tokens("reader_cosine", index), np.nan),
        }
        if "token_alpha" in mixing:
            tokens["alpha"] = mixing["token_alpha"]
            tokens["alpha_max"] = self._largest_alpha(mixing["token_alpha"], index)
        ran = self._reader_ran[:, index]
        median = over_known(self._of_tokens("typical_input", index)[ran, None], median=True)[0]
        kept = {name: values for name, values in mixing.items() if per_token or not name.startswith("token_")}
        return self._summaries(tokens, ran) | kept | {"typical_input": median}

    def of_source(self, index: int) -> dict[str, np.ndarray]:
        """Return one source's part of each variable. One token that diverged takes the source's values away."""
        is_finite = self._finite_sources[index]
        tokens = {
            name: np.where(is_finite, self._of_tokens(name, index), np.nan) for name in ("write_ratio", "write_cosine")
        }
        cosines = self._of_tokens("source_cosine", index)
        tokens["source_cosine"] = np.where(is_finite & self._finite_sources, cosines, np.nan)
        return self._summaries(tokens, np.ones(len(self._order), bool))

    def _of_tokens(self, name: str, index: int) -> np.ndarray:
        return self._geometry[name][self._order, index].astype(float)

    def _largest_alpha(self, alpha: Float[np.ndarray, "token block"], index: int) -> Float[np.ndarray, " token"]:
        wiring, n_seen = self._measurement.wiring, self._measurement.n_seen
        assert wiring.blocks is not None and n_seen is not None
        n_visible = len(set(wiring.blocks[: wiring.reach(wiring.readers[index], n_seen[index])]))
        seen = alpha[:, :n_visible]
        largest = np.fmax.reduce(seen, axis=1)
        # Weights that are unknown share what the others leave of 1, so mostly they cannot be the largest.
        is_certain = np.isfinite(seen).all(axis=1) | (largest >= 1 - np.nansum(seen, axis=1))
        return np.where(is_certain, largest, np.nan)

    def _summaries(self, tokens: TokenRows, counted: np.ndarray) -> dict[str, np.ndarray]:
        variables = {}
        for name, values in tokens.items():
            variables[name] = mean = _mean(values[counted])
            if self._documents is not None:
                ends = np.clip(self._documents.interval(values), *RANGES.get(name, (-np.inf, np.inf)))
                low, high = np.where(np.isnan(mean), np.nan, [np.minimum(ends[0], mean), np.maximum(ends[1], mean)])
                variables |= {f"{name}_low": low, f"{name}_high": high}
            if self._by_document and name in SAMPLED_BY_POSITION:
                by_position = np.full((len(POSITION_STARTS), *values.shape[1:]), np.nan)
                for number in np.unique(self.bins):
                    by_position[number] = _mean(values[counted & (self.bins == number)])
                variables[f"position_{name}"] = by_position
        return variables


def _mean(values: Float[np.ndarray, "token ..."]) -> np.ndarray:
    return over_known(values) if values.ndim == 2 else over_known(values[:, None])[0]
