"""What a training run needs to go on from where it stopped: weights and the optimizer's moments."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from attnres_lens.loading import load_model

OPTIMIZER_FILE = "optimizer.safetensors"


def checkpoints_of(run: Path) -> Path:
    return run.with_name(f"{run.name.removesuffix('.zarr')}.checkpoints")


def save_state(
    run: Path, step: int, save_model: Callable[[Path, Mapping[str, bytes]], None], optimizer: torch.optim.Optimizer
) -> None:
    """`checkpoint-N` holds the weights after N updates, which are those of the record at step N."""
    moments = {
        f"{index}.{name}": it for index, state in optimizer.state_dict()["state"].items() for name, it in state.items()
    }
    save_model(checkpoints_of(run) / f"checkpoint-{step}", {OPTIMIZER_FILE: save(moments)})


def restore_state(run: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the latest checkpoint, and return its step; 0 if there is none."""
    names = [re.fullmatch(r"checkpoint-(\d+)", it.name) for it in checkpoints_of(run).glob("checkpoint-*")]
    step = max((int(it[1]) for it in names if it), default=0)
    if step:
        folder = checkpoints_of(run) / f"checkpoint-{step}"
        model.load_state_dict(load_model(folder).state_dict())
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in load_file(folder / OPTIMIZER_FILE).items():
            index, _, name = key.partition(".")
            state.setdefault(int(index), {})[name] = value
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return step
