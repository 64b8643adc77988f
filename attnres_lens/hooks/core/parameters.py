"""A model's parameters: those that a wiring names, and fingerprints of them all."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.inputs import vocabulary_size
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Wiring

#: A fingerprint widens this many values at a time.
FINGERPRINT_CHUNK = 2**20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class NamedVector:
    """A parameter that is one vector, or with `name[2]` one row of a parameter."""

    parameter: nn.Parameter
    row: int | slice

    @classmethod
    def find(cls, model: nn.Module, name: str) -> "NamedVector":
        """Look a name up in the model."""
        indexed = re.fullmatch(r"(.+)\[(\d+)\]", name)
        parameter = _attribute(model, indexed[1] if indexed else name)
        if not isinstance(parameter, Tensor):
            raise WiringError(f"The wiring needs a parameter at {name!r}, but that is a module.")
        return cls(parameter, int(indexed[2]) if indexed else slice(None))

    def read(self, tensor: Tensor | None = None) -> Float[Tensor, " d"]:
        """Return a copy of the vector, from the parameter or from a tensor of its shape, in at least float32."""
        whole = sharding.whole(self.parameter if tensor is None else tensor)
        rows = whole.flatten(0, max(0, whole.ndim - 2))
        return at_least_float32(rows[self.row].flatten()).clone()


def vector(model: nn.Module, name: str) -> Float[Tensor, " d"]:
    """Return a copy of the vector that a wiring names."""
    return NamedVector.find(model, name).read()


def by_source(model: nn.Module, wiring: Wiring) -> list[list[nn.Parameter]]:
    """Return each source's parameters, with a tied one counted once."""
    groups = []
    for source in wiring.sources:
        parts = [_attribute(model, name) for name in source.params]
        nested = [part.parameters() if isinstance(part, nn.Module) else [part] for part in parts]
        groups.append(list(dict.fromkeys(parameter for part in nested for parameter in part)))
    return groups


def of_head(model: nn.Module, sublayers: Iterable[Iterable[nn.Parameter]]) -> list[nn.Parameter]:
    """Return the parameters of the output layer, or none if the model has no module for it.

    It is the layer that the model names, or else the last linear layer outside the sublayers, if that is as wide as
    the vocabulary or is the model's last module with parameters.
    """
    named = getattr(model, "get_output_embeddings", lambda: None)()
    if isinstance(named, nn.Module):
        return list(named.parameters())
    taken = {parameter for group in sublayers for parameter in group}
    owners = [module for module in model.modules() if list(module.parameters(recurse=False))]
    linear = [module for module in owners if isinstance(module, nn.Linear) and taken.isdisjoint(module.parameters())]
    vocabulary = vocabulary_size(model)
    heads = [module for module in linear if vocabulary and module.out_features >= vocabulary]
    heads = heads or [module for module in linear if module is owners[-1]]
    return list(heads[-1].parameters()) if heads else []


def _attribute(model: nn.Module, name: str) -> nn.Module | nn.Parameter:
    part = model
    try:
        for step in name.split("."):
            part = getattr(part, step)
    except AttributeError:
        raise WiringError(
            f"The wiring names {name!r}, which is neither a module nor a parameter of the model."
        ) from None
    return part


def fingerprint(model: nn.Module) -> str:
    """Return a digest of every parameter's name and bits, which are summed by row and by column on their device.

    The first half is of sums that wrap around, and is all that version 0.1 stored. Such sums miss an even number
    of flipped signs, so the second half is of sums that cannot wrap.
    """
    wrapped, exact = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
    for name, parameter in model.named_parameters():
        wrapped.update(name.encode())
        for values in _stored_values(sharding.whole(parameter)):
            integer = _INTEGERS[values.element_size()]
            rows = torch.atleast_2d(values).contiguous().view(integer).flatten(1)
            for dim in (0, 1):
                wrapped.update(rows.sum(dim=dim, dtype=integer).cpu().numpy().tobytes())
            narrow = rows.view(torch.int32) if integer is torch.int64 else rows
            for chunk in narrow.split(max(1, FINGERPRINT_CHUNK // max(1, narrow.shape[1]))):
                exact.update(chunk.sum(dim=1, dtype=torch.int64).cpu().numpy().tobytes())
    return wrapped.hexdigest() + exact.hexdigest()


def _stored_values(tensor: Tensor) -> list[Tensor]:
    """Return the plain tensors inside a quantised one. An offloaded one has no values here."""
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        return [values for name in names for values in _stored_values(getattr(tensor, name))]
    return [] if tensor.is_meta else [tensor]


def sample_weights(model: nn.Module) -> Float[Tensor, " parameter"]:
    """Return the first value of each parameter. The first rank holds these however the model is sharded."""
    local = [sharding.local(parameter) for parameter in model.parameters()]
    stored = [values for tensor in local for values in _stored_values(tensor) if values.numel()]
    if not stored:
        return torch.zeros(1)
    return torch.stack([values[(0,) * values.ndim].to(stored[0].device, torch.float32) for values in stored])


def digest_of_sample(sample: Float[Tensor, " parameter"]) -> str:
    """Return the digest of what `sample_weights` gave."""
    return hashlib.blake2b(sample.cpu().numpy().tobytes(), digest_size=8).hexdigest()


def sample_fingerprint(model: nn.Module) -> str:
    """Return a digest of one value of each parameter, which is cheap enough to be taken during training."""
    return digest_of_sample(sample_weights(model))


def architecture(model: nn.Module) -> str:
    """Return a digest of the parameters' names and shapes. Wrappers for compiling or checkpointing do not change it."""
    shapes = [
        (re.sub(r"_orig_mod\.|_checkpoint_wrapped_module\.", "", name), tuple(parameter.shape))
        for name, parameter in model.named_parameters()
    ]
    return hashlib.blake2b(repr(shapes).encode(), digest_size=8).hexdigest()
