"""A recorder for trainers that announce a step's start and its end in separate calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn

from attnres_lens.files import PathLike
from attnres_lens.hooks.recording.final_record import RecorderWithFinalRecord
from attnres_lens.hooks.recording.jobs import at_exit
from attnres_lens.store import run_location

#: The sessions under way, each with the way to cancel its stop at exit.
_OPEN: dict["TrainerSession", Callable[[], None]] = {}


class TrainerSession:
    """One run, from a trainer's first step to its last. The arguments are those of `Recorder`."""

    def __init__(self, path: PathLike, every: int, options: Mapping[str, Any]) -> None:
        self._path = run_location(path, options.get("storage_options"))
        self._every, self._options = every, options
        self._model: nn.Module | None = None
        self._recorder: RecorderWithFinalRecord | None = None
        self._step: ExitStack | None = None

    def start(self, model: nn.Module, scaler: Any, resumed: bool, loggers: Sequence[Any]) -> None:
        """Open the run. The user's options take the place of the scaler, the resuming and the loggers found."""
        # A trainer may fail without saying so, and then be started again with the same callback or a new one.
        for session in list(_OPEN):
            if session is self or session._model is model or session._path == self._path:
                session.stop(InterruptedError())
        options = {"scaler": scaler, "resume": resumed, "loggers": loggers, **self._options}
        self._recorder = RecorderWithFinalRecord(model, self._path, self._every, **options)
        self._model = model
        _OPEN[self] = at_exit(partial(self.stop, InterruptedError()))

    def begin_step(self, step: int) -> None:
        """Enter the step, unless an earlier micro-batch has."""
        if self._recorder is not None and self._step is None:
            stack = ExitStack()
            stack.enter_context(self._recorder.step(step))
            self._step = stack

    def end_step(self, error: BaseException | None = None) -> None:
        """Leave the step, if one is under way."""
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None if error is None else type(error), error, None)

    def log(self, step: int, scalars: Mapping[str, Any]) -> None:
        """Keep the numbers among a trainer's logs."""
        numbers = {name: value for name, value in scalars.items() if name != "step" and _is_number(value)}
        if self._recorder is not None and numbers:
            self._recorder.log(step, **numbers)

    def record_final(self, step: int) -> None:
        """Record the weights that the training ends with, after `step` updates."""
        self.end_step(InterruptedError())
        if self._recorder is not None:
            self._recorder.record_final(step)

    def stop(self, error: BaseException | None = None) -> None:
        """Close the run, as interrupted if there was an error."""
        self.end_step(error or InterruptedError())
        recorder, self._recorder, self._model = self._recorder, None, None
        if recorder is not None:
            _OPEN.pop(self)()
            recorder.__exit__(None if error is None else type(error), error, None)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
