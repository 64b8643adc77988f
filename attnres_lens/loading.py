"""Getting a model from its name. No remote code runs unasked, and nothing is unpickled beyond plain tensors."""

import errno
import importlib
import json
import logging
import re
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from attnres_lens.errors import InputError, LensWarning, NotFoundError
from attnres_lens.files import PathLike
from attnres_lens.hooks.core.inputs import published_tokenizer
from attnres_lens.models.config import CHECKPOINT_FORMAT, CONFIG_FILE, READS_BYTES, RETROFIT
from attnres_lens.schema import listed
from attnres_lens.text import ByteTokenizer, read_text

DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}
FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")

#: What the readers of weights raise for a file that ends too early. Which one depends on where it was cut.
_CUT_FILE_ERRORS = (RuntimeError, EOFError, IndexError, struct.error, SafetensorError, json.JSONDecodeError)


def load_model(
    name: PathLike,
    *,
    revision: str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
) -> nn.Module:
    """Load a model and return it in eval mode. Its tokenizer, if it has one, is `model.tokenizer`.

    Args:
        name: One of our checkpoint folders; a Hugging Face name or folder, where a name may end in `@revision`; or
            `package.module:function`, where the function returns a model, or a model and its tokenizer.
        revision: A branch, tag or commit of a Hugging Face model.
        dtype: The dtype to convert to. By default the model keeps the one that it was saved in.
        device: A torch device, or "auto" for an accelerator if there is one. By default it is the CPU.
        trust_remote_code: Run the Python code that is published with a Hugging Face model.

    Example:
        model = al.load_model("EleutherAI/pythia-70m@step1000", dtype="float32")
    """
    if not isinstance(dtype, torch.dtype | None) and dtype not in (*DTYPES, "auto"):
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}.")
    torch_dtype = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    torch_device = None if device is None else choose_device(device)
    folder = Path(name).expanduser()
    if folder.exists():
        model = _from_folder(folder, torch_dtype, trust_remote_code)
    elif FACTORY.fullmatch(str(name)):
        model = _from_factory(str(name)).to(dtype=torch_dtype)
    elif isinstance(name, str) and may_be_hub_name(name):
        repository, _, revision_in_name = name.partition("@")
        revision = revision or revision_in_name or None
        model = _from_transformers(repository, torch_dtype, revision=revision, trust_remote_code=trust_remote_code)
    else:
        raise NotFoundError(f"There is no model folder at {name}.")
    return model.to(device=torch_device).eval()


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """Load a tokenizer.

    Args:
        name: A Hugging Face name or folder, or "bytes" for one token per UTF-8 byte.
        trust_remote_code: Run the Python code that is published with the tokenizer.
    """
    if name == "bytes":
        return ByteTokenizer()
    tokenizer = published_tokenizer(name, trust_remote_code=trust_remote_code)
    if tokenizer is None:
        raise NotFoundError(f"There is no tokenizer within reach at {name}.")
    return tokenizer


def latest_checkpoint(folder: Path) -> tuple[int, Path] | None:
    """Return the step and the path of the latest `checkpoint-N` in a folder, or None if it holds none."""
    matches = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*")}
    return max(((int(match[1]), path) for path, match in matches.items() if match), default=None)


