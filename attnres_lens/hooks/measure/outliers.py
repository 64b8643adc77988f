"""Labelling: the channel of each largest value, and the kurtosis over the tokens that have one."""

import numpy as np
from jaxtyping import Float

from attnres_lens.hooks.measure.measurement import Measurement, TokenValues
from attnres_lens.schema import STATS
from attnres_lens.statistics import HAS_KURTOSIS


def outlier_variables(summaries: dict[str, np.ndarray], measurement: Measurement) -> dict[str, np.ndarray]:
    """Return the channels, and the kurtosis in place of the one in `summaries`, which counts constant vectors as 0."""
    variables = {}
    for site, channels in measurement.totals.peak_channels.items():
        largest = summaries[f"{site}_absmax"][:, STATS.index("max")]
        variables[f"{site}_absmax_channel"] = np.where(largest > 0, channels.numpy(), np.nan)
        variables[f"{site}_kurtosis"] = _kurtosis(summaries, measurement.tokens, site)
    return variables


def _kurtosis(summaries: dict[str, np.ndarray], tokens: TokenValues, site: str) -> Float[np.ndarray, "tap stat"]:
    mean, median = STATS.index("mean"), STATS.index("median")
    share_with_one = summaries[f"{site}_{HAS_KURTOSIS}"].copy()
    share_with_one[:, median] = 1
    # That share's maximum is 1 if any token has a kurtosis, so one division mends all summaries but the median.
    summary = summaries[f"{site}_kurtosis"] / share_with_one
    values = tokens.statistics[f"{site}_kurtosis"].numpy()
    for tap in np.flatnonzero((share_with_one[:, mean] < 1) & np.isfinite(summary[:, mean])):
        known = values[tokens.real.numpy() & (values[:, tap] > 0), tap].astype(float)
        summary[tap, median] = np.median(known) if known.size else np.nan
    summary[share_with_one[:, mean] == 0] = np.nan
    return summary
