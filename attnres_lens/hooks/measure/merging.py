"""Merging: one measurement from several, whether they are of micro-batches, of ranks or of a pipeline's stages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeVar

import torch
from torch import Tensor

from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.measurement import Measurement, Sample, SampledVectors, TokenValues
from attnres_lens.hooks.measure.sampling import smallest
from attnres_lens.hooks.measure.token_totals import add_totals

#: Medians are exact up to this many real tokens. Beyond that they are of this many: those with the smallest keys.
MEDIAN_TOKENS = 65_536

Keyed = TypeVar("Keyed", Sample, TokenValues)


def merge(parts: Sequence[Measurement], sample_size: int) -> Measurement:
    """Return the measurement that one pass over all these tokens would have given, in this order.

    The result has a bounded size, so any number of parts can be folded in one by one.
    The parts are either all solved or all unsolved. This runs on their device, and does not wait for it.
    """
    if len(parts) == 1:
        return parts[0]
    counts = torch.stack([part.n_sequences for part in parts])
    offsets = counts.cumsum(dim=0) - counts
    samples = [
        replace(part.sample, sequence=part.sample.sequence + offset)
        for part, offset in zip(parts, offsets, strict=True)
    ]
    return replace(
        _with_notes_of_all(parts),
        tokens=_tokens_for_medians([part.tokens for part in parts]),
        totals=reduce(add_totals, [part.totals for part in parts]),
        sample=_smallest_keys(_with_common_weights(samples), sample_size),
        n_sequences=counts.sum(),
        n_seen=next((part.n_seen for part in parts if part.n_seen is not None), None),
        masked=any(part.masked for part in parts),
        total_loss_weight=sum(part.total_loss_weight for part in parts),
    )


def up_to_keys(measurement: Measurement, sample_key: int, median_key: int, least: int = 0) -> Measurement:
    """Drop the tokens with larger keys than these, which a later `merge` would drop anyway. The totals stay whole.

    The `least` first tokens of the sample stay in any case.
    """
    n_sampled = max(least, int((measurement.sample.key <= sample_key).sum()))
    for_medians = (measurement.tokens.key <= median_key) & measurement.tokens.real
    return replace(
        measurement,
        sample=map_tensors(lambda rows: rows[:n_sampled].clone(), measurement.sample),
        tokens=map_tensors(lambda rows: rows[for_medians], measurement.tokens),
    )


def join_stages(stages: Sequence[Measurement], wiring: Wiring) -> Measurement:
    """Return the whole model's measurement from the unsolved ones of its stages, in order, all of the same tokens."""
    vectors = SampledVectors([], [], {})
    n_seen = []
    for stage in stages:
        own = stage.sample.vectors
        assert own is not None and stage.n_seen is not None
        n_seen += [len(vectors.sources) + count for count in stage.n_seen]
        vectors.weights.update({len(vectors.readers) + index: values for index, values in own.weights.items()})
        vectors.sources.extend(own.sources)
        vectors.readers.extend(own.readers)

    def side_by_side(*columns: Tensor) -> Tensor:
        return torch.cat(columns, dim=-1)

    # The first stages may be frozen, and know nothing of the loss.
    trained = max(stages, key=lambda stage: int(stage.totals.n_with_gradient))
    tokens = replace(
        trained.tokens,
        reader_ran=side_by_side(*(stage.tokens.reader_ran for stage in stages)),
        source_ran=side_by_side(*(stage.tokens.source_ran for stage in stages)),
        statistics=map_tensors(side_by_side, *(stage.tokens.statistics for stage in stages)),
    )
    totals = map_tensors(side_by_side, *(stage.totals.statistics for stage in stages))
    peak_channels = map_tensors(side_by_side, *(stage.totals.peak_channels for stage in stages))
    reader_ran = side_by_side(*(stage.sample.reader_ran for stage in stages))
    return replace(
        _with_notes_of_all(stages),
        wiring=wiring,
        tokens=tokens,
        totals=replace(trained.totals, statistics=totals, peak_channels=peak_channels),
        sample=replace(trained.sample, reader_ran=reader_ran, vectors=vectors),
        n_seen=n_seen,
        total_loss_weight=trained.total_loss_weight,
    )


def _with_notes_of_all(parts: Sequence[Measurement]) -> Measurement:
    return replace(
        parts[0],
        dtypes=frozenset().union(*(part.dtypes for part in parts)),
        failed_statistics={name: text for part in parts for name, text in part.failed_statistics.items()},
        has_unsummed_gradients=any(part.has_unsummed_gradients for part in parts),
    )


def _tokens_for_medians(parts: list[TokenValues]) -> TokenValues:
    if sum(len(part.key) for part in parts) <= MEDIAN_TOKENS:
        return map_tensors(lambda *rows: torch.cat(rows), *parts)
    return _smallest_keys(parts, MEDIAN_TOKENS)  # padding has the largest key, so it goes first


def _smallest_keys(parts: list[Keyed], count: int) -> Keyed:
    keys = torch.cat([part.key for part in parts])
    chosen = smallest(keys, count)
    if len(keys) <= count:  # all stay, so each goes straight to its place and nothing is copied twice
        places = chosen.argsort().split([len(part.key) for part in parts])
        return map_tensors(partial(_put_in_places, places), *parts)

    def choose(*rows: Tensor) -> Tensor:
        return torch.cat(rows)[chosen]

    return map_tensors(choose, *parts)


def _put_in_places(places: Sequence[Tensor], *parts: Tensor) -> Tensor:
    dtype = reduce(torch.promote_types, [part.dtype for part in parts])
    joined = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype)
    for own_places, part in zip(places, parts, strict=True):
        joined.index_copy_(0, own_places.to(part.device), part.to(dtype))
    return joined


def _with_common_weights(samples: list[Sample]) -> list[Sample]:
    """Drop the reported weights of a reader that some pass skipped. They are then solved for."""
    vectors = [sample.vectors for sample in samples if sample.vectors is not None]
    if not vectors:
        return samples
    common = set.intersection(*(set(part.weights) for part in vectors))
    return [
        replace(sample, vectors=replace(part, weights={index: part.weights[index] for index in common}))
        for sample, part in zip(samples, vectors, strict=True)
    ]
