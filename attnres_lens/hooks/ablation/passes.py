"""One forward pass in which some sources, or what some readers get, are changed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.ablation.reader_state import ReaderState, TokenVectors, weighted_sum
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.taps import Taps
from attnres_lens.hooks.core.tensors import at_least_float32, from_batch_first, to_batch_first
from attnres_lens.hooks.core.wiring import Reader, Source, Tap, Wiring
from attnres_lens.hooks.measure.solver import rounding_limit, solve

CHECKED_TOKENS = 16


@dataclass(frozen=True)
class MixingEdit:
    """What is changed in one pass."""

    sources: Mapping[int, Tensor] = field(default_factory=dict)
    """What some sources are replaced by, for every reader: one vector, or one for each real token."""
    reader: Callable[[ReaderState], TokenVectors | None] | None = None
    """Is called at each reader, and returns what to add to its input, if anything."""


class EditedPass:
    """One run of the model under an edit. Padding is never changed, and the model is left as it was.

    Args:
        model: The model, without wrappers.
        wiring: Its full table of readers and sources.
        call: Its input.
        is_real: Which of the stream's tokens are not padding.
        edit: What to change.
        grads: Build the graph for a backward pass.
    """

    output: Any
    """What the model returned."""
    sources: list[TokenVectors]
    """Every source, as the edit left it."""

    def __init__(
        self,
        model: nn.Module,
        wiring: Wiring,
        call: Call,
        is_real: Bool[Tensor, "batch pos"],
        edit: MixingEdit,
        grads: bool,
    ) -> None:
        self._model, self._wiring, self._is_real, self._edit = model, wiring, is_real, edit
        self.sources = []
        self._reported_alphas: dict[int, Tensor] = {}
        # An activation checkpoint recomputes its layer without these hooks, so it must not see what they save.
        taps = Taps(model, wiring, self._see, guard=_outside_checkpoints, sources_first=True)
        # The input may be the embedding itself, which is replaced in place.
        call = call.map(lambda tensor: tensor.clone() if tensor.is_floating_point() else tensor)
        with (
            preserve_model_state(model),
            torch.set_grad_enabled(grads),
            taps.attached(),
            explain_forward_errors(model, call),
        ):
            taps.begin()
            self.output = model(*call.args, **call.kwargs)

    def is_explained(self) -> bool | None:
        """Return whether the last reader is a mix of the sources as they were left, or None if that is unknown."""
        if self._wiring.heads > 1:
            return None
        last = self._last_reader
        stride = max(1, len(last.seen) // CHECKED_TOKENS)
        sources = [source[::stride] for source in last.sources]
        fit = solve(sources, [last.seen[::stride]], [len(sources)], normed=[last.reader.normed])
        unexplained = float(fit.unexplained.median())
        return None if math.isnan(unexplained) else unexplained < 3 * self._rounding_limit

    def _see(self, index: int, tap: Tap, tensor: Tensor) -> Tensor | None:
        if isinstance(tap, Reader):
            return self._see_reader(index, tap, tensor)
        if isinstance(tap, Source):
            self._see_source(index, tap, tensor)
        else:
            self._reported_alphas[index] = self._real_tokens(tap, tensor).unflatten(-1, (self._wiring.heads, -1))
        return None

    def _see_source(self, index: int, source: Source, tensor: Tensor) -> None:
        if index in self._edit.sources:
            # The change is made in place, since the tapped module may be only one of the tensor's users.
            tensor.copy_(self._with_real_tokens(source, tensor, self._edit.sources[index]))
        self.sources.append(self._real_tokens(source, tensor))

    def _see_reader(self, index: int, reader: Reader, tensor: Tensor) -> Tensor | None:
        is_last = index + 1 == len(self._wiring.readers)
        if self._edit.reader is None and not is_last:
            return None
        tokens = self._real_tokens(reader, tensor)
        gain, bias = self._gain_and_bias(reader, tokens)
        sources = self.sources[: self._wiring.reach(reader, len(self.sources))]
        reported = self._reported_alphas.pop(index, None)
        state = ReaderState(self._wiring, index, (tokens - bias) / gain, sources, reported)
        if is_last:
            self._last_reader = state
            self._rounding_limit = rounding_limit({tensor.dtype}, len(sources))
        change = self._edit.reader(state) if self._edit.reader else None
        if change is None:
            return None
        if reader.normed:
            change = gain * _change_after_norm(state, change)
        return tensor + self._with_real_tokens(reader, torch.zeros_like(tensor), change)

    def _gain_and_bias(self, reader: Reader, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gain and bias of the norm that hides a reader. They are 1 and 0 where there is none."""
        gain = parameters.vector(self._model, reader.gain) if reader.gain else None
        bias = parameters.vector(self._model, reader.bias) if reader.bias else None
        return (
            like.new_ones(()) if gain is None else reader.gain_offset + gain.to(like.device),
            like.new_zeros(()) if bias is None else bias.to(like.device),
        )

    def _batch_first(self, tap: Tap, tensor: Tensor) -> Float[Tensor, "batch pos d"]:
        if tensor.numel() % self._is_real.numel():
            raise WiringError(f"{tap.name} ({tap.module}) has shape {tuple(tensor.shape)}, which is not the stream's.")
        return to_batch_first(tensor, self._is_real.shape, tap.pos_first)

    def _real_tokens(self, tap: Tap, tensor: Tensor) -> TokenVectors:
        all_tokens = self._batch_first(tap, tensor.detach()).to(self._is_real.device)
        return at_least_float32(all_tokens[self._is_real])

    def _with_real_tokens(self, tap: Tap, tensor: Tensor, tokens: Tensor) -> Tensor:
        """Return a copy of `tensor` that holds `tokens` everywhere but in its padding."""
        is_real = self._is_real.to(tensor.device)
        changed = self._batch_first(tap, tensor).index_put((is_real,), tokens.to(tensor))
        return from_batch_first(changed, tensor.shape, tap.pos_first)


def _outside_checkpoints() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _change_after_norm(state: ReaderState, change: TokenVectors) -> TokenVectors:
    """Return how the output of the norm that hides a reader changes when `change` is added to its input."""
    output = state.seen
    mean_by_chance = output.std(dim=-1) / math.sqrt(output.shape[-1])
    subtracts_mean = bool((output.mean(dim=-1).abs() < 1e-2 * mean_by_chance).all())
    output_length = output.norm(dim=-1, keepdim=True)

    def norm(vectors: TokenVectors) -> TokenVectors:
        if subtracts_mean:
            vectors = vectors - vectors.mean(dim=-1, keepdim=True)
        return vectors * output_length / vectors.norm(dim=-1, keepdim=True).clamp(min=1e-30)

    hidden_input = weighted_sum(state.mixing, state.sources)
    return norm(hidden_input + change) - norm(hidden_input)
