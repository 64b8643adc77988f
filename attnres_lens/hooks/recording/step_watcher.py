"""One recorded step on one rank: setting its hooks, and turning what they saw into a report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import compiling, sharding
from attnres_lens.hooks.core.model_state import unobserved
from attnres_lens.hooks.core.saved_state import hook_state_kept
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.solving import solved
from attnres_lens.hooks.recording.gradient_watcher import GradientWatcher
from attnres_lens.hooks.recording.late_gradients import LateGradients
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.held_parameters import HeldParameters
from attnres_lens.hooks.recording.pass_measurers import PassMeasurer, TrainingPass
from attnres_lens.hooks.recording.pass_watcher import PassWatcher
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.step_report import BatchSize, StepReport, TrainingGradients
from attnres_lens.hooks.recording.watched_model import WatchedModel


def measure_probe(model: WatchedModel, conversation: Conversation) -> MeasuredModel | None:
    """Measure the probe, on the writing rank. The others take part only if the weights are spread over them."""
    is_sharded, writes = sharding.is_sharded(model.module), model.layout.rank == 0
    try:
        wiring = model.find_wiring(model.probe_batch.call, conversation)
    except Exception as fault:
        conversation.end(fault)
        raise
    if is_sharded:  # the pass is full of collectives, so all ranks must be ready for it
        conversation.broadcast("all are ready", conversation.reduce("ready", True, min))
    elif not writes:
        return None
    measured = _run_probe(model, wiring)
    return measured if writes else None


def _run_probe(model: WatchedModel, wiring: Wiring) -> MeasuredModel:
    with hook_state_kept(model.module), nullcontext() if model.call_of_loop is None else model.call_of_loop.autocast():
        return probe(model.module, [model.probe_batch], wiring, model.options)


class StepWatcher:
    """Watches one step. Nothing that goes wrong in it is raised before `report`.

    Args:
        model: The watched model.
        masks: From `rec.step(mask=...)`.
        scale: The factor on the loss.
        conversation: With the other ranks, during the step.
    """

    def __init__(
        self, model: WatchedModel, masks: StepMasks | None, scale: LossScale, conversation: Conversation
    ) -> None:
        self._model, self._masks, self._scale, self._conversation = model, masks, scale, conversation
        self._weights_sample = model.sample_weights()
        self._gradients = (
            LateGradients(model.engine, scale) if model.engine.name else GradientWatcher(model.module, scale)
        )
        self._passes: PassWatcher | None = None
        self._probed: MeasuredModel | None = None
        self._probe_fault: Exception | None = None
        self._tries_autocast = False
        self._replay_reason: str | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keep the step's hooks on for the length of the block."""
        with ExitStack() as hooks:
            if self._model.probe is None:
                self._watch_training_batch(hooks)
            else:
                self._watch_beside_probe(hooks)
            hooks.enter_context(self._gradients.watched())
            yield

    def _watch_training_batch(self, hooks: ExitStack) -> None:
        model = self._model
        self._replay_reason = model.replay_reason()
        by_replay = self._replay_reason is not None and not model.obstacle_to_own_passes
        self._replay_reason = self._replay_reason if by_replay else None
        if not by_replay:
            hooks.enter_context(compiling.eager())
            hooks.enter_context(compiling.exact_flex_attention(model.note_flex_attention))
        self._passes = PassWatcher(
            model, self._masks, self._gradients, PassMeasurer(model, self._scale, by_replay, hooks, self._conversation)
        )
        hooks.enter_context(self._passes.watched(outside_compiled_code=by_replay))

    def _watch_beside_probe(self, hooks: ExitStack) -> None:
        model = self._model
        # The probe comes first: between micro-batches, FSDP2 may hold gradients that are not yet reduced.
        try:
            self._probed = measure_probe(model, self._conversation)
        except Exception as fault:
            self._probe_fault = fault
            may_be_dtype = type(fault) in (RuntimeError, AssertionError) and not sharding.is_sharded(model.module)
            self._tries_autocast = may_be_dtype and not model.probe_needs_autocast
            model.probe_needs_autocast |= self._tries_autocast
        if model.wiring is not None:
            self._gradients.wired = HeldParameters(model.module, model.wiring, model.engine, model.layout)
        if not compiling.compile_in_use():  # the hook that counts tokens must stay out of compiled code
            self._passes = PassWatcher(model, self._masks, self._gradients, None)
            hooks.enter_context(self._passes.watched())

    def report(self, step: int) -> StepReport:
        """Return what was seen, still on the device, or raise why there is nothing."""
        if self._tries_autocast:
            self._probe_under_autocast()
        if self._model.probe is None:
            report = StepReport(step, passes={0: self._measured_passes()})
        elif self._probe_fault is not None:
            raise self._probe_fault
        else:
            report = StepReport(step, probed=self._probed, is_beside_probe=True, size=self._counted_tokens())
        wired = self._gradients.wired
        return replace(
            report,
            training=self._training_gradients(),
            vectors=[] if wired is None else [wired.vectors],
            loss_weight=self._model.loss_weight(),
            weights_sample=self._weights_sample,
            replay_reason=self._replay_reason,
        )

    def _probe_under_autocast(self) -> None:
        """Try the failed probe again, now that the step has shown the loop's autocast, unless the weights moved."""
        model = self._model
        if model.wiring is not None and model.call_of_loop is not None:
            if not torch.equal(model.sample_weights(), self._weights_sample):
                raise LostStep("The probe needs the loop's autocast, which it gets from the next record on.")
            self._probed, self._probe_fault = _run_probe(model, model.wiring), None

    def _training_gradients(self) -> TrainingGradients | None:
        gradients = self._gradients
        if gradients.reading is None or gradients.wired is None or gradients.fault is not None:
            return None
        with unobserved():
            late = [gradients.wired.read(self._scale)] if self._model.layout.has_mesh else []
        is_scaled = self._scale is not None
        return TrainingGradients([gradients.reading], late, is_scaled, gradients.were_zeroed, gradients.are_partial)

    def _measured_passes(self) -> Measurement:
        assert self._passes is not None
        counted, wired = self._passes.finish(), self._gradients.wired
        if self._gradients.fault is not None:
            raise self._gradients.fault
        if counted.measurement is None or wired is None:
            raise InputError(self._why_nothing_was_seen())
        if self._model.last_calls is not None:
            self._model.last_calls = [counted_pass.kept for counted_pass in counted.passes if counted_pass.kept]
        measurement = self._model.with_order_of_taps(counted.measurement, counted.passes[0].call)
        # The micro-batches' losses add up to the step's.
        measurement = replace(measurement, total_loss_weight=1)
        return measurement if wired.for_solving is None else solved(measurement, wired.for_solving)

    def _why_nothing_was_seen(self) -> str:
        if self._replay_reason is not None and compiling.compile_in_use():
            return (
                f"Because of {self._replay_reason}, the step stays compiled and is recorded by replay. But no call of "
                "the model could be seen, as when it is made inside a compiled function. Compile the model or its "
                "layers instead, or record with probe=."
            )
        return (
            "The model was not called with gradients on inside rec.step. Call the module that the recorder was "
            "given, as model(...) and not model.forward(...), or record with probe=."
        )

    def _counted_tokens(self) -> BatchSize | None:
        """Return the size of the training batch beside a probe, or None if it cannot be known."""
        if self._passes is None:
            return None
        try:
            passes = self._passes.finish().passes
        except (InputError, LostStep):
            return None
        sizes = [_size_of(counted_pass) for counted_pass in passes]
        known = [size for size in sizes if size is not None]
        if not known or len(known) < len(sizes):
            return None
        return BatchSize(sum((size.n_real for size in known), torch.tensor(0)), sum(size.n_slots for size in known))


def _size_of(training_pass: TrainingPass) -> BatchSize | None:
    call = training_pass.call
    mask = call.mask if training_pass.mask is None else training_pass.mask
    if mask is not None:
        return BatchSize(mask.sum(), mask.numel())
    return None if call.ids is None else BatchSize(torch.tensor(call.ids.numel()), call.ids.numel())
