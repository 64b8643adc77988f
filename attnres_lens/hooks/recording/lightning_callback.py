"""The recorder as a callback for Lightning."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import xarray as xr
from torch import nn

from attnres_lens.files import PathLike
from attnres_lens.hooks.recording.trainer_session import TrainerSession
from attnres_lens.loggers.contents import headline_numbers
from attnres_lens.loggers.to_tensorboard import TensorBoardLogger
from attnres_lens.loggers.to_wandb import WandbLogger

# Lightning is published under two names, and each accepts only its own callbacks.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED = [import_module(module) for package, module in _PACKAGES.items() if find_spec(package)]
_BASES = tuple(lightning.Callback for lightning in _INSTALLED)


class LightningCallback(*_BASES):  # type: ignore[misc]
    """Records a training of Lightning, and resumes its run when the trainer resumes.

        Trainer(callbacks=[al.LightningCallback("runs/name.zarr", every=100)])

    A step is one round of updates, however many optimizers take part. The final weights are recorded too.
    Records also go to the trainer's loggers.

    Args:
        path: Where to write the run.
        every: Record the steps that are multiples of this.
        model: The name of the submodule to watch. By default the module's only child with parameters, or else the
            module itself.
        options: Any other option of `Recorder`. `loggers` takes the place of the trainer's, so `[]` turns them off.
    """

    def __init__(self, path: PathLike, every: int = 100, *, model: str | None = None, **options: Any) -> None:
        self._session = TrainerSession(path, every, options)
        self._model_name, self._watches_spikes = model, bool(options.get("spikes"))
        self._n_optimizers = 1
        self._step = 0
        self._global_step = 0
        """Lightning's own count at that step, to which every optimizer adds."""
        self._losses: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for the steps to go on where they were."""
        return {"step": self._step, "global_step": self._global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the count of steps from a checkpoint."""
        self._step, self._global_step = state_dict["step"], state_dict["global_step"]

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        """Open the run."""
        self._n_optimizers = max(1, len(trainer.optimizers))
        if trainer.global_step != self._global_step:  # a new training, or a checkpoint that was made without us
            self._step = trainer.global_step // self._n_optimizers
        self._global_step, self._losses = trainer.global_step, []
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        loggers = [_adapted(logger) for logger in trainer.loggers]
        self._session.start(self._watched(module), scaler, trainer.global_step > 0, loggers)

    def _watched(self, module: nn.Module) -> nn.Module:
        if self._model_name is not None:
            return module.get_submodule(self._model_name)
        children = [child for child in module.children() if next(child.parameters(), None) is not None]
        has_own_parameters = next(module.parameters(recurse=False), None) is not None
        return children[0] if len(children) == 1 and not has_own_parameters else module

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Enter the step, unless an earlier micro-batch has."""
        self._session.begin_step(self._step)

    def on_before_backward(self, trainer: Any, module: nn.Module, loss: Any) -> None:
        """Log the step's loss so far, if spikes are looked for. The batch's end would be after the update."""
        if not self._watches_spikes or not trainer.lightning_module.automatic_optimization:
            return
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        loss = loss.detach() if scaler is None else loss.detach() / scaler.scale(loss.new_ones(()).float())
        self._session.log(self._step, {"loss": sum(self._losses) + loss})

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Leave the step, unless another optimizer's passes may follow."""
        if self._n_optimizers == 1:
            self._session.end_step()

    def on_train_batch_end(self, trainer: Any, module: nn.Module, outputs: Any, *_: Any, **__: Any) -> None:
        """Leave the step if the weights were updated. Its loss is the sum of its micro-batches', already divided."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._losses.append(loss.detach())
        if trainer.global_step > self._global_step:
            self._session.end_step()
            self._session.log(self._step, {"loss": sum(self._losses)} if self._losses else {})
            self._step, self._global_step, self._losses = self._step + 1, trainer.global_step, []

    def on_train_end(self, *_: Any) -> None:
        """Record the final weights, and close the run."""
        self._session.record_final(self._step)
        self._session.stop()

    def on_exception(self, trainer: Any, module: nn.Module, exception: BaseException) -> None:
        """Close the run as interrupted."""
        self._session.stop(exception)


class HeadlineLogger:
    """Gives a record's headline numbers to a logger of Lightning's that takes no images, such as its CSV file."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def log_record(self, step: int, record: xr.Dataset) -> None:
        """Log the numbers under the record's own step."""
        self._logger.log_metrics(headline_numbers(record), step)


def _adapted(logger: Any) -> Any:
    """Return what takes our records to one of Lightning's loggers."""
    for lightning in _INSTALLED:
        if isinstance(logger, lightning.loggers.TensorBoardLogger):
            return TensorBoardLogger(logger.experiment)
        if isinstance(logger, lightning.loggers.WandbLogger):
            return WandbLogger(logger.experiment, own_rows=True)
    return HeadlineLogger(logger)
