"""Reading the parameters' gradients from an engine that keeps them elsewhere than in `.grad`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attnres_lens.hooks.core.model_state import unobserved
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.recording.gradient_watcher import after_this_backward
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.held_parameters import HeldParameters, Reading


class LateGradients:
    """Stands in for a `GradientWatcher`, and reads at the last moment before anyone can clip or use the gradients.

    Args:
        engine: FSDP1 or DeepSpeed.
        scale: The factor on the loss.
    """

    def __init__(self, engine: Engine, scale: LossScale) -> None:
        self.wired: HeldParameters | None = None
        self.reading: Reading | None = None
        self.fault: Exception | None = None
        self.were_zeroed = self.are_partial = torch.tensor(False)
        self._engine, self._scale = engine, scale
        self._has_updated = False
        self.n_landings = 0
        """Stays 0, since the engine keeps the gradients."""

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Follow the engine for the length of the block."""
        with self._engine.before_update(self._see_update):
            yield
        if not self._engine.reduces_in_backward and not self._has_updated:
            self._read()

    def begin_backward(self) -> bool:
        """Note that another backward pass begins. Return whether the earlier gradients have been used up."""
        if self._engine.reduces_in_backward:
            after_this_backward(self._read)
        has_updated, self._has_updated = self._has_updated, False
        return has_updated

    def _see_update(self) -> None:
        self._has_updated = True
        self._read()

    def _read(self) -> None:
        if self.wired is None:
            return
        try:
            with unobserved():
                reading = self.wired.read(self._scale)
            self.reading = reading if reading.facts else None
        except Exception as fault:
            self.fault = self.fault or fault
