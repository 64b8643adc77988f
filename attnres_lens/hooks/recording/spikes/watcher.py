"""One rank's watch over every step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from attnres_lens.analysis.losses import is_training_loss
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.measure.transfer import value_to_host
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel.conversations import Conversation, Mailbox
from attnres_lens.hooks.recording.ranks import Ranks
from attnres_lens.hooks.recording.run_feed import RunFeed
from attnres_lens.hooks.recording.spikes.gradient_moment import GradientMoment
from attnres_lens.hooks.recording.spikes.parts import part_numbers
from attnres_lens.hooks.recording.spikes.readings import ParameterReader, SampleLayout, WeightSample, update_squares
from attnres_lens.hooks.recording.spikes.replaying import Replayed, replay
from attnres_lens.hooks.recording.spikes.shares import StageShare, StepShare
from attnres_lens.hooks.recording.spikes.step_rows import LOGGED, RETURNED, StepRows
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.watched_model import WatchedModel

Masks = Tensor | Sequence[Tensor] | None

#: Whether the loss is logged before the weights move is looked at in this many first steps, and then this seldom.
FIRST_CHECKS, ORDER_CHECK = 8, 64


@dataclass
class WatchedStep:
    """What is kept of the latest step, until the next begins."""

    step: int
    mask: Masks
    scale: LossScale
    moment: GradientMoment
    sample: WeightSample
    """Of the weights that it began with."""
    versions: list[int]
    logged_loss: Any = None
    is_inside: bool = True
    is_replayed: bool = False


@dataclass(frozen=True)
class EarlierSample:
    """The sample of the weights that a step began with, kept on the host to be compared with the next step's."""

    step: int
    layout: SampleLayout
    values: np.ndarray