def choose_device(device: str | torch.device) -> torch.device:
    """Return the named device, if this machine has it. "auto" gives an accelerator if there is one, or the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        return accelerator or torch.device("cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"{device!r} is not a device. Use auto, cpu, cuda, cuda:N or mps.") from None
    if chosen.type == "cpu":
        return chosen
    has_its_type = accelerator is not None and accelerator.type == chosen.type
    if not has_its_type or (chosen.index or 0) >= torch.accelerator.device_count():
        raise InputError(f"This machine has no device {chosen}. Use auto or cpu.")
    return chosen


def may_be_hub_name(name: str) -> bool:
    """Return whether `name` has the form of a Hugging Face name, and is not plainly a path."""
    repository = name.partition("@")[0]
    return not repository.startswith((".", "/", "~")) and repository.count("/") <= 1


def _from_folder(folder: Path, dtype: torch.dtype | None, trust_remote_code: bool) -> nn.Module:
    config_file = folder / CONFIG_FILE
    if not config_file.is_file():
        latest = latest_checkpoint(folder)
        hint = "" if latest is None else f" Name one of its checkpoints, such as {latest[1]}."
        raise NotFoundError(f"{folder} is not a model folder: there is no {CONFIG_FILE} in it.{hint}")
    try:
        is_ours = json.loads(read_text(config_file)).get("format") == CHECKPOINT_FORMAT
    except (json.JSONDecodeError, AttributeError) as error:
        raise InputError(f"{config_file} is not a JSON object: {error}") from error
    if not is_ours:
        return _from_transformers(str(folder), dtype, trust_remote_code=trust_remote_code)
    from attnres_lens.models import load_checkpoint

    return load_checkpoint(folder).to(dtype=dtype)


def _from_factory(name: str) -> nn.Module:
    module_name, _, function_name = name.partition(":")
    if "" not in sys.path:  # as under `python -m`, so that the command finds a module in the working folder
        sys.path.append("")
    try:
        factory = getattr(importlib.import_module(module_name), function_name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise NotFoundError(f"Cannot find the function {name}: {error}.") from error
    model, tokenizer = factory(), None
    if isinstance(model, tuple) and len(model) == 2:
        model, tokenizer = model
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, or one and its tokenizer; got {type(model).__name__}.")
    if tokenizer is not None:
        model.tokenizer = tokenizer
    return model


def _from_transformers(name: str, dtype: torch.dtype | None, **options: Any) -> nn.Module:
    import transformers

    with _clear_loading_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, **options)
        model_class = _model_class(config, options["trust_remote_code"])
        is_retrofit = getattr(config, RETROFIT, None) is not None
        with _no_report_of_queries() if is_retrofit else nullcontext():
            model, report = model_class.from_pretrained(
                name, dtype=dtype or "auto", weights_only=True, output_loading_info=True, **options
            )
    missing = sorted(report["missing_keys"])
    if missing:
        warnings.warn(f"{name} has no weights for {listed(missing)}, which are now random.", LensWarning, stacklevel=3)
    model.tokenizer = ByteTokenizer() if getattr(config, READS_BYTES, False) else published_tokenizer(name, **options)
    if is_retrofit:
        unused = sorted(key for key in report["unexpected_keys"] if RETROFIT not in key)
        if unused:
            warnings.warn(f"{name} has weights that the model has no use for: {listed(unused)}.", LensWarning, 3)
        settings = vars(model.config).pop(RETROFIT)
        _restore_retrofit(model, name, settings["block_size"], options.get("revision"))
    return model


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    """Return the class that the model was saved from, so that it keeps its head, or else the nearest Auto class."""
    import transformers

    saved_as = (config.architectures or ["ForCausalLM"])[0]
    has_own_code = trust_remote_code and getattr(config, "auto_map", None)
    if not has_own_code and hasattr(transformers, saved_as):
        return getattr(transformers, saved_as)
    is_causal = saved_as.endswith(("ForCausalLM", "LMHeadModel"))
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


@contextmanager
def _clear_loading_errors(name: str) -> Iterator[None]:
    """Turn what transformers, torch and safetensors raise into errors that name the model and the cause."""
    try:
        yield
    except UnpicklingError as error:
        raise InputError(f"The weights of {name} are damaged, or are a pickle of more than plain tensors.") from error
    except _CUT_FILE_ERRORS as error:
        raise _damaged_weights(name, error) from error
    except OSError as error:
        if error.errno == errno.EINVAL:  # torch sought a place outside a file that was cut
            raise _damaged_weights(name, error) from error
        raise NotFoundError(
            f"{name} is neither a model folder nor a Hugging Face model within reach: {first_line(error)}"
        ) from error
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} comes with code of its own. If you trust it, pass --trust-remote-code."
            ) from error
        raise InputError(f"Cannot load {name}: {first_line(error)}") from error


def _damaged_weights(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot load the weights of {name}. A file may be damaged or cut short, or may not fit {CONFIG_FILE}: "
        f"{first_line(error)}"
    )


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, or else the name of its class."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _no_report_of_queries() -> Iterator[None]:
    """Hold back the table in which transformers calls a retrofit's queries unexpected, since we restore them.

    The table is still shown if it explains an error. Of its other rows, the caller warns.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return RETROFIT not in message or "MISMATCH" in message or "CONVERSION" in message

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _restore_retrofit(model: nn.Module, name: str, block_size: int, revision: str | None) -> None:
    """Retrofit the model again with its saved queries, which transformers saves but drops when it loads."""
    from attnres_lens.retrofitting.handle import retrofit

    stored = _stored_queries(name, revision)
    if not stored:
        warnings.warn(
            f"{name} was once retrofitted, but has no queries, so it is loaded plain.", LensWarning, stacklevel=4
        )
        return
    # Each key reads OWNER.attnres_retrofit.NAME, where the owner is the module that was retrofitted.
    owner = next(iter(stored)).partition(RETROFIT)[0].removesuffix(".")
    weights = {key.partition(f"{RETROFIT}.")[2]: tensor for key, tensor in stored.items()}
    try:
        retrofit(model.get_submodule(owner), block_size).load_state_dict(weights)
    except (AttributeError, RuntimeError) as error:
        raise InputError(f"{name} was retrofitted, but its queries do not fit the model.") from error


def _stored_queries(name: str, revision: str | None) -> dict[str, torch.Tensor]:
    """Read a retrofit's tensors out of a Hugging Face model's files, which may be sharded."""
    from transformers.utils import cached_file

    find_file = partial(cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    file_names = {"model.safetensors"}
    index = find_file("model.safetensors.index.json")
    if index:
        file_of_weight = json.loads(read_text(Path(index)))["weight_map"]
        file_names = {file_name for key, file_name in file_of_weight.items() if RETROFIT in key}
    stored: dict[str, torch.Tensor] = {}
    for path in filter(None, map(find_file, file_names)):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            stored |= {key: file.get_tensor(key) for key in keys if f"{RETROFIT}." in key}
    return stored
