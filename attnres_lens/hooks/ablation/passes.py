"""A forward pass in which sources, or what readers get, are changed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.blocks import spans
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.taps import Taps
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Reader, Source, Tap, Wiring
from attnres_lens.hooks.measure.sampling import Grid
from attnres_lens.hooks.measure.solver import rounding_limit, solve
from attnres_lens.schema import SIGNIFICANT

Tokens = Float[Tensor, "token d"]
CHECKED_TOKENS = 16


@dataclass(frozen=True)
class Reading:
    """What one reader is about to get in this very pass, on the real tokens."""

    wiring: Wiring
    index: int
    seen: Tokens
    """Its input, or if a norm hides that, the norm's output without its gain and bias."""
    sources: list[Tokens]
    """Those that can reach it."""
    reported: Float[Tensor, "token head block"] | None

    @property
    def reader(self) -> Reader:
        return self.wiring.readers[self.index]

    @property
    def is_softmax(self) -> bool:
        return bool(self.wiring.softmax) and self.reader.softmax

    @cached_property
    def blocks(self) -> list[Tokens]:
        """The values of a softmax."""
        sums = [sum(self.sources[it][1:], self.sources[it.start]) for it in self._spans()]
        eps = self.wiring.value_eps
        return sums if eps is None else [it * (it.square().mean(dim=-1, keepdim=True) + eps).rsqrt() for it in sums]

    @cached_property
    def alpha(self) -> Float[Tensor, "token head block"]:
        """NaN where a solved weight is within its own error of all the weight, so that the rest cannot be told."""
        if self.reported is not None:
            return self.reported
        alpha, error = self._solved(self.blocks)
        total = alpha.sum(dim=-1, keepdim=True)
        is_lost = total - alpha.amax(dim=-1, keepdim=True) < SIGNIFICANT * error.norm(dim=-1, keepdim=True)
        return (alpha / total).masked_fill(is_lost & (alpha.shape[-1] > 1), math.nan)

    @cached_property
    def mixing(self) -> Float[Tensor, "token head source"]:
        if isinstance(self.reader.weights, int | float):
            return self.seen.new_full((len(self.seen), 1, len(self.sources)), self.reader.weights)
        if self.reported is not None and self.wiring.value_eps is None:
            return self.reported[..., [n for n, it in enumerate(self._spans()) for _ in self.sources[it]]]
        value, error = self._solved(self.sources)
        if self.reader.normed:  # on the record's scale
            scale = self._solved(self.blocks)[0].sum(dim=-1, keepdim=True) if self.is_softmax else value[..., :1]
            value, error = value / scale, error / scale.abs()
        # A coefficient that is the same on nearly all tokens is better known from their median than from any one.
        median = value.nanmedian(dim=0, keepdim=True).values
        differs = ((value - median).abs() > SIGNIFICANT * error).sum(dim=0)
        is_constant = (differs <= 0.02 * len(value)) & (2 * value.isfinite().sum(dim=0) > len(value))
        is_zero = torch.stack([~it.any(dim=-1) for it in self.sources], dim=-1)[:, None]
        return torch.where(is_constant, median, value).masked_fill(is_zero & value.isnan(), 0)

    def _spans(self) -> list[slice]:
        return spans((self.wiring.blocks or [it.name for it in self.wiring.sources])[: len(self.sources)])

    def _solved(self, values: list[Tokens]) -> tuple[Tensor, Tensor]:
        fit = solve(values, [self.seen], [len(values)], normed=[self.reader.normed])
        return fit.coefficient.to(self.seen), fit.error.to(self.seen)


def weighed(weights: Float[Tensor, "token head value"], values: list[Tokens]) -> Tokens:
    """`Σ weights_i values_i`, each head on its own channels."""
    parts = (
        it[..., None] * value.unflatten(-1, (len(it[0]), -1))
        for it, value in zip(weights.unbind(-1), values, strict=True)
    )
    return sum(parts, torch.zeros(())).flatten(-2)


@dataclass(frozen=True)
class Edit:
    sources: Mapping[int, Tensor] = field(default_factory=dict)
    """What some sources are replaced by, for every reader: one vector, or one per real token."""
    reader: Callable[[Reading], Tokens | None] | None = None
    """What to add to a reader's input, if anything."""


