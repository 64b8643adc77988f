"""The recorder as a callback for Lightning."""

import os
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from attnres_lens.hooks.recording.callback import Session

# Lightning is published under two names, and each accepts only its own callbacks.
_BASES = tuple(
    import_module(it).Callback for it in ("lightning.pytorch", "pytorch_lightning") if find_spec(it.split(".")[0])
)


class LightningCallback(*_BASES):  # type: ignore[misc]
    """`Trainer(callbacks=[al.LightningCallback("runs/name.zarr", every=100)])`, with any option of `Recorder`.

    It watches the module's only child with parameters, or else the module itself; `model="name"` picks another.
    """

    def __init__(
        self, path: str | os.PathLike[str], every: int = 100, *, model: str | None = None, **options: Any
    ) -> None:
        self._session = Session(path, every, options)
        self._model = model
        self._step = 0
        self._losses: list[Any] = []

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        children = [it for it in module.children() if next(it.parameters(), None) is not None]
        watched = children[0] if len(children) == 1 and not list(module.parameters(recurse=False)) else module
        watched = watched if self._model is None else module.get_submodule(self._model)
        self._session.start(watched, getattr(trainer.precision_plugin, "scaler", None), trainer.global_step > 0)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._step = trainer.global_step
        self._session.begin_step(self._step)

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._session.end_step()

    def on_train_batch_end(self, trainer: Any, module: nn.Module, outputs: Any, *_: Any, **__: Any) -> None:
        """Lightning divides the loss by the number of micro-batches, so their sum is the step's loss."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._losses += [] if loss is None else [loss.detach()]
        if trainer.global_step > self._step:
            self._session.log(self._step, {"loss": sum(self._losses)} if self._losses else {})
            self._losses = []

    def on_train_end(self, *_: Any) -> None:
        self._session.stop()

    def on_exception(self, trainer: Any, module: nn.Module, exception: BaseException) -> None:
        self._session.stop(exception)
