"""Whether a traced model weighs blocks by a softmax: which blocks, with which queries, and over what values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from attnres_lens.hooks.core.blocks import spans
from attnres_lens.hooks.core.wiring import block_name
from attnres_lens.hooks.discovery.graph import walk_back
from attnres_lens.hooks.discovery.stream_trace import StreamTrace
from attnres_lens.hooks.discovery.structure import Read, Structure
from attnres_lens.hooks.measure.rows import Weights, block_weights, fits_softmax
from attnres_lens.hooks.measure.solver import solve
from attnres_lens.schema import EMBED

COMMON_EPS = (1e-6, 1e-5, 1e-8, float(np.finfo(np.float32).eps), 1e-12, 0.0)
MAX_PAIRED = 8  # among more parameters than this, a gain is paired only with the vectors of its own module
QUERY_MARGIN = 0.03  # allows for another eps in the key norm; a wrong product misses by a tenth or more


@dataclass(frozen=True)
class Query:
    parameters: tuple[str, ...]
    """Empty if a wiring cannot name them."""
    scale: float
    miss: float
    """The relative error of the logits that it predicts."""


@dataclass(frozen=True)
class Softmax:
    value_eps: float | None
    holds: list[bool]
    """For each reader."""
    queries: list[Query | None]


class Mixes:
    """The mixing matrix of a trace, per token."""

    def __init__(self, scene: StreamTrace, structure: Structure) -> None:
        self.scene, self.structure = scene, structure
        self.reads = structure.reads
        self.in_doubt = False
        """Set by `find_softmax` if the rows may be a softmax, and norms hide whether they are."""
        self.slack = 10 * scene.tolerance if scene.tolerance < 1e-3 else scene.tolerance
        self._sources = [scene.values(it) for it in structure.sources]
        self.n_seen = [max(1, sum(it.time <= read.sighting.time for it in structure.sources)) for read in self.reads]
        fit = solve(
            self._sources,
            [it.view.values for it in self.reads],
            self.n_seen,
            normed=[it.view.normed for it in self.reads],
        )
        arrays = {name: value.numpy() for name, value in vars(fit).items()}
        self.explained = [not it > scene.tolerance for it in np.median(arrays["unexplained"], axis=0)]
        rows = [Weights.of(arrays, reader, n_seen) for reader, n_seen in enumerate(self.n_seen)]
        self.rows = [row if fine else row.blanked() for row, fine in zip(rows, self.explained, strict=True)]

    @cached_property
    def shapes(self) -> list[Weights]:
        """Each row without its scale, which is all that a reader behind a norm shows."""
        return [row.relative() for row in self.rows]

    def varies(self, weights: Weights) -> bool:
        """Whether any of the weights depends on the token."""
        neighbours = Weights(np.roll(weights.value, 1, axis=0), np.roll(weights.error, 1, axis=0))
        return bool(weights.differs(neighbours, self.slack).any())

    def block_sums(self, blocks: Sequence[str]) -> np.ndarray:
        """[token, source, d]: the block's running sum once each source is added."""
        stacked = torch.stack(self._sources, dim=1)
        return torch.cat([stacked[:, span].cumsum(dim=1) for span in spans(blocks)], dim=1).numpy()

    def block_rms(self, blocks: Sequence[str]) -> np.ndarray:
        return np.sqrt((self.block_sums(blocks) ** 2).mean(axis=-1))

    def find_blocks(self) -> tuple[int | None, list[str]]:
        """The block size if there is a regular one, and each source's block."""
        n_sources = len(self._sources)
        starts: dict[int, bool] = {}  # whether a source begins a block, where any reader tells
        for shape in self.shapes:
            steps = shape[1:].differs(shape[:-1], self.slack)
            known = np.isfinite(shape.value).mean(axis=0) > 0.5
            for index in np.flatnonzero(known[1:] & known[:-1]).tolist() if steps.any() else []:
                starts[index + 1] = starts.get(index + 1, False) or bool(steps[index])
        if not starts:  # uniform weights hide the boundaries, but 1 / M counts the blocks
            counts = {n: 1 / np.median(row.value[:, 0]) for n, row in zip(self.n_seen, self.rows, strict=True)}
            starts = {n - 1: counts[n] - counts[n - 1] > 0.5 for n in counts if n - 1 in counts}
        for size in range(1, n_sources):
            if all(begins == ((index - 1) % size == 0) for index, begins in starts.items()):
                return size, [block_name(index, size) for index in range(n_sources)]
        numbers = np.cumsum([not starts.get(1, True), *(starts.get(index, False) for index in range(1, n_sources))])
        return None, [f"block.{number}" if number else EMBED for number in numbers]

    def find_softmax(self, blocks: Sequence[str]) -> Softmax | None:
        """None unless most readers with a choice of blocks weigh them by a softmax."""
        sums, rms = self.block_sums(blocks), self.block_rms(blocks)
        choosing = [index for index, n_seen in enumerate(self.n_seen) if blocks[n_seen - 1] != blocks[0]]
        measured = [index for index in choosing if np.isfinite(self.rows[index].value).all(axis=1).any()]
        candidates = []
        for value_eps in (None, self._best_eps(blocks, rms)):
            holds = [self._holds(index, blocks, rms, value_eps) for index in range(len(self.rows))]
            good = [index for index in measured if holds[index]]
            if 2 * len(good) < len(measured) or not good:
                continue
            queries = [
                self._query(read, self._alpha(index, blocks, rms, value_eps), blocks, sums) if index in good else None
                for index, read in enumerate(self.reads)
            ]
            # Any positive row behind a norm can be scaled to a sum of 1, and a Highway's rows have that sum too.
            self.in_doubt = all(self.reads[index].view.normed for index in good)
            if any(queries) or not (self.in_doubt or self._is_recurrence(good)):
                for index in good:
                    holds[index] = queries[index] is not None or not self.reads[index].view.normed
                miss = sum(it.miss if it else QUERY_MARGIN for it in queries)
                candidates.append(((-sum(holds), miss), Softmax(value_eps, holds, queries)))
        return min(candidates, key=lambda it: it[0])[1] if candidates else None

    def _alpha(self, index: int, blocks: Sequence[str], rms: np.ndarray, value_eps: float | None) -> Weights:
        alpha = block_weights(self.rows[index], blocks, rms, value_eps)
        return alpha.over(alpha.total()) if self.reads[index].view.normed else alpha

    def _holds(self, index: int, blocks: Sequence[str], rms: np.ndarray, value_eps: float | None) -> bool:
        alpha, shape = self._alpha(index, blocks, rms, value_eps), self.shapes[index]
        if alpha.value.shape[1] == 1 or not np.isfinite(alpha.value).all(axis=1).any():
            return True
        is_plain_sum = self.reads[index].view.normed and not shape.differs(1.0, self.slack).any()
        has_choice = alpha.differs(0.0, self.slack).sum() > 1
        return has_choice and not is_plain_sum and fits_softmax(self.rows[index], alpha, blocks, self.slack)

    def _best_eps(self, blocks: Sequence[str], rms: np.ndarray) -> float:
        """The eps with which normalised values come closest to a sum of 1."""

        def miss(eps: float) -> float:
            totals = [block_weights(row, blocks, rms, eps).total().value for row in self.rows[1:]]
            gaps = np.abs(np.array(totals) - 1)
            gaps = gaps[gaps < 0.5]
            return float(np.quantile(gaps, 0.75)) if gaps.size else np.inf

        best = min(map(miss, COMMON_EPS))
        return next(eps for eps in COMMON_EPS if not miss(eps) > 2 * best)

    def _is_recurrence(self, readers: Sequence[int]) -> bool:
        """Whether each reader keeps the token-dependent proportions of the one before, as a gated stream does."""
        pairs = [(self.rows[a], self.rows[b][: self.n_seen[a]]) for a, b in pairwise(readers)]
        shares = [(old.over(old.total()), new.over(new.total())) for old, new in pairs]
        return any(self.varies(old) for old, _ in shares) and not any(
            old.differs(new, self.slack).any() for old, new in shares
        )

    def mixer_parameters(self, read: Read) -> list[str]:
        """The parameters between the sources and a reader."""
        others = {it.edge for it in self.structure.sources} | {it.sighting.edge for it in self.reads}
        if read.sighting.edge in {it.edge for it in self.structure.sources}:
            return []
        names = self.scene.parameters(walk_back(read.sighting.edge, others.__contains__).leaves)
        return sorted(set(names) - {read.view.gain, read.view.bias})

    def _query(self, read: Read, alpha: Weights, blocks: Sequence[str], sums: np.ndarray) -> Query | None:
        """The product of parameters that gives these weights, apart from any fixed bias per block."""
        n_seen = self.n_seen[self.reads.index(read)]
        keys = sums[:, [span.stop - 1 for span in spans(blocks[:n_seen])]]
        read_blocks = np.flatnonzero(alpha.differs(0.0, self.slack / 100)).tolist()
        keys, alpha = keys[:, read_blocks], alpha[read_blocks]
        tokens = (alpha.value > 30 * alpha.error).all(axis=1)
        if tokens.sum() < 3 or not self.varies(alpha):
            return None

        def centred(logits: np.ndarray) -> np.ndarray:
            logits = logits - logits.mean(axis=1, keepdims=True)
            return logits - logits.mean(axis=0)

        keys, observed = keys[tokens], centred(np.log(alpha.value[tokens]))
        keys = keys / np.sqrt((keys**2).mean(axis=-1, keepdims=True) + 1e-6)
        names, vectors = self._products(read)
        if not names:
            return None
        predicted = np.stack([centred(it).ravel() for it in np.moveaxis(keys @ vectors.T, -1, 0)])
        scales = predicted @ observed.ravel() / (predicted**2).sum(axis=1)
        misses = np.linalg.norm(scales[:, None] * predicted - observed.ravel(), axis=1) / np.linalg.norm(observed)
        best = int(np.nan_to_num(misses, nan=np.inf).argmin())
        if not misses[best] < QUERY_MARGIN:
            return None
        scale = next((it for it in (1.0, self.scene.width**-0.5) if abs(scales[best] / it - 1) < QUERY_MARGIN), None)
        return Query(names[best], scale or float(f"{scales[best]:.3g}"), float(misses[best]))

    def _products(self, read: Read) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """Each vector among the reader's parameters, alone and times each gain.

        A column of a matrix, or a gain of 1 + w, can prove a softmax but has no name in a wiring.
        """
        own = [*self.mixer_parameters(read), *filter(None, [read.view.gain])]
        groups: dict[str, list[str]] = {}
        for name in own:
            groups.setdefault(name.rpartition(".")[0] if len(own) > MAX_PAIRED else "", []).append(name)
        choices = [it for group in groups.values() for it in self._factors(group)]
        names = [tuple(sorted(name for name, _ in it if name)) for it in choices]
        names = [named if len(named) == len(it) else () for named, it in zip(names, choices, strict=True)]
        return names, np.array([np.prod([vector for _, vector in it], axis=0) for it in choices])

    def _factors(self, names: list[str]) -> list[list[tuple[str | None, np.ndarray]]]:
        width = self.scene.width
        parts: list[tuple[str | None, np.ndarray]] = []
        gains: list[tuple[str | None, np.ndarray]] = []
        for name in names:
            weight = self.scene.trace.weights[name].detach().cpu().double().numpy()
            if weight.size == width:
                parts += [(name, weight.ravel())]
                gains += [(name, weight.ravel()), (None, 1 + weight.ravel())]
            elif weight.shape[-1:] == (width,) and weight.size != width**2:
                parts += [(f"{name}[{index}]", row) for index, row in enumerate(weight.reshape(-1, width))]
            elif weight.ndim == 2 and len(weight) == width != weight.shape[1]:
                parts += [(None, column) for column in weight.T]
        gains = gains[: 2 * MAX_PAIRED]
        return [[it] for it in parts] + [[it, gain] for it in parts for gain in gains if it[1] is not gain[1]]

    def zeroes_the_past(self) -> list[int]:
        """Readers that take nothing from the embedding: the sign of sources hooked after their residual add."""
        return [
            index
            for index, row in enumerate(self.rows)
            if self.n_seen[index] > 1
            and np.isfinite(row.value[:, 0]).any()
            and not row[:1].differs(0.0, self.slack).any()
        ]
