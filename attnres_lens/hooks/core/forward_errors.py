"""A model with no config states no context or vocabulary. It shows them by failing, which becomes an `InputError`."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call

_OURS, _TORCH = Path(__file__).parent.parent, Path(torch.__file__).parent


@contextmanager
def explain_forward_errors(model: nn.Module, call: Call) -> Iterator[None]:
    """Around a forward pass. The model's own error stays as the cause."""
    try:
        yield
    except (IndexError, AssertionError, RuntimeError) as error:
        if call.ids is None or (message := _explanation(model, error, call.ids.shape[1])) is None:
            raise
        raise InputError(message) from error


def _explanation(model: nn.Module, error: Exception, length: int) -> str | None:
    frames = list(traceback.walk_tb(error.__traceback__))
    names = {id(module): name for name, module in model.named_modules()}
    for frame, _ in frames:
        table, ids = frame.f_locals.get("self"), frame.f_locals.get("input")
        if isinstance(error, IndexError) and isinstance(table, nn.Embedding) and isinstance(ids, torch.Tensor):
            return (
                f"The model looks up row {int(ids.max())} of {names.get(id(table), 'an embedding')}, which has "
                f"{table.num_embeddings}. The input ({length} tokens) is longer than the model's context, "
                "or has an id outside its vocabulary."
            )
    places = [(Path(frame.f_code.co_filename), line) for frame, line in frames]
    file, line = next(it for it in reversed(places) if not it[0].is_relative_to(_TORCH))
    # Masks and rotary tables that are cut to the input's length fail on their shape.
    is_about_size = not isinstance(error, RuntimeError) or re.search(r"\b(size|shape)\b", str(error))
    if file.is_relative_to(_OURS) or not is_about_size:
        return None
    said = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return f"The model fails on {length} tokens, at {file.name}:{line} ({said}). Is that more than its context?"
