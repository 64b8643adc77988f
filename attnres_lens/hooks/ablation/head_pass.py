"""One forward pass that keeps every reader's input, the sources, and a tape of the model's head."""

from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.capture import find_wiring
from attnres_lens.hooks.core import parameters, sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.inputs import Inputs
from attnres_lens.hooks.core.losses import Batch, is_encoder_decoder, logits_of
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.saved_state import attributes_kept
from attnres_lens.hooks.core.taps import Taps
from attnres_lens.hooks.core.tensors import at_least_float32, from_batch_first, to_batch_first
from attnres_lens.hooks.core.wiring import Reader, Source, Tap, Wiring
from attnres_lens.hooks.measure.head_tape import HeadTape

StreamVectors = Float[Tensor, "batch pos d"]


def wiring_to_head(model: nn.Module, inputs: Inputs, tokenizer: Any, wiring: Wiring | None) -> Wiring:
    """Return the full wiring of the stack that the model's head reads."""
    if sharding.is_sharded(model):
        raise InputError("The head of a model that is sharded by FSDP cannot be run apart. Load it in one process.")
    if wiring is not None and wiring.stack == "encoder":
        raise InputError("An encoder has no head. Give the decoder's wiring.")
    return find_wiring(model, inputs, tokenizer=tokenizer, wiring=wiring)


class HeadPass:
    """Runs the model once in eval mode, and leaves it as it was.

    Args:
        model: The model, without wrappers.
        wiring: Its full table of readers and sources.
        batch: Its input.
        keep_sources: Whether the sources are needed.
    """

    logits: Float[Tensor, "batch place vocab"]
    """A model that gives one row of logits for each sequence, as a classifier does, has one place."""
    has_logits: Bool[Tensor, "batch place"]
    """False for padding."""
    is_real: Bool[Tensor, "batch pos"]
    tape: HeadTape

    def __init__(self, model: nn.Module, wiring: Wiring, batch: Batch, keep_sources: bool) -> None:
        self.model, self.wiring, self._n_rows, self._keep_sources = model, wiring, batch.call.batch, keep_sources
        self.readers: list[StreamVectors] = []
        self.sources: list[StreamVectors] = []
        self.n_seen: list[int] = []
        """How many sources are made before each reader."""
        self._n_made = 0
        self.reported: dict[int, Tensor] = {}
        """The weights that readers report, by the reader's number."""
        taps, call = Taps(model, wiring, self._see), batch.call
        with preserve_model_state(model), attributes_kept(model), torch.no_grad():
            with taps.attached(), explain_forward_errors(model, call), ExitStack() as self._taping:
                taps.begin()
                logits = logits_of(model(*call.args, **call.kwargs))
            self._check(logits)
        assert logits is not None
        self.logits = self.by_place(logits)
        self.is_real = _real_tokens(model, call, self.readers[-1])
        is_per_token = self.logits.shape[:2] == self.is_real.shape
        self.has_logits = self.is_real if is_per_token else self.is_real.new_ones(self.logits.shape[:2])
        self.has_logits = self.has_logits.to(logits.device)

    def _see(self, index: int, tap: Tap, tensor: Tensor) -> None:
        if isinstance(tap, Source):
            self._n_made += 1
            if not self._keep_sources:
                return
        grid = self._n_rows, tensor.shape[:-1].numel() // self._n_rows
        values = to_batch_first(tensor.detach(), grid, tap.pos_first).clone()
        if isinstance(tap, Source):
            self.sources.append(values)
        elif not isinstance(tap, Reader):
            self.reported[index] = values
        else:
            self.readers.append(values)
            self.n_seen.append(self._n_made)
            if index + 1 == len(self.wiring.readers):
                self.tape = self._taping.enter_context(HeadTape(tensor))

    def _check(self, logits: Tensor | None) -> None:
        if len(self.readers) < len(self.wiring.readers):
            raise InputError("This forward pass did not reach every reader of the wiring.")
        if self.n_seen[-1] < len(self.wiring.sources):
            raise InputError("The wiring has no final reader, so it is not known what the head reads.")
        has_head = logits is not None and logits.ndim > 1 and logits.shape[-1] > 1
        if logits is None or not has_head or not self.tape.finish(logits):
            raise InputError(
                "This needs a model with a head, whose logits follow from its final reader's input. Load the model "
                "with its head, as AutoModelForCausalLM does, and let its forward return the logits."
            )

    def by_place(self, logits: Tensor) -> Float[Tensor, "batch place vocab"]:
        """Lay out logits that the model or its tape gave."""
        has_positions_first = self.wiring.readers[-1].pos_first and logits.ndim == 3 and len(logits) != self._n_rows
        grid = self._n_rows, logits.shape[:-1].numel() // self._n_rows
        return at_least_float32(to_batch_first(logits, grid, has_positions_first))

    def as_final_input(self, vectors: StreamVectors) -> Tensor:
        """Return the vectors in the layout in which the final reader gets its input."""
        return from_batch_first(vectors, self.tape.final_input.shape, self.wiring.readers[-1].pos_first)

    def gain_and_bias(self, index: int) -> tuple[Tensor, Tensor]:
        """Return the gain and bias of the norm that hides a reader. They are 1 and 0 where there is none."""
        reader, like = self.wiring.readers[index], at_least_float32(self.readers[index][0, 0])
        gain = reader.gain_offset + parameters.vector(self.model, reader.gain) if reader.gain else like.new_ones(())
        bias = parameters.vector(self.model, reader.bias) if reader.bias else like.new_zeros(())
        return gain.to(like), bias.to(like)

    def without_gain(self, index: int) -> StreamVectors:
        """Return a reader's input or, where a norm hides it, the norm's output without its gain and bias."""
        gain, bias = self.gain_and_bias(index)
        return (at_least_float32(self.readers[index]) - bias) / gain


def _real_tokens(model: nn.Module, call: Call, stream: StreamVectors) -> Bool[Tensor, "batch pos"]:
    mask = call.kwargs.get("decoder_attention_mask") if is_encoder_decoder(model) else call.mask
    is_real = torch.ones(stream.shape[:2], dtype=torch.bool, device=stream.device)
    if mask is not None and mask.shape == is_real.shape:
        return mask.to(stream.device) != 0
    if mask is not None and not mask.all():
        raise InputError(
            f"The mask has shape {tuple(mask.shape)}, but the model works on {tuple(is_real.shape)} tokens, so its "
            "padding is not known. Give inputs of one length, or batch_size=1."
        )
    return is_real


def is_centred(vectors: Float[Tensor, "... d"]) -> bool:
    """Return whether these outputs of a norm have had their mean taken out, as by a LayerNorm."""
    mean_by_chance = vectors.std(dim=-1) / vectors.shape[-1] ** 0.5
    return bool((vectors.mean(dim=-1).abs() / mean_by_chance).nanmedian() < 0.03)
