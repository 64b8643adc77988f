"""Telling the user when a forward pass failed because the input does not fit the model."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.saved_state import attributes_kept

_HOOKS_FOLDER, _TORCH_FOLDER = Path(__file__).parent.parent, Path(torch.__file__).parent

#: A model that runs on both of these lengths has no rule about lengths but an upper limit.
SHORT_LENGTHS = (2, 3)


@contextmanager
def explain_forward_errors(model: nn.Module, call: Call) -> Iterator[None]:
    """Turn a failure that the input's length or ids caused into an `InputError`, with the model's own as its cause.

    A model with no configuration states neither its context nor its vocabulary, and shows them only by failing.
    """
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (IndexError, AssertionError, RuntimeError) as error:
        if call.ids is None:
            raise
        length = call.ids.shape[1]
        message = _bad_lookup(model, error, length) or _too_long(model, call, error, length)
        if message is None:
            raise
        raise InputError(message) from error


def _bad_lookup(model: nn.Module, error: Exception, length: int) -> str | None:
    names = {id(module): name for name, module in model.named_modules()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        table, ids = frame.f_locals.get("self"), frame.f_locals.get("input")
        if isinstance(error, IndexError) and isinstance(table, nn.Embedding) and isinstance(ids, Tensor):
            return (
                f"The model looks up row {int(ids.max())} of {names.get(id(table), 'an embedding')}, which has "
                f"{table.num_embeddings}. The input ({length} tokens) is longer than the model's context, "
                "or has an id outside its vocabulary."
            )
    return None


def _too_long(model: nn.Module, call: Call, error: Exception, length: int) -> str | None:
    places = [(Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_tb(error.__traceback__)]
    file, line = next(place for place in reversed(places) if not place[0].is_relative_to(_TORCH_FOLDER))
    if file.is_relative_to(_HOOKS_FOLDER) or length <= max(SHORT_LENGTHS) or sharding.is_sharded(model):
        return None
    if not all(_runs_on(model, call, length, short) for short in SHORT_LENGTHS):
        return None
    said = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return (
        f"The model fails on {length} tokens, at {file.name}:{line} ({said}), but runs on {max(SHORT_LENGTHS)}. "
        "Is that more than its context?"
    )


def _runs_on(model: nn.Module, call: Call, length: int, short: int) -> bool:
    cut = call.map(lambda tensor: tensor[..., :short] if tensor.ndim and tensor.shape[-1] == length else tensor)
    try:
        with preserve_model_state(model), attributes_kept(model), torch.no_grad():
            model(*cut.args, **cut.kwargs)
    except Exception:  # whatever it is, the model's first error is then shown as it came
        return False
    return True
