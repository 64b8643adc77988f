"""Exact sums and extremes of the statistics over all tokens, so that the tokens themselves need not be kept."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attnres_lens.hooks.measure.measurement import Measurement, StatisticTotals, TokenTotals, TokenValues


def totals_of(
    tokens: TokenValues,
    first: Bool[Tensor, " token"],
    degrees: Mapping[str, float | None],
    peak_channels: dict[str, Int[Tensor, " tap"]],
) -> TokenTotals:
    """Sum up one pass's tokens, on their device.

    Args:
        tokens: All tokens of the pass.
        first: Which of them begin a document.
        degrees: For each statistic, the power of a vector's size that it follows, if there is one.
        peak_channels: At each site, the channel of these tokens' largest absolute value.
    """
    dtype = torch.float32 if first.device.type == "mps" else torch.float64  # it has no float64
    has_gradient = tokens.loss_share > 0
    at_readers = tokens.real[:, None] & tokens.reader_ran
    at_sources = tokens.real[:, None] & tokens.source_ran
    at_gradients = at_sources & has_gradient[:, None]

    def values(variable: str) -> Tensor:
        return tokens.statistics[variable].to(dtype)

    statistics = {"block_rms": _over_tokens(values("block_rms"), at_sources, first)}
    for name, degree in degrees.items():
        gradients = values(f"output_grad_{name}") * tokens.loss_share.to(dtype)[:, None] ** (degree or 0)
        statistics[f"input_{name}"] = _over_tokens(values(f"input_{name}"), at_readers, first)
        statistics[f"output_{name}"] = _over_tokens(values(f"output_{name}"), at_sources, first)
        statistics[f"output_grad_{name}"] = _over_tokens(gradients, at_gradients, first)
    return TokenTotals(
        n_real=tokens.real.sum(),
        n_slots=len(tokens.real),
        n_with_gradient=has_gradient.sum(),
        least_loss_share=tokens.loss_share.masked_fill(~has_gradient, math.inf).min(),
        most_loss_share=tokens.loss_share.max(),
        statistics=statistics,
        peak_channels=peak_channels,
    )


def _over_tokens(
    values: Float[Tensor, "token tap"], counts: Bool[Tensor, "token tap"], first: Bool[Tensor, " token"]
) -> StatisticTotals:
    counts_as_first = counts & first[:, None]
    return StatisticTotals(
        total=torch.where(counts, values, 0).sum(dim=0),
        count=counts.sum(dim=0),
        first_total=torch.where(counts_as_first, values, 0).sum(dim=0),
        first_count=counts_as_first.sum(dim=0),
        largest=torch.where(counts, values, -math.inf).amax(dim=0),
    )


def add_totals(one: TokenTotals, other: TokenTotals) -> TokenTotals:
    """Return the totals over the tokens of both."""
    return TokenTotals(
        n_real=one.n_real + other.n_real,
        n_slots=one.n_slots + other.n_slots,
        n_with_gradient=one.n_with_gradient + other.n_with_gradient,
        least_loss_share=torch.minimum(one.least_loss_share, other.least_loss_share),
        most_loss_share=torch.maximum(one.most_loss_share, other.most_loss_share),
        statistics={variable: _add(totals, other.statistics[variable]) for variable, totals in one.statistics.items()},
        peak_channels={site: _channel_of_larger_peak(one, other, site) for site in one.peak_channels},
    )


def _channel_of_larger_peak(one: TokenTotals, other: TokenTotals, site: str) -> Int[Tensor, " tap"]:
    is_larger = other.statistics[f"{site}_absmax"].largest > one.statistics[f"{site}_absmax"].largest
    return torch.where(is_larger, other.peak_channels[site], one.peak_channels[site])


def _add(one: StatisticTotals, other: StatisticTotals) -> StatisticTotals:
    return StatisticTotals(
        total=one.total + other.total,
        count=one.count + other.count,
        first_total=one.first_total + other.first_total,
        first_count=one.first_count + other.first_count,
        largest=torch.maximum(one.largest, other.largest),
    )


def without_gradient_statistics(measurement: Measurement) -> Measurement:
    """Return the measurement with every statistic of the sources' gradients unknown."""
    statistics = dict(measurement.totals.statistics)
    for variable, totals in statistics.items():
        if variable.startswith("output_grad_"):
            statistics[variable] = replace(totals, count=torch.zeros_like(totals.count))
    return replace(measurement, totals=replace(measurement.totals, statistics=statistics))
