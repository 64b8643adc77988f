"""Whether a traced model weighs its blocks by a softmax, and over which values."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from attnres_lens.hooks.discovery.mixes import Mixes
from attnres_lens.hooks.discovery.queries import QUERY_MARGIN, FoundQuery, find_query
from attnres_lens.hooks.measure.rows import Weights, block_weights, fits_softmax

COMMON_EPS = (1e-6, 1e-5, 1e-8, float(np.finfo(np.float32).eps), 1e-12, 0.0)


@dataclass(frozen=True)
class FoundSoftmax:
    """What is known of a model in which most readers weigh blocks by a softmax."""

    value_eps: float | None
    """The eps of the norm on the values, if they have one."""
    holds: list[bool]
    """For each reader, whether it is one of those."""
    queries: list[FoundQuery | None]

    @property
    def miss(self) -> float:
        return sum(query.miss if query else QUERY_MARGIN for query in self.queries)


class SoftmaxTest:
    """Tests a trace's rows against a softmax over the given blocks.

    With `is_stated`, the user says that there is one, which settles what a norm would leave in doubt.
    """

    def __init__(self, mixes: Mixes, blocks: Sequence[str], is_stated: bool = False) -> None:
        self._mixes, self._blocks, self._is_stated = mixes, blocks, is_stated
        self._sums, self._rms = mixes.block_sums(blocks), mixes.block_rms(blocks)
        self._measured = [
            index
            for index, row in enumerate(mixes.rows)
            if blocks[mixes.n_seen[index] - 1] != blocks[0] and np.isfinite(row.value).all(axis=1).any()
        ]
        """The readers that have a choice of blocks, and whose rows are known."""
        self.in_doubt = False
        """The rows may be a softmax, but norms hide whether they are."""
        candidates = filter(None, [self._with_values(None), self._with_values(self._best_eps())])
        self.softmax = min(candidates, key=lambda found: (-sum(found.holds), found.miss), default=None)

    def _with_values(self, value_eps: float | None) -> FoundSoftmax | None:
        """Try a softmax over the blocks as they are, or over blocks that are normalised with this eps."""
        mixes = self._mixes
        holds = [self._may_hold(index, value_eps) for index in range(len(mixes.rows))]
        fitting = [index for index in self._measured if holds[index]]
        if not fitting or 2 * len(fitting) < len(self._measured):
            return None
        queries: list[FoundQuery | None] = [None] * len(holds)
        for index in fitting:
            queries[index] = find_query(mixes, index, self._alpha(index, value_eps), self._blocks, self._sums)

        # Behind a norm, any positive row can be scaled to a sum of 1, so only a query proves a softmax. Even then, a
        # bias on a block's logit cannot be told from a factor on its value, as when blocks are averaged.
        hidden = [index for index in fitting if mixes.readers[index].view.normed]
        self.in_doubt = len(hidden) == len(fitting)
        for index in hidden:
            query = queries[index]
            holds[index] = self._is_stated or (query is not None and not query.has_bias)
        if not any(queries) and (self.in_doubt or self._is_recurrence(fitting)):
            return None
        return FoundSoftmax(value_eps, holds, queries)

    def _alpha(self, index: int, value_eps: float | None) -> Weights:
        alpha = block_weights(self._mixes.rows[index], self._blocks, self._rms, value_eps)
        return alpha.over(alpha.total()) if self._mixes.readers[index].view.normed else alpha

    def _may_hold(self, index: int, value_eps: float | None) -> bool:
        mixes, alpha = self._mixes, self._alpha(index, value_eps)
        if mixes.readers[index].carries:
            return False
        if alpha.value.shape[1] == 1 or not np.isfinite(alpha.value).all(axis=1).any():
            return True
        is_plain_sum = mixes.readers[index].view.normed and not mixes.shapes[index].differs(1.0, mixes.slack).any()
        has_choice = alpha.differs(0.0, mixes.slack).sum() > 1
        return has_choice and not is_plain_sum and fits_softmax(mixes.rows[index], alpha, self._blocks, mixes.slack)

    def _best_eps(self) -> float:
        """Return the eps with which normalised values come closest to a sum of 1."""

        def miss(eps: float) -> float:
            totals = [block_weights(row, self._blocks, self._rms, eps).total().value for row in self._mixes.rows[1:]]
            gaps = np.abs(np.array(totals) - 1)
            gaps = gaps[gaps < 0.5]
            return float(np.quantile(gaps, 0.75)) if gaps.size else np.inf

        misses = {eps: miss(eps) for eps in COMMON_EPS}
        return next(eps for eps in COMMON_EPS if not misses[eps] > 2 * min(misses.values()))

    def _is_recurrence(self, readers: Sequence[int]) -> bool:
        """Return whether each reader keeps the proportions of the one before, and those depend on the token.

        A gated stream (Highway) does, and its rows sum to 1 without being a softmax.
        """
        mixes = self._mixes
        any_varies = False
        for earlier, later in pairwise(readers):
            old, new = mixes.rows[earlier], mixes.rows[later][: mixes.n_seen[earlier]]
            old, new = old.over(old.total()), new.over(new.total())
            if old.differs(new, mixes.slack).any():
                return False
            any_varies |= mixes.varies(old)
        return any_varies
