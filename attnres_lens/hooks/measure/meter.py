"""The hooks of one record, over any number of forward and backward passes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError, WiringError, require_count
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.blocks import spans
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.taps import Taps
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Reader, Source, Tap, Wiring
from attnres_lens.hooks.measure.logit_shares import Head
from attnres_lens.hooks.measure.passes import Pass
from attnres_lens.hooks.measure.sampling import smallest
from attnres_lens.hooks.measure.solver import check_heads, rounding_limit, solve
from attnres_lens.schema import MAX_KEPT, MAX_SOLVED


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to measure; see `capture`."""

    per_token: bool = False
    tokenizer: Any = None
    grads: bool = True
    tokens: int = 256
    seed: int = 0
    loss: Callable[[Any, Any], Tensor] | None = None

    def __post_init__(self) -> None:
        require_count("tokens", self.tokens)
        require_count("seed", self.seed, least=0)
        if self.loss is not None and not callable(self.loss):
            raise InputError(f"loss must be a function of (output, inputs); got {type(self.loss).__name__}.")


@dataclass(frozen=True)
class Reading:
    """One process's measurements. Names that begin with `sample/` or `all/` have a row per sampled or per token."""

    wiring: Wiring
    arrays: dict[str, Any]
    n_seen: list[int]
    limits: list[float]
    """What rounding may leave unexplained, per reader."""
    width: int
    masked: bool
    n_sequences: int


