"""Reading a step's gradients when they are whole, and before the loop can unscale, clip or use them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from attnres_lens.hooks.core.model_state import unobserved
from attnres_lens.hooks.recording.gradient_watcher import after_this_backward
from attnres_lens.hooks.recording.parallel.schedules import following_schedules
from attnres_lens.hooks.recording.spikes.readings import GradientReading, ParameterReader
from attnres_lens.hooks.recording.spikes.step_calls import StepCalls, is_replicated
from attnres_lens.hooks.recording.watched_model import WatchedModel


class GradientMoment:
    """Reads as each backward pass ends, or where an engine or a pipeline's schedule has the gradients ready.

    Args:
        model: The watched model.
        reader: Of its parameters.
    """

    def __init__(self, model: WatchedModel, reader: ParameterReader) -> None:
        self.reading: GradientReading | None = None
        self.fault: Exception | None = None
        self.is_rehearsing = False
        entrances = [] if model.is_pipeline else model.compiled_wrappers or [model.module]
        entrances = [module for module in entrances if not is_replicated(module)]
        self.calls = StepCalls(entrances, not model.obstacle_to_own_passes, self._see_backward)
        self._model, self.reader = model, reader
        self._reads_after_backward = reader.engine.reduces_in_backward and not model.is_pipeline
        self._is_in_backward = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Follow one step."""
        self.reading, self.fault, self._is_in_backward = None, None, False
        with ExitStack() as hooks:
            hooks.enter_context(self.calls.watched())
            hooks.enter_context(self.reader.engine.before_update(self.read))
            if self._model.is_pipeline:
                hooks.enter_context(following_schedules(dict.fromkeys(self._model.modules, self)))
            sentinel = self.reader.first_trainable() if self._reads_after_backward else None
            if sentinel is not None:  # for a call that cannot be seen, as inside a compiled function
                hooks.enter_context(sentinel.register_post_accumulate_grad_hook(self._see_landing))
            yield
        if self._is_in_backward:  # it failed, so the end of the passes after it was missed
            self.reading = None
        elif self.reading is None and not self._reads_after_backward:
            self.read()

    def see_division(self, divisor: int) -> None:
        """A schedule has divided a stage's gradients. They are read after that."""

    def see_gradients_final(self) -> None:
        """A schedule is done with a stage's gradients."""
        self.read()

    def _see_landing(self, _parameter: Tensor) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            after_this_backward(self._end_backward)

    def _see_backward(self) -> None:
        if self._is_in_backward or not self._reads_after_backward:
            return
        if self.reading is not None and self.reading.norms and not self.reader.has_gradients():
            self.calls.forget_trained_on()
        self._is_in_backward = True
        after_this_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._is_in_backward = False
        self.read()

    def read(self) -> None:
        """Read the gradients as they are now."""
        try:
            with unobserved():
                self.reading = self.reader.gradients()
        except Exception as fault:  # it must not stop the backward pass
            self.reading, self.fault = None, fault