class SpikeWatcher:
    """Reads a few numbers at every step, and replays the batch of a spike. Its own failures only warn.

    Rank 0 alone judges a step, and tells the others.

    Args:
        model: The watched model.
        ranks: The processes that record together.
        feed: The way to the run.
        loss_name: The logged scalar that is the loss, if the user has named it.
        keeps_text: Whether a spike's record has the text of its worst sequences and tokens.
    """

    def __init__(
        self, model: WatchedModel, ranks: Ranks, feed: RunFeed, loss_name: str | None, keeps_text: bool
    ) -> None:
        self._model, self._ranks, self._feed = model, ranks, feed
        self._loss_name, self._keeps_text = loss_name, keeps_text
        self._moment: GradientMoment | None = None
        self._parts: np.ndarray | None = None
        self._rows: StepRows | None = None
        self._latest: WatchedStep | None = None
        self._last_entered: int | None = None
        self._earlier_sample: EarlierSample | None = None
        self._has_looked_for_wiring = False
        self._reduces_by_hand: bool | None = None
        self._n_logged = 0

    @contextmanager
    def step(
        self, step: int, mask: Masks, loss_scale: Callable[[], LossScale]
    ) -> Iterator[AbstractContextManager[None]]:
        """Frame a step, and judge it when the block ends. That waits for the device and for the other ranks.

        It yields what to enter around the loop's own passes, once the recorder has run its probe.
        """
        is_again = step == self._last_entered
        self._last_entered, self._latest = step, None
        if is_again and self._ranks.count > 1:  # the other ranks may not try again, and must not be waited for
            yield nullcontext()
            return
        conversation = self._ranks.expect(step, "spikes")
        try:
            yield self._watched(step, mask, loss_scale, conversation)
        except BaseException as error:
            conversation.end(f"The loop raised {type(error).__name__}.")
            raise
        with self._only_warning(f"spikes=True cannot watch step {step}", conversation):
            if self._latest is not None:
                self._judge(self._latest, conversation)
        conversation.end()
        self._feed.deliver()

    def see_logged(self, step: int, scalars: Mapping[str, Any]) -> None:
        """Take the loss from among some logged scalars. After its step has ended, this waits for the device."""
        if self._loss_name is None:
            self._loss_name = next(filter(is_training_loss, scalars), None)
        latest, loss = self._latest, scalars.get(self._loss_name or "")
        if latest is None or latest.step != step or loss is None:
            return
        loss = sharding.local(loss) if isinstance(loss, Tensor) else loss
        if latest.is_inside:
            latest.logged_loss = loss.clone() if isinstance(loss, Tensor) else loss
        # With many ranks the others may not be here, since a loop need only log on rank 0.
        elif self._rows is not None and self._model.layout.n_ranks == 1 and latest.logged_loss is None:
            (alone,) = Mailbox(rank=0, n_ranks=1, patience=0).enter(step, ["loss"])
            with self._only_warning(f"spikes=True cannot watch step {step}", alone):
                self._judge_loss(self._rows, latest, float(loss), alone)

    def close(self) -> None:
        """Send the last step's row, and let go of its batch."""
        if self._rows is not None:
            self._rows.close()
        self._latest = self._moment = None

    @contextmanager
    def _watched(
        self, step: int, mask: Masks, loss_scale: Callable[[], LossScale], conversation: Conversation
    ) -> Iterator[None]:
        with ExitStack() as hooks:
            with self._only_warning(f"spikes=True cannot watch step {step}", conversation):
                moment = self._current_moment()
                latest = WatchedStep(step, mask, loss_scale(), moment, moment.reader.sample(), moment.reader.versions())
                hooks.enter_context(moment.watched())
                hooks.callback(setattr, latest, "is_inside", False)
                self._latest = latest
            yield

    def _current_moment(self) -> GradientMoment:
        model = self._model
        if self._moment is None:
            model.look_for_engine()
        if self._moment is None or self._moment.reader.engine is not model.engine:
            for module in model.modules:
                sharding.reshard(module)
            n_plain_copies = model.layout.n_ranks // len(model.layout.line("pp"))
            self._moment = GradientMoment(model, ParameterReader(model.modules, model.engine, n_plain_copies))
            self._parts = None
        return self._moment

    @contextmanager
    def _only_warning(self, what: str, conversation: Conversation) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            reason = conversation.describe(fault)
            self._feed.tell(f"spikes: {reason[:40]}", f"{what}, and training goes on. {reason}")
            conversation.end(fault)

    def _judge(self, latest: WatchedStep, conversation: Conversation) -> None:
        if not self._knows_parts(latest, conversation):
            raise LostStep("The model's wiring is not known before the first record.")
        whole = self._whole_step(latest, conversation)
        trigger = None if self._rows is None else self._rows.add(latest.step, whole, latest.scale is not None)
        trigger = conversation.broadcast("trigger", trigger)
        if trigger is not None:
            self._replay(latest, trigger, conversation)

    def _whole_step(self, latest: WatchedStep, conversation: Conversation) -> StepShare:
        """Return all ranks' share on rank 0. The first step shows whether the loop reduces the gradients itself."""
        updates = self._update_before(latest)

        def gathered(topic: str, reads_now: bool) -> StepShare:
            if reads_now:
                latest.moment.read()
            return conversation.reduce(topic, self._own_share(latest, updates), StepShare.joined)

        whole = gathered("share", reads_now=bool(self._reduces_by_hand))
        if self._reduces_by_hand is not None:
            return whole
        # Gradients that did not fit together as the backward pass ended may do so now, after the loop's own reduction.
        late = whole
        if conversation.broadcast("any unfit", whole.n_unfit > 0):
            late = gathered("late share", reads_now=True)
        self._reduces_by_hand = conversation.broadcast("late is better", late.n_unfit < whole.n_unfit)
        return late if self._reduces_by_hand else whole

    def _judge_loss(self, rows: StepRows, latest: WatchedStep, loss: float, conversation: Conversation) -> None:
        """Judge a loss that was logged after its step, and replay the batch if that is called for."""
        # Under a warm-up the first updates may be too small to see, so the order of the loop is looked at again.
        self._n_logged += 1
        if self._n_logged <= FIRST_CHECKS or self._n_logged % ORDER_CHECK == 0:
            rows.loss_follows_in_time = not _has_moved(latest)
        trigger = rows.add_loss(latest.step, loss)
        if trigger is None or latest.is_replayed:
            return
        # A trainer logs late, but the loss that the model returned has been judged in time.
        if latest.moment.calls.returned_loss() is None or not _has_moved(latest):
            self._replay(latest, trigger, conversation)

    def _knows_parts(self, latest: WatchedStep, conversation: Conversation) -> bool:
        """Find the wiring if no record has yet. If that cannot be done, steps are watched from the first record on."""
        model = self._model
        if model.wiring is None and not self._has_looked_for_wiring:
            self._has_looked_for_wiring = True
            kept = [call.kept for call in latest.moment.calls.trained_on if call.kept is not None]
            if model.probe is not None:
                model.find_wiring(model.probe_batch.call, conversation)
            elif kept:
                with kept[0].autocast():
                    model.find_wiring(Call.of(model.module, kept[0].call.args, kept[0].call.kwargs), conversation)
        if self._parts is None and model.wiring is not None:
            self._parts = part_numbers(model, latest.moment.reader.keys)
            if self._rows is None and model.layout.rank == 0:
                self._rows = StepRows(model.wiring, model.is_pipeline, self._feed)
        return self._parts is not None

    def _own_share(self, latest: WatchedStep, updates: np.ndarray) -> StepShare:
        assert self._parts is not None
        moment, n_parameters = latest.moment, len(self._parts)
        if moment.fault is not None:
            raise moment.fault
        scale = 1.0 if latest.scale is None else float(latest.scale)
        squares = np.full(n_parameters, np.nan) if moment.reading is None else moment.reading.squares(n_parameters)
        pieces = {} if moment.reading is None else moment.reading.pieces
        stage = StageShare.of(self._parts, squares / scale**2, pieces, updates)
        losses = {}
        returned = moment.calls.returned_loss()
        if returned is not None:
            losses[RETURNED] = float(returned) / scale, 1
        if latest.logged_loss is not None:
            losses[LOGGED] = float(latest.logged_loss), 1
        return StepShare({self._model.layout.index("pp"): stage}, losses)

    def _update_before(self, latest: WatchedStep) -> np.ndarray:
        """Return how far the weights moved from the start of the step before to the start of this one."""
        n_parameters = len(latest.moment.reader.keys)
        layout, values = latest.sample.layout, latest.sample.on_host()
        earlier, self._earlier_sample = self._earlier_sample, EarlierSample(latest.step, layout, values)
        if (
            earlier is None
            or earlier.step != latest.step - 1
            or not np.array_equal(earlier.layout.starts, layout.starts)
        ):
            return np.full((2, n_parameters), np.nan)
        return update_squares(earlier.values, values, layout, n_parameters)

    def _replay(self, latest: WatchedStep, trigger: str, conversation: Conversation) -> None:
        with self._only_warning(f"There is no record of the spike at step {latest.step}", conversation):
            calls = [call.kept for call in latest.moment.calls.trained_on]
            self._require_replayable(latest, calls)
            # Under FSDP2 the passes are full of collectives, so all ranks must be ready for the same number.
            counts = conversation.reduce("ready", {len(calls)}, set.union)
            counts = conversation.broadcast("all are ready", counts)
            if len(counts) > 1 and sharding.is_sharded(self._model.module):
                raise LostStep("The ranks had different numbers of micro-batches.")
            latest.is_replayed = True
            if self._rows is not None:
                self._rows.triggers.count(trigger)
            masks = None if latest.mask is None else StepMasks(latest.mask)
            own = value_to_host(replay(self._model, calls, masks, self._keeps_text))()  # type: ignore[arg-type]
            join = partial(Replayed.joined, sample_size=self._model.options.tokens)
            whole = conversation.reduce("replay", own, join)
            if self._rows is not None:
                record = whole.record(self._model.options, trigger)
                self._feed.add_spike(latest.step, record)

    def _require_replayable(self, latest: WatchedStep, calls: list) -> None:
        obstacle = self._model.obstacle_to_own_passes
        if obstacle:
            raise LostStep(f"A batch cannot be replayed under {obstacle}.")
        if not calls or None in calls:
            raise LostStep(
                "No call of the model was seen. Call it as model(...), and compile it and not a function around it."
            )
        if _has_moved(latest):
            raise LostStep(
                "The weights had moved when the spike became known. Log the loss, and leave rec.step, before "
                "optimizer.step()."
            )


def _has_moved(latest: WatchedStep) -> bool:
    """Return whether the weights differ from those that the step began with. A fused optimizer alters no version."""
    reader = latest.moment.reader
    is_same = np.array_equal(reader.sample().on_host(), latest.sample.on_host(), equal_nan=True)
    return not is_same or reader.versions() != latest.versions