class EditedPass:
    """Runs the model once. Padding is never changed, and the model is left as it was."""

    def __init__(self, model: nn.Module, wiring: Wiring, call: Call, edit: Edit, grads: bool = False) -> None:
        self._model, self._wiring, self._call, self._edit = model, wiring, call, edit
        self.sources: list[Tokens] = []
        self._weights: dict[int, Tensor] = {}
        self._real: Bool[Tensor, "batch pos"] | None = None
        taps = Taps(model, wiring, self._see, sources_first=True)
        call = call.map(lambda it: it.clone() if it.is_floating_point() else it)  # the input may be the embedding
        with (
            preserve_model_state(model),
            torch.set_grad_enabled(grads),
            taps.attached(),
            explain_forward_errors(model, call),
        ):
            taps.begin()
            self.output = model(*call.args, **call.kwargs)

    def _see(self, index: int, tap: Tap, tensor: Tensor) -> Tensor | None:
        if self._real is None:
            self._real = Grid.of(self._call, tensor.shape[:-1].numel(), tensor.device, 0).real
        if isinstance(tap, Source):
            if index in self._edit.sources:
                # In place, since the tap may be only one of the tensor's users.
                tensor.copy_(self._with_tokens(tap, tensor, self._edit.sources[index]))
            self.sources.append(self._tokens(tap, tensor))
        elif isinstance(tap, Reader):
            return self._see_reader(index, tap, tensor)
        else:
            self._weights[index] = self._tokens(tap, tensor).unflatten(-1, (self._wiring.heads, -1))
        return None

    def _see_reader(self, index: int, reader: Reader, tensor: Tensor) -> Tensor | None:
        is_last = index + 1 == len(self._wiring.readers)
        if self._edit.reader is None and not is_last:
            return None
        tokens = self._tokens(reader, tensor)
        gain, bias = (parameters.vector(self._model, it) if it else None for it in (reader.gain, reader.bias))
        gain = tokens.new_ones(()) if gain is None else reader.gain_offset + gain.to(tokens.device)
        seen = (tokens - (0 if bias is None else bias.to(tokens.device))) / gain
        sources = self.sources[: self._wiring.reach(reader, len(self.sources))]
        reading = Reading(self._wiring, index, seen, sources, self._weights.pop(index, None))
        if is_last:
            self.last = reading
            self.limit = rounding_limit({tensor.dtype}, len(sources))
        change = self._edit.reader(reading) if self._edit.reader else None
        if change is None:
            return None
        if reader.normed:
            change = gain * _through_norm(reading, change)
        return tensor + self._with_tokens(reader, torch.zeros_like(tensor), change)

    def is_explained(self) -> bool | None:
        """Whether the last reader is a mix of the sources as they were left; None if that cannot be told."""
        last, few = self.last, slice(None, None, max(1, len(self.last.seen) // CHECKED_TOKENS))
        if self._wiring.heads > 1:
            return None
        fit = solve(
            [it[few] for it in last.sources], [last.seen[few]], [len(last.sources)], normed=[last.reader.normed]
        )
        left = float(fit.unexplained.median())
        return None if math.isnan(left) else left < 3 * self.limit

    def _grid(self, tap: Tap, tensor: Tensor) -> Float[Tensor, "batch pos d"]:
        assert self._real is not None
        if tensor.numel() % self._real.numel():
            raise WiringError(f"{tap.name} ({tap.module}) has shape {tuple(tensor.shape)}, which is not the stream's.")
        shape = self._real.shape
        return tensor.reshape(*shape[::-1], -1).transpose(0, 1) if tap.pos_first else tensor.reshape(*shape, -1)

    def _tokens(self, tap: Tap, tensor: Tensor) -> Tokens:
        assert self._real is not None
        return at_least_float32(self._grid(tap, tensor.detach()).to(self._real.device)[self._real])

    def _with_tokens(self, tap: Tap, tensor: Tensor, tokens: Tensor) -> Tensor:
        assert self._real is not None
        grid = self._grid(tap, tensor).index_put((self._real.to(tensor.device),), tokens.to(tensor))
        return (grid.transpose(0, 1) if tap.pos_first else grid).reshape(tensor.shape)


def _through_norm(reading: Reading, change: Tokens) -> Tokens:
    """How a hidden norm's output changes with its input. The input is rebuilt, on the scale that `change` has."""
    seen = reading.seen
    is_centred = bool((seen.mean(dim=-1).abs() < 1e-2 * seen.std(dim=-1) / math.sqrt(seen.shape[-1])).all())

    def norm(h: Tokens) -> Tokens:
        h = h - h.mean(dim=-1, keepdim=True) if is_centred else h
        return h * seen.norm(dim=-1, keepdim=True) / h.norm(dim=-1, keepdim=True).clamp(min=1e-30)

    h = weighed(reading.mixing, reading.sources)
    return norm(h + change) - norm(h)
