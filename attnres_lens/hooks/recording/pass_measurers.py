"""The two ways to measure a training pass: with hooks inside it, or by replaying it."""

from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core import compiling, sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.saved_state import hook_state_kept
from attnres_lens.hooks.measure.collecting import Collector
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.replay import KeptCall, Replay
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.held_parameters import HeldParameters
from attnres_lens.hooks.recording.parallel.shared_tokens import SharedTokens
from attnres_lens.hooks.recording.replay_check import ReplayCheck
from attnres_lens.hooks.recording.watched_model import WatchedModel


@dataclass(eq=False)
class TrainingPass:
    """One call of the model with gradients on, inside a recorded step."""

    call: Call
    mask: Tensor | None = None
    """From `rec.step(mask=...)`."""
    is_evaluation: bool = False
    """The loop had put the model in eval mode for it."""
    is_reached: bool = False
    """A backward pass has come to its output."""
    is_only_differentiated: bool = False
    """Its gradient was taken by `autograd.grad`, as for an adversarial input, and trains nothing."""
    fault: Exception | None = None
    kept: KeptCall | None = None
    collected: ForwardPass | None = None
    replay: Replay | None = None

    @property
    def is_trained_on(self) -> bool:
        """Whether any gradient has come into it, through its output or from a tensor inside."""
        has_gradients = self.collected is not None and self.collected.has_gradients
        return self.is_reached or (has_gradients and not self.is_only_differentiated)


class PassMeasurer:
    """Measures the passes of one step. The wiring is found at the first, since that needs an input.

    Args:
        model: The watched model.
        scale: The factor on the loss.
        by_replay: Run each pass again once its backward pass has ended, and put no hook inside the training's own.
        hooks: Takes the hooks off when the step ends.
        conversation: With the other ranks, during the step.
    """

    def __init__(
        self, model: WatchedModel, scale: LossScale, by_replay: bool, hooks: ExitStack, conversation: Conversation
    ) -> None:
        self.wired: HeldParameters | None = None
        self.check = ReplayCheck(model.module, hooks) if by_replay and model.options.grads else None
        self.conversation = conversation
        self._tokens = SharedTokens(model.layout, conversation, model.options.seed)
        self._model, self._scale, self._by_replay, self._hooks = model, scale, by_replay, hooks
        # It is asked now, since a model that is being watched for spikes looks compiled.
        self._has_compiled_modules = by_replay and compiling.has_compiled_modules(model.module)
        self._collector: Collector | None = None
        self._versions: dict[TrainingPass, list[int]] = {}

    def set_up(self, call: Call) -> HeldParameters:
        """Get ready, if this is the step's first pass."""
        if self.wired is None:
            module = self._model.module
            sharding.reshard(module)
            wiring = self._model.find_wiring(call, self.conversation)
            self._collector = Collector(module, wiring, self._model.options)
            self.wired = HeldParameters(module, wiring, self._model.engine, self._model.layout)
            if not self._by_replay:
                self._hooks.enter_context(self._collector.attached())
        return self.wired

    def begin(self, training_pass: TrainingPass) -> None:
        """Begin a forward pass."""
        assert self._collector is not None
        if self._model.last_calls is not None and not self._model.obstacle_to_own_passes:
            training_pass.kept = KeptCall(training_pass.call)
        if self._by_replay:
            training_pass.replay = Replay(
                self._model.module, training_pass.call, self.check.witnesses if self.check else []
            )
            self._versions[training_pass] = self._weight_versions()
        else:
            call, mask = training_pass.call, training_pass.mask
            lay_out = self._tokens.begin(self._model.module, call, mask)
            training_pass.collected = self._collector.begin(call, mask=mask, may_skip=True, lay_out=lay_out)
            training_pass.collected.loss_scale = self._scale

    def end(self, training_pass: TrainingPass, outputs: list[Tensor]) -> None:
        """End a forward pass."""
        if training_pass.replay is not None:
            training_pass.replay.see_outputs(outputs)
        elif self._collector is not None:
            self._collector.end()

    def take(self, training_pass: TrainingPass) -> Measurement:
        """Return the measurement of a pass that has had its backward pass, if it is to have one."""
        try:
            if training_pass.replay is not None:
                with hook_state_kept(self._model.module):
                    measurement = self._replayed(training_pass, training_pass.replay)
                if self.check is not None:
                    self.check.add_replayed(training_pass.replay.witness_gradients)
                return measurement
            assert training_pass.collected is not None
            return training_pass.collected.measurement()
        finally:
            self.discard(training_pass)

    def discard(self, training_pass: TrainingPass) -> None:
        """Let go of all that is held for a pass."""
        if training_pass.collected is not None and self._collector is not None:
            self._collector.release(training_pass.collected)
        training_pass.collected = training_pass.replay = None
        self._versions.pop(training_pass, None)

    def _weight_versions(self) -> list[int]:
        assert self.wired is not None
        return [parameter._version for parameter in self.wired.everything]

    def _replayed(self, training_pass: TrainingPass, replay: Replay) -> Measurement:
        assert self._collector is not None and self.wired is not None
        if self._weight_versions() != self._versions[training_pass]:
            raise LostStep("The weights changed before the pass could be replayed. Record with probe=.")
        model = self._model
        arguments = self._collector, self.wired.embedding, training_pass.mask, self._scale
        # Compiled FlexAttention needs no score matrix, so it stays compiled unless a module around it is.
        if model.replays_compiled and not model.compiled_wrappers and not self._has_compiled_modules:
            try:
                return replay.run(*arguments, compiled=True)
            except WiringError:
                model.replays_compiled = False
        return replay.run(*arguments, compiled=False)
