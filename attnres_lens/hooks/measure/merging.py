"""Merging: one measurement from several, whether they are of micro-batches or of ranks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.measure.measurement import Measurement, Sample
from attnres_lens.hooks.measure.sampling import smallest


def merge(parts: Sequence[Measurement], sample_size: int) -> Measurement:
    """Return the measurement that one pass over all these tokens would have given, in this order.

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
        parts[0],
        tokens=map_tensors(lambda *rows: torch.cat(rows), *(part.tokens for part in parts)),
        sample=_smallest_keys(samples, sample_size),
        n_sequences=counts.sum(),
        n_seen=next((part.n_seen for part in parts if part.n_seen is not None), None),
        dtypes=frozenset().union(*(part.dtypes for part in parts)),
        masked=any(part.masked for part in parts),
        total_loss_weight=sum(part.total_loss_weight for part in parts),
        failed_statistics={name: text for part in parts for name, text in part.failed_statistics.items()},
    )


def _smallest_keys(samples: list[Sample], count: int) -> Sample:
    chosen = smallest(torch.cat([sample.key for sample in samples]), count)

    def choose(*rows: Tensor) -> Tensor:
        return torch.cat(rows)[chosen]

    return map_tensors(choose, *_with_common_weights(samples))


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
