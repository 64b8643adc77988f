"""`retrofit`, and the handle that it returns."""

import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from attnres_lens.errors import InputError, LensWarning, NotFoundError, OccupiedError, require_count
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import SMALL_IDS, Inputs, prepare
from attnres_lens.hooks.core.wiring import Wiring, block_name
from attnres_lens.models.config import RETROFIT
from attnres_lens.models.schemes.attnres import DepthAttention
from attnres_lens.retrofitting.rewiring import Rewiring
from attnres_lens.retrofitting.suitability import output_of, require_same_output, suitable_wiring
from attnres_lens.schema import listed
from attnres_lens.store.disk import replace_file

EPS_NAMES = ("eps", "variance_epsilon", "epsilon")


@torch.inference_mode(False)
def retrofit(
    model: nn.Module, block_size: int = 4, *, inputs: Inputs | None = None, wiring: Wiring | None = None
) -> "Retrofit":
    """Make a PreNorm model read through zero-initialised depth attention, in place. At first its function is the same.

    Args:
        block_size: Sublayers per block; 1 is Full AttnRes.
        inputs: On which the model is wired and checked; by default a few token ids.
        wiring: As in `capture`.
    """
    model = unwrap(model)
    require_count("block_size", block_size)
    if hasattr(model, RETROFIT):
        raise InputError(f"This model is retrofitted already. To start again, call model.{RETROFIT}.remove().")
    call = prepare(model, SMALL_IDS if inputs is None else inputs).call
    wiring, stream = suitable_wiring(model, call, wiring)
    before = output_of(model, call)
    handle = Retrofit(model, wiring, block_size, stream)
    try:
        # With zero queries a reader gets the old stream over n. Times n, nothing but rounding may differ.
        handle.rewiring.gains = handle.n_visible
        require_same_output(before, output_of(model, call), stream.dtype)
        handle.rewiring.gains = None
        handle._rescale_eps()
    except BaseException:
        handle.remove()
        raise
    return handle


class Retrofit(nn.Module):
    """Holds the queries, and is a module of the model: its optimizer, `state_dict` and `to` include them."""

    def __init__(self, model: nn.Module, wiring: Wiring, block_size: int, stream: torch.Tensor) -> None:
        super().__init__()
        # The two halves of a parallel layer may share one norm, and then share one query.
        modules = [it.module for it in wiring.readers]
        places = [it for index, it in enumerate(wiring.readers) if modules.index(it.module) == index]
        names = [it.name for it in wiring.sources]
        reach = [names.index(it.newest or "") for it in places]
        self.depth = DepthAttention(stream.shape[-1], len(places) - 1, block_size).to(stream.device)
        # In half precision, Adam would divide by zero, and steps on a gain near 1 would round to nothing.
        self.depth.to(torch.promote_types(stream.dtype, torch.float32))
        self.rewiring = Rewiring(self.depth, places, wiring.sources[1:], reach)
        self.n_visible = [len({block_name(it, block_size) for it in range(count + 1)}) for count in reach]
        self.settings = {"block_size": block_size, "readers": [it.name for it in places], "width": stream.shape[-1]}
        number = {it.module: index for index, it in enumerate(places)}
        readers = [replace(it, **self.depth.reported(number[it.module], f"{RETROFIT}.depth")) for it in wiring.readers]
        # The first reader's alpha would come before the embedding, where that is seen at the same norm.
        readers = [it if number[it.module] else replace(it, weights=1.0) for it in readers]
        self._wiring = Wiring(readers, [replace(it, block=None) for it in wiring.sources], block_size, softmax=True)
        self._model = (model,)  # in a tuple, or it would become a module of its own module
        self._undo: list[tuple[Any, str, tuple]] = []
        self._hooks = list(self.rewiring.hooks(model))
        model.add_module(RETROFIT, self)
        self._set(model, "lens_wiring", self.lens_wiring)
        if hasattr(config := getattr(model, "config", None), "save_pretrained"):
            self._set(config, RETROFIT, {"block_size": block_size})  # by which `load_model` knows a saved one

    def lens_wiring(self) -> Wiring:
        return self._wiring

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the queries and key gains, alone, as a new safetensors file."""
        path = Path(path).expanduser()
        if path.exists():
            raise OccupiedError(f"{path} already exists, and is never overwritten. Choose another path.")
        replace_file(path, save(self.state_dict(), {RETROFIT: json.dumps(self.settings)}))
        return path

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the queries that `save` wrote for the same model and block size."""
        if not Path(path).expanduser().is_file():
            raise NotFoundError(f"There is no file of queries at {path}.")
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                settings = json.loads((file.metadata() or {})[RETROFIT])
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{path} is damaged, or was not written by a retrofit's save.") from error
        if differing := [it for it in self.settings if settings.get(it) != self.settings[it]]:
            name = differing[0]
            raise InputError(f"{path} was saved with {name} {settings.get(name)}; this has {self.settings[name]}.")
        self.load_state_dict(weights)

    def remove(self) -> None:
        """Give the model its standard residual back. Any other weights that were trained stay as they are."""
        while self._hooks:
            self._hooks.pop().remove()
        while self._undo:
            owner, name, old = self._undo.pop()
            setattr(owner, name, *old) if old else delattr(owner, name)
        if getattr(self._model[0], RETROFIT, None) is self:
            delattr(self._model[0], RETROFIT)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.append((owner, name, (vars(owner)[name],) if name in vars(owner) else ()))
        setattr(owner, name, value)

    def _rescale_eps(self) -> None:
        """A norm of x / n with eps / n² is the norm of x with eps."""
        unknown = []
        for reader, count in zip(self.rewiring.readers, self.n_visible, strict=True):
            norm = self._model[0].get_submodule(reader.module)
            if name := next((it for it in EPS_NAMES if isinstance(vars(norm).get(it), float)), None):
                self._set(norm, name, getattr(norm, name) / count**2)
            elif count > 1:
                unknown.append(reader.module)
        if unknown:
            warnings.warn(
                f"The eps of {listed(unknown)} was not found. It now counts for more, since a reader's input is up to "
                f"{max(self.n_visible)} times smaller, so the function changes where that input is tiny.",
                LensWarning,
                stacklevel=4,
            )
