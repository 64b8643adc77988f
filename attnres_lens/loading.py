"""Getting a model from its name. No remote code runs unasked, and nothing is unpickled beyond plain tensors."""

import importlib
import json
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from attnres_lens.errors import InputError, LensWarning, NotFoundError
from attnres_lens.hooks.core.inputs import published_tokenizer
from attnres_lens.models.config import CHECKPOINT_FORMAT, CONFIG_FILE, RETROFIT
from attnres_lens.schema import listed
from attnres_lens.text import ByteTokenizer, read_text

DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}
FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def load_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
) -> nn.Module:
    """A model in eval mode, with its tokenizer (if it has one) as `model.tokenizer`.

    Args:
        name: One of our checkpoint folders; a Hugging Face name or folder, which may end in `@revision`; or
            `package.module:function`, where the function returns a model, or a model and its tokenizer.
        dtype: By default the one that the model was saved in.
        device: A torch device, or "auto" for an accelerator if there is one. By default the CPU.
        trust_remote_code: Run the Python code that is published with a Hugging Face model.
    """
    if not isinstance(dtype, torch.dtype | None) and dtype not in (*DTYPES, "auto"):
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}.")
    wanted = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    target = None if device is None else choose_device(device)
    folder = Path(name).expanduser()
    if folder.exists():
        model = _from_folder(folder, wanted, trust_remote_code)
    elif FACTORY.fullmatch(str(name)):
        model = _from_factory(str(name)).to(dtype=wanted)
    elif not isinstance(name, str) or name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1:
        raise NotFoundError(f"There is no model folder at {name}.")
    else:
        name, _, suffix = name.partition("@")
        model = _from_transformers(
            name, wanted, revision=revision or suffix or None, trust_remote_code=trust_remote_code
        )
    return model.to(device=target).eval()


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """A Hugging Face tokenizer by name or folder, or with "bytes" one token per UTF-8 byte."""
    tokenizer = ByteTokenizer() if name == "bytes" else published_tokenizer(name, trust_remote_code=trust_remote_code)
    if tokenizer is None:
        raise NotFoundError(f"There is no tokenizer within reach at {name}.")
    return tokenizer


def choose_device(device: str | torch.device) -> torch.device:
    available = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        return available or torch.device("cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"{device!r} is not a device. Use auto, cpu, cuda, cuda:N or mps.") from None
    present = available and chosen.type == available.type and (chosen.index or 0) < torch.accelerator.device_count()
    if chosen.type != "cpu" and not present:
        raise InputError(f"This machine has no device {chosen}. Use auto or cpu.")
    return chosen


def _from_folder(folder: Path, dtype: torch.dtype | None, trust_remote_code: bool) -> nn.Module:
    if not (folder / CONFIG_FILE).is_file():
        raise NotFoundError(f"{folder} is not a model folder: there is no {CONFIG_FILE} in it.")
    try:
        is_ours = json.loads(read_text(folder / CONFIG_FILE)).get("format") == CHECKPOINT_FORMAT
    except (json.JSONDecodeError, AttributeError) as error:
        raise InputError(f"{folder / CONFIG_FILE} is not a JSON object: {error}") from error
    if not is_ours:
        return _from_transformers(str(folder), dtype, trust_remote_code=trust_remote_code)
    from attnres_lens.models import load_checkpoint

    return load_checkpoint(folder).to(dtype=dtype)


def _from_factory(name: str) -> nn.Module:
    module, _, function = name.partition(":")
    if "" not in sys.path:  # as under `python -m`, so that the command finds a module in the working folder
        sys.path.append("")
    try:
        make = getattr(importlib.import_module(module), function)
    except (ModuleNotFoundError, AttributeError) as error:
        raise NotFoundError(f"Cannot find the function {name}: {error}.") from error
    made = make()
    model, tokenizer = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, or one and its tokenizer; got {type(model).__name__}.")
    if tokenizer is not None:
        model.tokenizer = tokenizer
    return model


def _from_transformers(name: str, dtype: torch.dtype | None, **options: Any) -> nn.Module:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        saved_as = (config.architectures or ["ForCausalLM"])[0]
        has_own_code = options["trust_remote_code"] and getattr(config, "auto_map", None)
        loader = None if has_own_code else getattr(transformers, saved_as, None)
        is_causal = saved_as.endswith(("ForCausalLM", "LMHeadModel"))
        loader = loader or (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel)
        model, report = loader.from_pretrained(
            name, dtype=dtype or "auto", weights_only=True, output_loading_info=True, **options
        )
    except (UnpicklingError, SafetensorError) as error:
        raise InputError(f"The weights of {name} are damaged, or are a pickle of more than plain tensors.") from error
    except OSError as error:
        reason = str(error).strip().splitlines()[0]
        raise NotFoundError(
            f"{name} is neither a model folder nor a Hugging Face model within reach: {reason}"
        ) from error
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} comes with code of its own. If you trust it, pass --trust-remote-code."
            ) from error
        raise InputError(f"Cannot load {name}: {str(error).strip().splitlines()[0]}") from error
    if missing := sorted(report["missing_keys"]):
        warnings.warn(f"{name} has no weights for {listed(missing)}, which are now random.", LensWarning, stacklevel=3)
    model.tokenizer = published_tokenizer(name, **options)
    if (settings := vars(model.config).pop(RETROFIT, None)) is not None:
        _restore_retrofit(model, name, settings["block_size"], options.get("revision"))
    return model


def _restore_retrofit(model: nn.Module, name: str, block_size: int, revision: str | None) -> None:
    """transformers saves a retrofit's queries with the other weights, but drops them when it loads."""
    from transformers.utils import cached_file

    from attnres_lens.retrofitting.handle import retrofit

    fetch = partial(cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    files = {"model.safetensors"}
    if index := fetch("model.safetensors.index.json"):
        files = {file for key, file in json.loads(read_text(Path(index)))["weight_map"].items() if RETROFIT in key}
    stored: dict[str, torch.Tensor] = {}
    for path in filter(None, map(fetch, files)):
        with safe_open(path, "pt") as weights:
            stored |= {it: weights.get_tensor(it) for it in list(weights.keys()) if f"{RETROFIT}." in it}
    if not stored:
        warnings.warn(
            f"{name} was once retrofitted, but has no queries, so it is loaded plain.", LensWarning, stacklevel=4
        )
        return
    owner = next(iter(stored)).partition(RETROFIT)[0].removesuffix(".")
    try:
        handle = retrofit(model.get_submodule(owner), block_size)
        handle.load_state_dict({key.partition(f"{RETROFIT}.")[2]: it for key, it in stored.items()})
    except (AttributeError, RuntimeError) as error:
        raise InputError(f"{name} was retrofitted, but its queries do not fit the model.") from error
