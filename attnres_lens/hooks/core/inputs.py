"""From what a user passes (text, token ids, a tensor or keyword arguments) to a call of the model and its loss."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call, pick
from attnres_lens.text import require_characters

IGNORED = -100

#: A model's structure shows on any tokens, and these are in every vocabulary.
SMALL_IDS = tuple(range(1, 13))

Inputs = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | Tensor | np.ndarray | Mapping[str, Any]


def find_tokenizer(model: nn.Module, inputs: Any) -> Any:
    """The model's own tokenizer. For text and a bare Hugging Face model, the one published with it."""
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer is not None or not is_text(inputs):
        return tokenizer
    name = getattr(model, "name_or_path", None)
    return published_tokenizer(name) if name else None


def published_tokenizer(name: str, **options: Any) -> Any:
    """The tokenizer saved with a Hugging Face model; None if it has none."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **options})
    except (OSError, ValueError, TypeError):
        return None
    # Without its files, transformers makes a tokenizer that knows the special tokens and nothing else.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def is_text(inputs: Any) -> bool:
    return isinstance(inputs, str) or (isinstance(inputs, list | tuple) and all(isinstance(row, str) for row in inputs))


@dataclass(frozen=True)
class Batch:
    """An input that has been checked, so that using it again needs no look at its values."""

    call: Call
    given: Any
    """The inputs as a `loss=` function receives them."""
    targets: Tensor | None
    largest_target: int


def prepare(model: nn.Module, inputs: Inputs, tokenizer: Any = None) -> Batch:
    """The input on the model's device and in its dtype."""
    tokenizer = find_tokenizer(model, inputs) if tokenizer is None else tokenizer
    given = _as_tensors(inputs, tokenizer)
    parameter = next((weight for weight in model.parameters() if weight.is_floating_point()), torch.empty(0))

    def place(tensor: Tensor) -> Tensor:
        tensor = tensor.clone() if tensor.is_inference() else tensor.detach()
        return tensor.to(parameter.device, parameter.dtype if tensor.is_floating_point() else None)

    if isinstance(given, Tensor):
        given = place(given)
        call = _token_call(model, {"input_ids": given}) if _are_ids(given) else Call((given,), {})
    else:
        given = Call((), given).map(place).kwargs
        call = _token_call(model, given) if given.get("input_ids") is not None else Call.of(model, (), given)
    try:
        inspect.signature(model.forward).bind(*call.args, **call.kwargs)
    except TypeError as error:
        takes = ", ".join(inspect.signature(model.forward).parameters)
        raise InputError(f"The input does not fit the model's forward({takes}): {error}.") from None
    if call.ids is not None:
        check_ids(model, call.ids, call.mask, is_packed=call.restarts is not None and bool(call.restarts.any()))
    targets = _targets(call, given)
    return Batch(call, given, targets, IGNORED if targets is None else int(targets.max()))


def _are_ids(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.ndim <= 2


def _as_tensors(inputs: Any, tokenizer: Any) -> Tensor | Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        rectangular = ("input_ids", "attention_mask", "labels", "position_ids", "token_type_ids")
        return {
            name: _tensor(value, name) if name in rectangular and value is not None else value
            for name, value in inputs.items()
        }
    if isinstance(inputs, str | list | tuple) and not len(inputs):
        raise InputError("The input is empty. Give some text or token ids.")
    if is_text(inputs):
        if tokenizer is None:
            raise InputError(
                "The input is text, but the model has no tokenizer. Give token ids, or a tokenizer (--tokenizer)."
            )
        # Hugging Face's would warn of a text that is too long, which gets an error of our own.
        quiet = {"verbose": False} if hasattr(tokenizer, "model_max_length") else {}
        texts = [inputs] if isinstance(inputs, str) else inputs
        inputs = [list(tokenizer.encode(require_characters(text), **quiet)) for text in texts]
    if isinstance(inputs, list | tuple) and all(isinstance(row, list | tuple) for row in inputs):
        lengths = [len(row) for row in inputs]
        if not all(lengths):
            raise InputError(f"Sequence {lengths.index(0)} of the input is empty.")
        if len(set(lengths)) > 1:
            padded = [[*row, *[0] * (max(lengths) - len(row))] for row in inputs]
            mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
            return {"input_ids": _tensor(padded, "the input"), "attention_mask": mask.long()}
    if isinstance(inputs, list | tuple) and any(isinstance(row, Tensor) and row.ndim > 1 for row in inputs):
        raise InputError("The input is several tensors. Give them by name, as a mapping of the model's arguments.")
    tensor = _tensor(inputs, "the input")
    return torch.atleast_2d(tensor).long() if _are_ids(tensor) else tensor


def _tensor(value: Any, name: str) -> Tensor:
    try:
        return value if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot make a tensor of {name} ({type(value).__name__}). Give text, token ids, a tensor, "
            "or a mapping of the model's keyword arguments."
        ) from error


