"""What an audit measures: the same model under generic, zeroed and its own mixing weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.resolution import measure
from attnres_lens.hooks.discovery.softmax_detection import Mixes
from attnres_lens.hooks.measure.rows import Weights, block_weights, collapse
from attnres_lens.schema import FINAL


class Evidence:
    def __init__(self, model: nn.Module, call: Call, wiring: Wiring | None, stack: str | None = None) -> None:
        self._model, self._call = model, call
        self.wiring, self.mixes = measure(model, call, wiring, stack=stack)
        self.slack = self.mixes.slack
        self.names = [row.name for row in self.wiring.readers]
        self.sources = [row.name for row in self.wiring.sources]
        size, blocks = self.mixes.find_blocks()
        self.block_size, self.blocks = (
            (self.wiring.block_size, self.wiring.blocks) if self.wiring.blocks else (size, blocks)
        )

    @cached_property
    def rows(self) -> dict[str, Weights]:
        """The measured rows, each up to its newest source. Behind a norm, the embedding's coefficient is taken as 1."""
        rows = {}
        for reader, row, shape in zip(self.wiring.readers, self.mixes.rows, self.mixes.shapes, strict=True):
            if reader.normed:
                row = row.over(row[:1]) if shape[:1].differs(0.0, self.slack / 100).any() else shape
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
        weights = self.alphas(self.mixes) if self.wiring.softmax else self.inner
        return any(self.mixes.varies(weights[name]) for name in self.inner)

    @cached_property
    def mixers(self) -> dict[str, list[str]]:
        """Each reader's own parameters."""
        return {
            name: self.mixes.mixer_parameters(read) for name, read in zip(self.names, self.mixes.reads, strict=True)
        }

    @property
    def final_has_no_query(self) -> bool:
        """The sublayers have mixing parameters of their own, and the final reader has at most the last one's."""
        *inner, last = (set(it) for name, it in self.mixers.items() if name != FINAL)
        return bool(last) and set(self.mixers[FINAL]) <= (last if last not in inner else set())

    def may_be_softmax(self, name: str) -> bool:
        """Whether a reader's weights sum to 1, either as they are or with the embedding also inside block 1."""
        index = self.names.index(name)
        if self.wiring.softmax or self.wiring.readers[index].normed:
            return True
        weights = collapse(self.mixes.rows[index], self.blocks)
        without_first = weights[[0, *range(2, weights.value.shape[1])]]
        return not all(it.total().differs(1.0, self.slack).any() for it in (weights, without_first))

    def alphas(self, mixes: Mixes) -> dict[str, Weights]:
        """Each block's share of a measured reader's weights."""
        rms = mixes.block_rms(self.blocks)
        weights = [block_weights(row, self.blocks, rms, self.wiring.value_eps) for row in mixes.rows]
        return {name: it.over(it.total()) for name, it in zip(self.names, weights, strict=True) if name in self.rows}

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
        return self.alphas(measure(self._model, self._call, replace(self.wiring, softmax=False), overrides)[1])
