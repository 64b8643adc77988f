"""What tuning a pretrained model and training an architecture share: a transformers model's limit and checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attnres_lens.errors import InputError
from attnres_lens.models.checkpoint import new_checkpoint_folder
from attnres_lens.models.config import RETROFIT

QUERIES_FILE = "queries.safetensors"


def require_context(config: Any, seq_len: int) -> None:
    """Raise an `InputError` if sequences of `seq_len` tokens are longer than the context in a model's `config`."""
    context = getattr(config, "max_position_embeddings", None)
    if isinstance(context, int) and 0 < context < seq_len:
        raise InputError(f"The model's context is {context} tokens, so --seq-len cannot be {seq_len}.")


def save_folder(model: Any, path: Path, extras: Mapping[str, bytes]) -> None:
    """Write a Hugging Face folder that `load_model` restores. A retrofit's queries also get a file of their own.

    Args:
        model: A transformers model, with its tokenizer, if any, as `model.tokenizer`.
        path: The new folder, which appears whole or not at all.
        extras: The contents of further files to put in the folder, by their names.
    """
    with new_checkpoint_folder(path, extras) as draft, _no_progress_bars():
        model.save_pretrained(draft)
        if hasattr(getattr(model, "tokenizer", None), "save_pretrained"):
            model.tokenizer.save_pretrained(draft)
        if hasattr(model, RETROFIT):
            getattr(model, RETROFIT).save(draft / QUERIES_FILE)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Keep transformers from drawing a bar of its own through the training's."""
    from transformers.utils import logging

    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()
