"""Labelling: each statistic's mean, median, maximum and first-token value, over the real tokens."""

import numpy as np
from jaxtyping import Bool, Float

from attnres_lens.hooks.measure.measurement import Measurement, StatisticTotals
from attnres_lens.hooks.measure.statistics import StatisticTable
from attnres_lens.schema import STATS


def statistic_variables_of(measurement: Measurement, table: StatisticTable) -> dict[str, np.ndarray]:
    """Return the variables that lie along `stat`."""
    tokens, totals = measurement.tokens, measurement.totals.statistics
    loss_share = tokens.loss_share.numpy().astype(float)[:, None]
    at_readers = tokens.real.numpy()[:, None] & tokens.reader_ran.numpy()
    at_sources = tokens.real.numpy()[:, None] & tokens.source_ran.numpy()
    at_gradients = at_sources & (loss_share > 0)
    hidden_by_norm = [reader.normed for reader in measurement.wiring.readers]

    def summary(variable: str, counts: np.ndarray, factor: np.ndarray | float = 1.0) -> np.ndarray:
        return _summary(totals[variable], _medians(tokens.statistics[variable].numpy(), counts, factor))

    variables = {"block_rms": summary("block_rms", at_sources)}
    for name in table.rows:
        degree = table.degrees[name]
        gradients = summary(f"output_grad_{name}", at_gradients, loss_share ** (degree or 0))
        own = {
            f"input_{name}": summary(f"input_{name}", at_readers),
            f"output_{name}": summary(f"output_{name}", at_sources),
            f"output_grad_{name}": gradients * _gradient_factor(measurement, degree),
        }
        own[f"input_{name}"][hidden_by_norm] = np.nan
        variables |= own
    return variables


def has_sampled_medians(measurement: Measurement) -> bool:
    """Return whether the medians are of a sample, and not of every real token."""
    return int(measurement.tokens.real.sum()) < int(measurement.totals.n_real)


def needs_rescaling(measurement: Measurement) -> bool:
    """Return whether the statistics saw the gradients at another scale than the record's.

    A pass knows only its own loss and number of tokens, so the scales are the same only for a record of a single pass,
    or of equally large ranks.
    """
    totals = measurement.totals
    if not totals.n_with_gradient:
        return False
    shares = np.array([float(totals.least_loss_share), float(totals.most_loss_share)])
    return not np.allclose(shares * _tokens_per_loss(measurement), 1, rtol=1e-6, atol=0)


def _tokens_per_loss(measurement: Measurement) -> np.float64:
    """Return what, times a token's `loss_share`, brings its gradient from its pass's scale to the record's."""
    return np.float64(int(measurement.totals.n_with_gradient) / measurement.total_loss_weight)


def _gradient_factor(measurement: Measurement, degree: float | None) -> float:
    if degree is not None:
        return _tokens_per_loss(measurement) ** degree
    return np.nan if needs_rescaling(measurement) else 1.0


def _medians(
    values: Float[np.ndarray, "token tap"], counts: Bool[np.ndarray, "token tap"], factor: np.ndarray | float
) -> Float[np.ndarray, " tap"]:
    if not len(values):
        return np.full(values.shape[1], np.nan)
    factors = np.broadcast_to(factor, values.shape)
    medians = np.full(values.shape[1], np.nan)
    # A few taps at a time keep the copies in float64 small. Where a layer was skipped, each tap has its own tokens.
    width = 16 if (counts == counts[:, :1]).all() else 1
    for start in range(0, len(medians), width):
        rows, taps = counts[:, start], slice(start, start + width)
        if rows.any():
            medians[taps] = np.median(values[rows, taps] * factors[rows, taps], axis=0)
    return medians


def _summary(totals: StatisticTotals, medians: Float[np.ndarray, " tap"]) -> Float[np.ndarray, "tap stat"]:
    stats = {
        "mean": (totals.total / totals.count).numpy(),
        "median": medians,
        "max": totals.largest.numpy(),
        "first": (totals.first_total / totals.first_count).numpy(),
    }
    summary = np.stack([stats[name] for name in STATS], axis=1)
    summary[totals.count.numpy() == 0] = np.nan
    return summary
