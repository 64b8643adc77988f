"""The recorder as a callback for the Hugging Face Trainer."""

import os
from typing import Any

import transformers

from attnres_lens.hooks.recording.callback import Session


class TrainerCallback(transformers.TrainerCallback):
    """`Trainer(..., callbacks=[al.TrainerCallback("runs/name.zarr", every=100)])`, with any option of `Recorder`.

    Step n is measured on the weights after n updates, as in `checkpoint-n`. The run is resumed when the Trainer is.
    """

    def __init__(self, path: str | os.PathLike[str], every: int = 100, **options: Any) -> None:
        self._session = Session(path, every, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._session.start(parts["model"], getattr(parts.get("optimizer"), "scaler", None), state.global_step > 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._session.begin_step(state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The Trainer has clipped by now, but the gradients were read as the backward pass ended.
        self._session.end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **parts: Any) -> None:
        # The training loss is of the weights before the last update, and an evaluation of those after it.
        is_evaluation = any(name.startswith("eval_") for name in logs or {})
        self._session.log(state.global_step if is_evaluation else max(0, state.global_step - 1), logs or {})

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._session.stop()

    def close(self) -> None:
        """Take the hooks off after `train` raised, of which the Trainer tells no callback. So does another run."""
        self._session.stop(InterruptedError())
