"""Labelling: the channel of each largest value, and the kurtosis over the tokens that have one."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.measure.measurement import TokenValues
from attnres_lens.schema import STATS
from attnres_lens.statistics import CHANNEL, HAS_KURTOSIS

SITES = ("input", "output", "output_grad")


@dataclass(frozen=True)
class Peaks:
    """The largest value that some tokens have at each reader or each source, and its channel."""

    size: Float[Tensor, " tap"]
    channel: Float[Tensor, " tap"]

    def joined(self, other: "Peaks") -> "Peaks":
        """Return the peaks over the tokens of both."""
        is_larger = other.size > self.size
        return Peaks(torch.where(is_larger, other.size, self.size), torch.where(is_larger, other.channel, self.channel))


def peaks_of(tokens: TokenValues) -> dict[str, Peaks]:
    """Return the peaks at each site. This does not wait for the device."""
    peaks = {}
    for site in SITES:
        sizes = tokens.statistics[f"{site}_absmax"]
        if site == "output_grad":
            sizes = sizes * tokens.loss_share[:, None]
        size, token = sizes.masked_fill(sizes.isnan() | ~tokens.real[:, None], -math.inf).max(dim=0)
        peaks[site] = Peaks(size, tokens.statistics[f"{site}_{CHANNEL}"].gather(0, token[None])[0])
    return peaks


def outlier_variables(
    summaries: dict[str, np.ndarray], tokens: TokenValues, peaks: dict[str, Peaks]
) -> dict[str, np.ndarray]:
    """Return the channels, and the kurtosis in place of the one in `summaries`, which counts constant vectors as 0."""
    variables = {}
    for site in SITES:
        largest = summaries[f"{site}_absmax"][:, STATS.index("max")]
        variables[f"{site}_absmax_channel"] = np.where(largest > 0, peaks[site].channel.double().numpy(), np.nan)
        variables[f"{site}_kurtosis"] = _kurtosis(summaries, tokens, site)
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
