"""Running a spike's batch again, in a pass of ours, and making its record."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.losses import IGNORED, Batch, default_loss, next_token_loss, targets_of
from attnres_lens.hooks.core.saved_state import hook_state_kept
from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.measure.labelling import label
from attnres_lens.hooks.measure.merging import merge
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.measure.replay import KeptCall
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.recording.spikes.worst import Worst
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.watched_model import WatchedModel
from attnres_lens.spike_schema import OF_SPIKES


@dataclass(frozen=True)
class Replayed:
    """What the replay of some ranks' rows has shown."""

    measured: MeasuredModel
    worst: Worst
    n_ranks: int = 1

    def joined(self, later: "Replayed", sample_size: int) -> "Replayed":
        """Return the replay of both groups of ranks. Its loss is the sum of theirs."""
        ours, theirs = self.measured, later.measured
        loss = None if ours.loss is None or theirs.loss is None else ours.loss + theirs.loss
        measurement = merge([ours.measurement, theirs.measurement], sample_size)
        measured = replace(ours, measurement=measurement, loss=loss, totals=None)  # those were of our rows alone
        return Replayed(measured, self.worst.joined(later.worst), self.n_ranks + later.n_ranks)

    def record(self, options: MeasureOptions, trigger: str) -> xr.Dataset:
        """Return the record, once this is of all ranks and on the host."""
        loss = math.nan
        if self.measured.loss is not None:
            loss = float(self.measured.loss.nan_to_num(math.inf, math.inf)) / self.n_ranks
        record = label(self.measured, replace(options, per_token=False), {"loss": loss}, {})
        further = self.worst.variables(options.tokenizer) | {"trigger": np.array(trigger, object)}
        return record.assign({name: (OF_SPIKES[name].dims, further[name], OF_SPIKES[name].attrs) for name in OF_SPIKES})


def replay(model: WatchedModel, calls: Sequence[KeptCall], masks: StepMasks | None, keeps_text: bool) -> Replayed:
    """Measure a step's calls again, in eval mode, and leave the model as it was.

    The loop's own loss cannot be had. So the loss is the model's, if it was given labels, or else the next token's.
    """
    assert model.wiring is not None
    batches = [_as_batch(model.module, kept.call, masks, number) for number, kept in enumerate(calls)]
    token_losses: dict[int, Tensor] = {}

    def loss_of(output: Any, number: int) -> Tensor:
        batch = batches[number]
        with suppress(InputError), torch.no_grad():  # a model may return its loss, and no logits
            token_losses[number] = next_token_loss(output, batch, "none").view_as(batch.targets)  # type: ignore[arg-type]
        return default_loss(output, batch)

    options = replace(model.options, per_token=False, loss=loss_of)
    with calls[0].autocast(), hook_state_kept(model.module):
        try:
            measured = probe(model.module, batches, model.wiring, options)
        except InputError:  # there is no loss that we know, but the outputs can be measured
            measured = probe(model.module, batches, model.wiring, replace(options, loss=None, grads=False))
    if model.layout.n_ranks > 1 and not sharding.is_sharded(model.module):
        # They are of this rank's rows alone, since a pass of ours is not reduced by DDP.
        measured = replace(measured, norms=map_tensors(lambda norm: norm * math.nan, measured.norms))
    worst = [Worst.of(batch, token_losses.get(number), keeps_text) for number, batch in enumerate(batches)]
    return Replayed(measured, reduce(Worst.joined, worst))


def _as_batch(model: nn.Module, kept: Call, masks: StepMasks | None, number: int) -> Batch:
    """Return a call with its targets. What its loss function is `given` is its number among the step's calls."""
    # The Trainer has each micro-batch divide by the whole step's count, where a probe weighs their means itself.
    kwargs = {name: value for name, value in kept.kwargs.items() if name != "num_items_in_batch"}
    call = Call.of(model, kept.args, kwargs).map(torch.clone)
    if masks is not None:
        call = replace(call, mask=masks.peek(call.batch).to(call.main.device))
        masks.use_up(call.batch)
    # Only for a Hugging Face model is it known that the labels are not shifted yet.
    labels = kwargs.get("labels") if hasattr(model, "main_input_name") else None
    targets = targets_of(model, call, labels)
    return Batch(call, number, targets, IGNORED if targets is None else int(targets.max()))
