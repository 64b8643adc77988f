"""How the ranks' reports of a step become one, at a cost that does not grow with their number.

First a summary goes up a tree of the ranks, with the smallest keys. Every rank then learns which of its tokens will be
in the record's samples, and drops the others. What is left goes up the tree through `merge`, so that all ranks together
send about one record.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from jaxtyping import Int
from torch import Tensor

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.fitting import needed_vectors
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.merging import MEDIAN_TOKENS, join_stages, merge, up_to_keys
from attnres_lens.hooks.measure.sampling import PADDING
from attnres_lens.hooks.measure.solving import solved
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.gradient_shares import GradientShares, whole_vectors
from attnres_lens.hooks.recording.parallel.held_parameters import HeldVectors
from attnres_lens.hooks.recording.parallel.layout import MESH_HINT, Layout
from attnres_lens.hooks.recording.parallel.pieces import UNSPLIT, join_pieces
from attnres_lens.hooks.recording.parallel.stages import Stage
from attnres_lens.hooks.recording.step_report import StepReport

#: Where medians cannot be exact, the ranks send this many tokens for them. The writer's memory grows with it.
MEDIAN_TOKENS_OF_RANKS = 8_192


@dataclass(frozen=True)
class Summary:
    """All that some ranks have to say about a step, apart from their measurements."""

    gradients: GradientShares
    late_gradients: GradientShares
    """As the step ended, by when the loop may have reduced them itself."""
    vectors: HeldVectors
    flags: frozenset[str]
    """Each is true of at least one rank."""
    n_real: float
    """The tokens trained on; NaN if they are not known."""
    n_slots: float
    n_sequences: dict[int, int]
    """For each part of the batch."""
    keys: Int[Tensor, " token"]
    """The smallest, in order."""
    token_digests: frozenset[bytes]
    weight_digests: frozenset[bytes]
    """Of each kind of digest two at most are kept, which is enough to tell whether the ranks differ."""


@dataclass(frozen=True)
class WholeStep:
    """What the writing rank makes a record from."""

    own: StepReport
    summary: Summary
    measurement: Measurement | None
    """Of the training batch, solved."""
    is_pipeline: bool


@dataclass(frozen=True)
class _Verdict:
    """What every rank learns from the whole summary."""

    sample_key: int
    median_key: int
    first_sequences: dict[int, int]
    vectors: dict[str, Tensor]


@dataclass(frozen=True)
class Meeting:
    """The ranks' way to one record.

    Args:
        layout: This rank's place.
        plan: The stages of its pipeline, if there is one.
        wiring: The whole model's, under a pipeline.
        sample_size: How many tokens the mixing is solved on, over all ranks.
    """

    layout: Layout
    plan: Sequence[Stage]
    wiring: Wiring | None
    sample_size: int

    def hold(self, conversation: Conversation, report: StepReport) -> WholeStep | None:
        """Take part with this rank's report, which is on the host. Return the whole step on the writing rank."""
        if self._repeats_another_rank(conversation, report):
            report = replace(report, passes={})
        summary = conversation.reduce("summary", self._summary_of(report), self._joined)
        verdict = conversation.broadcast("verdict", None if self.layout.rank else self._verdict_on(summary, report))
        own = self._own_tokens(conversation, report, verdict)
        measurement = conversation.reduce_at_once("tokens", own, self._merged)
        if self.layout.rank:
            return None
        if measurement is not None:
            measurement = replace(measurement, n_sequences=torch.tensor(sum(summary.n_sequences.values())))
        return WholeStep(report, summary, measurement, bool(self.plan))

    def _repeats_another_rank(self, conversation: Conversation, report: StepReport) -> bool:
        """Expert-parallel ranks may each have tokens of their own, or all the same ones, which then count once."""
        earlier, later = self.layout.neighbour("ep", -1), self.layout.neighbour("ep", 1)
        if later is not None:
            conversation.send(later, "same tokens?", _token_digest(report))
        return earlier is not None and conversation.receive(earlier, "same tokens?") == _token_digest(report)

    def _summary_of(self, report: StepReport) -> Summary:
        training, first = report.training, report.passes.get(0)
        n_real = n_slots = 0.0
        if first is not None:
            n_real, n_slots = float(first.totals.n_real), first.totals.n_slots
        elif report.is_beside_probe:
            size = report.size
            n_real, n_slots = (math.nan, math.nan) if size is None else (float(size.n_real), size.n_slots)
        flags = {"without backward": training is None}
        if training is not None:
            is_plain = {facts.copy for reading in training.readings for facts in reading.facts} == {UNSPLIT}
            flags |= {"with backward": True, "scaled": training.is_scaled, "plain weights": is_plain}
            flags |= {"zeroed": bool(training.were_zeroed), "partial": bool(training.are_partial)}
        vectors = HeldVectors({}, {})
        for held in report.vectors:
            vectors = _joined_vectors(vectors, held)
        weights = [] if report.weights_sample is None else [_digest(report.weights_sample)]
        return Summary(
            gradients=GradientShares.of(training.readings if training else [], self.layout),
            late_gradients=GradientShares.of(training.late_readings if training else [], self.layout),
            vectors=vectors,
            flags=frozenset(flag for flag, holds in flags.items() if holds),
            n_real=n_real,
            n_slots=n_slots,
            n_sequences={} if first is None else {self.layout.batch_part: int(first.n_sequences)},
            keys=self._smallest([] if first is None else [_keys_of(first, self.sample_size)]),
            token_digests=frozenset([] if first is None else [_token_digest(report)]),
            weight_digests=frozenset(weights),
        )

    def _smallest(self, keys: list[Tensor]) -> Tensor:
        joined = torch.cat([torch.zeros(0, dtype=torch.int64, device="cpu"), *keys])
        return joined.sort().values[: max(MEDIAN_TOKENS, self.sample_size)]

    def _joined(self, one: Summary, other: Summary) -> Summary:
        return Summary(
            gradients=one.gradients.joined(other.gradients),
            late_gradients=one.late_gradients.joined(other.late_gradients),
            vectors=_joined_vectors(one.vectors, other.vectors),
            flags=one.flags | other.flags,
            n_real=one.n_real + other.n_real,
            n_slots=one.n_slots + other.n_slots,
            n_sequences=one.n_sequences | other.n_sequences,
            keys=self._smallest([one.keys, other.keys]),
            token_digests=frozenset(sorted(one.token_digests | other.token_digests)[:2]),
            weight_digests=frozenset(sorted(one.weight_digests | other.weight_digests)[:2]),
        )

    def _verdict_on(self, summary: Summary, report: StepReport) -> _Verdict:
        is_one_model = len(summary.token_digests) == 1 and len(summary.weight_digests) > 1
        if is_one_model and self.layout.description is None and "plain weights" in summary.flags:
            raise LostStep(f"The ranks have the same tokens and different weights, as parts of one model. {MESH_HINT}")

        def key_of_last(count: int) -> int:
            return int(summary.keys[count - 1]) if len(summary.keys) >= count else PADDING - 1

        parts = sorted(summary.n_sequences)
        starts = accumulate((summary.n_sequences[part] for part in parts), initial=0)
        wiring = self.wiring or next((measurement.wiring for measurement in report.passes.values()), None)
        needed = [] if wiring is None else needed_vectors(wiring)
        vectors = whole_vectors(summary.vectors) if needed else {}
        return _Verdict(
            key_of_last(self.sample_size),
            key_of_last(MEDIAN_TOKENS if summary.n_real <= MEDIAN_TOKENS else MEDIAN_TOKENS_OF_RANKS),
            dict(zip(parts, starts, strict=False)),
            {name: vectors[name] for name in needed},
        )

    def _own_tokens(self, conversation: Conversation, report: StepReport, verdict: _Verdict) -> Measurement | None:
        """Return the solved measurement of this rank's tokens. The first stage's rank has that of its pipeline."""
        # Solving needs a token, even if none of this rank's is in the sample.
        passes = {number: self._cut(part, verdict, least=1) for number, part in report.passes.items()}
        measurement = self._whole_pipeline(conversation, passes) if self.plan else passes.get(0)
        if measurement is None:
            return None
        if measurement.sample.solution is None:
            measurement = solved(measurement, verdict.vectors)
        measurement = self._cut(measurement, verdict)
        # Ranks may share sequences, so these get their numbers here and not from `merge`.
        sequence = measurement.sample.sequence + verdict.first_sequences[self.layout.batch_part]
        return replace(
            measurement,
            sample=replace(measurement.sample, sequence=sequence),
            n_sequences=torch.tensor(0),
            total_loss_weight=measurement.total_loss_weight * report.loss_weight,
        )

    def _cut(self, measurement: Measurement, verdict: _Verdict, least: int = 0) -> Measurement:
        if self.layout.n_ranks == 1:
            return measurement
        return up_to_keys(measurement, verdict.sample_key, verdict.median_key, least)

    def _whole_pipeline(self, conversation: Conversation, passes: dict[int, Measurement]) -> Measurement | None:
        first_rank = self.plan[0].holdings.rank
        for number, measurement in passes.items():
            conversation.send(first_rank, ("stage", number), measurement)
        if 0 not in passes:
            return None
        with_taps = [(number, stage) for number, stage in enumerate(self.plan) if stage.has_taps]
        stages = [conversation.receive(stage.holdings.rank, ("stage", number)) for number, stage in with_taps]
        if not all(torch.equal(stage.tokens.key, stages[0].tokens.key) for stage in stages):
            raise LostStep("The stages of the pipeline did not see the same micro-batches.")
        assert self.wiring is not None
        return join_stages(stages, self.wiring)

    def _merged(self, of_ranks: list[Measurement | None]) -> Measurement | None:
        parts = [part for part in of_ranks if part is not None]
        return merge(parts, self.sample_size) if parts else None


def _joined_vectors(one: HeldVectors, other: HeldVectors) -> HeldVectors:
    return HeldVectors(join_pieces(one.pieces, other.pieces), one.rows | other.rows)


def _keys_of(measurement: Measurement, sample_size: int) -> Tensor:
    """Return the keys of whichever is larger: the tokens for solving, or those for the medians."""
    keys = measurement.sample.key if sample_size > MEDIAN_TOKENS else measurement.tokens.key
    return keys[keys < PADDING]


def _token_digest(report: StepReport) -> bytes:
    return b"".join(_digest(measurement.tokens.key) for measurement in report.passes.values())


def _digest(tensor: Tensor) -> bytes:
    return hashlib.blake2b(tensor.contiguous().numpy().tobytes(), digest_size=8).digest()
