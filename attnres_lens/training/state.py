"""Saving and restoring what a training run needs to go on: its weights and the optimizer's moments."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from attnres_lens.errors import InputError, NotFoundError
from attnres_lens.loading import latest_checkpoint, load_model

OPTIMIZER_FILE = "optimizer.safetensors"


def checkpoints_of(run: Path) -> Path:
    """Return the folder of a run's checkpoints, which lies beside the run."""
    return run.with_name(f"{run.name.removesuffix('.zarr')}.checkpoints")


def save_state(
    run: Path, step: int, save_model: Callable[[Path, Mapping[str, bytes]], None], optimizer: torch.optim.Optimizer
) -> None:
    """Write `checkpoint-N`, which holds the weights after N updates. They are those of the record at step N.

    Args:
        run: The run that the checkpoint belongs to.
        step: N.
        save_model: Writes the model and some further files as a new folder.
        optimizer: Its state goes into the same folder, so that neither is ever there without the other.
    """
    moments: dict[str, torch.Tensor] = {}
    for index, state in optimizer.state_dict()["state"].items():
        moments |= {f"{index}.{name}": moment for name, moment in state.items()}
    save_model(checkpoints_of(run) / f"checkpoint-{step}", {OPTIMIZER_FILE: save(moments)})


def restore_state(run: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the run's latest checkpoint into `model` and `optimizer`, and return its step. Return 0 if there is none."""
    latest = latest_checkpoint(checkpoints_of(run))
    if latest is None:
        return 0
    step, folder = latest
    try:
        weights = load_model(folder).state_dict()
        moments = _read_moments(folder / OPTIMIZER_FILE)
    except (InputError, NotFoundError) as error:
        raise type(error)(f"{error} To go on from the checkpoint before it, remove {folder}.") from error
    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    return step


def _read_moments(path: Path) -> dict[int, dict[str, torch.Tensor]]:
    """Return the optimizer's state, by each parameter's index."""
    if not path.is_file():
        raise NotFoundError(f"The optimizer's state is missing: there is no {path}.")
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short ({error}).") from error
    moments: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, moment in stored.items():
        index, _, name = key.partition(".")
        moments[int(index)][name] = moment
    return dict(moments)
