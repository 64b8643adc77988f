"""One recorded step on one rank: setting its hooks, and turning what they saw into a report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import compiling, parameters, sharding
from attnres_lens.hooks.core.inputs import device_of
from attnres_lens.hooks.measure.gradients import WiredParameters
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.solving import solved
from attnres_lens.hooks.recording.gradient_watcher import GradientWatcher
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.pass_measurers import PassMeasurer, TrainingPass
from attnres_lens.hooks.recording.pass_watcher import PassWatcher
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.step_report import BatchSize, StepReport, TrainingGradients
from attnres_lens.hooks.recording.watched_model import WatchedModel


def measure_probe(model: WatchedModel, writes: bool) -> MeasuredModel | None:
    """Measure the probe, on the writing rank. The others take part only if the weights are spread over them."""
    wiring = model.find_wiring(model.probe_batch.call)
    if not writes and not sharding.is_sharded(model.module):
        return None
    measured = probe(model.module, [model.probe_batch], wiring, model.options)
    return measured if writes else None


class StepWatcher:
    """Watches one step. Nothing that goes wrong in it is raised before `report`.

    Args:
        model: The watched model.
        masks: From `rec.step(mask=...)`.
        scaler: The loop's `GradScaler`, if it has one.
        writes: Whether this rank writes the run.
    """

    def __init__(self, model: WatchedModel, masks: StepMasks | None, scaler: Any, writes: bool) -> None:
        self._model, self._masks, self._writes = model, masks, writes
        sharding.reshard(model.module)
        self._weights_sample = parameters.sample_weights(model.module)
        self._scale = None
        if scaler is not None and scaler.is_enabled():
            self._scale = scaler.scale(torch.ones((), device=device_of(model.module)))
        self._gradients = GradientWatcher(model.module, self._scale)
        self._passes: PassWatcher | None = None
        self._probed: MeasuredModel | None = None
        self._probe_fault: Exception | None = None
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
        by_replay = self._replay_reason is not None
        if not by_replay:
            hooks.enter_context(compiling.eager())
            hooks.enter_context(compiling.exact_flex_attention(model.note_flex_attention))
        self._passes = PassWatcher(
            model, self._masks, self._gradients, PassMeasurer(model, self._scale, by_replay, hooks)
        )
        hooks.enter_context(self._passes.watched(outside_compiled_code=by_replay))

    def _watch_beside_probe(self, hooks: ExitStack) -> None:
        model = self._model
        # The probe comes first: between micro-batches, FSDP2 may hold gradients that are not yet reduced.
        try:
            self._probed = measure_probe(model, self._writes)
        except Exception as fault:
            self._probe_fault = fault
        if model.wiring is not None:
            self._gradients.wired = WiredParameters(model.module, model.wiring)
        if not compiling.compile_in_use():  # the hook that counts tokens must stay out of compiled code
            self._passes = PassWatcher(model, self._masks, self._gradients, None)
            hooks.enter_context(self._passes.watched())

    def report(self, step: int) -> StepReport:
        """Return what was seen, still on the device, or raise why there is nothing."""
        if self._model.probe is None:
            measured = self._measured_passes()
            real = measured.measurement.tokens.real
            report = StepReport(step, measured, size=BatchSize(real.sum(), len(real)))
        elif self._probe_fault is not None:
            raise self._probe_fault
        else:
            report = StepReport(step, self._probed, size=self._counted_tokens())
        training, gradients = None, self._gradients
        if gradients.norms is not None and gradients.fault is None:
            is_scaled = self._scale is not None
            training = TrainingGradients(gradients.norms, is_scaled, gradients.were_zeroed, gradients.are_partial)
        return replace(
            report, training=training, weights_sample=self._weights_sample, replay_reason=self._replay_reason
        )

    def _measured_passes(self) -> MeasuredModel:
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
        measurement = solved(replace(measurement, total_loss_weight=1), wired.vectors)
        return MeasuredModel(measurement, self._gradients.norms or wired.norms({}), wired.queries())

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
