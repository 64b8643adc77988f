"""Labelling: each statistic's mean, median, maximum and first-token value, over all real tokens."""

import numpy as np
from jaxtyping import Bool, Float

from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.statistics import StatisticTable
from attnres_lens.schema import STATS


def statistic_variables_of(measurement: Measurement, table: StatisticTable) -> dict[str, np.ndarray]:
    """Return the variables that lie along `stat`."""
    tokens = measurement.tokens
    real, first = tokens.real.numpy(), tokens.first.numpy()
    at_readers = real[:, None] & tokens.reader_ran.numpy()
    at_sources = real[:, None] & tokens.source_ran.numpy()
    with_gradient = at_sources & (tokens.loss_weight.numpy() > 0)[:, None]
    hidden_by_norm = [reader.normed for reader in measurement.wiring.readers]

    def values(variable: str) -> np.ndarray:
        return tokens.statistics[variable].numpy()

    variables = {"block_rms": _over_tokens(values("block_rms"), at_sources, first)}
    for name in table.rows:
        gradients = values(f"output_grad_{name}") * _gradient_factor(measurement, table.degrees[name])[:, None]
        own = {
            f"input_{name}": _over_tokens(values(f"input_{name}"), at_readers, first),
            f"output_{name}": _over_tokens(values(f"output_{name}"), at_sources, first),
            f"output_grad_{name}": _over_tokens(gradients, with_gradient, first),
        }
        own[f"input_{name}"][hidden_by_norm] = np.nan
        variables |= own
    return variables


def gradient_rescaling(measurement: Measurement) -> Float[np.ndarray, " token"]:
    """Return by how much each token's gradient, as its statistics saw it, falls short of the record's.

    A pass knows only its own loss and number of tokens, so this is 1 only for a record of a single pass, or of equally
    large ranks.
    """
    weight = measurement.tokens.loss_weight.numpy() / measurement.total_loss_weight
    pass_size = measurement.tokens.pass_size.numpy().clip(min=1)
    n_tokens = (weight > 0).sum()
    return np.where(weight > 0, weight * n_tokens / pass_size, 1.0)


def needs_rescaling(measurement: Measurement) -> bool:
    """Return whether the statistics saw the gradients at another scale than the record's."""
    return not np.allclose(gradient_rescaling(measurement), 1, rtol=1e-6, atol=0)


def _gradient_factor(measurement: Measurement, degree: float | None) -> Float[np.ndarray, " token"]:
    rescaling = gradient_rescaling(measurement)
    if degree is not None:
        return rescaling**degree
    return np.full_like(rescaling, np.nan if needs_rescaling(measurement) else 1.0)


def _over_tokens(
    values: Float[np.ndarray, "token tap"], counts: Bool[np.ndarray, "token tap"], first: Bool[np.ndarray, " token"]
) -> Float[np.ndarray, "tap stat"]:
    if (counts == counts[:, :1]).all():  # no layer was skipped, so all taps go at once
        return _summary(values[counts[:, 0]], first[counts[:, 0]])
    by_tap = [_summary(column[rows, None], first[rows]) for column, rows in zip(values.T, counts.T, strict=True)]
    return np.concatenate(by_tap)


def _summary(values: Float[np.ndarray, "token tap"], first: np.ndarray) -> Float[np.ndarray, "tap stat"]:
    if not len(values):
        return np.full((values.shape[1], len(STATS)), np.nan)
    values = values.astype(float)
    stats = {
        "mean": values.mean(axis=0),
        "median": np.median(values, axis=0),
        "max": values.max(axis=0),
        "first": values[first].sum(axis=0) / first.sum(),
    }
    return np.stack([stats[name] for name in STATS], axis=1)
