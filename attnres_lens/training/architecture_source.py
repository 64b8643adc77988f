"""Reading a transformers configuration from a file, a folder, a Hugging Face name or a piece of JSON."""

import difflib
import json
import warnings
from pathlib import Path
from typing import Any

from attnres_lens.errors import InputError, LensWarning, NotFoundError
from attnres_lens.hooks.core.inputs import published_tokenizer
from attnres_lens.loading import first_line, may_be_hub_name
from attnres_lens.models.config import CONFIG_FILE, READS_BYTES, RETROFIT, TRAINED_LENGTH
from attnres_lens.text import read_text

#: These keys describe the weights or the code that a configuration was published with, and we use neither.
NOT_ARCHITECTURE = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config", "transformers_version"),
    *(RETROFIT, READS_BYTES, TRAINED_LENGTH),
}

#: Each set holds the names that one size has in different models, ours among them.
SYNONYMS = (
    {"num_hidden_layers", "num_layers", "n_layers", "n_layer"},
    {"hidden_size", "d_model", "n_embd"},
    {"num_attention_heads", "num_heads", "n_heads", "n_head"},
    {"intermediate_size", "ffn_dim", "d_ff", "d_mlp", "n_inner"},
    {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"},
    {"num_experts_per_tok", "num_experts_per_token", "moe_k"},
)


def read_values(source: str) -> dict[str, Any]:
    """Return what the configuration at `source` states about a causal language model. No code that it names is run.

    Of a model that also sees or hears, only the language model is returned.
    """
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, __version__

    values = _stated_values(source)
    if isinstance(values.get("text_config"), dict) and "model_type" in values["text_config"]:
        values = values["text_config"]
    model_type = values.get("model_type")
    if not isinstance(model_type, str):
        raise InputError('The architecture needs a "model_type" of transformers, such as "llama" or "kimi_linear".')
    if model_type not in CONFIG_MAPPING:
        (closest,) = difflib.get_close_matches(model_type, CONFIG_MAPPING.keys(), n=1, cutoff=0)
        raise InputError(f"transformers {__version__} has no model_type {model_type!r}. Closest: {closest!r}.")
    if CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"transformers has no causal language model of the type {model_type!r}.")
    values = {key: value for key, value in values.items() if key not in NOT_ARCHITECTURE and not key.startswith("_")}
    _warn_of_misspelt_keys(values, CONFIG_MAPPING[model_type])
    return values


def own_tokenizer(source: str) -> Any:
    """Return the tokenizer that is published with the configuration at `source`, or None."""
    if _is_json(source):
        return None
    path = Path(source).expanduser()
    if path.exists():
        return published_tokenizer(str(path)) if path.is_dir() else None
    repository, _, revision = source.partition("@")
    return published_tokenizer(repository, revision=revision or None)


def _is_json(source: str) -> bool:
    return source.lstrip().startswith("{")


def _stated_values(source: str) -> dict[str, Any]:
    file = None if _is_json(source) else _config_file(source)
    try:
        values = json.loads(source if file is None else read_text(file), object_hook=_special_float)
    except json.JSONDecodeError as error:
        raise InputError(f"{file or 'The architecture'} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise InputError(f"{file} must hold a JSON object; got a {type(values).__name__}.")
    return values


def _special_float(table: dict[str, Any]) -> Any:
    """Read `{"__float__": "Infinity"}`, which is how transformers writes a number that JSON lacks."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def _config_file(source: str) -> Path:
    from transformers.utils import cached_file

    path = Path(source).expanduser()
    if path.is_dir() and not (path / CONFIG_FILE).is_file():
        raise NotFoundError(f"{path} holds no architecture: there is no {CONFIG_FILE} in it.")
    if path.exists():
        return path / CONFIG_FILE if path.is_dir() else path
    if not may_be_hub_name(source) or path.suffix == ".json":
        raise NotFoundError(f"There is no configuration file or folder at {source}.")
    repository, _, revision = source.partition("@")
    try:
        return Path(str(cached_file(repository, CONFIG_FILE, revision=revision or None)))
    except (OSError, ValueError) as error:
        raise NotFoundError(
            f"{source} is neither a folder with a {CONFIG_FILE} nor a Hugging Face model within reach: "
            f"{first_line(error)}"
        ) from error


def _warn_of_misspelt_keys(values: dict[str, Any], config_class: Any) -> None:
    """transformers keeps a key that it does not know, and silently takes the default for the one that was meant.

    Published configurations have many unknown keys, so one is reported only if it is nearly a missing key, or is
    another model's name for one.
    """
    aliases = config_class.attribute_map
    known = {*dir(config_class), *aliases, *aliases.values()}
    stated = {aliases.get(key, key) for key in values}
    missing = [key for key in sorted(known) if aliases.get(key, key) not in stated and not key.startswith("_")]
    for key in sorted(values.keys() - known):
        synonyms = [name for name in missing if any({key, name} <= names for names in SYNONYMS)]
        for meant in synonyms[:1] or difflib.get_close_matches(key, missing, n=1, cutoff=0.9):
            warnings.warn(
                f"The architecture's key {key!r} is not a setting of {config_class.__name__}. Closest: {meant!r}.",
                LensWarning,
                stacklevel=3,
            )
