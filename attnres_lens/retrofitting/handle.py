"""The function `retrofit`, and the handle that it returns."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from attnres_lens.errors import InputError, LensWarning, NotFoundError, OccupiedError, require_count
from attnres_lens.files import write_synced
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import SMALL_IDS, Inputs, prepare
from attnres_lens.hooks.core.wiring import Reader, Wiring, block_name
from attnres_lens.models.config import RETROFIT
from attnres_lens.models.schemes.attnres import DepthAttention
from attnres_lens.retrofitting.rewiring import Rewiring
from attnres_lens.retrofitting.suitability import output_of, require_same_output, suitable_wiring
from attnres_lens.schema import listed

#: The attributes in which norms keep their eps.
EPS_NAMES = ("eps", "variance_epsilon", "epsilon")


@torch.inference_mode(False)
def retrofit(
    model: nn.Module, block_size: int = 4, *, inputs: Inputs | None = None, wiring: Wiring | None = None
) -> "Retrofit":
    """Make a PreNorm model read through depth attention, in place.

    The queries start at zero, so the model computes the same function until they are trained. A model for which that
    would not hold is refused, and is left as it was.

    Args:
        model: A model whose residual is a plain sum, with a norm before each sublayer.
        block_size: The number of sublayers in a block. With 1 the result is Full AttnRes.
        inputs: An input on which the model is wired and checked. By default it is a few token ids.
        wiring: The readers and sources. By default they are found by measurement.

    Returns:
        A handle that holds the queries, and can save, load or remove them.

    Example:
        >>> handle = al.retrofit(model, block_size=4)
        >>> optimizer = torch.optim.AdamW(handle.parameters(), lr=1e-3)
    """
    model = unwrap(model)
    require_count("block_size", block_size)
    if hasattr(model, RETROFIT):
        raise InputError(f"This model is retrofitted already. To start again, call model.{RETROFIT}.remove().")
    call = prepare(model, SMALL_IDS if inputs is None else inputs).call
    wiring, stream = suitable_wiring(model, call, wiring)
    output_before = output_of(model, call)
    handle = Retrofit(model, wiring, block_size, stream)
    try:
        # With zero queries a reader gets the old stream over n. Times n, nothing but rounding may differ.
        handle.rewiring.gains = handle.n_visible
        require_same_output(output_before, output_of(model, call), stream.dtype)
        handle.rewiring.gains = None
        handle._rescale_eps()
    except BaseException:
        handle.remove()
        raise
    return handle


class Retrofit(nn.Module):
    """The depth attention that `retrofit` has added to a model.

    It is a submodule of that model, so the model's `parameters`, `state_dict` and `to` include the queries.
    """

    def __init__(self, model: nn.Module, wiring: Wiring, block_size: int, stream: torch.Tensor) -> None:
        super().__init__()
        readers = _one_per_module(wiring.readers)
        source_names = [source.name for source in wiring.sources]
        reach = [source_names.index(reader.newest or "") for reader in readers]
        width = stream.shape[-1]
        # In half precision, Adam would divide by zero, and steps on a gain near 1 would round to nothing.
        dtype = torch.promote_types(stream.dtype, torch.float32)
        self.depth = DepthAttention(width, len(readers) - 1, block_size).to(stream.device, dtype)
        self.rewiring = Rewiring(self.depth, readers, wiring.sources[1:], reach)
        self.n_visible = [_count_blocks(newest, block_size) for newest in reach]
        self.settings = {"block_size": block_size, "readers": [reader.name for reader in readers], "width": width}
        self._wiring = self._wiring_with_alpha(wiring, block_size)
        self._model = (model,)  # in a tuple, or it would become a submodule of its own submodule
        self._undo: list[tuple[Any, str, tuple]] = []  # an object, an attribute's name, and its old value if any
        self._hooks = list(self.rewiring.hooks(model))
        model.add_module(RETROFIT, self)
        self._set_until_removed(model, "lens_wiring", self.lens_wiring)
        config = getattr(model, "config", None)
        if hasattr(config, "save_pretrained"):
            # This is how `load_model` knows that a saved model was retrofitted.
            self._set_until_removed(config, RETROFIT, {"block_size": block_size})

    def lens_wiring(self) -> Wiring:
        """Return the wiring of the retrofitted model, whose readers report their alpha."""
        return self._wiring

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the queries and key gains, without the model's other weights, and return the path.

        Args:
            path: The safetensors file to make. It must not exist yet.
        """
        path = Path(path).expanduser()
        if path.exists():
            raise OccupiedError(f"{path} already exists, and is never overwritten. Choose another path.")
        write_synced(path, save(self.state_dict(), metadata={RETROFIT: json.dumps(self.settings)}))
        return path

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the queries and key gains by saved ones.

        Args:
            path: A file that `save` wrote, for the same model and block size.
        """
        file_path = Path(path).expanduser()
        if not file_path.is_file():
            raise NotFoundError(f"There is no file of queries at {path}.")
        try:
            with safe_open(file_path, "pt") as file:
                metadata = file.metadata() or {}
                saved_settings = json.loads(metadata[RETROFIT])
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{path} is damaged, or was not written by a retrofit's save.") from error
        for name, value in self.settings.items():
            if saved_settings.get(name) != value:
                raise InputError(f"{path} was saved with {name} {saved_settings.get(name)}; this has {value}.")
        self.load_state_dict(weights)

    def remove(self) -> None:
        """Give the model its standard residual back. Any other weights that were trained stay as they are."""
        while self._hooks:
            self._hooks.pop().remove()
        while self._undo:
            owner, name, old_value = self._undo.pop()
            if old_value:
                setattr(owner, name, old_value[0])
            else:
                delattr(owner, name)
        (model,) = self._model
        if getattr(model, RETROFIT, None) is self:
            delattr(model, RETROFIT)

    def _wiring_with_alpha(self, wiring: Wiring, block_size: int) -> Wiring:
        """Return the model's old wiring, with each reader's alpha and query taken from the depth attention."""
        query_index = {reader.module: index for index, reader in enumerate(self.rewiring.readers)}
        readers = []
        for reader in wiring.readers:
            index = query_index[reader.module]
            reader = replace(reader, **self.depth.reported(index, f"{RETROFIT}.depth"))
            if index == 0:
                # Its alpha would be reported before the embedding is seen, if that is seen at the same norm.
                reader = replace(reader, weights=1.0)
            readers.append(reader)
        sources = [replace(source, block=None) for source in wiring.sources]
        return Wiring(readers, sources, block_size, softmax=True, stack=wiring.stack)

    def _set_until_removed(self, owner: Any, name: str, value: Any) -> None:
        old_value = (vars(owner)[name],) if name in vars(owner) else ()
        self._undo.append((owner, name, old_value))
        setattr(owner, name, value)

    def _rescale_eps(self) -> None:
        """Divide each norm's eps by n², since the norm of x / n with eps / n² is the norm of x with eps."""
        (model,) = self._model
        without_eps = []
        for reader, n_blocks in zip(self.rewiring.readers, self.n_visible, strict=True):
            norm = model.get_submodule(reader.module)
            names = [name for name in EPS_NAMES if isinstance(vars(norm).get(name), float)]
            if names:
                self._set_until_removed(norm, names[0], getattr(norm, names[0]) / n_blocks**2)
            elif n_blocks > 1:
                without_eps.append(reader.module)
        if without_eps:
            warnings.warn(
                f"The eps of {listed(without_eps)} was not found. It now counts for more, since a reader's input is up "
                f"to {max(self.n_visible)} times smaller, so the function changes where that input is tiny.",
                LensWarning,
                stacklevel=4,
            )


def _one_per_module(readers: Sequence[Reader]) -> list[Reader]:
    """Keep the first reader at each module. The halves of a parallel layer may share a norm, and so a query."""
    first_at: dict[str, Reader] = {}
    for reader in readers:
        first_at.setdefault(reader.module, reader)
    return list(first_at.values())


def _count_blocks(newest_source: int, block_size: int) -> int:
    """Return the number of blocks that a reader sees, given the index of the newest source that reaches it."""
    return len({block_name(index, block_size) for index in range(newest_source + 1)})