def _token_call(model: nn.Module, given: Mapping[str, Any]) -> Call:
    """Pass ids and mask in the way that this model's `forward` takes them."""
    accepted = inspect.signature(model.forward).parameters
    kinds = {parameter.kind for parameter in accepted.values()}
    forwards_all = inspect.Parameter.VAR_POSITIONAL in kinds
    kwargs = dict(given)
    for name in ("input_ids", "attention_mask"):
        if kwargs.get(name) is not None:
            kwargs[name] = torch.atleast_2d(kwargs[name])
    described = Call.of(model, (), dict(kwargs))
    ids, real = kwargs["input_ids"], described.mask
    if real is not None and real.shape != ids.shape:
        shape = tuple(kwargs["attention_mask"].shape)
        raise InputError(f"attention_mask has shape {shape}, but input_ids {tuple(ids.shape)}.")
    if real is not None:
        pads_before_tokens = bool((real[:, 1:] & ~real[:, :-1]).any())
        if "attention_mask" not in accepted and not forwards_all:
            if pads_before_tokens or kwargs["attention_mask"].ndim > 2:
                raise InputError("This model takes no attention_mask, so it would read the padding. Pad on the right.")
            del kwargs["attention_mask"]
        elif pads_before_tokens and "position_ids" in accepted and kwargs.get("position_ids") is None:
            kwargs["position_ids"] = (real.cumsum(dim=1) - 1).clamp(min=0)
    has_cache = inspect.Parameter.VAR_KEYWORD in kinds and hasattr(getattr(model, "config", None), "use_cache")
    if "use_cache" in accepted or has_cache:
        kwargs.setdefault("use_cache", False)
    if "labels" not in accepted and not forwards_all:
        kwargs.pop("labels", None)
    args = () if "input_ids" in accepted else (kwargs.pop("input_ids"),)
    return replace(described, args=args, kwargs=kwargs)


def vocabulary_size(model: nn.Module) -> int | None:
    tables = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    return size if isinstance(size, int) else max(tables, default=None)


def check_ids(model: nn.Module, ids: Tensor, mask: Tensor | None, is_packed: bool = False) -> None:
    """Refuse ids that are empty, outside the model's vocabulary, or more than its context."""
    if not ids.numel() or (mask is not None and not mask.any()):
        raise InputError("The input has no real token.")
    config = getattr(model, "config", None)
    vocabulary = vocabulary_size(model)
    if vocabulary and not 0 <= ids.min() <= ids.max() < vocabulary:
        worst = int(ids.min() if ids.min() < 0 else ids.max())
        raise InputError(f"Token id {worst} is outside the vocabulary of {vocabulary}. Is this the model's tokenizer?")
    context = getattr(config, "max_position_embeddings", None)
    length = ids.shape[1] if mask is None else int(mask.sum(dim=1).max())
    if is_packed:  # only each document need fit
        return
    if isinstance(context, int) and 0 < context < length:
        raise InputError(f"The input has {length} tokens, but the model's context is {context}. Shorten or split it.")


def _targets(call: Call, given: Any) -> Tensor | None:
    """Return each token's successor, or its label. It is ignored unless both are real tokens of one document."""
    labels = given.get("labels") if isinstance(given, Mapping) else None
    ids = call.ids
    labels = ids if labels is None else torch.atleast_2d(labels)
    if ids is None or labels is None or labels.shape != ids.shape:
        return None
    targets = labels.long().roll(-1, dims=1)
    targets[:, -1] = IGNORED
    if call.mask is not None:
        targets = targets.masked_fill(~(call.mask & call.mask.roll(-1, dims=1)), IGNORED)
    if call.restarts is not None:
        targets = targets.masked_fill(call.restarts.roll(-1, dims=1), IGNORED)
    return targets


def default_loss(output: Any, batch: Batch) -> Tensor:
    """The model's own loss if it was given labels, or else the mean next-token loss over pairs of real tokens."""
    if batch.call.kwargs.get("labels") is not None and isinstance(own := getattr(output, "loss", None), Tensor):
        return own
    return next_token_loss(output, batch)


def logits_of(output: Any) -> Tensor | None:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", pick(output, ()))


def next_token_loss(output: Any, batch: Batch, reduction: str = "mean") -> Tensor:
    logits, targets = logits_of(output), batch.targets
    fits = targets is not None and logits is not None and logits.shape[:-1] in (targets.shape, (targets.numel(),))
    if targets is None or logits is None or not fits or batch.largest_target >= logits.shape[-1]:
        raise InputError(
            "Gradients and ablations need a loss, and this model gives no next-token logits as [batch, pos, vocab]. "
            "Pass loss=lambda output, inputs: ..., or capture with grads=False (--no-grads)."
        )
    if batch.largest_target < 0:
        raise InputError(
            "The next-token loss needs a sequence of at least two tokens. Give more, or grads=False (--no-grads)."
        )
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(
        wide.flatten(0, -2), targets.flatten().to(logits.device), ignore_index=IGNORED, reduction=reduction
    )
