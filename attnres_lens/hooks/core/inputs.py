"""From what a user passes (text, token ids, images, sound, a tensor or keyword arguments) to a call of the model."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import media
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.losses import IGNORED, Batch, is_encoder_decoder, targets_of
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.text import require_characters

#: A model that has heard or seen its input writes at most this many tokens, on which its decoder is then measured.
MAX_WRITTEN_TOKENS = 64

#: A model's structure shows on any tokens, and these are in every vocabulary.
SMALL_IDS = tuple(range(1, 13))

PER_TOKEN_INPUTS = (
    "input_ids",
    "attention_mask",
    "labels",
    "position_ids",
    "token_type_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
)
DECODER_INPUTS = ("labels", "decoder_input_ids", "decoder_inputs_embeds")

#: PIL images, and lists of images or of waveforms, are taken too.
Inputs = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | Tensor | np.ndarray | Mapping[str, Any]


def find_tokenizer(model: nn.Module, inputs: Any) -> Any:
    """Return the model's own tokenizer or, for text and a bare Hugging Face model, the one published with it."""
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer is not None or not is_text(inputs):
        return tokenizer
    name = getattr(model, "name_or_path", None)
    return published_tokenizer(name) if name else None


def published_tokenizer(name: str, **options: Any) -> Any:
    """Return the tokenizer saved with a Hugging Face model, or None if it has none."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **options})
    except (OSError, ValueError, TypeError):
        return None
    # Without its files, transformers makes a tokenizer that knows the special tokens and nothing else.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def is_text(inputs: Any) -> bool:
    """Return whether the input is a text or a list of texts."""
    return isinstance(inputs, str) or (isinstance(inputs, list | tuple) and all(isinstance(row, str) for row in inputs))


def prepare(model: nn.Module, inputs: Inputs, tokenizer: Any = None) -> Batch:
    """Return the checked input, on the model's device and in its dtype."""
    tokenizer = find_tokenizer(model, inputs) if tokenizer is None else tokenizer
    given = media.processed(model, inputs) if media.is_media(model, inputs) else _as_tensors(inputs, tokenizer)
    # Quantised weights have one byte a value, and do not say what the model computes in.
    floats = (weight for weight in model.parameters() if weight.is_floating_point() and weight.element_size() > 1)
    dtype, device = next(floats, torch.empty(0)).dtype, device_of(model)

    def place(tensor: Tensor) -> Tensor:
        tensor = tensor.clone() if tensor.is_inference() else tensor.detach()
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    if isinstance(given, Tensor):
        given = place(given)
        call = _token_call(model, {"input_ids": given}) if _are_ids(given) else Call((given,), {})
    else:
        given = Call((), given).map(place).kwargs
        call = _token_call(model, given) if given.get("input_ids") is not None else Call.of(model, (), given)
    if call.ids is not None:
        check_ids(model, call.ids, call.mask, is_packed=call.restarts is not None and bool(call.restarts.any()))
    labels = given.get("labels") if isinstance(given, Mapping) else None
    has_decoder_input = any(call.kwargs.get(name) is not None for name in DECODER_INPUTS)
    if is_encoder_decoder(model) and not has_decoder_input:
        call, labels = _with_decoder_input(model, call)
    try:
        inspect.signature(model.forward).bind(*call.args, **call.kwargs)
    except TypeError as error:
        takes = ", ".join(inspect.signature(model.forward).parameters)
        raise InputError(f"The input does not fit the model's forward({takes}): {error}.") from None
    targets = targets_of(model, call, labels)
    return Batch(call, given, targets, IGNORED if targets is None else int(targets.max()))


def _with_decoder_input(model: Any, call: Call) -> tuple[Call, Tensor | None]:
    """Give an encoder-decoder's decoder something to read, and return what it should predict.

    After text, that is the same text again. After sound or an image, it is what the model itself writes.
    """
    start = getattr(model.config, "decoder_start_token_id", None)
    if start is None or (call.ids is None and not hasattr(model, "generate")):
        raise InputError("This encoder-decoder needs an input for its decoder. Give decoder_input_ids or labels too.")
    if call.ids is not None:
        tokens, real = call.ids, torch.ones_like(call.ids, dtype=torch.bool) if call.mask is None else call.mask
    else:
        tokens, real = _written_by(model, call, start)
    decoder_ids = torch.cat([torch.full_like(tokens[:, :1], start), tokens[:, :-1]], dim=1)
    kwargs = {
        **call.kwargs,
        "decoder_input_ids": decoder_ids,
        "decoder_attention_mask": real.long(),
        "use_cache": False,
    }
    return replace(call, kwargs=kwargs), tokens.masked_fill(~real, IGNORED)


def _written_by(model: Any, call: Call, start: int) -> tuple[Tensor, Tensor]:
    """Return the model's greedy output with its special tokens, and which of them come before its end."""
    room = getattr(model.config, "max_target_positions", None) or MAX_WRITTEN_TOKENS
    settings = {"max_length": min(MAX_WRITTEN_TOKENS, room), "do_sample": False, "num_beams": 1}
    with preserve_model_state(model), torch.no_grad():
        written = model.generate(*call.args, **call.kwargs, **settings, return_dict_in_generate=True).sequences
    tokens = written[:, 1:] if (written[:, 0] == start).all() else written
    ends = torch.isin(tokens, torch.tensor(model.generation_config.eos_token_id or [], device=tokens.device))
    return tokens, ends.cumsum(dim=1) - ends.long() == 0


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the first parameter that is not offloaded, or else the one that accelerate computes on."""
    devices = [parameter.device for parameter in model.parameters()] or [torch.device("cpu")]
    attached = [module._hf_hook for module in model.modules() if "_hf_hook" in vars(module)]
    for hook in (part for whole in attached for part in getattr(whole, "hooks", [whole])):
        if getattr(hook, "execution_device", None) is not None:
            devices.append(torch.device(hook.execution_device))
    return next((device for device in devices if device.type != "meta"), devices[0])


def _are_ids(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.ndim <= 2


def _as_tensors(inputs: Any, tokenizer: Any) -> Tensor | Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return {
            name: _tensor(value, name) if name in PER_TOKEN_INPUTS and value is not None else value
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
    """Return the size that the model's configuration gives, or else that of its largest embedding."""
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
