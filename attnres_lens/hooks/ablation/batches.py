"""An ablation over several batches, which gives what one large batch would. One batch is in memory at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from attnres_lens.errors import InputError
from attnres_lens.hooks.ablation.edits import EdgeEstimates, Removal, Replacement, estimate_edges
from attnres_lens.hooks.ablation.passes import MixingEdit
from attnres_lens.hooks.ablation.trials import AblationTrials, SequenceLoss
from attnres_lens.hooks.core.losses import Batch
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.intervals import interval_over_documents

SECONDS_BEFORE_PROGRESS_BAR = 5


class LossChange(NamedTuple):
    """The mean change in loss, and the two ends of its 95% interval."""

    mean: float
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Outcome:
    """What some edits did, over all batches."""

    loss_changes: list[LossChange]
    output_changes: Float[np.ndarray, "edit source"]
    """The mean over tokens of each source's ‖v′ − v‖ / ‖v‖."""
    loss: float
    """Without any edit."""
    n_sequences: int


class BatchTrials:
    """Pools the trials of each batch.

    Args:
        model: The model, without wrappers.
        wiring: Its full table of readers and sources.
        batches: Reads the input from its start, each time it is called.
        loss: The user's own loss, if any.
    """

    def __init__(
        self, model: nn.Module, wiring: Wiring, batches: Callable[[], Iterable[Batch]], loss: SequenceLoss | None
    ) -> None:
        self._model, self.wiring, self._batches, self._loss = model, wiring, batches, loss
        opening = batches()
        self._is_one_batch = isinstance(opening, Sized)
        self.first = next(self._trials_of(opening))

    def _each(self) -> Iterator[AblationTrials]:
        return iter([self.first]) if self._is_one_batch else self._trials_of(self._batches())

    def _trials_of(self, batches: Iterable[Batch]) -> Iterator[AblationTrials]:
        is_empty = True
        for batch in batches:
            # A corpus's batch of one-token documents has no next-token loss, and beside others would add none.
            if self._is_one_batch or self._loss is not None or batch.targets is None or batch.largest_target >= 0:
                is_empty = False
                yield AblationTrials(self._model, self.wiring, batch, self._loss)
        if is_empty:
            raise InputError("The next-token loss needs a document of at least two tokens.")

    def stand_ins(self, how: Replacement) -> list[Float[Tensor, " d"]]:
        """Return what takes each source's place: its mean over all real tokens, or else zero."""
        if how != "mean":
            return [torch.zeros_like(source[0]) for source in self.first.sources]
        sums, n_tokens = torch.zeros(()), 0
        for trials in self._each():
            sums = sums + torch.stack([source.sum(dim=0) for source in trials.sources])
            n_tokens += trials.n_tokens
        return list(sums / n_tokens)

    def mean_alphas(self) -> dict[int, Float[Tensor, "head block"]]:
        """Return the mean weights of each reader that has a choice, by the reader's index."""
        sums: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))
        counts: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))
        for trials in self._each():
            for state in trials.reader_states:
                if state.has_choice:
                    sums[state.index] = sums[state.index] + state.alpha.nansum(dim=0)
                    counts[state.index] = counts[state.index] + (~state.alpha.isnan()).sum(dim=0)
        return {index: total / counts[index] for index, total in sums.items()}

    def edge_estimates(self, removal: Removal, n_columns: int) -> EdgeEstimates:
        """Return what is known of each edge without running it."""
        sums, totals = np.zeros(()), np.zeros(3)
        for trials in self._each():
            own = estimate_edges(trials.reader_states, trials.reader_gradients(), removal, n_columns)
            counts = np.array([trials.counts.sum(), trials.n_tokens, trials.n_tokens])
            sums = sums + counts[:, None, None] * np.stack([own.loss_change, own.weight, own.size])
            totals += counts
        return EdgeEstimates(*(sums / totals[:, None, None]))

    def run(self, edits: Sequence[MixingEdit]) -> Outcome:
        """Run every edit on every batch."""
        loss_changes, counts = [], []
        output_changes, summed_loss, n_tokens = np.zeros(()), 0.0, 0
        for trials in self._each():
            progress = tqdm(edits, unit="edit", delay=SECONDS_BEFORE_PROGRESS_BAR, leave=False, disable=None)
            effects = [trials.effect(edit) for edit in progress]
            loss_changes.append(np.reshape([effect.loss_changes for effect in effects], (-1, len(trials.counts))))
            output_changes = output_changes + np.array([effect.output_changes for effect in effects])
            counts.append(trials.counts)
            summed_loss += trials.summed_loss
            n_tokens += trials.n_tokens
        all_counts, all_changes = np.concatenate(counts), np.concatenate(loss_changes, axis=1)
        if not self.first.scores_each_sequence:  # batches are no units for an interval
            all_counts, all_changes = all_counts.sum(keepdims=True), all_changes.sum(axis=1, keepdims=True)
        return Outcome(
            loss_changes=[_mean_with_interval(changes, all_counts) for changes in all_changes],
            output_changes=output_changes / n_tokens,
            loss=summed_loss / float(all_counts.sum()),
            n_sequences=len(all_counts),
        )


def _mean_with_interval(changes: np.ndarray, counts: np.ndarray) -> LossChange:
    """Return the change per token, given each sequence's summed change and its number of tokens.

    The sequences are the independent units of the interval, and each counts by its tokens, as in the mean loss.
    """
    mean = float(changes.sum() / counts.sum())
    if len(counts) < 2 or not math.isfinite(mean):
        return LossChange(mean)
    low, high = interval_over_documents(changes[:, None], counts[:, None])
    return LossChange(mean, float(low[0]), float(high[0]))
