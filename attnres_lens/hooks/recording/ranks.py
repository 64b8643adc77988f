"""Several processes, one record."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from attnres_lens.hooks.measure.meter import Reading

TIMEOUT = timedelta(minutes=10)


class Ranks:
    """Talks on a gloo group of its own, so that a background thread never mixes with the training's collectives."""

    def __init__(self, together: bool) -> None:
        together = together and dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if together else 1
        self.writes = not together or dist.get_rank() == 0
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT) if self.count > 1 else None

    def share(self, value: Any) -> Any:
        """The writer's value, on every rank."""
        box = [value]
        if self._group is not None:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on the writer; nothing on the others."""
        values = [value] * self.count if self.writes else []
        if self._group is not None:
            dist.gather_object(value, values if self.writes else None, dst=0, group=self._group)
        return values


def merge(readings: Sequence[Reading]) -> Reading:
    """The reading of one process that had seen all these tokens. Data parallelism averages the ranks' losses."""
    first = readings[0]
    if len(readings) == 1:
        return first
    arrays = dict(first.arrays)
    for name in arrays:
        if "/" in name:
            arrays[name] = np.concatenate([it.arrays[name] for it in readings])
    offsets = np.cumsum([0, *(it.n_sequences for it in readings)])
    sequences = [it.arrays["sample/token_sequence"] + offset for it, offset in zip(readings, offsets, strict=False)]
    arrays["sample/token_sequence"] = np.concatenate(sequences)
    arrays["n_ranks"] = len(readings)
    return replace(first, arrays=arrays, masked=any(it.masked for it in readings), n_sequences=int(offsets[-1]))
