"""Collecting, within one pass: each tap's tensor becomes a few numbers per token, and the vectors of a sample.

Everything is reduced on the tensor's own device, keeps no graph, and never waits for the device.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from attnres_lens.errors import InputError, WiringError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.blocks import BlockSums
from attnres_lens.hooks.core.model_state import unobserved, without_autocast
from attnres_lens.hooks.core.tensors import at_least_float32, gradient_carrier, hook_gradient
from attnres_lens.hooks.core.wiring import Reader, Tap, Wiring
from attnres_lens.hooks.measure.gradients import LossScale, unscaled
from attnres_lens.hooks.measure.measurement import HeadValues, Measurement, Sample, SampledVectors, TokenValues
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.sampling import Grid, smallest
from attnres_lens.hooks.measure.token_totals import totals_of
from attnres_lens.statistics import rms


class ForwardPass:
    """What is collected of one forward pass, and of the backward pass through it.

    Args:
        wiring: The full table of readers and sources.
        options: How to measure.
        may_skip: Whether layers may be left out, as under LayerDrop. Otherwise that is a fault of the wiring.
    """

    def __init__(self, wiring: Wiring, options: MeasureOptions, may_skip: bool = False) -> None:
        self.wiring = wiring
        self.fault: Exception | None = None
        """The first thing that went wrong in a hook. It is kept here, since it must not stop the model."""
        self.loss_scale: LossScale = None
        self.earliest_source: Tensor | None = None
        """The first with a graph. A backward pass that reaches it has gone through all later ones."""
        self.head: HeadValues | None = None
        self.block_sum: Float[Tensor, "token d"] | None = None
        """The latest block's sum so far. A stage of a pipeline may be given one to go on with, before it starts."""
        self.width_of_earlier_stage: int | None = None
        """Set if earlier stages of a pipeline have made the first sources. The first tensor may then be an alpha."""
        self.has_split_backward = False
        """Whether a gradient may come a second time, for the weights' sake alone, as in a zero-bubble schedule."""
        self.has_unsummed_gradients = False
        """Whether some source's gradient was only this rank's summand of it. Its statistics are then NaN."""
        self.has_started = False
        self.n_seen: dict[int, int] = {}
        self.dtypes: set[torch.dtype] = set()
        self._options, self._may_skip = options, may_skip
        self._blocks = wiring.blocks or [""] * len(wiring.sources)
        self._block_sums = BlockSums()
        self._sources: dict[int, Tensor] = {}
        self._readers: dict[int, Tensor] = {}
        self._weights: dict[int, Tensor] = {}
        self._with_gradient: set[int] = set()
        self._without_graph: dict[int, Tap] = {}
        self._gradient_hooks: list[RemovableHandle] = []
        self._failed_statistics: dict[str, str] = {}

    def start(self, grid: Grid, first: Tensor) -> None:
        """Make room for these tokens, now that the first tensor of the stream shows their width and device."""
        self.has_started = True
        self.device, self.width = first.device, self.width_of_earlier_stage or first.shape[-1]
        self.grid = grid
        if self.block_sum is not None and self._blocks:
            self._block_sums.add(self._blocks[0], self.block_sum)
        self._chosen = smallest(self.grid.key.flatten(), self._options.tokens)
        dtype = torch.promote_types(first.dtype, torch.float32)
        self._options.statistics.try_out(torch.empty(self.width, dtype=dtype, device=self.device))

        n_readers, n_sources = len(self.wiring.readers), len(self.wiring.sources)
        n_taps = {"input": n_readers, "output": n_sources, "output_grad": n_sources}
        self._peak_channels = {
            site: torch.zeros(count, dtype=torch.long, device=self.device) for site, count in n_taps.items()
        }
        columns = {"block_rms": n_sources}
        for name in self._options.statistics.rows:
            columns |= {f"{site}_{name}": count for site, count in n_taps.items()}
        self._statistics = {
            variable: torch.full((self.grid.real.numel(), count), math.nan, dtype=dtype, device=self.device)
            for variable, count in columns.items()
        }

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Run code of ours inside the model's pass, unseen by it, and keep any exception as the `fault`."""
        try:
            with unobserved():
                yield
        except Exception as fault:
            self.fault = self.fault or fault

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass has reached any source."""
        return bool(self._with_gradient)

    @property
    def final_reader(self) -> Float[Tensor, "chosen d"] | None:
        """The last reader's input at the sampled tokens, once the pass has come that far."""
        return self._readers.get(len(self.wiring.readers) - 1)

    def see_reader(self, index: int, reader: Reader, tensor: Tensor) -> None:
        """Take a reader's input."""
        if not self._sources and self._may_skip and index and not reader.normed:
            # The hook on the embedding was in a layer that has been skipped, so this input is the embedding.
            self.see_source(0, reader, tensor)
        tokens = self._tokens(reader, tensor)
        if not self._sources and self.width_of_earlier_stage is None:
            raise WiringError(
                f"Reader {reader.name} runs before any source. The first row of writes must be the embedding."
            )
        self.n_seen[index] = len(self._sources)
        self._take_statistics("input", index, at_least_float32(tokens))
        self._readers[index] = tokens[self._chosen]

    def see_weights(self, index: int, tap: Tap, tensor: Tensor) -> None:
        """Take the weights that a reader reports."""
        tensor = sharding.own_tokens(tensor, tap.name)
        self._weights[index] = self._flat(tensor, tensor.shape[-1] * self.wiring.heads, tap.pos_first)[self._chosen]

    def see_source(self, index: int, tap: Tap, tensor: Tensor) -> None:
        """Take a source, and hook its gradient."""
        latest = max(self._sources, default=-1)
        if index <= latest:
            raise WiringError(
                f"Source {self.wiring.sources[latest].name} was made before {tap.name}. "
                "The rows of writes must be in the order in which the model makes them."
            )
        tokens = self._tokens(tap, tensor)
        self._sources[index] = tokens[self._chosen]
        # A copy, since the model may add to this tensor in place while the block's sum still holds it.
        widened = tokens.to(self._statistics["block_rms"].dtype, copy=self._begins_block(index, latest))
        self._take_statistics("output", index, widened)
        self.block_sum = self._block_sums.add(self._blocks[index], widened)
        self._statistics["block_rms"][:, index] = rms(self.block_sum)
        if not self._options.grads:
            return
        if not tensor.requires_grad:
            self._without_graph[index] = tap
            return
        if self.earliest_source is None:
            self.earliest_source = gradient_carrier(tensor)
        self._hook_gradient(tensor, partial(self._see_gradient, index, tap, None))

    def _begins_block(self, index: int, latest: int) -> bool:
        return latest < 0 or self._blocks[index] != self._blocks[latest]

    def see_again(self, index: int, tensor: Tensor) -> None:
        """Take an output that reentrant checkpointing recomputes, now with a graph.

        Its values tell whether it is this pass's source, so that no order among passes is assumed.
        """
        tap = self._without_graph.get(index)
        if tap is None or not self._fits(sharding.local(tensor)):
            return
        before = self._statistics["output_rms"][:, index]
        again = rms(self._tokens(tap, tensor).to(before.dtype))
        is_same = torch.isclose(again, before, rtol=1e-3, atol=0, equal_nan=True).all()
        self._hook_gradient(tensor, partial(self._see_gradient, index, tap, is_same))

    def sampled(self, tensor: Tensor, pos_first: bool) -> Float[Tensor, "chosen last"]:
        """Return the rows of any tensor with a vector per token, at the sampled tokens."""
        return self._flat(tensor, tensor.shape[-1], pos_first)[self._chosen]

    def end_forward(self) -> None:
        """Check that the forward pass went through the wiring."""
        self._block_sums, self.block_sum = BlockSums(), None
        if not self.has_started:
            raise WiringError("None of the wiring's modules was called in this forward pass.")
        missing = [row.name for index, row in enumerate(self.wiring.readers) if index not in self._readers]
        missing += [row.name for index, row in enumerate(self.wiring.sources) if index not in self._sources]
        if missing and not (self._may_skip and 0 in self._sources):
            raise WiringError(f"This forward pass never reached {', '.join(dict.fromkeys(missing))} of the wiring.")
        for index in self._readers:
            reader = self.wiring.readers[index]
            if isinstance(reader.weights, str) and index not in self._weights:
                raise WiringError(f"{reader.name} reports its weights in {reader.weights}, which was never called.")

    def release(self) -> None:
        """Take the gradient hooks off. One on a leaf tensor would outlive the step."""
        self.earliest_source = None
        for hook in self._gradient_hooks:
            hook.remove()
        self._gradient_hooks.clear()

    def measurement(self, loss_weight: float = 1) -> Measurement:
        """Return all that was collected, or raise what went wrong. The pass's loss counts with this weight."""
        if self.fault is not None:
            raise self.fault
        n_readers, n_sources = len(self.wiring.readers), len(self.wiring.sources)
        real = self.grid.real.flatten()
        reader_ran = self._flags(self._readers, n_readers).expand(len(real), -1)
        weight = real.to(self._statistics["block_rms"].dtype) * (loss_weight if self.has_gradients else 0)
        loss_share = weight / self.grid.n_in_loss.clamp(min=1)
        tokens = TokenValues(
            key=self.grid.key.flatten(),
            real=real,
            reader_ran=reader_ran,
            source_ran=self._flags(self._sources, n_sources).expand(len(real), -1),
            statistics=self._statistics,
            loss_share=loss_share,
        )
        zeros = torch.zeros_like([*self._sources.values(), *self._readers.values()][0])
        vectors = SampledVectors(
            sources=[self._sources.get(index, zeros) for index in range(n_sources)],
            readers=[self._readers.get(index, zeros) for index in range(n_readers)],
            weights=self._weights,
            head=self.head,
        )
        sample = Sample(
            key=self.grid.key.flatten()[self._chosen],
            token_id=self.grid.ids.flatten()[self._chosen],
            position=self.grid.position.flatten()[self._chosen],
            sequence=self.grid.sequence.flatten()[self._chosen],
            reader_ran=reader_ran[: len(self._chosen)],
            vectors=vectors,
        )
        is_whole = len(self._readers) == n_readers and len(self._sources) == n_sources
        is_first = self.grid.position.flatten() == 0
        return Measurement(
            wiring=self.wiring,
            tokens=tokens,
            totals=totals_of(tokens, is_first, self._options.statistics.degrees, self._peak_channels),
            sample=sample,
            n_sequences=self.grid.n_sequences,
            n_seen=[self.n_seen[index] for index in range(n_readers)] if is_whole else None,
            width=self.width,
            dtypes=frozenset(self.dtypes | _dtypes_of_products(self.device)),
            masked=self.grid.masked,
            total_loss_weight=loss_weight,
            failed_statistics=self._failed_statistics,
            has_unsummed_gradients=self.has_unsummed_gradients,
        )

    def _flags(self, seen: dict[int, Tensor], count: int) -> Tensor:
        flags = torch.tensor([index in seen for index in range(count)], dtype=torch.bool, device="cpu")
        return flags.to(self.device, non_blocking=True)

    def _take_statistics(
        self, site: str, index: int, vectors: Float[Tensor, "token d"], applies: Tensor | None = None
    ) -> None:
        def keep(values: Tensor, place: Tensor) -> None:
            place.copy_(values if applies is None else torch.where(applies, values, place))

        table = self._options.statistics
        for name in table.rows:
            try:
                with without_autocast(self.device):
                    values = table.apply(name, vectors)
            except InputError as error:
                self._failed_statistics.setdefault(name, str(error))
                continue
            keep(values, self._statistics[f"{site}_{name}"][:, index])
        peaks = self._statistics[f"{site}_absmax"][:, index].masked_fill(~self.grid.real.flatten(), -1)
        with_largest_peak = vectors.index_select(0, peaks.argmax(dim=0, keepdim=True))
        keep(with_largest_peak.abs().argmax(), self._peak_channels[site][index])

    def _hook_gradient(self, tensor: Tensor, hook: partial) -> None:
        self._gradient_hooks.append(hook_gradient(tensor, hook))

    def _see_gradient(self, index: int, tap: Tap, applies: Tensor | None, grad: Tensor | None) -> None:
        if grad is not None:
            with self.guarded():
                self._keep_gradient(index, tap, applies, grad)

    def _keep_gradient(self, index: int, tap: Tap, applies: Tensor | None, grad: Tensor) -> None:
        if index in self._with_gradient and self.has_split_backward and applies is None:
            return
        if sharding.is_summand(grad):
            self._with_gradient.add(index)
            self.has_unsummed_gradients = True
            return
        if applies is None and index in self._with_gradient:
            # Two backward passes went through one graph, and their statistics do not add up.
            for name in self._options.statistics.rows:
                self._statistics[f"output_grad_{name}"][:, index] = math.nan
            return
        tokens = at_least_float32(self._flat(sharding.own_tokens(grad, tap.name), self.width, tap.pos_first))
        self._take_statistics("output_grad", index, unscaled(tokens, self.loss_scale) * self.grid.n_in_loss, applies)
        self._with_gradient.add(index)

    def _tokens(self, tap: Tap, tensor: Tensor) -> Float[Tensor, "token d"]:
        tensor = sharding.own_tokens(tensor, tap.name)
        if not self._fits(tensor):
            raise WiringError(
                f"{tap.name} ({tap.module}) has shape {tuple(tensor.shape)}, but the stream has "
                f"{tuple(self.grid.real.shape)} tokens of width {self.width}."
            )
        self.dtypes.add(tensor.dtype)
        return self._flat(tensor, self.width, tap.pos_first)

    def _fits(self, tensor: Tensor) -> bool:
        batch, lengths = len(self.grid.real), self.grid.lengths()
        if self.grid.cut_from is not None and tensor.ndim == 3 and batch not in tensor.shape[:2]:
            return False  # it is split along the batch, and not along the sequence
        return tensor.shape[-1] == self.width and tensor.shape[:-1].numel() in [batch * length for length in lengths]

    def _flat(self, tensor: Tensor, per_token: int, pos_first: bool) -> Float[Tensor, "token last"]:
        return self.grid.rows_of(tensor.detach().to(self.device), per_token, pos_first)


def _dtypes_of_products(device: torch.device) -> set[torch.dtype]:
    """TF32 rounds a product to the same ten bits as float16 does."""
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {torch.float16} if uses_tf32 else set()
