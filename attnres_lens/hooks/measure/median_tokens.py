"""The tokens of a corpus that its medians are taken over, kept on the host in room that is set aside once."""

from dataclasses import replace

import torch
from torch import Tensor

from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.measure import merging
from attnres_lens.hooks.measure.measurement import TokenValues
from attnres_lens.hooks.measure.sampling import smallest
from attnres_lens.statistics import SIDE_STATISTICS


class MedianTokens:
    """Keeps the same tokens as `merge`, which would copy all of them for every batch, and so need twice the memory."""

    def __init__(self) -> None:
        self._kept: TokenValues | None = None
        self._count = 0
        self._side_widths: dict[str, int] = {}

    def add(self, tokens: TokenValues) -> None:
        """Take in one pass's tokens. Once the room is full, those with smaller keys push others out."""
        is_side = {name: name.endswith(tuple(SIDE_STATISTICS)) for name in tokens.statistics}
        self._side_widths = {name: values.shape[1] for name, values in tokens.statistics.items() if is_side[name]}
        needed = replace(tokens, statistics={name: tokens.statistics[name] for name in is_side if not is_side[name]})
        new = map_tensors(lambda rows: rows[tokens.real].cpu(), needed)
        if self._kept is None:
            self._kept = map_tensors(lambda rows: rows.new_empty(merging.MEDIAN_TOKENS, *rows.shape[1:]), new)

        keys = torch.cat([self._kept.key[: self._count], new.key])
        stays = torch.zeros(len(keys), dtype=torch.bool, device="cpu")
        stays[smallest(keys, merging.MEDIAN_TOKENS)] = True
        comes_in, count = stays[self._count :], int(stays.sum())
        freed = torch.cat([(~stays[: self._count]).nonzero()[:, 0], torch.arange(self._count, count, device="cpu")])
        map_tensors(lambda kept, rows: kept.index_copy_(0, freed, rows[comes_in]), self._kept, new)
        self._count = count

    def values(self) -> TokenValues:
        """Return the kept tokens. No median of a side statistic is used, so those are zeros that take no memory."""
        kept = map_tensors(lambda rows: rows[: self._count], self._kept)
        zero: Tensor = torch.zeros((), device="cpu")
        sides = {name: zero.expand(self._count, width) for name, width in self._side_widths.items()}
        return replace(kept, statistics=kept.statistics | sides)