class Meter:
    """`begin` and `end` frame each forward pass. A fault in a hook is kept for `read`, and never stops the model."""

    def __init__(self, model: nn.Module, wiring: Wiring, options: Options, scale: parameters.Scale = None) -> None:
        self.model, self.wiring, self.options, self._scale = model, wiring, options, scale
        self._taps = Taps(model, wiring, self._take, again=self._take_again, guard=self._guarded)
        self.passes: list[Pass] = []
        self.fault: Exception | None = None
        self.embedding: Tensor | None = None
        """The embedding of the pass under way: a backward pass that reaches it has gone through every source."""
        self._call: Call | None = None
        self._current: Pass | None = None
        self._sample: dict[str, Tensor] = {}
        self._head: Head | None = None

    def attached(self) -> AbstractContextManager[None]:
        return self._taps.attached()

    def watching_head(self) -> AbstractContextManager[None]:
        """Also take each source's share of the predicted logit. For a record of a single forward pass."""
        self._head = Head(self.model, self.wiring.readers[-1], lambda: self._current, self._guarded)
        return self._head.watched()

    def begin(self, call: Call) -> None:
        self._require_room(call)
        self._call, self._current = call, None
        self._taps.begin()

    def _require_room(self, call: Call) -> None:
        options, cells = self.options, len(self.wiring.readers) * len(self.wiring.sources)
        tokens = options.tokens if call.ids is None else min(options.tokens, call.ids.numel())
        if tokens * cells > (limit := MAX_KEPT if options.per_token else MAX_SOLVED):
            raise InputError(
                f"{tokens:,} tokens of {cells:,} coefficients each are over the limit of {limit:,} values"
                f"{' with per_token' * options.per_token}. Pass tokens={limit // cells} (--tokens) or fewer."
            )

    def end(self, output: Any = None) -> None:
        self._taps.end()
        if self._head is not None:
            with self._guarded():
                self._head.see_output(output)
        call, current = self._call, self._current
        self._call = self._current = self.embedding = None
        if call is None or self.fault is not None:
            return
        try:
            if current is None:
                raise WiringError("None of the wiring's modules was called in this forward pass.")
            current.finish()
            self.passes.append(current)
            self._keep_smallest(current.sample)
        except Exception as fault:
            self.fault = fault

    def _keep_smallest(self, sample: dict[str, Tensor]) -> None:
        if not self._sample:
            self._sample = dict(sample)
        else:
            chosen = smallest(torch.cat([self._sample["key"], sample["key"]]), self.options.tokens)
            for name in self._sample:
                self._sample[name] = torch.cat([self._sample[name], sample.pop(name)])[chosen]
        sample.clear()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except Exception as fault:
            self.fault = self.fault or fault

    def _take(self, index: int, tap: Tap, tensor: Tensor) -> None:
        call = self._call
        if call is None or self.fault is not None:
            return
        if self._current is None:
            n_sequences = sum(len(it.grid.real) for it in self.passes)
            self._current = Pass(
                self.wiring, call, tensor, self.options.tokens, self.options.seed, n_sequences, self._scale
            )
        if isinstance(tap, Source):
            self._current.see_source(index, tap, tensor, self.options.grads)
            self.embedding = tensor if index == 0 else self.embedding
        elif isinstance(tap, Reader):
            self._current.see_reader(index, tap, tensor)
        else:
            self._current.see_weights(index, tap, tensor)

    def _take_again(self, index: int, tap: Tap, tensor: Tensor) -> None:
        if isinstance(tap, Source) and tensor.requires_grad:
            for earlier in self.passes:
                if index in earlier.awaiting:
                    earlier.see_again(index, tensor)

    @torch.no_grad()
    def read(self) -> Reading:
        """Solve for M and collect the results, still on the device."""
        if fault := self.fault or next((it.fault for it in self.passes if it.fault), None):
            raise fault
        wiring, sample, first = self.wiring, self._sample, self.passes[0]
        n_seen = [first.n_seen[index] for index in range(len(wiring.readers))]
        sources = [sample[f"source.{index}"] for index in range(len(wiring.sources))]
        heads = wiring.heads
        with torch.autocast(first.device.type, enabled=False):
            fit = (solve if heads == 1 else partial(check_heads, heads))(
                sources,
                [self._undo_gain(row, sample[f"reader.{index}"]) for index, row in enumerate(wiring.readers)],
                n_seen,
                {
                    index: self._reported(index, wiring.reach(row, n_seen[index]))
                    for index, row in enumerate(wiring.readers)
                    if row.weights
                },
                [row.normed for row in wiring.readers],
            )
        arrays = {f"sample/{name}": it for name, it in (vars(fit) | sample).items() if "." not in name}
        if wiring.value_eps is not None and wiring.blocks:
            sums = (
                sum(map(at_least_float32, sources[span.start : index + 1]))
                for span in spans(wiring.blocks)
                for index in range(span.start, span.stop)
            )
            arrays["sample/block_rms"] = torch.stack([it.square().mean(dim=-1).sqrt() for it in sums], dim=1)  # type: ignore[union-attr]
        for name in first.per_token:
            arrays[f"all/{name}"] = torch.cat([it.per_token[name] for it in self.passes])
        arrays["all/graded"] = torch.cat([it.per_token["real"] & it.has_gradients for it in self.passes])
        dtypes = set().union(*(it.dtypes for it in self.passes))
        if first.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # TF32 has the same ten bits
        limits = [rounding_limit(dtypes, count) for count in n_seen]
        if self._head is not None and heads == 1:
            arrays |= self._head.shares(sources, fit.coefficient[:, -1], max(1e-4, 3 * limits[-1]))
        masked = any(it.masked for it in self.passes)
        return Reading(
            wiring, arrays, n_seen, limits, first.width, masked, sum(len(it.grid.real) for it in self.passes)
        )

    def _undo_gain(self, reader: Reader, values: Tensor) -> Tensor:
        if reader.bias:
            values = values - parameters.vector(self.model, reader.bias).to(values.device)  # type: ignore[union-attr]
        if reader.gain:
            values = values / (reader.gain_offset + parameters.vector(self.model, reader.gain).to(values.device))  # type: ignore[union-attr]
        return values

    def _reported(self, index: int, n_seen: int) -> Tensor:
        """The reader's reported weights, as one coefficient per source, with a row per token and head."""
        reader = self.wiring.readers[index]
        if not isinstance(reader.weights, str):
            return torch.full(
                (len(self._sample["key"]), n_seen), reader.weights or 0.0, device=self._sample["key"].device
            )
        alpha = self._sample.get(f"weights.{index}")
        blocks = spans((self.wiring.blocks or [row.name for row in self.wiring.sources])[:n_seen])
        if alpha is None or alpha.shape[1] != reader.heads * len(blocks):
            got = "was never called" if alpha is None else f"gives {alpha.shape[1] / reader.heads:g}"
            raise WiringError(f"{reader.name} sees {len(blocks)} blocks, but {reader.weights} {got}.")
        alpha = alpha.reshape(-1, len(blocks))
        return torch.cat([alpha[:, n : n + 1].expand(-1, it.stop - it.start) for n, it in enumerate(blocks)], dim=1)


def with_arrays(reading: Reading, **arrays: Any) -> Reading:
    return replace(reading, arrays=reading.arrays | arrays)
