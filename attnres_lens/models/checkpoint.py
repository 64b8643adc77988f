"""A checkpoint is a folder with `config.json` and `model.safetensors`. Nothing in it is pickled."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from attnres_lens.errors import InputError, NotFoundError, OccupiedError
from attnres_lens.models.config import CHECKPOINT_FORMAT, CONFIG_FILE, RETROFIT, ModelConfig
from attnres_lens.models.transformer import Transformer
from attnres_lens.text import read_text

WEIGHTS_FILE = "model.safetensors"
CHECKPOINT_VERSION = 1


def save_checkpoint(
    model: Transformer, path: str | os.PathLike[str], extras: Mapping[str, bytes] | None = None
) -> Path:
    """Write a new checkpoint folder, with any further files in `extras`. It appears whole or not at all."""
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise OccupiedError(f"{path} already exists, and is never overwritten. Choose another path.")
    if hasattr(model, RETROFIT):
        raise InputError("A checkpoint cannot hold a retrofit. Save its queries with handle.save, then remove it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    header = {"format": CHECKPOINT_FORMAT, "format_version": CHECKPOINT_VERSION, "model": asdict(model.config)}
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as scratch:
        draft = Path(scratch) / "checkpoint"
        draft.mkdir()
        weights = {name: it.contiguous() for name, it in model.state_dict().items()}
        if model.config.tie_embeddings:
            del weights["head.weight"]
        save_file(weights, draft / WEIGHTS_FILE)
        (draft / CONFIG_FILE).write_text(json.dumps(header, indent=2) + "\n")
        for name, content in (extras or {}).items():
            (draft / name).write_bytes(content)
        draft.replace(path)
    return path


def load_checkpoint(path: str | os.PathLike[str]) -> Transformer:
    """The saved model, on the CPU and in the dtype that it was saved in."""
    path = Path(path)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (path / name).is_file():
            raise NotFoundError(f"{path} is not a whole checkpoint: it has no {name}.")
    try:
        header = json.loads(read_text(path / CONFIG_FILE))
        if header["format_version"] > CHECKPOINT_VERSION:
            raise InputError(f"{path} is in checkpoint format {header['format_version']}. Upgrade attnres-lens.")
        # Not on the meta device: a user's scheme may hold tensors that are not saved.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = Transformer(ModelConfig(**header["model"]))
        # Copied, since tensors mapped from the file are not aligned, and would round differently.
        weights = {name: it.clone() for name, it in load_file(path / WEIGHTS_FILE).items()}
        if model.config.tie_embeddings:
            weights["head.weight"] = weights["embed.weight"] = torch.nn.Parameter(weights["embed.weight"])
        model.load_state_dict(weights, assign=True)
    except (json.JSONDecodeError, KeyError, TypeError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{path} is a damaged checkpoint: {error!r}") from error
    return model
