"""What a record says about where it came from."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import nn

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.inputs import is_text
from attnres_lens.hooks.core.parameters import architecture
from attnres_lens.hooks.measure.options import MeasureOptions

LIBRARIES = ("attnres-lens", "attnres-lens-light", "torch", "transformers", "transformer-lens", "xarray", "zarr")
EXCERPT = 2000


def describe(model: nn.Module, options: MeasureOptions, data: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record's attributes: the model, the data, how they were measured, and with which libraries."""
    first = next(model.parameters(), torch.empty(0))
    about = {
        "class": type(model).__name__,
        "name": getattr(model, "name_or_path", None) or None,
        "n_parameters": sum(parameter.numel() for parameter in model.parameters()),
        "architecture": architecture(model),
        "dtype": str(first.dtype).removeprefix("torch."),
        "device": first.device.type,
        "config": _config(getattr(model, "config", None) or getattr(model, "cfg", None)),
    }
    # A TransformerLens bridge in this mode has other parameters, so other parameter gradients.
    mode = getattr(model, "compatibility_mode", None)
    if isinstance(mode, bool):
        about["compatibility_mode"] = mode
    return {
        "model": about,
        "data": dict(data),
        "measurement": {"tokens": options.tokens, "seed": options.seed, "grads": options.grads},
        "versions": _versions(),
    }


def describe_data(call: Call, inputs: Any) -> dict[str, Any]:
    """Return enough to tell whether two records were taken on the same input."""
    main = call.main.detach().cpu()
    if call.mask is not None and call.mask.shape == main.shape[:2]:
        main = main[call.mask.cpu()]
    digest = hashlib.blake2b(main.double().numpy().tobytes(), digest_size=8).hexdigest()
    data = {"kind": "fixed input", "digest": digest, "sequences": call.batch}
    if is_text(inputs):
        data["text"] = (inputs if isinstance(inputs, str) else "\n".join(inputs))[:EXCERPT]
    return data


def _config(config: Any) -> dict[str, Any]:
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    elif dataclasses.is_dataclass(config):
        config = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}
    return json.loads(json.dumps(config, default=str, skipkeys=True)) if isinstance(config, dict) else {}


def _versions() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found
