"""Measuring how the loss of one model on one batch changes under each of many edits."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.errors import InputError, WiringError
from attnres_lens.hooks.ablation.embedding import tap_embedding_where_made
from attnres_lens.hooks.ablation.passes import EditedPass, MixingEdit
from attnres_lens.hooks.ablation.reader_state import ReaderState, TokenVectors
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.compiling import exact_flex_attention
from attnres_lens.hooks.core.losses import IGNORED, Batch, default_loss, next_token_loss
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.collecting import Collector
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.probing import FLOAT16_SCALES

#: Takes the model's output and its inputs. It returns one value, or one for each sequence.
SequenceLoss = Callable[[Any, Any], Tensor]


class Effect(NamedTuple):
    """What one edit did to one batch."""

    loss_changes: Float[np.ndarray, " sequence"]
    """The change in the summed loss of each sequence that has one."""
    output_changes: Float[np.ndarray, " source"]
    """The sum over tokens of each source's ‖v′ − v‖ / ‖v‖."""


class AblationTrials:
    """Runs the model once as it is, and then compares edited passes with that one."""

    def __init__(self, model: nn.Module, wiring: Wiring, batch: Batch, loss: SequenceLoss | None) -> None:
        self._model, self.wiring, self._batch, self._own_loss = model, wiring, batch, loss
        self.scores_each_sequence = True
        """False if the loss is one number for the whole batch."""
        self._is_real, self._in_float16 = _survey_stream(model, wiring, batch.call)
        self._wiring_to_edit_embedding = tap_embedding_where_made(model, wiring, batch.call)
        self.reader_states: list[ReaderState] = []
        unedited = self._run(MixingEdit(reader=self.reader_states.append))
        self.sources = unedited.sources
        self._was_explained = unedited.is_explained()
        sums, counts = self._losses(unedited.output)
        self._sums, self._is_scored = _as_array(sums), _as_array(counts) > 0
        self._lengths = torch.stack([source.norm(dim=-1) for source in self.sources])
        self.summed_loss = float(self._sums.sum())
        self.counts = _as_array(counts)[self._is_scored]
        """The number of terms in the loss of each sequence that has any."""
        self.n_tokens = len(self.sources[0])

    def effect(self, edit: MixingEdit) -> Effect:
        """Return what an edit changes, or NaN if it did not reach the stream."""
        edited = self._run(edit)
        sums, _ = self._losses(edited.output)
        loss_changes = (_as_array(sums) - self._sums)[self._is_scored]
        pairs = zip(edited.sources, self.sources, strict=True)
        distances = torch.stack([(after - before).norm(dim=-1) for after, before in pairs])
        output_changes = _as_array(torch.where(distances == 0, 0, distances / self._lengths)).sum(axis=1)
        if edit.sources and self._was_explained and edited.is_explained() is False:
            # The tap is on a copy, and the stream kept the old values.
            return Effect(loss_changes * math.nan, output_changes * math.nan)
        return Effect(loss_changes, output_changes)

    def reader_gradients(self) -> list[TokenVectors]:
        """Return the gradient of the loss at each reader's own input, from one backward pass.

        A sublayer that runs without gradients has NaN. So have all if the loss has none, as under dynamic quantisation.
        """
        offsets: list[Tensor] = []

        def add_zeros(state: ReaderState) -> Tensor:
            offsets.append(torch.zeros_like(state.seen, requires_grad=True))
            return offsets[-1]

        # The backward pass is inside too, since some layers write to their weights' `.grad` in it.
        with preserve_model_state(self._model), exact_flex_attention():
            edited = self._run(MixingEdit(reader=add_zeros), grads=True)
            sums, counts = self._losses(edited.output)
            loss = sums.sum() / counts.sum()
            if not loss.requires_grad:
                return [torch.full_like(offset, math.nan) for offset in offsets]
            for scale in FLOAT16_SCALES if self._in_float16 else (1.0,):
                grads = torch.autograd.grad(loss * scale, offsets, retain_graph=self._in_float16, allow_unused=True)
                if all(grad is None or grad.isfinite().all() for grad in grads):
                    break
        return [
            torch.full_like(offset, math.nan) if grad is None else grad / scale
            for grad, offset in zip(grads, offsets, strict=True)
        ]

    def require_separate_readers(self) -> None:
        """Raise a `WiringError` if, with all sources held fixed, a change to one reader's input reaches another."""
        places = [(reader.module, reader.side, reader.call, reader.key) for reader in self.wiring.readers]

        def check_and_disturb(state: ReaderState) -> TokenVectors | None:
            if places[state.index] in places[: state.index]:
                return None  # it shares its norm with an earlier reader, and the two are edited together
            unedited = self.reader_states[state.index].seen
            if (state.seen - unedited).norm() > 0.01 * unedited.norm():
                raise WiringError(
                    f"A change to one reader's input is carried on to {state.reader.name}, so edges cannot be "
                    "removed one by one. Each of `reads` must name a sublayer's own input, not the stream around it."
                )
            return unedited.roll(1, dims=-1)

        self._run(MixingEdit(sources=dict(enumerate(self.sources)), reader=check_and_disturb))

    def _run(self, edit: MixingEdit, grads: bool = False) -> EditedPass:
        wiring = self._wiring_to_edit_embedding if 0 in edit.sources else self.wiring
        return EditedPass(self._model, wiring, self._batch.call, self._is_real, edit, grads)

    def _losses(self, output: Any) -> tuple[Tensor, Tensor]:
        """Return each sequence's summed loss and its number of terms. A loss that is one number gives one pair."""
        batch = self._batch
        if self._own_loss is not None:
            losses = self._own_loss(output, batch.given)
            if not isinstance(losses, Tensor) or losses.numel() not in (1, batch.call.batch):
                got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
                raise InputError(f"loss= must return one value, or one for each sequence; got {got}.")
        elif batch.targets is not None and self._predicts_next_token():
            # Such a model's own loss is one number, and it scores the step from padding to the first real token.
            terms = next_token_loss(output, batch, "none").view(batch.targets.shape)
            if terms.device.type != "mps":  # which has no float64
                terms = terms.double()
            counts = (batch.targets != IGNORED).sum(dim=1)
            return terms.sum(dim=1), counts.to(terms.device)
        else:
            losses = default_loss(output, batch)
        sums = losses.flatten()
        self.scores_each_sequence = losses.ndim > 0 and len(sums) == batch.call.batch
        if self.scores_each_sequence:
            return sums, torch.ones_like(sums)
        # Among the batches of a corpus, such a loss counts by its tokens.
        n_targets = 0 if batch.targets is None else int((batch.targets != IGNORED).sum())
        sums = sums if sums.device.type == "mps" else sums.double()
        counts = torch.full_like(sums, n_targets or int(self._is_real.sum()))
        return sums * counts, counts

    def _predicts_next_token(self) -> bool:
        """Return whether the labels, if there are any, are each token's successor."""
        if self._batch.call.kwargs.get("labels") is None:
            return True
        if getattr(getattr(self._model, "config", None), "is_encoder_decoder", False):
            return False  # its labels belong to the decoder's tokens, and are shifted already
        return hasattr(self._model, "can_generate") and self._model.can_generate()  # type: ignore[operator]


def _survey_stream(model: nn.Module, wiring: Wiring, call: Call) -> tuple[Tensor, bool]:
    """Return which of the stream's tokens are real, and whether the model computes in float16, as a record sees them.

    The call's own mask may be of other tokens, as it is for the decoder of an encoder-decoder.
    """
    collector = Collector(model, wiring, MeasureOptions(grads=False, tokens=1))
    with preserve_model_state(model), torch.no_grad(), collector.attached():
        forward_pass = collector.begin(call)
        model(*call.args, **call.kwargs)
        collector.end()
    return forward_pass.grid.real, torch.float16 in forward_pass.dtypes


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
