"""The recorder as a callback for the Hugging Face Trainer."""

from typing import Any

import transformers

from attnres_lens.files import PathLike
from attnres_lens.hooks.recording.trainer_session import TrainerSession


class TrainerCallback(transformers.TrainerCallback):
    """Records a training of the Hugging Face Trainer, and resumes its run when the Trainer resumes.

        Trainer(..., callbacks=[al.TrainerCallback("runs/name.zarr", every=100)])

    Step n is measured on the weights after n updates, as in `checkpoint-n`. The final weights are recorded too.

    Args:
        path: Where to write the run.
        every: Record the steps that are multiples of this.
        options: Any other option of `Recorder`.
    """

    def __init__(self, path: PathLike, every: int = 100, **options: Any) -> None:
        self._session = TrainerSession(path, every, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Open the run."""
        self._session.start(parts["model"], getattr(parts.get("optimizer"), "scaler", None), state.global_step > 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Enter the step."""
        self._session.begin_step(state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Leave the step. The Trainer has clipped by now, but the gradients were read during the backward pass."""
        self._session.end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **parts: Any) -> None:
        """Store the logs. A training loss is of the weights before the last update, an evaluation of those after."""
        is_evaluation = any(name.startswith("eval_") for name in logs or {})
        self._session.log(state.global_step if is_evaluation else max(0, state.global_step - 1), logs or {})

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Record the final weights, before the Trainer can put its best checkpoint in their place."""
        if control.should_training_stop:
            self._session.record_final(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Close the run."""
        if not args.load_best_model_at_end:
            self._session.record_final(state.global_step)
        self._session.stop()

    def close(self) -> None:
        """Take the hooks off after `train` raised, of which the Trainer tells no callback. So does another run."""
        self._session.stop(InterruptedError())
