"""What an audit measures: the same model with random, zeroed and its own mixing parameters."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.mixes import Mixes
from attnres_lens.hooks.discovery.resolution import measure
from attnres_lens.hooks.measure.rows import Weights, block_weights, collapse
from attnres_lens.schema import FINAL


class Evidence:
    """A model's mixing matrix under random stand-ins for its weights. Further traces are made when they are needed."""

    def __init__(self, model: nn.Module, call: Call, wiring: Wiring | None, stack: str | None = None) -> None:
        self._model, self._call = model, call
        self.wiring, self.mixes = measure(model, call, wiring, stack=stack)
        self.slack = self.mixes.slack
        self.names = [reader.name for reader in self.wiring.readers]
        self.sources = [source.name for source in self.wiring.sources]
        given_blocks = self.wiring.blocks
        self.block_size, self.blocks = (
            (self.wiring.block_size, given_blocks) if given_blocks else self.mixes.find_blocks()
        )

    @cached_property
    def unexplained(self) -> list[str]:
        """The readers that are no weighted sum of the sources."""
        return [name for name, explained in zip(self.names, self.mixes.explained, strict=True) if not explained]

    @cached_property
    def rows(self) -> dict[str, Weights]:
        """The measured rows, each up to its newest source. Behind a norm, the embedding's coefficient is taken as 1."""
        rows = {}
        for reader, row, shape in zip(self.wiring.readers, self.mixes.rows, self.mixes.shapes, strict=True):
            if reader.normed:
                reads_embedding = shape[:1].differs(0.0, self.slack / 100).any()
                row = row.over(row[:1]) if reads_embedding else shape
            if np.isfinite(row.value).all(axis=1).mean() >= 0.5:
                rows[reader.name] = row[: self.sources.index(reader.newest) + 1] if reader.newest else row
        return rows

    @cached_property
    def inner(self) -> dict[str, Weights]:
        """The rows of the sublayers that have more than one source to mix."""
        return {name: row for name, row in self.rows.items() if name != FINAL and row.value.shape[1] > 1}

    @cached_property
    def dynamic(self) -> bool:
        """Whether the sublayers' weights depend on the token, apart from any normalising of values."""
        weights = self.shares(self.mixes) if self.wiring.softmax else self.inner
        return any(self.mixes.varies(weights[name]) for name in self.inner)

    @cached_property
    def mixers(self) -> dict[str, list[str]]:
        """Each reader's own parameters."""
        return dict(zip(self.names, map(self.mixes.mixer_parameters, self.mixes.readers), strict=True))

    @property
    def final_has_no_query(self) -> bool:
        """Whether the sublayers have mixing parameters of their own, and the final reader at most the last one's."""
        *earlier, last = (set(parameters) for name, parameters in self.mixers.items() if name != FINAL)
        only_of_last = set() if last in earlier else last
        return bool(last) and set(self.mixers[FINAL]) <= only_of_last

    def may_be_softmax(self, name: str) -> bool:
        """Return whether a reader's weights sum to 1, either as they are or with the embedding also inside block 1."""
        index = self.names.index(name)
        if self.wiring.softmax or self.wiring.readers[index].normed:
            return True
        weights = collapse(self.mixes.rows[index], self.blocks)
        without_first_block = weights[[0, *range(2, weights.value.shape[1])]]
        return not all(row.total().differs(1.0, self.slack).any() for row in (weights, without_first_block))

    def shares(self, mixes: Mixes) -> dict[str, Weights]:
        """Return each block's share of the weights, for every measured reader."""
        rms = mixes.block_rms(self.blocks)
        shares = {}
        for name, row in zip(self.names, mixes.rows, strict=True):
            if name in self.rows:
                weights = block_weights(row, self.blocks, rms, self.wiring.value_eps)
                shares[name] = weights.over(weights.total())
        return shares

    @cached_property
    def at_zero(self) -> dict[str, Weights]:
        """The shares once all mixing parameters are zero, which counts how often each block enters the softmax."""
        return self._with_mixers(torch.zeros_like)

    @cached_property
    def as_given(self) -> dict[str, Weights]:
        """The shares under the model's own mixing parameters."""
        return self._with_mixers(lambda weight: weight)

    def _with_mixers(self, change: Callable[[Tensor], Tensor]) -> dict[str, Weights]:
        overrides = {name: change for mixer in self.mixers.values() for name in mixer}
        _, mixes = measure(self._model, self._call, replace(self.wiring, softmax=False), overrides)
        return self.shares(mixes)
