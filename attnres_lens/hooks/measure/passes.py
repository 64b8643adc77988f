"""What is kept of one forward pass: a number per token at each tap, and the vectors of a few sampled tokens.

Everything is reduced on the tensor's own device, keeps no graph, and never waits for the device.
"""

import math
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.parameters import Scale, unscaled
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Tap, Wiring
from attnres_lens.hooks.measure.sampling import Grid, smallest


class Pass:
    def __init__(
        self, wiring: Wiring, call: Call, first: Tensor, tokens: int, seed: int, first_sequence: int, scale: Scale
    ) -> None:
        self.wiring, self._scale = wiring, scale
        self.fault: Exception | None = None
        """Of a gradient hook, which must not stop the backward pass."""
        self.device, self.width = first.device, first.shape[-1]
        self.grid = grid = Grid.of(call, first.numel() // self.width, self.device, seed)
        self.masked = call.mask is not None
        self.dtypes: set[torch.dtype] = set()
        self.n_seen: dict[int, int] = {}
        """How many sources came before each reader."""
        self.n_sources = 0
        self.awaiting: dict[int, Tap] = {}
        """Sources made without a graph, which reentrant checkpointing makes again in the backward pass."""

        self._chosen = smallest(grid.key.flatten(), tokens)
        self._blocks = wiring.blocks
        self._block_sum: Tensor | None = None
        self._graded: set[int] = set()
        dtype = torch.promote_types(first.dtype, torch.float32)
        counts = dict.fromkeys(("output_rms", "block_rms", "output_grad_rms"), len(wiring.sources))
        self.per_token = {
            name: torch.full((grid.real.numel(), count), math.nan, dtype=dtype, device=self.device)
            for name, count in (counts | {"input_rms": len(wiring.readers)}).items()
        }
        self.per_token |= {"real": grid.real.flatten(), "first": (grid.real & (grid.position == 0)).flatten()}
        self.sample: dict[str, Tensor] = {
            "key": grid.key.flatten()[self._chosen],
            "token_id": grid.ids.flatten()[self._chosen],
            "token_position": grid.position.flatten()[self._chosen],
            "token_sequence": self._chosen // grid.real.shape[1] + first_sequence,
        }

    @property
    def has_gradients(self) -> bool:
        return bool(self._graded)

    def see_reader(self, index: int, tap: Tap, tensor: Tensor) -> None:
        tokens = self._tokens(tap, tensor)
        if not self.n_sources:
            raise WiringError(
                f"Reader {tap.name} runs before any source. The first row of writes must be the embedding."
            )
        self.n_seen[index] = self.n_sources
        self.per_token["input_rms"][:, index] = _rms(tokens)
        self.sample[f"reader.{index}"] = tokens[self._chosen]

    def see_weights(self, index: int, tap: Tap, tensor: Tensor) -> None:
        self.sample[f"weights.{index}"] = self.sampled(tensor, tap.pos_first)

    def sampled(self, tensor: Tensor, pos_first: bool) -> Float[Tensor, "chosen last"]:
        return self._flat(pos_first, tensor)[self._chosen]

    def see_source(self, index: int, tap: Tap, tensor: Tensor, with_grad: bool) -> None:
        if index != self.n_sources:
            raise WiringError(
                f"Source {tap.name} was made before {self.wiring.sources[self.n_sources].name}. "
                "The rows of writes must be in the order in which the model makes them."
            )
        tokens = self._tokens(tap, tensor)
        if self._block_sum is None or (self._blocks and self._blocks[index] != self._blocks[index - 1]):
            self._block_sum = tokens.to(self.per_token["block_rms"].dtype, copy=True)
        else:
            self._block_sum += tokens
        self.n_sources += 1
        self.per_token["output_rms"][:, index] = _rms(tokens)
        self.per_token["block_rms"][:, index] = _rms(self._block_sum)
        self.sample[f"source.{index}"] = tokens[self._chosen]
        if with_grad and not tensor.requires_grad:
            self.awaiting[index] = tap
        elif with_grad:
            _hook_gradient(tensor, partial(self._see_gradient, index, tap, None))

    def see_again(self, index: int, tensor: Tensor) -> None:
        """A recomputed output. Its values tell whether it is this pass's source, so that no order is assumed."""
        tap = self.awaiting[index]
        if tensor.numel() == self.grid.real.numel() * self.width:
            again, before = _rms(self._tokens(tap, tensor)), self.per_token["output_rms"][:, index]
            same = torch.isclose(again.to(before.dtype), before, rtol=1e-3, atol=0, equal_nan=True).all()
            _hook_gradient(tensor, partial(self._see_gradient, index, tap, same))

    def finish(self) -> None:
        self._block_sum = None
        missing = [row.name for index, row in enumerate(self.wiring.readers) if index not in self.n_seen]
        missing += [row.name for row in self.wiring.sources[self.n_sources :]]
        if missing:
            raise WiringError(f"This forward pass never reached {', '.join(dict.fromkeys(missing))} of the wiring.")

    def _see_gradient(self, index: int, tap: Tap, applies: Tensor | None, grad: Tensor | None) -> None:
        try:
            if grad is not None:
                self._keep_gradient(index, tap, applies, unscaled(grad, self._scale))
        except Exception as fault:
            self.fault = fault

    def _keep_gradient(self, index: int, tap: Tap, applies: Tensor | None, grad: Tensor) -> None:
        column = self.per_token["output_grad_rms"][:, index]
        rms = _rms(self._flat(tap.pos_first, grad.reshape(-1, self.width)))
        if applies is not None:
            rms = torch.where(applies, rms, column)
        elif index in self._graded:  # two backward passes through one graph: their RMS do not add up
            rms = torch.full_like(rms, math.nan)
        column.copy_(rms)
        self._graded.add(index)

    def _tokens(self, tap: Tap, tensor: Tensor) -> Float[Tensor, "token d"]:
        if tensor.shape[-1] != self.width or tensor.numel() != self.grid.real.numel() * self.width:
            raise WiringError(
                f"{tap.name} ({tap.module}) has shape {tuple(tensor.shape)}, but the stream has "
                f"{tuple(self.grid.real.shape)} tokens of width {self.width}."
            )
        self.dtypes.add(tensor.dtype)
        return self._flat(tap.pos_first, tensor)

    def _flat(self, pos_first: bool, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(self.device)
        if pos_first:
            tensor = tensor.reshape(*self.grid.real.shape[::-1], -1).transpose(0, 1)
        return tensor.reshape(self.grid.real.numel(), -1)


def _rms(tokens: Float[Tensor, "token d"]) -> Float[Tensor, " token"]:
    # Squaring overflows float16 at 256, and PreNorm streams grow past that.
    return torch.linalg.vector_norm(at_least_float32(tokens), dim=-1) / math.sqrt(tokens.shape[-1])


def _hook_gradient(tensor: Tensor, hook: partial) -> None:
    # A linear layer's output is a view, and a hook on a view is lost if the model then adds to it in place.
    base = tensor._base
    same = base is not None and base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    target = base if same and base is not None and base.grad_fn is not None else tensor
    if target.grad_fn is not None:  # a hook on a leaf would outlive the step
        target.register_hook(hook)
