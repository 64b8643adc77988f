"""A recorder for trainers that announce a step's start and its end in separate calls."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from attnres_lens.hooks.recording.jobs import at_exit
from attnres_lens.hooks.recording.recorder import Recorder

#: The sessions under way, each with the way to cancel its stop at exit.
_OPEN: dict["Session", Callable[[], None]] = {}


class Session:
    """One run, from a trainer's first step to its last."""

    def __init__(self, path: str | os.PathLike[str], every: int, options: Mapping[str, Any]) -> None:
        self._path, self._every = Path(path).expanduser().absolute(), every
        self._model: nn.Module | None = None
        self._options = options
        self._recorder: Recorder | None = None
        self._step: ExitStack | None = None

    def start(self, model: nn.Module, scaler: Any, resumed: bool) -> None:
        # A trainer may fail without saying so, and then be started again with the same callback or a new one.
        for session in [it for it in _OPEN if it is self or it._model is model or it._path == self._path]:
            session.stop(InterruptedError())
        options = {"scaler": scaler, "resume": resumed, **self._options}
        self._recorder, self._model = Recorder(model, self._path, self._every, **options), model
        _OPEN[self] = at_exit(partial(self.stop, InterruptedError()))

    def begin_step(self, step: int) -> None:
        if self._recorder is not None and self._step is None:
            stack = ExitStack()
            stack.enter_context(self._recorder.step(step))
            self._step = stack

    def end_step(self, error: BaseException | None = None) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None if error is None else type(error), error, None)

    def log(self, step: int, scalars: Mapping[str, Any]) -> None:
        """Keep the numbers among a trainer's logs."""
        numbers = {
            name: value
            for name, value in scalars.items()
            if name != "step" and (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1))
        }
        if self._recorder is not None and numbers:
            self._recorder.log(step, **numbers)

    def stop(self, error: BaseException | None = None) -> None:
        self.end_step(error or InterruptedError())
        recorder, self._recorder, self._model = self._recorder, None, None
        if recorder is not None:
            _OPEN.pop(self)()
            recorder.__exit__(None if error is None else type(error), error, None)
