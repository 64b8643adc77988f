"""Watching one stage of a pipeline for one step. Every stage sees the micro-batches' forward passes in one order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.model_state import in_backward, unobserved
from attnres_lens.hooks.core.taps import Hook
from attnres_lens.hooks.measure.collecting import Collector
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.merging import merge
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.hand_over import HandOver
from attnres_lens.hooks.recording.parallel.held_parameters import HeldParameters, Reading
from attnres_lens.hooks.recording.parallel.shared_tokens import SharedTokens
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.watched_model import WatchedModel


class StageWatcher:
    """Measures one stage's own taps. Nothing that goes wrong in it is raised before `finish`.

    Args:
        model: This rank's stages, with the plan of them all.
        number: Which stage of the plan this is.
        conversation: With the stages before and after it.
        masks: From `rec.step(mask=...)`, which only the first stage reads.
        scale: The factor on the loss.
    """

    def __init__(
        self, model: WatchedModel, number: int, conversation: Conversation, masks: StepMasks | None, scale: LossScale
    ) -> None:
        self.number, self._stage = number, model.plan[number]
        self.module = model.modules[self._stage.holdings.place]
        self._plan, self._options = model.plan, model.options
        self._conversation, self._masks, self._scale = conversation, masks, scale
        self._tokens = SharedTokens(model.layout, conversation, model.options.seed)
        self._collector = Collector(self.module, self._stage.wiring, model.options)
        self._was_training = self.module.training
        self._waiting: list[ForwardPass] = []
        self._measurement: Measurement | None = None
        self._fault: Exception | None = None
        self._depth = self._n_calls = 0
        self._divisor = 1
        self.is_rehearsing = False
        self.reading: Reading | None = None
        """The gradients as the schedule left them."""
        self.parameters: HeldParameters | None = None
        with self._guarded():
            sharding.reshard(self.module)
            is_last = number == len(model.plan) - 1
            self.parameters = HeldParameters(
                self.module, self._stage.wiring, model.engine, model.layout, self._stage.first_source, is_last
            )

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keep the hooks on for the length of the block."""
        with ExitStack() as hooks:
            if self._stage.has_taps:
                hooks.enter_context(self._collector.attached())
                before = self.module.register_forward_pre_hook(Hook(self._before), with_kwargs=True, prepend=True)
                hooks.enter_context(before)
                hooks.enter_context(self.module.register_forward_hook(Hook(self._after), always_call=True))
            yield

    def see_division(self, divisor: int) -> None:
        """Let the passes so far count for that much less, as their gradients now do."""
        with self._guarded():
            self._count_passes(only_finished=False)
        self._divisor *= divisor

    def see_gradients_final(self) -> None:
        """Read the gradients, before the loop can clip them."""
        with self._guarded():
            self.reading = self.read_gradients()

    def read_gradients(self) -> Reading:
        """Return the gradients as they are now."""
        assert self.parameters is not None
        return self.parameters.read(self._scale)

    def finish(self) -> Measurement | None:
        """Return the stage's unsolved measurement, or None if it has no taps, or raise why there is none."""
        with self._guarded():
            self._count_passes(only_finished=False)
        if self._fault is not None:
            raise self._fault
        if self._measurement is not None:
            return replace(self._measurement, total_loss_weight=self._divisor)
        if self._stage.has_taps:
            raise InputError(f"Stage {self.number} of the pipeline was not called with gradients on inside rec.step.")
        return None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with unobserved():
                yield
        except Exception as fault:
            self._fault = self._fault or fault
            self._conversation.end(fault)  # the next stage must not wait for a note

    @property
    def _is_micro_batch(self) -> bool:
        return self._depth == 1 and self._fault is None and not self.is_rehearsing and not in_backward()

    def _before(self, _module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if not self._is_micro_batch:
            return
        is_training = torch.is_grad_enabled() and (self.module.training or not self._was_training)
        self._n_calls += 1
        with self._guarded():
            self._count_passes(only_finished=True)
            if self.number:
                self._begin_later(Call(args, kwargs))
            elif is_training:
                self._begin_first(Call.of(self.module, args, kwargs))
            current = self._collector.current
            if current is not None:
                current.loss_scale, current.has_split_backward = self._scale, True

    def _begin_first(self, call: Call) -> None:
        mask = None
        if self._masks is not None:
            mask = self._masks.peek(call.batch)
            self._masks.use_up(call.batch)
        self._collector.begin(call, mask=mask, lay_out=self._tokens.begin(self.module, call, mask))

    def _begin_later(self, call: Call) -> None:
        sender = self._plan[self.number - 1].holdings.rank
        note: HandOver | None = self._conversation.receive(sender, ("hand-over", self.number, self._n_calls))
        if note is not None:
            forward_pass = self._collector.begin(call, lay_out=note.lay_out)
            forward_pass.width_of_earlier_stage = note.width
            forward_pass.block_sum = note.find_block_sum([call.args, call.kwargs])

    def _after(self, _module: nn.Module, _args: tuple, output: Any) -> None:
        is_micro_batch = self._is_micro_batch
        self._depth -= 1
        if not is_micro_batch:
            return
        forward_pass = self._collector.current
        later = self._plan[self.number + 1] if self.number + 1 < len(self._plan) else None
        with self._guarded():
            note = None
            if forward_pass is not None:
                if later is not None and later.has_taps and forward_pass.has_started:
                    note = HandOver.of(forward_pass, later.continues_block)
                self._collector.end()
                self._waiting.append(forward_pass)
                if output is None:
                    raise LostStep("A forward pass of the step failed.")
                if forward_pass.fault is not None:
                    raise forward_pass.fault
            if later is not None and later.has_taps:
                self._conversation.send(later.holdings.rank, ("hand-over", self.number + 1, self._n_calls), note)

    def _count_passes(self, only_finished: bool) -> None:
        """Merge passes in the order of the micro-batches, which is the one that all stages share."""
        while self._waiting and (self._waiting[0].has_gradients or not only_finished):
            forward_pass = self._waiting.pop(0)
            self._collector.release(forward_pass)
            earlier = [] if self._measurement is None else [self._measurement]
            self._measurement = merge([*earlier, forward_pass.measurement(self._divisor)], self._options.tokens)
