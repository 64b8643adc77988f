"""The recorder as a callback for the Hugging Face Trainer."""

import inspect
import traceback
from typing import Any

import transformers
import xarray as xr
from transformers.integrations import TensorBoardCallback, WandbCallback
from transformers.trainer_callback import CallbackHandler

from attnres_lens.files import PathLike
from attnres_lens.hooks.recording.trainer_session import TrainerSession
from attnres_lens.loggers.to_tensorboard import TensorBoardLogger
from attnres_lens.loggers.to_wandb import WandbLogger


class TrainerCallback(transformers.TrainerCallback):
    """Records a training of the Hugging Face Trainer, and resumes its run when the Trainer resumes.

        Trainer(..., callbacks=[al.TrainerCallback("runs/name.zarr", every=100)])

    Step n is measured on the weights after n updates, as in `checkpoint-n`. The final weights are recorded too.
    Records also go to W&B and TensorBoard if the Trainer reports to them.

    Args:
        path: Where to write the run.
        every: Record the steps that are multiples of this.
        options: Any other option of `Recorder`. `loggers` takes the place of the Trainer's, so `[]` turns them off.
    """

    def __init__(self, path: PathLike, every: int = 100, **options: Any) -> None:
        self._session = TrainerSession(path, every, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Open the run."""
        scaler = getattr(parts.get("optimizer"), "scaler", None)
        self._session.start(parts["model"], scaler, state.global_step > 0, _trainers_loggers())

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Enter the step."""
        self._session.begin_step(state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Leave the step. The Trainer has clipped by now, but the gradients were read during the backward pass."""
        self._session.end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **parts: Any) -> None:
        """Store the logs.

        A training loss is of the weights before the last update. An evaluation and the closing summary come after it.
        """
        logs = logs or {}
        is_after_update = any(name.startswith("eval_") or name == "train_runtime" for name in logs)
        self._session.log(state.global_step if is_after_update else max(0, state.global_step - 1), logs)
        if "train_runtime" in logs:  # the closing summary: at the next event, the Trainer's loggers close before we do
            self._session.record_final(state.global_step)
            self._session.stop()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Record the final weights, before the Trainer can put its best checkpoint in their place."""
        if control.should_training_stop:
            self._session.record_final(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Close the run, if the training ended without a summary."""
        if not args.load_best_model_at_end:
            self._session.record_final(state.global_step)
        self._session.stop()

    def close(self) -> None:
        """Take the hooks off after `train` raised, of which the Trainer tells no callback. So does another run."""
        self._session.stop(InterruptedError())


class TrainersTensorBoard:
    """Logs to the writer of the Trainer's TensorBoard callback, which may open it only after our run has begun."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def log_record(self, step: int, record: xr.Dataset) -> None:
        """Log the record, if the writer is open. It never is on a rank other than the first."""
        if self._callback.tb_writer is not None:
            TensorBoardLogger(self._callback.tb_writer).log_record(step, record)


def _trainers_loggers() -> list[Any]:
    """Return a logger for each of the Trainer's own that can take a late record."""
    loggers: list[Any] = []
    for callback in _trainers_callbacks():
        if isinstance(callback, TensorBoardCallback):
            loggers.append(TrainersTensorBoard(callback))
        elif isinstance(callback, WandbCallback):
            loggers.append(WandbLogger(own_rows=True))
    return loggers


def _trainers_callbacks() -> list[Any]:
    """Return the callbacks of the Trainer that is calling us. It passes them to no event, so the stack is searched."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is CallbackHandler.call_event.__code__:
            return frame.f_locals["self"].callbacks
    return []
