"""The mixing matrix of a trace, token by token, and the blocks that it shows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.core.blocks import running_sums
from attnres_lens.hooks.core.wiring import block_name
from attnres_lens.hooks.discovery.graph import walk_back
from attnres_lens.hooks.discovery.stream_trace import node_of
from attnres_lens.hooks.discovery.structure import Structure, TracedReader
from attnres_lens.hooks.measure.carrying import carried_parameters, carry_sources
from attnres_lens.hooks.measure.rows import Weights, slack_for
from attnres_lens.hooks.measure.solver import Fit, solve
from attnres_lens.schema import EMBED


class Mixes:
    """Each reader's row of coefficients in one trace."""

    def __init__(self, structure: Structure, source_names: Sequence[str]) -> None:
        self.structure, self.tensors, self.source_names = structure, structure.tensors, source_names
        self.readers, self.n_seen = structure.readers, structure.n_seen
        self.slack = slack_for(self.tensors.tolerance)
        self._sources = [self.tensors.values(source) for source in structure.sources]
        fit = self.fit(self._sources, [self.tensors.values(reader.traced) for reader in self.readers])
        self.unexplained: list[float] = np.median(fit.unexplained.numpy(), axis=0).tolist()
        self.explained = [not left > self.tensors.tolerance for left in self.unexplained]
        """For each reader. One that sees too many sources to be solved counts as explained."""
        self.rows: list[Weights] = []
        for index, n_seen in enumerate(self.n_seen):
            row = Weights(fit.coefficient[:, index, :n_seen].numpy(), fit.error[:, index, :n_seen].numpy())
            self.rows.append(row if self.explained[index] else row.blanked())

    def fit(self, sources: Sequence[Tensor], readers: Sequence[Tensor]) -> Fit:
        """Solve for the mixing matrix, given the values of this structure's sources and readers."""
        views = [reader.view for reader in self.readers]
        readers = [self.tensors.undo(view, values) for view, values in zip(views, readers, strict=True)]
        fit = solve(sources, readers, self.n_seen, normed=[view.normed for view in views])
        carries = [reader.carries for reader in self.readers]
        vectors = {name: self.tensors.vector(name) for name in carried_parameters(carries, self.source_names)}
        return carry_sources(fit, dict(zip(self.source_names, sources, strict=True)), readers, carries, vectors)

    @cached_property
    def shapes(self) -> list[Weights]:
        """Each row without its scale, which is all that a reader behind a norm shows."""
        return [row.relative() for row in self.rows]

    def varies(self, weights: Weights) -> bool:
        """Return whether any of the weights depends on the token."""
        neighbours = Weights(np.roll(weights.value, 1, axis=0), np.roll(weights.error, 1, axis=0))
        return bool(weights.differs(neighbours, self.slack).any())

    def block_sums(self, blocks: Sequence[str]) -> Float[np.ndarray, "token source d"]:
        """Return, for each source, the sum of its block up to and including it."""
        return torch.stack(running_sums(self._sources, blocks), dim=1).numpy()

    def block_rms(self, blocks: Sequence[str]) -> Float[np.ndarray, "token source"]:
        """Return the RMS of each of `block_sums`."""
        return np.sqrt((self.block_sums(blocks) ** 2).mean(axis=-1))

    def find_blocks(self) -> tuple[int | None, list[str]]:
        """Return the block size if there is a regular one, and each source's block."""
        n_sources = len(self._sources)
        # A head may treat part of a block in its own way, so it counts only where no sublayer tells.
        n_inner = len(self.readers) - len(self.structure.final)
        starts = self._block_starts(self.shapes[n_inner:]) | self._block_starts(self.shapes[:n_inner])
        if not starts:  # uniform weights hide the boundaries, but 1 / M counts the blocks
            with np.errstate(divide="ignore", invalid="ignore"):
                counts = {n: 1 / np.median(row.value[:, 0]) for n, row in zip(self.n_seen, self.rows, strict=True)}
                starts = {n - 1: counts[n] - counts[n - 1] > 0.5 for n in counts if n - 1 in counts}
        for size in range(1, n_sources):
            if all(begins == ((index - 1) % size == 0) for index, begins in starts.items()):
                return size, [block_name(index, size) for index in range(n_sources)]
        embedding_is_in_first_block = not starts.get(1, True)
        numbers = np.cumsum([embedding_is_in_first_block, *(starts.get(index, False) for index in range(1, n_sources))])
        return None, [f"block.{number}" if number else EMBED for number in numbers]

    def _block_starts(self, shapes: Sequence[Weights]) -> dict[int, bool]:
        """Return whether a source begins a block, for the sources of which any of these rows tells."""
        starts: dict[int, bool] = {}
        for shape in shapes:
            steps = shape[1:].differs(shape[:-1], self.slack)
            if not steps.any():
                continue
            known = np.isfinite(shape.value).mean(axis=0) > 0.5
            for index in np.flatnonzero(known[1:] & known[:-1]).tolist():
                starts[index + 1] = starts.get(index + 1, False) or bool(steps[index])
        return starts

    def mixer_parameters(self, reader: TracedReader) -> list[str]:
        """Return the parameters between the sources and a reader."""
        sources = set(map(node_of, self.structure.sources))
        if node_of(reader.traced) in sources:
            return []
        ends = sources | {node_of(other.traced) for other in self.readers}
        names = self.tensors.parameters(walk_back([node_of(reader.traced)], ends.__contains__).leaves)
        return sorted(name for name in set(names) if name not in (reader.view.gain, reader.view.bias))

    def without_embedding(self) -> list[int]:
        """Return the readers that take nothing from the embedding, as when sources are hooked after their addition."""
        measured = [index for index, row in enumerate(self.rows) if np.isfinite(row.value[:, 0]).any()]
        mixing = [index for index in measured if self.n_seen[index] > 1 and not self.readers[index].carries]
        return [index for index in mixing if not self.rows[index][:1].differs(0.0, self.slack).any()]
