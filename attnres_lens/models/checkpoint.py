"""Saving and loading our models. A checkpoint is a folder with `config.json` and `model.safetensors`, and no pickle."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from attnres_lens.errors import InputError, NotFoundError, OccupiedError, StoreError
from attnres_lens.files import PathLike, atomic_write
from attnres_lens.models.config import CHECKPOINT_FORMAT, CONFIG_FILE, RETROFIT, ModelConfig
from attnres_lens.models.transformer import Transformer
from attnres_lens.store import local_path
from attnres_lens.text import read_text

WEIGHTS_FILE = "model.safetensors"
CHECKPOINT_VERSION = 1


def save_checkpoint(model: Transformer, path: PathLike, extras: Mapping[str, bytes] | None = None) -> Path:
    """Write a new checkpoint folder, and return its path. The folder appears whole or not at all.

    Args:
        model: One of our models.
        path: The folder, which must be new or empty.
        extras: The contents of further files to put in the folder, by their names.
    """
    folder = local_path(path)
    if hasattr(model, RETROFIT):
        raise InputError("A checkpoint cannot hold a retrofit. Save its queries with handle.save, then remove it.")
    header = {"format": CHECKPOINT_FORMAT, "format_version": CHECKPOINT_VERSION, "model": asdict(model.config)}
    weights = {name: weight.contiguous() for name, weight in model.state_dict().items()}
    if model.config.tie_embeddings:
        del weights["head.weight"]
    with new_checkpoint_folder(folder, extras or {}) as draft:
        save_file(weights, draft / WEIGHTS_FILE)
        (draft / CONFIG_FILE).write_text(json.dumps(header, indent=2) + "\n")
    return Path(path).expanduser()


@contextmanager
def new_checkpoint_folder(path: Path, extras: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `path` when the block ends. If writing fails, nothing is left.

    Args:
        path: The checkpoint's folder, which must be new or empty.
        extras: The contents of further files to put in the folder, by their names.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise OccupiedError(f"{path} already exists, and is never overwritten. Choose another path.")
    try:
        with atomic_write(path) as draft:
            draft.mkdir()
            yield draft
            for name, content in extras.items():
                (draft / name).write_bytes(content)
    except Exception as error:
        # safetensors and tokenizers write from Rust, whose errors reach us as text and not as an OSError.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise StoreError(f"Cannot save the checkpoint {path}: {reason}. Earlier checkpoints are unharmed.") from error


def load_checkpoint(path: PathLike) -> Transformer:
    """Load the model in the checkpoint folder `path`, on the CPU and in the dtype that it was saved in."""
    folder = local_path(path)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise NotFoundError(f"{folder} is not a whole checkpoint: it has no {name}.")
    try:
        header = json.loads(read_text(folder / CONFIG_FILE))
        if header["format_version"] > CHECKPOINT_VERSION:
            raise InputError(f"{folder} is in checkpoint format {header['format_version']}. Upgrade attnres-lens.")
        # It is not built on the meta device, since a user's scheme may hold tensors that are not saved.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = Transformer(ModelConfig(**header["model"]))
        # The weights are copied, since tensors mapped from the file are not aligned and would round differently.
        weights = {name: weight.clone() for name, weight in load_file(folder / WEIGHTS_FILE).items()}
        if model.config.tie_embeddings:
            weights["head.weight"] = weights["embed.weight"] = torch.nn.Parameter(weights["embed.weight"])
        model.load_state_dict(weights, assign=True)
    except (json.JSONDecodeError, KeyError, TypeError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{folder} is a damaged checkpoint: {error!r}") from error
    return model
